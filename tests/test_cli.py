import subprocess
import sys

import pytest
from support import cli

from bayes_avu import runs


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "bayes_avu", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "svi-avuc" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "numpy", "pydantic"))


SHORT = ["training.epochs=1", "data.train_limit=256", "data.size=8", "data.validation=0.02"]
SHORT += ["evaluation.limit=90", "evaluation.levels=[3]", "prediction.draws=2"]
SHORT_FLAGS = [f"--set={key}" for key in (*SHORT, "calibration.review_budget=0.5")]


def test_a_shortened_demo_goes_round_the_loop_and_writes_its_report(tmp_path):
    result = cli("demo", "--out", tmp_path, *SHORT_FLAGS, "--set=data.folds=2")
    assert result.stdout.count("Of 30 images in") == 3
    assert runs.open(tmp_path / "updated").model.run_id != runs.open(tmp_path / "run").model.run_id
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "digits (90 images)" in page
    assert "mutual information is" in page


def test_a_demo_that_began_as_a_comparison_goes_on_as_one(tmp_path):
    runs.train("demo", method="svi", out=tmp_path / "svi", set=SHORT, pause_after=0)
    result = cli("demo", "--out", tmp_path, "--set=evaluation.corruptions=[]")
    table = [line.split()[0] for line in result.stdout.splitlines()[1:5]]
    assert table == ["svi", "svi-ts", "svi-avuts", "svi-avuc"]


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
