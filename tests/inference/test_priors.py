import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.optim import Adam
from scipy import integrate, stats
from support import bayesian_convnet, convnet, images
from torch import nn
from torch.distributions import Normal, kl_divergence

from bayes_avu import AvUCElbo, BayesianClassifier, load, predict, save, to_arviz


def moved(bnn):
    for parameter in bnn.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return bnn


def test_the_new_classifier_starts_at_the_posterior_and_shares_nothing():
    old, x = moved(bayesian_convnet()), images()
    old.class_names = ["a", "b", "c"]
    new = old.posterior_as_prior(dataset_size=7)
    assert (new.dataset_size, new.kl_weight, new.class_names) == (7, old.kl_weight, old.class_names)
    assert new.kl().item() == pytest.approx(0, abs=1e-5)
    before = predict(old, x, num_samples=2).logits
    assert torch.equal(predict(new, x, num_samples=2).logits, before)
    moved(new)
    assert torch.equal(predict(old, x, num_samples=2).logits, before)


def test_the_elbo_and_the_model_file_honour_a_scale_for_each_weight(tmp_path):
    old = moved(bayesian_convnet(kl_weight=1))
    new = moved(old.posterior_as_prior(dataset_size=12))
    expected = sum(
        kl_divergence(
            Normal(new.means()[name], new.scales()[name]),
            Normal(old.means()[name], old.scales()[name]),
        ).sum()
        for name in old.bayesian_names
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(kl, list(new.raw_scales)) for kl in (new.kl(), expected))
    )
    save(tmp_path / "model.safetensors", new)
    for bnn in (new, load(tmp_path / "model.safetensors", net=convnet())):
        elbo = AvUCElbo(0)
        elbo.loss(bnn.model, bnn.guide, images(), torch.zeros(12).long())
        assert elbo.terms.kl == pytest.approx(expected.item(), rel=1e-5)


def test_two_updates_give_the_conjugate_posterior_of_all_the_data():
    """A Normal mean with unit noise: the precision is 1 + n, and the mean is Σy / (1 + n)."""
    first, second = torch.randn(5) + 2, torch.randn(10) - 1
    bnn = BayesianClassifier(nn.Linear(1, 1, bias=False), dataset_size=5, prior_scale=1)
    for data in (first, second):
        optimizer = torch.optim.LBFGS(bnn.parameters(), max_iter=100, line_search_fn="strong_wolfe")

        def negative_elbo(bnn=bnn, data=data):
            bnn.zero_grad()
            squares = (data - bnn.means()["weight"]) ** 2 + bnn.scales()["weight"] ** 2
            (loss := squares.sum() / 2 + bnn.kl()).backward()
            return loss

        optimizer.step(negative_elbo)
        bnn = bnn.posterior_as_prior(dataset_size=10)
    total = (first.sum() + second.sum()).item()
    assert bnn.means()["weight"].item() == pytest.approx(total / 16, abs=2e-3)
    assert bnn.scales()["weight"].item() == pytest.approx(0.25, abs=2e-3)


def test_arviz_draws_the_prior_from_the_old_posterior():
    old = BayesianClassifier(nn.Linear(2, 3), dataset_size=1, moped_delta=0.5)
    new = moved(old.posterior_as_prior(dataset_size=1))
    exported = to_arviz(predict(new, torch.zeros(1, 2), num_samples=400), bnn=new)
    draws = torch.tensor(exported["prior"]["weight"].values[0])
    standard = (draws - old.means()["weight"]) / old.scales()["weight"]
    assert standard.mean(0).abs().max() < 0.2
    assert (standard.std(0) - 1).abs().max() < 0.15


def test_moped_can_set_the_scale_of_some_tensors_only():
    net = convnet()
    bnn = BayesianClassifier(net, dataset_size=1, moped_delta=0.5, moped_select="6", init_scale=0.2)
    torch.testing.assert_close(bnn.scales()["6.weight"], 0.5 * net[6].weight.abs())
    torch.testing.assert_close(bnn.scales()["0.weight"], torch.full_like(net[0].weight, 0.2))
    assert torch.equal(bnn.priors()["0.weight"].mean, net[0].weight)
    with pytest.raises(ValueError, match="give moped_delta"):
        BayesianClassifier(net, dataset_size=1, moped_select="6")


PRIORS = [
    (dist.StudentT(4, 0, 0.5), stats.t(4, 0, 0.5).logpdf),
    (torch.distributions.Laplace(0.1, 2), stats.laplace(0.1, 2).logpdf),
    (dist.Normal(torch.ones(3, 2), 2).to_event(2), stats.norm(1, 2).logpdf),
    (dist.MultivariateNormal(torch.zeros(2), 4 * torch.eye(2)), stats.norm(0, 2).logpdf),
    (
        dist.TransformedDistribution(dist.Cauchy(0.0, 1.0), dist.transforms.AffineTransform(1, 3)),
        stats.cauchy(1, 3).logpdf,
    ),
    (
        dist.MixtureSameFamily(
            dist.Categorical(torch.tensor([0.25, 0.75])), dist.Normal(0, torch.tensor([1.0, 0.1]))
        ),
        lambda w: np.log(0.25 * stats.norm(0, 1).pdf(w) + 0.75 * stats.norm(0, 0.1).pdf(w)),
    ),
    (dist.Uniform(-2.0, 2.0), stats.uniform(-2, 4).logpdf),
]


@pytest.mark.parametrize(("prior", "density"), PRIORS)
def test_any_prior_is_the_models_and_survives_moving_and_saving(prior, density, tmp_path):
    net, weight = nn.Linear(2, 3, bias=False), torch.rand(3, 2).double()
    bnn = BayesianClassifier(net, dataset_size=4, prior=prior).double()
    save(tmp_path / "m", bnn)
    x, y = torch.randn(4, 2).double(), torch.zeros(4).long()
    for one in (bnn, load(tmp_path / "m", net=net)):
        site = poutine.trace(one.model).get_trace(x).nodes["weight"]
        assert site["value"].dtype == torch.float64
        assert site["fn"].log_prob(weight).item() == pytest.approx(density(weight).sum(), rel=1e-5)
    assert AvUCElbo().differentiable_loss(bnn.model, AutoNormal(bnn.model), x, y).isfinite()


def test_the_narrowest_pattern_wins_and_the_rest_stay_normal():
    prior = {"6.bias": dist.Cauchy(0, 1), "*.bias": dist.Laplace(0, 1), "3": dist.Normal(1, 3)}
    bnn = bayesian_convnet(prior=prior, prior_scale=2, moped_delta=0.1)
    priors, start = bnn.priors(), bnn.means()
    assert priors["6.bias"].log_prob(start["6.bias"]).item() == pytest.approx(-3 * np.log(np.pi))
    assert priors["0.bias"].log_prob(start["0.bias"]).item() == pytest.approx(-4 * np.log(2))
    torch.testing.assert_close(priors["3.weight"].mean, start["3.weight"] + 1)
    assert priors["0.weight"].stddev.unique().tolist() == [2]


@pytest.mark.parametrize(
    ("prior", "density"), [(None, stats.norm.logpdf), (dist.Laplace(0, 1), stats.laplace.logpdf)]
)
def test_the_kl_of_a_hierarchical_prior_matches_quadrature(prior, density):
    net = nn.Linear(1, 2, bias=False)
    nn.init.constant_(net.weight, 0.5)
    options = {"prior": prior, "prior_scale": dist.LogNormal(0.0, 2.0), "init_scale": 0.3}
    bnn = BayesianClassifier(net, dataset_size=2, kl_weight=0.5, **options)
    w, log_s = np.linspace(-2, 3, 501), np.log(0.5) + np.linspace(-0.6, 0.6, 121)[:, None]
    q_w, q_s = stats.norm(0.5, 0.3), stats.norm(np.log(0.5), 0.1)
    ratio = 2 * (q_w.logpdf(w) - density(w / np.exp(log_s)) + log_s)
    ratio += q_s.logpdf(log_s) - stats.norm(0, 2).logpdf(log_s)
    expected = integrate.trapezoid(
        integrate.trapezoid(q_w.pdf(w) * q_s.pdf(log_s) * ratio, w), dx=0.01
    )
    elbo = AvUCElbo(0, num_particles=300, vectorize_particles=True, max_plate_nesting=1)
    elbo.loss(bnn.model, bnn.guide, torch.ones(2, 1), torch.arange(2))
    assert elbo.terms.kl == pytest.approx(0.5 * expected, abs=0.12)
    assert np.mean([bnn.kl().item() for _ in range(150)]) == pytest.approx(expected, abs=0.3)


def test_a_hierarchical_prior_trains_is_saved_and_shows_in_arviz(tmp_path):
    scale = {"weight": dist.LogNormal(torch.zeros(3, 1), 0.5)}
    bnn = BayesianClassifier(nn.Linear(20, 3), dataset_size=6, prior_scale=scale)
    before, x = bnn.given_priors.posteriors[0].clone(), torch.randn(6, 20)
    SVI(bnn.model, bnn.guide, Adam({}), Trace_ELBO()).step(x, torch.arange(6) % 3)
    assert (bnn.given_priors.posteriors[0] != before).all()
    save(tmp_path / "m", bnn)
    loaded = load(tmp_path / "m", net=nn.Linear(20, 3))
    torch.testing.assert_close(loaded.state_dict(), bnn.state_dict(), atol=0, rtol=0)
    data = to_arviz(bnn=loaded, num_samples=100)
    scales, weights = (data.prior[name].values for name in ("weight_prior_scale", "weight"))
    assert np.log(scales).std() == pytest.approx(0.5, abs=0.07)
    assert (weights / scales).std() == pytest.approx(1, abs=0.04)
    found = np.log(data.posterior["weight_prior_scale"].values[0]).mean(0)
    np.testing.assert_allclose(found, before[0].detach().numpy(), atol=0.05)


class Wider(dist.Laplace):
    def log_prob(self, value):
        return super().log_prob(value / 2) - np.log(2)


def test_a_prior_of_ones_own_never_turns_into_another(tmp_path):
    net = nn.Linear(50, 4)
    save(tmp_path / "m", BayesianClassifier(net, dataset_size=1, prior=Wider(0.0, 1.0)))
    with pytest.raises(ValueError, match="prior=that_prior"):
        load(tmp_path / "m", net=net)
    loaded = load(tmp_path / "m", net=net, prior=Wider(0.0, 1.0))
    assert isinstance(loaded.priors()["bias"].base_dist, Wider)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": dist.Laplace}, "continuous distribution"),
        ({"prior": dist.Poisson(1.0)}, "continuous distribution"),
        ({"prior": {"fc": dist.Laplace(0, 1)}}, "'fc' matches no"),
        ({"prior": dist.Laplace(torch.zeros(7), 1)}, r"\(7,\) does not fit 0.weight"),
        ({"prior": dist.Laplace(0, 1), "prior_scale": 2}, "would do nothing"),
        ({"prior_scale": dist.Normal(0, 1)}, "scale is positive"),
        ({"prior": dist.Uniform(-1, 1), "moped_delta": 0.1}, "cannot shift"),
        ({"prior": dist.Uniform(-1, 1)}, "AutoNormal"),
    ],
)
def test_bad_priors_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bayesian_convnet(**options).guide(images())
