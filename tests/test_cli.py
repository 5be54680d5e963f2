import subprocess
import sys

import pytest
from support import cli


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "bayes_avu", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "svi-avuc" in done.stdout
    assert not any(name in done.stderr for name in ("torch", "numpy", "pydantic"))


def test_a_shortened_demo_prints_its_table_and_writes_its_report(tmp_path):
    keys = ["training.epochs=1", "data.train_limit=256", "data.size=8", "data.validation=0.02"]
    keys += [
        "evaluation.limit=50",
        "evaluation.levels=[3]",
        "prediction.draws=2",
        "calibration.review_budget=0.5",
    ]
    result = cli("demo", "--out", tmp_path, *(f"--set={key}" for key in keys))
    table = [line.split()[0] for line in result.stdout.splitlines()[1:5]]
    assert table == ["svi", "svi-ts", "svi-avuts", "svi-avuc"]
    assert "digits (50 images)" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --out new", "say where the images are"),
        ("train --out new --data nowhere", "'nowhere' is no folder"),
        ("train cifar --out new", "shipped recipes: cifar10-paper"),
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
