import arviz as az
import pytest


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # R-hat of chains too short to move.
def test_the_script_compares_a_run_with_each_guide_and_nuts(
    script, frozen_run, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("torch.multiprocessing.cpu_count", lambda: 1)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_: None)
    script("head_against_nuts.py", frozen_run.path, "--steps", 2, "--draws", 4, "--out", tmp_path)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| 0.1 |" in line]
    assert [row[1] for row in rows] == ["Mean-field", "Low-rank", "Full-rank", "NUTS", "The run's"]
    assert float(rows[-1][3]) < float(rows[0][3])  # The run has trained, and two steps have not.
    assert az.from_netcdf(str(tmp_path / "nuts.nc")).posterior.sizes["chain"] == 2
