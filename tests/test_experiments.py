import arviz as az
import numpy as np
import pytest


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
