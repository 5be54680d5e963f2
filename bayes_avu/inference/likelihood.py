"""A classifier's likelihood: from each particle's weights to the site of the labels."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from bayes_avu.core import checks
from bayes_avu.core.conversion import IGNORED, as_labels, fitted_to
from bayes_avu.networks.replay import sharing_backbones
from bayes_avu.prediction.label_site import DATA_SHARE

LABEL_SITE = "obs"


def logits_of_particles(
    run: Callable[[Mapping[str, Tensor]], Tensor],
    weights: Mapping[str, Tensor],
    particles: torch.Size,
) -> tuple[Tensor, torch.Size]:
    """The logits from `[*particles, ...]` weights, and their shape for one particle."""
    if not particles:
        logits = run(weights)
        return logits, logits.shape
    # One at a time: BatchNorm cannot update its buffers under vmap.
    flat = {name: w.flatten(0, len(particles) - 1) for name, w in weights.items()}
    with sharing_backbones():
        each = [run({name: w[p] for name, w in flat.items()}) for p in range(particles.numel())]
    # A trailing 1 is the place that plates keep free for the examples.
    logits = torch.stack(each).reshape(particles + each[0].shape).squeeze(len(particles) - 1)
    return logits, each[0].shape


def observe(logits: Tensor, shape: torch.Size, y: Any, dataset_size: int, power: float) -> None:
    """The label site of a batch of `[example, ..., class]` `shape`, scaled up to the data set."""
    likelihood, count = dist.Categorical(logits=logits, validate_args=False), shape[0]
    if y is not None:
        y = fitted_to(as_labels(y), shape).to(logits.device)
        counted, readable = y != IGNORED, checks.can_read_freely(y)
        if not (readable and counted.all()):
            likelihood, y = likelihood.mask(counted), y * counted
        if readable:
            checks.check_label_range(y, shape[-1])
    likelihood = likelihood.to_event(len(shape) - 2)
    examples = pyro.plate("data", count, dim=-1, device=logits.device)
    with examples, poutine.scale(scale=power * dataset_size / count):
        pyro.sample(LABEL_SITE, likelihood, obs=y, infer={DATA_SHARE: count / dataset_size})
