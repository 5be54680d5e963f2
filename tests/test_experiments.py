import csv
import runpy
import sys

import arviz as az
import numpy as np
import pytest
from support import ROOT, TINY_FLAGS

from bayes_avu.workflow.methods import METHODS


@pytest.fixture
def script(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "experiments" / name), run_name="__main__")

    return run


def test_svi_avuc_prints_its_table(script, shapes, capsys):
    script("svi_avuc.py", "--data", shapes, "--epochs", 3, "--draws", 2)
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["SVI", "SVI", "SVI-AvUC", "SVI-AvUC"]
    assert all(float(row.split()[-3].rstrip("%")) > 50 for row in rows)


def test_analyze_posterior_writes_netcdf_and_plots(script, all_runs, tmp_path):
    script("analyze_posterior.py", all_runs["svi"], "--out", tmp_path, "--max-weights", 500)
    data = az.from_netcdf(str(tmp_path / "posterior.nc"))
    assert data.posterior["class"].values.tolist() == ["=cat()", "<b>dög</b>", "007"]
    assert np.isfinite(data.posterior["conv1.weight"].values).all()
    assert len(list(tmp_path.glob("*.png"))) == 3
    with pytest.raises(SystemExit, match="no posterior"):
        script("analyze_posterior.py", all_runs["vanilla"])


def test_the_study_writes_every_method_and_does_nothing_twice(script, shapes, tmp_path):
    command = ["cifar10_study.py", "--data", shapes, "--ood", shapes, "--results", tmp_path]
    command += ["--tracks", "scratch", "--seeds", 0, *TINY_FLAGS, "--set=training.epochs=2"]
    script(*command, "--work", tmp_path / "work")
    rows = {}
    for name in ("cifar10.csv", "cifar10_ablations.csv"):
        with (tmp_path / name).open() as file:
            rows[name] = {row["method"]: row for row in csv.DictReader(file)}
    assert rows["cifar10.csv"].keys() == METHODS.keys()
    assert len(rows["cifar10_ablations.csv"]) == 4
    matched, rival = (
        rows["cifar10_ablations.csv"]["svi-matched-confidence"],
        rows["cifar10.csv"]["svi-avuc"],
    )
    assert float(matched["confidence"]) == pytest.approx(float(rival["confidence"]), abs=0.04)
    script(*command, "--work", tmp_path / "elsewhere")
    assert not (tmp_path / "elsewhere").exists()
