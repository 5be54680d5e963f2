"""ResNet-20 in the other libraries, each used as its documentation recommends."""

from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from bayesian_torch.models.deterministic.resnet import resnet20 as their_resnet20
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn
from torch.func import functional_call

DATASET_SIZE = 45_000


def bayesian_torch_resnet20() -> nn.Module:
    """Converted by `dnn_to_bnn`, whose layers compute no KL during prediction."""
    net = their_resnet20()
    prior = {"prior_mu": 0.0, "prior_sigma": 1.0}
    start = {"posterior_mu_init": 0.0, "posterior_rho_init": -3.0}
    dnn_to_bnn(net, prior | start | {"type": "Reparameterization", "moped_enable": False})
    return net


@torch.no_grad()
def mean_of_draws(forward: Callable[[Tensor], Tensor], x: Tensor, draws: int, batch: int) -> Tensor:
    return torch.cat(
        [
            torch.stack([forward(part).softmax(-1) for _ in range(draws)]).mean(0)
            for part in x.split(batch)
        ]
    )


class PlainPyro:
    """Normal priors on the convolutions and the last layer, with an `AutoNormal` guide."""

    def __init__(self, device: torch.device) -> None:
        self.net = their_resnet20().to(device)
        self.weights = {name: w for name, w in self.net.named_parameters() if "bn" not in name}
        self.guide = AutoNormal(self.model, init_scale=0.01)

    def model(self, x: Tensor, y: Tensor) -> None:
        pyro.module("net", self.net)
        weights = {
            name: pyro.sample(
                name.replace(".", "_"), dist.Normal(torch.zeros_like(w), 1).to_event()
            )
            for name, w in self.weights.items()
        }
        logits = functional_call(self.net, weights, (x,))
        with pyro.plate("data", DATASET_SIZE, subsample=x):
            pyro.sample("obs", dist.Categorical(logits=logits), obs=y)

    def draw_logits(self, x: Tensor) -> Tensor:
        drawn = self.guide()
        weights = {name: drawn[name.replace(".", "_")] for name in self.weights}
        return functional_call(self.net.eval(), weights, (x,))
