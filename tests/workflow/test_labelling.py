import csv
import shutil

import numpy as np
import pytest
import torch
from support import cli

from bayes_avu import load, predict
from bayes_avu._support.files import as_text


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_rows_use_the_runs_preprocessing_names_calibration_and_rule(
    all_runs, photos, shapes, tmp_path
):
    cli("train", "--from", all_runs["svi"], "--method", "svi-ts", "--out", tmp_path / "run")
    cli("predict", tmp_path / "run", photos, "--out", tmp_path / "out.csv")
    rows = sorted(rows_of(tmp_path / "out.csv"), key=lambda row: row["path"][3:])
    assert (
        ",".join(rows[0])
        == "path,label,confidence,entropy,mutual_information,decision,novelty,reason,candidates,"
        "checksum,guess,answer"
    )

    model = load(tmp_path / "run" / "model.safetensors")
    x = model.preprocessing(torch.tensor(dict(np.load(shapes))["x_test"]).permute(0, 3, 1, 2))
    expected = model.calibration.apply(predict(model, x, num_samples=3))
    names = ["'=cat()", "<b>dög</b>", "'007"]
    assert [row["label"] for row in rows] == [names[index] for index in expected.predicted]
    assert [float(row["entropy"]) for row in rows] == pytest.approx(
        expected.entropy.tolist(), abs=1e-4
    )
    assert [row["decision"] == "accept" for row in rows] == model.deferral.accept(expected).tolist()
    assert {row["decision"] for row in rows} == {"accept", "defer"}


def test_sequential_stopping_reports_the_draws(all_runs, photos, tmp_path):
    cli(
        "predict",
        all_runs["svi"],
        photos,
        "--out",
        tmp_path / "out.csv",
        "--sequential",
        "--draws",
        16,
    )
    draws = [int(row["draws"]) for row in rows_of(tmp_path / "out.csv")]
    assert 4 == min(draws) < max(draws) <= 16  # One for each view.


def test_odd_names_stay_text_and_an_unreadable_file_loses_nothing(
    all_runs, photos, tmp_path, recwarn
):
    folder, out = tmp_path / "images", tmp_path / "out.csv"
    folder.mkdir()
    for name in ("=1+1.png", 'a,"b"\n猫.PNG'):
        shutil.copy(photos / "c0" / "000.png", folder / name)
    (folder / "broken.jpg").write_bytes(b"")
    out.write_text("earlier")
    result = cli("predict", all_runs["vanilla"], folder, "--out", out)
    assert (result.exit_code, out.read_text()) == (1, "earlier")
    assert "broken.jpg" in result.output
    result = cli("predict", all_runs["vanilla"], folder, "--out", out, "--skip-unreadable", "--bom")
    assert "Warning: cannot read" in result.output
    assert [row["path"] for row in rows_of(out)] == ["'=1+1.png", 'a,"b"\n猫.PNG']
    assert rows_of(out)[0]["mutual_information"] == ""


def test_what_a_spreadsheet_would_change_is_marked_and_nothing_else():
    for cell in (
        "=A1",
        " +1",
        "-2",
        "@x",
        "\tx",
        "007",
        "1e5",
        "1-2",
        "3/4",
        "1.50",
        "MARCH1",
        "TRUE",
        "'a",
    ):
        assert as_text(cell) == f"'{cell}"
    for cell in ("cat", "0", "12", "007.png", "T-shirt/top", "n01440764", "2024/a.jpg"):
        assert as_text(cell) == cell
