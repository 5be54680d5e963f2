import pytest
import torch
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
