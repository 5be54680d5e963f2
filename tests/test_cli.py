import shlex
import subprocess
import sys

import pytest
from support import cli

from bayes_avu import runs
from bayes_avu.cli import main
from bayes_avu.workflow.pipeline import head


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "bayes_avu", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "svi-avuc" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "numpy", "pydantic"))


SHORT = ["training.epochs=1", "data.train_limit=1024", "data.size=12", "data.validation=0.03"]
SHORT += ["evaluation.limit=150", "evaluation.levels=[3]", "prediction.draws=2"]
SHORT_FLAGS = [f"--set={key}" for key in (*SHORT, "calibration.review_budget=0.5")]


def test_a_shortened_demo_trains_alarms_reviews_and_ends_with_a_command(tmp_path, monkeypatch):
    monkeypatch.setitem(head._FROM_POSTERIOR, "training.epochs", 20)
    result = cli("demo", "--out", tmp_path, *SHORT_FLAGS, "--set=data.folds=2")
    lines, (usual, shifted) = result.stdout.splitlines(), result.stdout.split("\n3. ")
    assert 15 < len(lines) < 25
    assert "\r" not in result.output  # No bar, since this is no terminal.
    assert runs.open(tmp_path / "run").history[-1]["avuc"] > 0
    assert ("stays quiet" in usual, "ALARM" in shifted) == (True, True)
    assert "95% confidence" in shifted
    assert len((tmp_path / "job" / "labels.csv").read_text().splitlines()) == 1 + 50
    assert "digits (150 images)" in (tmp_path / "report.html").read_text(encoding="utf-8")
    _, name, *arguments = shlex.split(lines[-1])
    options = main.commands[name].make_context(name, arguments).params
    assert (name, len(list(options["images"].iterdir()))) == ("review", 50)
    assert runs.open(options["run"]).model.class_names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --out new", "say where the images are"),
        ("train --out new --data nowhere", "'nowhere' is no folder"),
        ("train cifar --out new", "shipped recipes: cifar10-augmix"),
        ("train --out new --data digits --model resnet9", "Did you mean resnet8?"),
        ("train --out new --data digits --device cuda:99", "not available"),
        ("train --out new --data digits --pretrained gone.safetensors", "no such file"),
        ("train --out new --data digits --set posterior.select=['fc']", "matches no parameter"),
        ("train --out new --data digits --max-risk 0.1 --review-budget 0.1", "either"),
        ("evaluate .", "no run folder"),
        ("evaluate RUN --corruptions fgo", "'fog'"),
        ("evaluate RUN --set training.epochs=1", "settled in training"),
        ("evaluate RUN --ood .", "holds no images"),
        ("report .", "no run folder"),
        ("predict RUN . --out new.csv", "no readable images"),
        ("compare --out new --data digits --methods svi,sv", "'svi-ts'"),
    ],
)
def test_a_mistake_gives_one_message_and_leaves_nothing_behind(
    all_runs, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    result = cli(*(all_runs["svi"] if word == "RUN" else word for word in arguments.split()))
    assert result.exit_code == 1
    assert result.stderr.count("Error: ") == 1
    assert message in result.stderr
    assert not any(path.is_file() and path.name != ".lock" for path in tmp_path.rglob("*"))
