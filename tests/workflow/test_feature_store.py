"""No photo passes a frozen backbone twice, and nothing depends on the store."""

import shutil
import sqlite3
from contextlib import closing
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import FROZEN, write_folder

from bayes_avu import predict, runs
from bayes_avu._support.files import write_bytes
from bayes_avu.data.names import file_checksum
from bayes_avu.workflow.pipeline import features
from bayes_avu.workflow.pipeline.features import Backbone
from bayes_avu.workflow.pipeline.head import answers_from
from bayes_avu.workflow.store.features import FeatureStore

pytestmark = pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYES_AVU_CACHE", str(tmp_path / "store"))
    return tmp_path / "store" / "features.sqlite"


@pytest.fixture
def passes(store):
    """Gives the number of images that have passed a backbone."""
    with patch.object(Backbone, "compute", autospec=True, side_effect=Backbone.compute) as spy:
        yield lambda: sum(len(call.args[1]) for call in spy.call_args_list)


@pytest.fixture
def new(tmp_path):
    pixels = (
        np.random.default_rng(0).normal(110, 20, (12, 8, 8, 3))
        + 30 * np.eye(3)[[0, 1, 2] * 4, None, None]
    )
    pictures = {f"c{i % 3}/{i}.png": own.astype(np.uint8) for i, own in enumerate(pixels)}
    return write_folder(tmp_path / "new", pictures)


def test_four_commands_pass_each_photo_once(frozen_run, new, passes, tmp_path):
    run = shutil.copytree(frozen_run, tmp_path / "run")
    runs.predict(run, new, out=tmp_path / "a.csv")
    runs.monitor(run, new)
    updated = runs.update(run, data=new, out=tmp_path / "updated")
    runs.predict(updated, new, out=tmp_path / "b.csv")
    assert passes() == 12


def test_a_killed_run_keeps_its_batches(
    frozen_run, photos, backbone, passes, tmp_path, monkeypatch
):
    monkeypatch.setattr(features, "IMAGES_PER_BATCH", 20)
    options = {"data": photos, "pretrained": backbone, "out": tmp_path / "run", "set": FROZEN}
    write, written = FeatureStore.write, []

    def dying(store, rows):
        write(store, rows)
        written.append(len(rows))
        if len(written) == 2:
            raise KeyboardInterrupt

    with patch.object(FeatureStore, "write", dying), pytest.raises(KeyboardInterrupt):
        runs.train("photos", **options)
    assert passes() == 40
    logits = runs.train("photos", **options).validation.logits
    assert passes() == 81
    torch.testing.assert_close(logits, frozen_run.validation.logits, atol=1e-2, rtol=1e-2)


def test_stored_features_give_the_models_own_draws_and_moments(frozen_run):
    model = frozen_run.model
    pixels, labels = frozen_run.images("train")
    stored = answers_from(model, frozen_run.read_cases().features)
    drawn = predict(model, x := model.preprocessing(pixels))
    torch.testing.assert_close(stored.logits, drawn.logits, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(stored.novelty, drawn.novelty, atol=1e-2, rtol=1e-3)
    each = model.net.conv1(x).mean((2, 3))
    expected = (each[labels == 1].sum(0) + each.mean(0)) / 28  # 27 photos, and the mean of all.
    torch.testing.assert_close(model.class_moments.layers["bn1"][0, 1], expected)


@pytest.mark.parametrize("state", ["deleted", "damaged", "unwritable", "off"])
def test_answers_do_not_depend_on_the_store(frozen_run, new, store, tmp_path, monkeypatch, state):
    run = shutil.copytree(frozen_run, tmp_path / "run")
    first = runs.predict(run, new, out=tmp_path / "a.csv").path.read_text()
    shutil.rmtree(store.parent)
    if state == "damaged":
        write_bytes(store, b"no database" * 100)
    elif state == "unwritable":
        store.parent.write_text("a file, where the folder should be")
    elif state == "off":
        monkeypatch.setenv("BAYES_AVU_CACHE_GB", "0")
    for _ in range(2):
        assert runs.predict(run, new, out=tmp_path / "b.csv").path.read_text() == first
    assert store.exists() == (state in ("deleted", "damaged"))


def test_the_oldest_rows_make_room_and_backbones_stay_apart(store, monkeypatch):
    monkeypatch.setenv("BAYES_AVU_CACHE_GB", "0.0005")
    one, names = FeatureStore("one"), list(map(str, range(300)))
    for name in names[::20]:
        one.write({n: {"head_inputs": np.full(1000, int(n))} for n in names[int(name) :][:20]})
    kept = one.read(names, ["head_inputs"])
    assert 80 < len(kept) < 125  # 4 kB each, in 500 kB.
    assert set(kept) == set(names[-len(kept) :])
    assert kept["299"]["head_inputs"].tolist() == [299] * 1000
    assert not one.read(names, ["moments"])
    assert not FeatureStore("other").read(names, ["head_inputs"])


def test_no_damage_to_the_store_gives_other_features(store):
    random = np.random.default_rng(0)
    rows = {str(n): {"head_inputs": random.random(200, np.float32)} for n in range(20)}
    FeatureStore("one").write(rows)
    whole, counts = store.read_bytes(), set()
    for start in range(0, len(whole), 128):
        store.write_bytes(whole[:start] + random.bytes(start % 3 + 1).ljust(128, b"\0"))
        with store.open("ab") as file:
            file.write(whole[start + 128 :])
        read = FeatureStore("one").read(list(rows), ["head_inputs"])
        assert all(np.array_equal(read[n]["head_inputs"], rows[n]["head_inputs"]) for n in read)
        counts.add(len(read))
    assert {0, 19} <= counts


def test_a_locked_store_is_waited_for_once(store, monkeypatch):
    monkeypatch.setattr("bayes_avu.workflow.store.features._SECONDS_TO_WAIT", 0.01)
    one, rows = FeatureStore("one"), {"a": {"head_inputs": np.ones(3)}}
    one.write(rows)
    with closing(sqlite3.connect(store)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with patch("sqlite3.connect", side_effect=sqlite3.connect) as connect:
            for _ in range(3):
                assert not one.read(["a"], ["head_inputs"])
                one.write(rows)
    assert connect.call_count == 1
    assert FeatureStore("one").read(["a"], ["head_inputs"])


def test_files_with_known_checksums_get_features_or_a_cause(frozen_run, new, passes):
    paths = sorted(new.glob("*/*"))[:4]
    paths[1].write_bytes(b"")
    files = {file_checksum(path): path for path in paths}
    good, empty, replaced, gone = files
    shutil.copy(paths[0], paths[2])
    paths[3].unlink()
    backbone = Backbone(frozen_run.model)
    vectors, causes = backbone.head_inputs(files)
    assert list(vectors) == [good]
    assert (causes[empty], causes[replaced]) == ("it is empty", "it has changed")
    assert gone in causes
    paths[0].unlink()
    again, _ = backbone.head_inputs({good: paths[0]})
    assert (again[good].tolist(), passes()) == (vectors[good].tolist(), 1)
