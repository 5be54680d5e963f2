"""Likelihoods: what a network's outputs say about the targets. A new task is a new likelihood."""

from abc import ABC, abstractmethod
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from bayes_avu.core import checks
from bayes_avu.core.checks import IGNORED, as_labels, fitted_to


class Likelihood(nn.Module, ABC):
    """p(y | the network's outputs). Any parameters of its own are trained as point estimates."""

    def read(self, outputs: Tensor) -> Tensor:
        """The network's `[example, ...]` outputs, as `distribution` and `predict` get them.

        This is the place to move an axis, or to add a learned parameter.
        """
        return outputs

    @abstractmethod
    def distribution(self, outputs: Tensor) -> dist.TorchDistribution:
        """Over each single target. The outputs may have axes of particles before the examples'."""

    @abstractmethod
    def targets(self, y: Any, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        """The user's `y`, checked against outputs of this `[example, ...]` shape.

        Returns:
            Values in the distribution's support, and which of them count, or `None` if all do.
        """

    def forward(self, outputs: Tensor, shape: torch.Size, y: Any) -> tuple[Any, Tensor | None]:
        """The distribution of each example's targets together, and the values to observe."""
        distribution = self.distribution(outputs)
        if y is not None:
            y, counted = self.targets(y, shape)
            y = y.to(outputs.device)
            if counted is not None:
                distribution = distribution.mask(counted.to(outputs.device))
        outer_axes = outputs.ndim - len(shape) + 1  # Those of the particles, and the examples'.
        return distribution.to_event(len(distribution.batch_shape) - outer_axes), y


class CategoricalLikelihood(Likelihood):
    """`[example, ..., class]` logits, and class indices. A label of −100 counts for nothing."""

    def read(self, outputs: Tensor) -> Tensor:
        checks.check_logit_shape(outputs)
        return outputs

    def distribution(self, outputs: Tensor) -> dist.TorchDistribution:
        return dist.Categorical(logits=outputs, validate_args=False)

    def targets(self, y: Any, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        labels = fitted_to(as_labels(y), shape)
        counted = labels != IGNORED
        labels = labels * counted
        if not checks.can_read_freely(labels):
            return labels, counted
        checks.check_label_range(labels, shape[-1])
        return labels, None if counted.all() else counted
