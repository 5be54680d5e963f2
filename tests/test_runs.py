"""The public `runs` calls, and mistakes that are refused before any work."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import TINY, cli

from bayes_avu import metrics, runs

MISTAKES = {
    "train photo --data digits --out new": "Did you mean photos?",
    "train --data digits --out new --method svi-adaptiv": "Did you mean svi-adaptive?",
    "train --data digits --out new --epoch 3": "--epochs",
    "train --data digits --out new --set training.epoch=3": "training.epochs?",
    "train --data picturs --out new": "Did you mean pictures?",
    "train --data digits --out new --model resnet21": "Did you mean resnet",
    "train --data digits --out new --device gpu": "cpu",
    "evaluate ru": "Did you mean run?",
    "evaluate run --corruptions fogg": "Did you mean fog?",
    "evaluate run --shifted picturs": "Did you mean pictures?",
    "predict run picturs --out a.csv": "Did you mean pictures?",
    "predict run pictures --out run/run.json": "run's own files",
    "monitor run pictures --reviewed gone.csv": "no such file",
    "update run --data pictures --out run": "outside it",
    "export pictures --out a.onnx": "no run folder",
    "predit run": "Did you mean predict?",
}


def test_mistakes_get_the_nearest_spelling_before_torch_is_imported(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text("{}")
    program = (
        "import json, sys; from click.testing import CliRunner; from bayes_avu.cli import main\n"
        f"said = [CliRunner().invoke(main, line.split()).stderr for line in {list(MISTAKES)}]\n"
        "print(json.dumps(['torch' in sys.modules, said]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, check=True
    )
    imported, said = json.loads(done.stdout)
    assert not imported
    for wanted, message in zip(MISTAKES.values(), said, strict=True):
        assert wanted in message
    assert not (tmp_path / "new").exists()


def test_a_mistyped_keyword_raises_and_does_not_exit(tmp_path):
    with pytest.raises(ValueError, match="no option epoch. Did you mean epochs"):
        runs.train(data="digits", out=tmp_path, epoch=3)


def test_train_evaluate_and_report_on_a_users_own_shift(shapes, photos, tmp_path):
    run = runs.train(data=shapes, out=tmp_path / "run", method="vanilla-adaptive", set=TINY)
    shift = tmp_path / "<i>later"
    for own, name in (("c1", "<b>dög<_b>"), ("c0", "=cat()")):
        shutil.copytree(photos / own, shift / name)
    with pytest.raises(ValueError, match="lacks: <b>dög<_b>"):
        runs.evaluate(run, shifted=shift)
    shutil.rmtree(shift / "<b>dög<_b>")
    runs.evaluate(run, shifted=shift)

    (entry,) = (entry for entry in run.sets if entry["set"] == shift.name)
    answers, scores = run.model.decide(shift), entry["scores"]["vanilla-adaptive"]
    right = answers.label == "=cat()"
    assert scores["accuracy"] == pytest.approx(right.mean())
    assert scores["accepted"] == pytest.approx(answers.accept.mean())
    assert scores["accepted_risk"] == pytest.approx(1 - right[answers.accept].mean())
    corrupted = [run.outcomes(own)["vanilla-adaptive"] for own in run.sets if own["level"]]
    assert run.score("accuracy", "shift") == pytest.approx(
        sum(map(metrics.accuracy, corrupted)) / 4
    )
    assert "<i>later, 30 images" in repr(run)

    report = runs.report(run)
    assert report.sentences[0].startswith("vanilla-adaptive")
    assert all(name in report.sentences[1] for name in ("<i>later", "Under corruption"))
    assert "<i>later" not in report.path.read_text(encoding="utf-8")


def test_another_model_does_not_get_the_recipes_weights():
    weights = {
        name: runs.settings("finetune", model=name)["model.pretrained"]
        for name in ("resnet18", "resnet50", "convnext_tiny")
    }
    assert list(weights.values()) == ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", None]


@pytest.mark.parametrize(
    "target",
    [
        "run/model.safetensors",
        "run/../run/run.json",
        "run/history.csv",
        "link",
        "hard",
        "new/c0/000.png",
    ],
)
def test_a_result_never_replaces_an_input(all_runs, photos, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(all_runs["vanilla"], "run")
    shutil.copytree(photos, "new")
    os.symlink("run/splits.json", "link")
    os.link("run/evaluation.csv", "hard")
    before = (tmp_path / target).read_bytes()
    for command in ("predict run new", "report run", "monitor run new", "export run"):
        result = cli(*command.split(), "--out", target)
        assert (result.exit_code, "would be lost" in result.stderr) == (1, True)
    assert (tmp_path / target).read_bytes() == before


def test_a_result_goes_through_a_link_keeps_its_mode_and_survives_a_failed_rename(
    all_runs, photos, tmp_path, monkeypatch
):
    run = shutil.copytree(all_runs["vanilla"], tmp_path / "run")
    (real := tmp_path / "real.csv").write_text("earlier")
    real.chmod(0o600)
    (link := tmp_path / "link.csv").symlink_to(real)
    assert cli("predict", run, photos, "--out", link).exit_code == 0
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)

    def held_open(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(type(real), "replace", held_open)
    message = cli("predict", run, photos, "--out", real).stderr
    (kept,) = tmp_path.glob("real-*.csv")
    assert str(kept) in message
    assert kept.read_bytes() == real.read_bytes()


def test_running_out_of_memory_is_one_message(monkeypatch):
    def allocate(**_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(runs, "train", allocate)
    assert cli("train", "--out", "new").stderr.startswith("Error: out of memory")
