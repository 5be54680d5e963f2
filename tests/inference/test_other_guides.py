"""Any guide, and NUTS, on a classifier's model."""

import copy
import pickle
from functools import partial

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from pyro.infer.mcmc.util import initialize_model
from support import bayesian_convnet, convnet, images
from torch import nn
from torch.nn.functional import cross_entropy

from bayes_avu import AvUCElbo, BayesianClassifier, Calibration, load, predict, save, to_arviz
from bayes_avu.errors import PosteriorWarning
from bayes_avu.prediction import latents

X, Y = torch.linspace(-2, 2, 24).view(12, 2).sin(), torch.arange(12) % 3


def linear(**options):
    return BayesianClassifier(nn.Linear(2, 3), **{"dataset_size": 36, "init_scale": 0.3} | options)


def by_hand(bnn):
    """The classifier's own posterior, as someone would write it."""

    def guide(x, y=None):
        for name, mean in bnn.means().items():
            pyro.sample(name, dist.Normal(mean, bnn.scales()[name]).to_event())

    return guide


def value_and_gradients(elbo, bnn, guide, wrap=lambda f: f):
    torch.manual_seed(1)
    loss = elbo.differentiable_loss(wrap(bnn.model), wrap(guide), X, Y)
    return [loss, *torch.autograd.grad(loss, list(bnn.parameters()))]


@pytest.mark.parametrize("kl_weight", [0.1, 1, 3])
@pytest.mark.parametrize("make", [Trace_ELBO, partial(AvUCElbo, 2, 0.9, analytic_kl=False)])
def test_every_guide_has_one_target(kl_weight, make):
    bnn = linear(kl_weight=kl_weight)
    expected = value_and_gradients(make(), bnn, bnn.guide)
    found = value_and_gradients(make(), bnn, by_hand(bnn))
    torch.testing.assert_close([kl_weight * t for t in found], expected, atol=1e-4, rtol=1e-4)
    weighted, tenth = poutine.scale(by_hand(bnn), kl_weight), partial(poutine.scale, scale=0.1)
    found = value_and_gradients(make(), bnn, weighted, tenth)
    torch.testing.assert_close([10 * t for t in found], expected, atol=1e-4, rtol=1e-4)


def test_nuts_sees_the_prior_times_the_tempered_likelihood():
    bnn = linear(kl_weight=0.25, prior=dist.Laplace(0.0, 2.0))
    start, potential, *_ = initialize_model(bnn.model, (X, Y))
    log_prior = sum(dist.Laplace(0.0, 2.0).log_prob(w).sum() for w in start.values())
    nll = 36 * cross_entropy(X @ start["weight"].T + start["bias"], Y)
    torch.testing.assert_close(potential(start), nll / 0.25 - log_prior)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_targets_that_cannot_be_sampled_are_named():
    options = {"jit_compile": True, "skip_jit_warnings": True}
    start, potential, *_ = initialize_model(linear().model, (X, Y), **options)
    with pytest.raises(ValueError, match="jit_compile"):
        potential(start)
    bnn = linear(kl_weight=0)
    with pytest.raises(ValueError, match="kl_weight=0"):
        initialize_model(bnn.model, (X, Y))
    Trace_ELBO().loss_and_grads(bnn.model, autoguide.AutoDelta(bnn.model), X, Y)
    bnn = BayesianClassifier(nn.Sequential(nn.Dropout(), nn.Linear(2, 3)), dataset_size=12)
    with pytest.warns(UserWarning, match="dropout"):
        initialize_model(bnn.model, (X, Y))


def as_network(weights, reference):
    net = convnet()
    net.load_state_dict(weights, strict=False)
    for layer in (net[1], net[4]):
        layer.momentum = None
    net(reference)
    return net.eval()


@pytest.mark.parametrize(
    "name",
    [
        "AutoNormal",
        "AutoLowRankMultivariateNormal",
        "AutoMultivariateNormal",
        "AutoDelta",
        "AutoNormalMessenger",
    ],
)
def test_a_guide_predicts_with_each_draws_statistics_and_is_saved_as_draws(name, tmp_path):
    bnn, x = bayesian_convnet(prior_scale=dist.HalfNormal(1.0)), images()
    guide = getattr(autoguide, name)(bnn.model, init_loc_fn=bnn.init_to_means)
    before = bnn.net[0].weight.clone()
    SVI(bnn.model, guide, pyro.optim.Adam({}), AvUCElbo(2, 0.5)).step(x, Y)
    assert torch.equal(bnn.net[0].weight, before)
    prediction = predict(bnn, (x, Y), guide=guide, num_samples=3)
    data = to_arviz(prediction, bnn=bnn, select="*", prior_predictive=False)
    assert (data.attrs["beta"], data.attrs["kl_weight"]) == (2, 0.1)
    last = {n: torch.tensor(data.posterior[n].values[0, 2]) for n in bnn.bayesian_names}
    expected = as_network(dict(bnn.net.named_parameters()) | last, bnn.reference.inputs)(x)
    torch.testing.assert_close(prediction.logits[2], expected, atol=1e-4, rtol=1e-4)

    save(tmp_path / "m", bnn, guide=guide, num_samples=3, include_reference=False)
    loaded = load(tmp_path / "m", net=convnet())
    torch.testing.assert_close(predict(loaded, x).logits, prediction.logits)
    again = to_arviz(bnn=loaded, select="*")
    for site in bnn.latent_shapes():
        assert (again.posterior[site].values == data.posterior[site].values).all()
    with pytest.warns(PosteriorWarning, match="another guide"):
        predict(bnn, x, num_samples=1)


def test_draws_too_large_to_keep_are_made_again(monkeypatch):
    bnn = linear()
    expected = predict(bnn, X, guide=by_hand(bnn), num_samples=4)
    monkeypatch.setattr("bayes_avu.prediction.latents.RECORDED_BYTES", 4 * 3 * 4)
    found = predict(bnn.model, X, guide=by_hand(bnn), num_samples=4)
    assert torch.equal(found.logits, expected.logits)
    with pytest.warns(UserWarning, match="weight were too large"):
        assert list(to_arviz(found, bnn=bnn).posterior.data_vars) == ["bias"]


@pytest.mark.filterwarnings("ignore:num_chains")
def test_chains_and_their_statistics_reach_arviz_and_the_model_file(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.multiprocessing.cpu_count", lambda: 1)
    bnn = linear(kl_weight=1, dataset_size=12)
    kernel = NUTS(bnn.model, max_tree_depth=2, init_strategy=bnn.init_to_means)
    mcmc = MCMC(kernel, 6, 4, num_chains=2, disable_progbar=True)
    with pytest.raises(ValueError, match="no samples yet"):
        predict(bnn, X, samples=mcmc)
    mcmc.run(X, Y)
    latents.chain_diagnostics(mcmc)[1]["divergences"] = [4]
    flat = mcmc.get_samples()
    expected = X @ flat["weight"].mT + flat["bias"][:, None]
    save(tmp_path / "m", bnn, samples=mcmc)
    loaded = load(tmp_path / "m", net=nn.Linear(2, 3))
    torch.testing.assert_close(loaded.means()["bias"], flat["bias"].mean(0))
    for model, samples, chains in (
        (bnn, flat, 1),
        (bnn, mcmc.get_samples(group_by_chain=True), 2),
        (bnn, mcmc, 2),
        (loaded, None, 2),
    ):
        prediction = predict(model, (X, Y), samples=samples)
        torch.testing.assert_close(prediction.logits, expected)
        data = to_arviz(prediction, bnn=model, prior_predictive=False)
        assert data.log_likelihood["label"].shape == (chains, 12 // chains, 12)
    assert data.sample_stats["diverging"].values[1].tolist() == [0, 0, 0, 0, 1, 0]
    assert data.attrs["beta"] == 0
    assert az.rhat(data)["bias"].shape == (3,)
    torch.testing.assert_close(predict(loaded, X, num_samples=4).logits, expected[::3])
    with pytest.warns(UserWarning, match="only 12 samples"):
        assert predict(loaded, X, num_samples=20).num_draws == 12


def test_a_chain_that_stays_put_still_gets_each_draws_statistics():
    net = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3), nn.BatchNorm1d(3))
    bnn = BayesianClassifier(net, dataset_size=12, select="1")
    bnn.set_reference(X)
    samples = {n: torch.randn(2, *m.shape)[[0, 0, 1]] for n, m in bnn.means().items()}
    fast, plain = (predict(bnn, X, samples=samples, fast=f).logits for f in (True, False))
    torch.testing.assert_close(fast, plain)


def test_stored_draws_keep_no_calibration_and_refuse_to_train(tmp_path):
    bnn = linear()
    bnn.calibration, bnn.class_names = Calibration(2.0, 0.5), ["a", "b", "c"]
    held = bnn.with_draws(guide=by_hand(bnn), num_samples=5)
    assert (held.calibration, held.class_names) == (None, bnn.class_names)
    one = held(X)
    assert any(one.allclose(draw, atol=1e-6) for draw in predict(held, X, seed=3).logits)
    with pytest.raises(ValueError, match="samples = None"):
        held.guide(X)
    with pytest.warns(UserWarning, match="pass it as calibration="):
        save(tmp_path / "m", bnn, guide=by_hand(bnn))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": {"weight": torch.zeros(4, 3, 2)}}, "lack the site 'bias'"),
        ({"samples": {"weight": torch.zeros(4, 3, 2), "bias": torch.zeros(5, 3)}}, r"\(5, 3\)"),
        ({"samples": {"weight": torch.zeros(3, 2), "bias": torch.zeros(3)}}, r"\[draw\]"),
        ({"samples": [1]}, "got a list"),
        ({"guide": lambda x, y=None: None}, "must sample the site 'weight'"),
        ({"guide": print, "samples": {}}, "not both"),
    ],
)
def test_draws_that_do_not_fit_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        predict(linear(), X, **options)


def test_a_stock_elbo_moves_the_running_statistics_only_when_it_trains():
    bnn, x = BayesianClassifier(convnet(), dataset_size=12), images()
    twin, before = copy.deepcopy(bnn), copy.deepcopy(bnn.state_dict())
    Trace_ELBO().loss(bnn.model, bnn.guide, x, Y)
    autoguide.AutoNormal(bnn.model)(x, Y)
    torch.testing.assert_close(bnn.state_dict(), before, atol=0, rtol=0)
    for elbo, one in ((Trace_ELBO(), bnn), (AvUCElbo(0), twin)):
        torch.manual_seed(0)
        elbo.differentiable_loss(one.model, one.guide, x, Y).backward()
    assert bnn.net[1].num_batches_tracked == 1
    torch.testing.assert_close(bnn.state_dict(), twin.state_dict())
    with poutine.block():  # These are a Jit ELBO's handlers too.
        SVI(bnn.model, bnn.guide, pyro.optim.Adam({}), Trace_ELBO()).step(x, Y)


def test_a_pickled_prediction_holds_no_inputs():
    prediction = predict(linear(), X, num_samples=2)
    assert torch.equal(prediction[[3, 1]].origin.inputs, X[[3, 1]])
    assert pickle.loads(pickle.dumps(prediction)).origin.inputs is None
