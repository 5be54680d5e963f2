"""A training step on a small two-layer network, where fixed costs count, beside bayesian-torch."""

from collections.abc import Callable

import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from timing import describe_machine, race, stepping
from torch import nn
from torch.nn.functional import cross_entropy

from bayes_avu import AvUCElbo, BayesianClassifier

EXAMPLES = 10_000
x, y = torch.randn(64, 192), torch.randint(10, (64,))


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(192, 512), nn.ReLU(), nn.Linear(512, 10))


def ours(noise: str, beta: float) -> Callable[[], None]:
    bnn = BayesianClassifier(network(), dataset_size=EXAMPLES, noise=noise)
    loss_of = AvUCElbo(beta, threshold=1.0)(bnn.model, bnn.guide)
    return stepping(bnn, lambda: loss_of(x, y) / EXAMPLES, rate=1e-3)


def theirs(kind: str) -> Callable[[], None]:
    net = network()
    prior = {"prior_mu": 0.0, "prior_sigma": 1.0, "moped_enable": False}
    dnn_to_bnn(net, prior | {"posterior_mu_init": 0.0, "posterior_rho_init": -3.0, "type": kind})
    return stepping(net, lambda: cross_entropy(net(x), y) + get_kl_loss(net) / EXAMPLES, rate=1e-3)


if __name__ == "__main__":
    describe_machine()
    for noise, kind in (("shared", "Reparameterization"), ("flipout", "Flipout")):
        contenders = {
            "bayesian-torch, no AvUC": theirs(kind),
            "bayes-avu, β = 0": ours(noise, 0),
            "bayes-avu, with AvUC": ours(noise, 1),
        }
        race(kind, contenders, rounds=200, warm_up=10)
