import warnings
from unittest.mock import patch

import numpy as np
import pytest
from click.testing import CliRunner
from support import calibrated, cli

from bayes_avu import runs
from bayes_avu.cli import main
from bayes_avu.errors import CalibrationWarning

SOURCE = calibrated(3000, spread=6)
LOGITS, LABELS = 2 * SOURCE.logits[0].numpy(), SOURCE.labels.numpy()


@pytest.mark.parametrize(
    "arrays",
    [
        {"logits": LOGITS, "labels": LABELS},
        {"logits": np.stack([LOGITS] * 2).astype(">f8"), "labels": LABELS[:, None].astype(float)},
        {"probs": (2 * SOURCE.logits[0]).softmax(-1).numpy(), "labels": LABELS.astype(np.uint8)},
        {
            "val_logits": LOGITS[:2000],
            "val_labels": LABELS[:2000],
            "test_logits": LOGITS[2000:],
            "test_labels": LABELS[2000:],
        },
    ],
)
def test_each_layout_finds_the_temperature(tmp_path, arrays):
    np.savez(tmp_path / "own.npz", **arrays)
    audit = audited(tmp_path / "own.npz")
    (clean,) = audit.sets
    assert audit.methods["temp-scaling"].calibration.temperature == pytest.approx(2, rel=0.12)
    assert clean["scores"]["temp-scaling"]["ece"] < clean["scores"]["uncalibrated"]["ece"] / 2


def test_copies_of_a_few_patients_certify_nothing(tmp_path):
    rows = np.arange(60).repeat(50)
    arrays = {"logits": LOGITS[rows], "labels": LABELS[rows]}
    bounds = []
    for groups in ({}, {"groups": np.char.add("patient ", rows.astype(str))}):
        np.savez(tmp_path / "own.npz", **arrays, **groups)
        audit = audited(tmp_path / "own.npz", max_risk=0.05)
        bounds.append(audit.methods["uncalibrated"].deferral.risk_bound)
    assert bounds[0] == 0.05
    assert bounds[1] is None or bounds[1] > 0.15


def top(probs, count):
    return probs * (probs >= np.sort(probs)[:, -count, None])


def audited(file, **options):
    """Without the page, whose plots take seconds, and its notes."""
    with patch("bayes_avu.workflow.audit_file.write_report"), warnings.catch_warnings():
        warnings.simplefilter("ignore", CalibrationWarning)
        return runs.audit(file, out=file.with_suffix(".html"), **options)


STORED = {
    "two decimals": lambda probs: probs.round(2),
    "four decimals": lambda probs: probs.round(4),
    "percentages": lambda probs: (100 * probs).round().astype(int),
    "half precision": lambda probs: probs.astype(np.float16),
    "top three": lambda probs: top(probs, 3),
    "top three, rounded": lambda probs: top(probs, 3).round(3),
    "top three, summing to 1": lambda probs: top(probs, 3) / top(probs, 3).sum(1, keepdims=True),
}


@pytest.mark.parametrize("store", STORED.values(), ids=STORED)
def test_stored_probabilities_give_the_audit_of_exact_ones(tmp_path, store):
    exact, found = (2 * SOURCE.logits[0]).softmax(-1).numpy(), []
    for probs in (exact, store(exact)):
        np.savez(tmp_path / "a.npz", probs=probs, labels=LABELS)
        audit = audited(tmp_path / "a.npz")
        (clean,) = audit.sets
        before, after = (clean["scores"][name] for name in ("uncalibrated", "temp-scaling"))
        found.append(
            (audit.methods["temp-scaling"].calibration.temperature, before["ece"], after["ece"])
        )
    assert found[1][0] == pytest.approx(found[0][0], rel=0.25)
    assert found[1][1:] == pytest.approx(found[0][1:], abs=0.015)


def test_the_command_prints_the_rule_and_writes_the_report(tmp_path):
    ood = calibrated(100, spread=1).logits[0].numpy()
    np.savez(
        tmp_path / "own.npz",
        logits=LOGITS,
        labels=LABELS,
        shifted_logits=LOGITS / 2,
        ood_logits=ood,
    )
    result = cli("audit", tmp_path / "own.npz", "--max-risk", 0.1, "--out", tmp_path / "audit.html")
    assert "avuts: temperature" in result.output
    assert "OOD AUROC" in result.output
    assert "at most 10.0% of the accepted ones are wrong" in (tmp_path / "audit.html").read_text(
        encoding="utf-8"
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"scores": LOGITS, "y": LABELS}, "holds scores float32[3000, 10], y int64[3000]"),
        ({"logits": LOGITS}, "needs labels"),
        ({"logits": LOGITS.T, "labels": LABELS}, "do not fit logits of shape (10, 3000)"),
        ({"probs": LOGITS, "labels": LABELS}, "sum to 1"),
        ({"logits": LOGITS, "labels": LABELS + 1}, "found 10"),
        ({"logits": LOGITS[:3], "labels": LABELS[:3]}, "at least 8"),
        ({"logits": np.array([None]), "labels": LABELS}, "never opened"),
    ],
)
def test_a_wrong_file_gets_a_message_that_lists_what_was_found(tmp_path, arrays, message):
    np.savez(tmp_path / "own.npz", **arrays)
    result = cli("audit", tmp_path / "own.npz")
    assert result.exit_code == 1
    assert message in result.output


def test_one_hot_labels_and_a_windows_pipe(tmp_path):
    scored = calibrated(400, spread=8)
    np.savez(tmp_path / "a.npz", logits=scored.logits[0], labels=np.eye(10)[scored.labels])
    np.savez(tmp_path / "b.npz", logits=scored.logits[0], labels=scored.labels)
    results = [
        CliRunner(charset="cp1252").invoke(
            main,
            ["audit", str(tmp_path / name), "--review-budget=0.1", f"--out={tmp_path / 'a.html'}"],
        )
        for name in ("a.npz", "b.npz")
    ]
    assert [result.exit_code for result in results] == [0, 0]
    assert results[0].stdout == results[1].stdout
