"""The last layer as a Pyro model of its own, trained by SVI on features computed beforehand."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import seeded_globally
from bayes_avu.core.sampling import Sampling
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.models.builders import head_of
from bayes_avu.models.layers import StandardisedLinear
from bayes_avu.prediction.draws import draws_of
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.training.objectives import new_objective
from bayes_avu.workflow.training.passes import head_name

_CPU = torch.device("cpu")
_HISTORY_ROWS = 20


def _raw_scales(bnn: BayesianClassifier, prefix: str) -> dict[str, Tensor]:
    pairs = zip(bnn.bayesian_names, bnn.raw_scales, strict=True)
    return {name.removeprefix(prefix): raw for name, raw in pairs if name.startswith(prefix)}


@torch.no_grad()
def head_alone(bnn: BayesianClassifier) -> BayesianClassifier:
    """A copy of the head's posterior, on the CPU, with a prior that is centred on 0."""
    scales = _raw_scales(bnn, f"{head_name(bnn.net)}.")
    if "weight" not in scales:
        raise ValueError("this model's last layer is not Bayesian; see its posterior.select")
    settings: dict = {n: getattr(bnn, n) for n in ("dataset_size", "prior_scale", "kl_weight")}
    layer = head_of(bnn.net)
    plain = nn.utils.skip_init(nn.Linear, layer.in_features, layer.out_features)
    plain.load_state_dict(dict(layer.named_parameters()))
    head = BayesianClassifier(plain, select=list(scales), **settings)
    for name, raw in _raw_scales(head, "").items():
        raw.copy_(scales[name])
    return head


@torch.no_grad()
def put_head(bnn: BayesianClassifier, head: BayesianClassifier) -> None:
    head_of(bnn.net).load_state_dict(head.net.state_dict(), strict=False)
    for name, raw in _raw_scales(bnn, f"{head_name(bnn.net)}.").items():
        raw.copy_(_raw_scales(head, "")[name])


def head_inputs(bnn: BayesianClassifier, features: Tensor) -> Tensor:
    """What `head_alone` takes, from the backbone's `[..., feature]`."""
    if not isinstance(layer := head_of(bnn.net), StandardisedLinear):
        return features
    return layer.standardise(features.to(layer.centre.device)).cpu()


@dataclass(frozen=True)
class HeadTraining:
    """Adam on the recipe's ELBO, with a rate that falls to 0 along a cosine.

    Attributes:
        recipe: Its method, AvUC term, particles, seed, epochs and batch size.
        rates: The first learning rates of the means and of the scales.
    """

    recipe: ResolvedRecipe
    rates: tuple[float, float]

    def fit(self, head: BayesianClassifier, features: Tensor, labels: Tensor) -> list[dict]:
        """Train in place on `[draw, example, feature]`, one draw a step. Returns its history."""
        epochs, head.dataset_size = self.recipe.training.epochs, len(labels)
        per_epoch = math.ceil(len(labels) / self.recipe.training.batch_size)
        objective = new_objective(head, 0, self.recipe, per_epoch)
        groups = [{"params": part.parameters()} for part in (head.net, head.raw_scales)]
        optimizer = torch.optim.Adam(groups, fused=True)
        history, terms, clock = list[dict[str, Any]](), [], time.monotonic()
        with seeded_globally(_CPU, self.recipe.seed, "head"), torch.enable_grad():
            for epoch in range(epochs):
                for step, batch in enumerate(torch.randperm(len(labels)).tensor_split(per_epoch)):
                    done = epoch * per_epoch + step
                    factor = (1 + math.cos(math.pi * done / (epochs * per_epoch))) / 2
                    for group, rate in zip(optimizer.param_groups, self.rates, strict=True):
                        group["lr"] = rate * factor
                    optimizer.zero_grad()
                    loss, _ = objective.loss(features[done % len(features), batch], labels[batch])
                    loss.backward()
                    optimizer.step()
                    terms.append(objective.terms)
                if (epochs - epoch - 1) % math.ceil(epochs / _HISTORY_ROWS) == 0:
                    means = torch.stack(terms).mean(0).tolist()
                    row = {"member": 0, "epoch": epoch + 1}
                    row |= dict(zip(("nll", "kl", "avuc"), means, strict=True))
                    extra = {
                        "threshold": objective.threshold,
                        "learning_rate": self.rates[0] * factor,
                    }
                    history.append(row | extra | {"seconds": round(time.monotonic() - clock, 2)})
                    terms, clock = [], time.monotonic()
        return history


def head_logits(head: BayesianClassifier, features: Tensor, sampling: Sampling) -> Tensor:
    """`[draw, example, class]` from `[1 or draw, example, feature]`."""
    sampler = draws_of(head, **vars(sampling.but(batchnorm="shared")))
    if len(features) == 1:
        return sampler.logits(features[0], range(sampler.num_draws))
    return torch.cat([sampler.logits(own, range(d, d + 1)) for d, own in enumerate(features)])
