import arviz as az
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from safetensors.torch import save_file
from support import ROOT, write_folder

from bayes_avu import BayesianClassifier, load, metrics, models, predict, read_images, runs, save

SCRIPTS = sorted(path.name for path in (ROOT / "experiments").glob("*.py"))
QUICK = ["--size", 8, "--epochs", 3, "--draws", 2]


def exported(folder):
    return az.from_netcdf(str(folder / "posterior.nc"))


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_has_help_and_is_in_the_readme(script, name, capsys):
    with pytest.raises(SystemExit) as stopped:
        script(name, "--help")
    assert stopped.value.code == 0
    assert capsys.readouterr().out.startswith("usage:")
    assert f"`{name}" in (ROOT / "experiments" / "README.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.TemperatureBoundWarning")
def test_analyze_posterior_reads_what_svi_avuc_wrote(
    script, shapes, tmp_path, capsys, no_plots, monkeypatch
):
    monkeypatch.setattr("bayes_avu.core.avuc.MIN_DEFAULT_WARMUP_STEPS", 1)
    script("svi_avuc.py", "--data", shapes, *QUICK, "--seeds", 0, 1, "--out", tmp_path)
    printed = capsys.readouterr()
    assert "never applied" not in printed.err
    results = pd.read_csv(tmp_path / "results.csv").set_index(["method", "seed"])
    assert len(results) == 12
    assert results["accuracy"].min() > 0.5
    assert results.loc[("SVI", 0), "NLL"] != results.loc[("SVI-AvUC", 0), "NLL"]
    assert f"{results.loc['SVI', 'ECE'].mean():.3f}" in printed.out

    bnn = load(tmp_path / "svi-avuc-1.safetensors")
    pixels, labels, *_ = read_images(tmp_path / "data.npz", bnn.preprocessing)["test"]
    again = bnn.calibration.apply(predict(bnn, (bnn.preprocessing(pixels), labels)))
    assert metrics.nll(again) == pytest.approx(results.loc[("SVI-AvUC + AvUTS", 1), "NLL"])

    script("analyze_posterior.py", tmp_path, "--draws", 3, "--split", "val", "--max-weights", 99)
    assert len(list(tmp_path.glob("posterior/*/posterior.nc"))) == 4
    probs = exported(tmp_path / "posterior" / "svi-0").posterior_predictive["probs"]
    assert probs.shape == (1, 3, 36, 3)

    with pytest.raises(SystemExit, match="holds other work"):
        script("svi_avuc.py", "--data", shapes, *QUICK, "--beta", 3, "--out", tmp_path)


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.TemperatureBoundWarning")
def test_svi_avuc_says_if_the_term_never_applied(script, photos, capsys):
    script("svi_avuc.py", "--data", photos, *QUICK, "--epochs", 1, "--seed", 0)
    assert "warm-up did not end" in capsys.readouterr().err


def test_analyze_posterior_reads_a_run(script, all_runs, tmp_path):
    script("analyze_posterior.py", all_runs["svi"], "--out", tmp_path, "--max-weights", 500)
    data = exported(tmp_path)
    assert data.posterior["class"].values.tolist() == ["=cat()", "<b>dög</b>", "007"]
    assert np.isfinite(data.posterior["conv1.weight"].values).all()
    assert len(list(tmp_path.glob("*.png"))) == 3
    with pytest.raises(SystemExit, match="no posterior"):
        script("analyze_posterior.py", all_runs["vanilla"])


def test_analyze_posterior_matches_classes_by_name(script, all_runs, tmp_path, no_plots):
    model = load(all_runs["svi"])
    save(file := tmp_path / "model.safetensors", model, class_names=["c", "b", "a"])
    image = np.zeros((8, 8, 3), np.uint8)
    images = {"a/1.png": image, "a/2.png": image + 1, "c/1.png": image + 2}
    command = ["analyze_posterior.py", file, "--out", tmp_path, "--data", tmp_path / "images"]
    write_folder(tmp_path / "images", images)
    script(*command)
    assert sorted(exported(tmp_path).observed_data["label"].values) == [0, 2, 2]
    write_folder(tmp_path / "images", {"d/1.png": image + 3})
    with pytest.raises(SystemExit, match="no class 'd'"):
        script(*command)


def test_analyze_posterior_reads_any_network_without_images(script, tmp_path, monkeypatch):
    (tmp_path / "my_network.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(2, 3)")
    monkeypatch.chdir(tmp_path)
    bnn = BayesianClassifier(torch.nn.Linear(2, 3), dataset_size=9, init_scale=0.5)
    save("mine.safetensors", bnn)
    script("analyze_posterior.py", "mine.safetensors", "--net", "my_network:build", "--draws", 400)
    weights = exported(tmp_path / "posterior" / "mine").posterior["weight"]
    assert weights.std("draw").mean() == pytest.approx(0.5, abs=0.05)
    assert len(list(tmp_path.glob("posterior/mine/*.png"))) == 2


def test_analyze_posterior_reads_stored_draws(script, tmp_path, no_plots):
    prior = {"prior": dist.Laplace(0, 1), "prior_scale": dist.HalfNormal(1)}
    bnn = BayesianClassifier(models.resnet8(3), dataset_size=9, select="linear.weight", **prior)
    draws = {"linear.weight": torch.randn(5, 3, 64), "linear.weight_prior_scale": torch.rand(5)}
    save(tmp_path / "draws.safetensors", bnn, samples=draws)
    script("analyze_posterior.py", tmp_path / "draws.safetensors", "--out", tmp_path)
    for name, values in draws.items():
        assert np.allclose(exported(tmp_path).posterior[name].values[0], values)


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.TemperatureBoundWarning")
def test_the_papers_protocol_scores_a_checkpoint_with_no_training(script, tmp_path):
    net = models.resnet20().eval()
    state = {name: tensor.contiguous() for name, tensor in net.state_dict().items()}
    state["linear.mu_weight"] = state.pop("linear.weight")
    state["linear.rho_weight"] = torch.full((10, 64), -20.0)
    save_file(state, tmp_path / "theirs.safetensors")
    pixels = np.random.default_rng(0).integers(256, size=(50, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(50) % 10
    data = tmp_path / "data.npz"
    from paper import PREPROCESSING

    # Half of the labels become the network's own answers, so that a temperature can be fitted.
    x = PREPROCESSING(torch.tensor(pixels).permute(0, 3, 1, 2))
    answers = predict(net, x).predicted.numpy()
    tested = np.where(np.arange(50) % 2, answers, (answers + 1) % 10)
    np.savez(data, x_train=pixels, y_train=labels, x_test=pixels, y_test=tested)
    options = ["--data", data, "--ood", data, "--draws", 2, "--shift-limit", 2, "--out", tmp_path]
    script("paper.py", "--checkpoint", tmp_path / "theirs.safetensors", *options)

    rows = pd.read_csv(tmp_path / "paper.csv").set_index("fit")
    assert list(rows.index) == ["none", "NLL", "paper's AvUTS", "our AvUTS"]
    scored = torch.randperm(50, generator=torch.Generator().manual_seed(0))[10:]
    assert rows.accuracy["none"] == pytest.approx(100 * (scored % 2).double().mean().item())


def test_the_papers_schedule_scales_with_the_epochs(script):
    from paper import RECIPE, scaled_schedule

    assert scaled_schedule(200).items() <= runs.settings(RECIPE).items()
    assert scaled_schedule(50)["training.milestones"] == [20, 30, 40, 45]
    assert scaled_schedule(50)["avuc.refit_epochs"] == 1.5
    assert runs.settings(RECIPE, set=scaled_schedule(1))["training.epochs"] == 1
