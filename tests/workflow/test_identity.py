"""A run knows its own data and files."""

import json
import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from support import TINY

from bayes_avu import runs
from bayes_avu.errors import DataWarning, SkippedImageWarning
from bayes_avu.workflow.report.results import gather

KEYS = TINY | {"data.size": 8, "training.batch_size": 16, "evaluation.corruptions": []}
KEYS["method"] = "svi-avuc"
FILES = [
    "run.json",
    "splits.json",
    "model.safetensors",
    "reference.safetensors",
    "validation.safetensors",
    "learned.safetensors",
    "evaluation.json",
    "thumbnails.safetensors",
    "outcomes",
    "recipe.toml",
    "history.csv",
    "evaluation.csv",
]

pytestmark = pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")


@pytest.fixture(scope="module")
def pair(photos, tmp_path_factory):
    keys = [KEYS | {"seed": seed, "data.split_seed": seed} for seed in (0, 1)]
    return [
        runs.evaluate(runs.train(data=photos, out=tmp_path_factory.mktemp("run"), set=own))
        for own in keys
    ]


def everything(run, photos):
    runs.train(data=photos, out=run, set=KEYS)
    try:
        gather([run])
    except (ValueError, OSError):
        runs.evaluate(run)
    (results,) = gather([run])
    pictures = [(name, pixels.tolist()) for name, pixels in results.origin.thumbnails.values()]
    run = runs.open(run)
    return (
        run.model.decide(photos).probs.tolist(),
        run.validation.logits.tolist(),
        run.sets,
        results.clean.entropy.tolist(),
        pictures,
    )


@pytest.mark.parametrize("damage", ["removed", "cut short", "foreign"])
@pytest.mark.parametrize("name", FILES)
def test_any_one_bad_file_is_repaired_or_refused_by_name(pair, photos, tmp_path, name, damage):
    run = shutil.copytree(pair[0], tmp_path / "run")
    file, other = (
        next(own.iterdir()) if own.is_dir() else own for own in (run / name, pair[1].path / name)
    )
    content = {
        "cut short": file.read_bytes()[: file.stat().st_size // 2],
        "foreign": other.read_bytes(),
    }
    file.write_bytes(content[damage]) if damage in content else file.unlink()
    if name in (*FILES[:3], "validation.safetensors", "learned.safetensors"):
        with pytest.raises((ValueError, OSError), match=f"{name}|another recipe"):
            everything(run, photos)
    else:
        assert everything(run, photos) == everything(pair[0].path, photos)


def test_another_runs_checkpoint_is_refused(photos, tmp_path):
    for name, beta in (("one", 1), ("other", 2)):
        stop = patch.object(runs.Run, "write_history", side_effect=KeyboardInterrupt)
        with stop, pytest.raises(KeyboardInterrupt):
            runs.train(data=photos, out=tmp_path / name, set=KEYS | {"avuc.beta": beta})
    shutil.copy(tmp_path / "other" / "checkpoint.safetensors", tmp_path / "one")
    with pytest.raises(ValueError, match="checkpoint.safetensors belongs to another run"):
        runs.train(data=photos, out=tmp_path / "one", set=KEYS)


def test_a_new_class_changes_no_score_and_a_changed_image_is_refused(pair, photos, tmp_path):
    run, data = (
        shutil.copytree(pair[0], tmp_path / "run"),
        shutil.copytree(photos, tmp_path / "data"),
    )
    shutil.copytree(data / "c0", data / "a-new-first-class")
    shutil.rmtree(run / "outcomes")
    assert runs.evaluate(run, data=data).sets == pair[0].sets
    for path in data.glob("c1/*"):
        Image.open(path).rotate(90).save(path)
    with pytest.raises(ValueError, match="content of 6 of the run's test images has changed"):
        runs.evaluate(run, data=data)


def test_changed_labels_are_refused(all_runs, shapes, tmp_path):
    with np.load(shapes) as arrays:
        np.savez(tmp_path / "new.npz", **dict(arrays) | {"y_test": np.roll(arrays["y_test"], 1)})
    with pytest.raises(ValueError, match="label of 90"):
        runs.evaluate(
            shutil.copytree(all_runs["vanilla"], tmp_path / "run"), data=tmp_path / "new.npz"
        )


def test_copies_across_splits_are_counted_and_links_across_classes_left_out(photos, tmp_path):
    shutil.copytree(photos, tmp_path / "data/train")
    shutil.copytree(photos / "c0", tmp_path / "data/test/c0")
    os.symlink("../c1", tmp_path / "data/train/c0/sideways")
    os.symlink("../..", tmp_path / "data/train/c2/upwards")
    with (
        pytest.warns(SkippedImageWarning, match=r"\d+ images are links"),
        pytest.warns(DataWarning, match="21 validation or test"),
    ):
        run = runs.train(data=tmp_path / "data", out=tmp_path / "run", set=KEYS, epochs=0)
    sizes = json.loads((run.path / "run.json").read_text())["split_sizes"]
    assert sum(sizes.values()) == 120


def test_a_users_own_splits_file_is_kept(photos, tmp_path):
    (tmp_path / "splits.json").write_text('{"mine": 1}')
    with pytest.raises(ValueError, match="holds other files"):
        runs.train(data=photos, out=tmp_path, set=KEYS)
    assert (tmp_path / "splits.json").read_text() == '{"mine": 1}'
