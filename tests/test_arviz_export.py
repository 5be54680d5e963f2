import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from support import bayesian_convnet, images
from torch import nn

from bayes_avu import (
    AvUCElbo,
    BayesianClassifier,
    Calibration,
    Prediction,
    metrics,
    predict,
    to_arviz,
)

NAMES = ["cat", "dög", "=1"]


@pytest.fixture
def linear():
    bnn = BayesianClassifier(nn.Linear(2, 3), dataset_size=1, init_scale=0.5, prior_scale=3)
    x = torch.randn(7, 2)
    prediction = predict(bnn, (x, torch.arange(7) % 3), num_samples=200, seed=4)
    return x, prediction, to_arviz(prediction, bnn=bnn, class_names=NAMES)


def test_the_posterior_holds_the_very_draws_behind_the_predictions(linear):
    x, prediction, data = linear
    weight, bias = (torch.tensor(data.posterior[name].values[0]) for name in ("weight", "bias"))
    torch.testing.assert_close(x @ weight.mT + bias[:, None], prediction.logits)
    assert data.posterior["weight"].dims == ("chain", "draw", "class", "weight_dim_1")
    assert data.posterior["class"].values.tolist() == NAMES
    assert data.prior["weight"].values.std() == pytest.approx(3, rel=0.1)


def test_the_other_groups_agree_with_the_prediction(linear):
    _, prediction, data = linear
    probs, labels = data.posterior_predictive["probs"], data.posterior_predictive["label"]
    np.testing.assert_allclose(probs.mean(["chain", "draw"]), prediction.probs.numpy(), atol=1e-6)
    np.testing.assert_allclose(
        np.eye(3)[labels.values[0]].mean(0), prediction.probs.numpy(), atol=0.12
    )
    density = np.log(np.exp(data.log_likelihood["label"].values[0]).mean(0)).mean()
    assert -density == pytest.approx(metrics.nll(prediction), rel=1e-5)
    assert data.observed_data["label"].values.tolist() == prediction.labels.tolist()
    assert (
        data.uncertainty["mutual_information"].values.tolist()
        == prediction.mutual_information.tolist()
    )


def test_permuting_the_labels_leaves_the_posterior_predictive_unchanged():
    logits, labels = torch.randn(5, 30, 3), torch.arange(30) % 3
    first, second = (to_arviz(Prediction(logits, y)) for y in (labels, labels.roll(1)))
    xr.testing.assert_equal(*(data.posterior_predictive["label"] for data in (first, second)))


def test_arviz_summarises_plots_and_round_trips_it(linear, tmp_path):
    *_, data = linear
    assert "bias[dög]" in az.summary(data, kind="stats").index
    interval = az.hdi(data)["bias"]
    assert (interval.values[:, 0] < interval.values[:, 1]).all()
    az.plot_forest(data, var_names=["bias"])
    if az.__version__.startswith("0."):
        az.plot_ppc(data, var_names=["label"], num_pp_samples=10)
    else:
        az.plot_ppc_rootogram(data, var_names=["label"])
    assert len(plt.get_fignums()) == 2
    plt.close("all")
    data.to_netcdf(str(tmp_path / "posterior.nc"))
    again = az.from_netcdf(str(tmp_path / "posterior.nc"))
    for group, name in (("posterior", "weight"), ("uncertainty", "entropy"), ("prior", "bias")):
        xr.testing.assert_equal(again[group][name].load(), data[group][name])


def test_weights_are_selectable_and_bounded():
    bnn = bayesian_convnet()
    prediction = Calibration(2.0, 0.5).apply(predict(bnn, images(), num_samples=2))
    assert list(to_arviz(prediction, bnn=bnn).posterior.data_vars) == ["6.weight", "6.bias"]
    whole, thin = (
        to_arviz(prediction, bnn=bnn, select="*", max_weights=n).posterior for n in (999, 40)
    )
    assert sum(values.size for values in thin.data_vars.values()) == 2 * 40
    kept = thin["3.weight_flat_index"].values
    assert np.array_equal(
        thin["3.weight"].values, whole["3.weight"].values.reshape(1, 2, -1)[..., kept]
    )


def test_a_model_that_changed_since_the_prediction_is_refused():
    bnn = bayesian_convnet()
    prediction = predict(bnn, images(), num_samples=2)
    bnn.raw_scales[0].data += 1
    with pytest.raises(ValueError, match="does not come from bnn"):
        to_arviz(prediction, bnn=bnn)


def test_the_prior_predictive_comes_from_the_very_draws_in_prior(linear):
    x, _, data = linear
    weight, bias = (torch.tensor(data.prior[name].values[0]) for name in ("weight", "bias"))
    expected = (x @ weight.mT + bias[:, None]).softmax(-1)
    np.testing.assert_allclose(data.prior_predictive["probs"].values[0], expected, atol=1e-5)


def regression(x, y=None):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.1))
    weight = pyro.sample("weight", dist.Normal(torch.zeros(3, 3), scale).to_event(2))
    with pyro.plate("data", len(x)):
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        pyro.sample("label", dist.Categorical(logits=x @ weight + shift[:, None]), obs=y)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter", "ignore:Found vars in model but")
@pytest.mark.filterwarnings("ignore:The inplace keyword")  # ArviZ 0.23's own use of pandas.
def test_a_model_of_ones_own_exports_its_latents_for_loo_and_compare():
    x = torch.randn(20, 3)
    y, exports = x.argmax(1), {}
    guide = pyro.infer.autoguide.AutoNormal(pyro.poutine.block(regression, hide=["shift"]))
    AvUCElbo(beta=2).loss_and_grads(regression, guide, x, y)
    good = {"weight": 5 * torch.eye(3) + 0.1 * torch.randn(2, 25, 3, 3), "scale": torch.ones(2, 25)}
    for name, source in (("good", {"samples": good}), ("poor", {"guide": guide})):
        batches = [(x[:15], y[:15]), (x[15:], y[15:])]
        prediction = predict(regression, batches, num_samples=50, **source)
        exports[name] = data = to_arviz(
            prediction.with_logits(prediction.logits / 2, temperature=2)
        )
        assert set(data.posterior.data_vars) == set(data.prior.data_vars) == {"scale", "weight"}
        weight = torch.tensor(data.posterior["weight"].values).flatten(0, 1)
        torch.testing.assert_close((x @ weight).log_softmax(-1), prediction.logits)
        assert data.prior["weight"].values.std() == pytest.approx(1, abs=0.15)
        assert data.prior_predictive["label"].shape == (1, 50, 20)
    assert (data.attrs["beta"], data.posterior.attrs["temperature"]) == (2, 2)
    assert exports["good"].posterior.sizes["chain"] == 2
    assert az.compare(exports).index.tolist() == ["good", "poor"]
