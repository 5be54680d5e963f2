"""A new task is a new likelihood."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from bayes_avu import AvUCElbo, BayesianClassifier, predict, save
from bayes_avu.inference.likelihood import Likelihood
from bayes_avu.inference.network import BayesianNetwork


class Regression(Likelihood):
    def __init__(self):
        super().__init__()
        self.log_noise = nn.Parameter(torch.zeros(()))

    def distribution(self, outputs):
        return dist.Normal(outputs, self.log_noise.exp())

    def targets(self, y, shape):
        return y.nan_to_num(), y.isfinite()


class SeveralLabels(Likelihood):
    def read(self, outputs):
        return torch.stack([torch.zeros_like(outputs), outputs], -1)

    def distribution(self, outputs):
        return dist.Categorical(logits=outputs)

    def targets(self, y, shape):
        return y.long(), None


def train(bnn, x, y, elbo, steps):
    optimizer = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.02 ** (1 / steps), "clip_norm": 1e9})
    svi = pyro.infer.SVI(bnn.model, bnn.guide, optimizer, elbo)
    for _ in range(steps):
        svi.step(x, y)


def test_a_normal_likelihood_finds_least_squares_and_learns_its_noise():
    x = torch.randn(200, 3)
    y = x @ torch.randn(3, 2) + 0.5 * torch.randn(200, 2)
    solution = torch.linalg.lstsq(x[:150], y[:150]).solution
    noise = (x[:150] @ solution - y[:150]).std()
    y[150:] = torch.nan
    net = nn.Linear(3, 2, bias=False)
    bnn = BayesianNetwork(net, dataset_size=200, kl_weight=1, likelihood=Regression())
    train(bnn, x, y, AvUCElbo(beta=0), 200)
    torch.testing.assert_close(bnn.means()["weight"], solution.T, atol=0.04, rtol=0)
    assert bnn.likelihood.log_noise.exp().item() == pytest.approx(noise.item(), rel=0.1)


def test_a_likelihood_of_classes_gets_the_avuc_term_and_predict(tmp_path):
    x = torch.randn(100, 3)
    y = x + 0.3 * torch.randn(100, 3) > 0
    bnn = BayesianClassifier(nn.Linear(3, 3), dataset_size=100, likelihood=SeveralLabels())
    elbo = AvUCElbo(threshold=0.3, num_particles=2, vectorize_particles=True)
    train(bnn, x, y, elbo, 40)
    assert elbo.terms.avuc > 0
    assert (predict(bnn, (x, y), num_samples=4).predicted == y.flatten()).float().mean() > 0.85
    with pytest.raises(ValueError, match="likelihood of your own"):
        save(tmp_path / "m", bnn)
