import csv
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, TINY_FLAGS

from bayes_avu import Prediction, runs


def test_the_study_writes_every_method_and_does_nothing_twice(
    script, shapes, tmp_path, monkeypatch
):
    monkeypatch.setattr("study.held_out.STEPS", 2)
    command = ["cifar10_study.py", "--data", shapes, "--ood", shapes, "--results", tmp_path]
    command += ["--tracks", "scratch", "--seeds", 0, *TINY_FLAGS, "--set=training.epochs=2"]
    command += [
        "--set=avuc.warmup_epochs=1",
        "--set=avuc.threshold=0.9",
        "--set=prediction.draws=2",
    ]
    command += ["--methods", "svi", "svi-avuc", "vanilla", "vanilla-avuc", "dropout", "ensemble"]
    command += ["augmix"]
    script(*command, "--work", tmp_path / "work")
    rows = {}
    for name in ("cifar10.csv", "cifar10_ablations.csv"):
        with (tmp_path / name).open() as file:
            rows[name] = {row["method"]: row for row in csv.DictReader(file)}
    assert rows["cifar10.csv"].keys() == runs.METHODS.keys()
    extra = {"svi-avuc+adaptive", "svi+held-out-soft", "augmix+adaptive+adapt"}
    assert extra <= rows["cifar10_ablations.csv"].keys()
    evaluated = runs.evaluate(tmp_path / "work" / "scratch" / "svi-0", corruptions="none")
    for name in ("accuracy", "ece", "nll"):
        wanted = evaluated.score(name, method="svi-avuts")
        assert float(rows["cifar10.csv"]["svi-avuts"][name]) == pytest.approx(wanted, abs=1e-4)
    script(*command, "--work", tmp_path / "elsewhere")
    assert not (tmp_path / "elsewhere").exists()

    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/**/study/*")}
    (tmp_path / "cifar10.csv").unlink()
    script(*command, "--work", tmp_path / "work", "--methods", "svi")
    assert stored
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("work/**/study/*")} == stored


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
def test_the_deferral_study_scores_what_a_run_decides(script, shapes, tmp_path):
    flags = [*TINY_FLAGS, "--set=prediction.draws=4", "--set=calibration.review_budget=none"]
    flags += ["--track", "scratch", "--seeds", 0, "--set=training.epochs=2"]
    flags += ["--set=prediction.views=true"]
    script(
        "cifar10_deferral.py", "--data", shapes, "--results", tmp_path, "--work", tmp_path, *flags
    )
    with (tmp_path / "cifar10_deferral.csv").open() as file:
        rows = {(row["method"], row["rule"]): row for row in csv.DictReader(file)}
    run = runs.train(from_=tmp_path / "scratch/svi-0", method="svi-ts", out=tmp_path / "run")
    pixels, labels = run.images("test")
    answers, row = run.model.decide(pixels), rows["svi-ts", "default"]
    right = answers.probs.argmax(1) == labels.numpy()
    assert float(row["accuracy"]) == pytest.approx(right.mean(), abs=1e-4)
    assert float(row["accepted"]) == pytest.approx(answers.accept.mean(), abs=1e-4)


def test_stored_logits_are_never_those_of_other_images_or_weights(script, all_runs, tmp_path):
    from study.answers import Answers

    folder = shutil.copytree(all_runs["vanilla"], tmp_path / "run")
    answers = Answers(runs.open(folder), "cpu")
    pixels, labels = answers.originals
    first = answers.predicted(pixels, labels).logits
    assert not answers.predicted(255 - pixels, labels).logits.equal(first)
    shutil.copytree(all_runs["svi"], folder, dirs_exist_ok=True)
    assert Answers(runs.open(folder), "cpu").predicted(pixels, labels).num_draws == 3 != len(first)


def test_tuning_adds_a_row_for_each_trial_and_never_reads_the_test_images(script, shapes, tmp_path):
    with np.load(shapes) as arrays:
        np.savez(tmp_path / "other.npz", **dict(arrays) | {"x_test": 255 - arrays["x_test"]})
    tables = []
    for data in (shapes, tmp_path / "other.npz"):
        out = tmp_path / data.stem
        options = ["--data", data, "--results", out, "--work", out, *TINY_FLAGS]
        script("cifar10_tuning.py", *options, "scratch", "method=vanilla", "method=vanilla seed=1")
        with (out / "cifar10_tuning.csv").open() as file:
            tables.append([row | {"minutes": 0} for row in csv.DictReader(file)])
    assert [row["trial"] for row in tables[0]] == ["method=vanilla", "method=vanilla seed=1"]
    assert tables[0] == tables[1]


def test_the_ece_of_chance_is_the_mean_deviation_of_a_binomial(script):
    from study.figures import ece_if_calibrated

    always_80 = Prediction(torch.tensor([0.8, 0.2]).log().expand(1, 400, 2), torch.ones(400).long())
    expected = (2 / np.pi * 0.8 * 0.2 / 400) ** 0.5
    assert ece_if_calibrated(always_80.outcomes) == pytest.approx(expected, rel=0.35)


def test_the_study_page_holds_the_tables_of_the_committed_results(script, tmp_path, capsys):
    script("cifar10_summary.py", "--plots", tmp_path)
    page = (ROOT / "docs" / "study.md").read_text(encoding="utf-8")
    tables = capsys.readouterr().out.strip().split("\n\n")
    rules, steps, parts, methods = tables
    assert all(table in page for table in (rules, parts, methods))
    # Of the rule's steps, the page gives only svi-adaptive's gains, in a sentence.
    rows = [row.split(" | ") for row in steps.splitlines()[2:]]
    accepted = [float(row[2].partition(",")[0]) for row in rows]
    assert f"add {accepted[1] - accepted[0]:.1f} points" in page
    assert f"adds {accepted[2] - accepted[1]:.1f}." in page
    assert (tmp_path / "promise.png").exists()


def test_an_unfinished_study_is_not_summarised(script, tmp_path, capsys):
    with pytest.raises(SystemExit):
        script("cifar10_summary.py", "--results", tmp_path, "--plots", tmp_path)
    assert "lacks rows for" in capsys.readouterr().err


def test_intervals_are_students_and_gaps_are_paired_by_seed(script):
    from study.comparisons import Track

    values = {"a": {2: 0.33, 0: 0.11, 1: 0.22}, "b": {0: 0.1, 1: 0.2, 2: 0.3}}
    values["c"] = {0: 0.14, 1: 0.25, 2: 0.36}
    rows = [
        {"track": "scratch", "method": method, "seed": seed, "ece": value}
        for method, by_seed in values.items()
        for seed, value in by_seed.items()
    ]
    track = Track("scratch", rows)
    # Gaps of 1, 2 and 3 points: 4.303 × 1 / √3.
    assert track.gap("a", "b", "ece") == "+2.00 ± 2.48"
    assert track.gap("b", "c", "ece") == "**-5.00 ± 2.48**"
    assert track.ratio("a", "b", "ece") == "1.10 ± 0.00"
