"""Likelihoods: what a network's outputs say about the targets. A new task is a new likelihood."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import pad

from bayes_avu.core import checks
from bayes_avu.core.checks import IGNORED
from bayes_avu.core.uncertainty import at_least_float32

_LARGEST_LOG_NOISE = 30


class Likelihood(ABC):
    """p(y | the network's outputs). Its fields are JSON, so that a model file can hold them."""

    @abstractmethod
    def read(self, outputs: Tensor) -> Tensor:
        """From the network's outputs to `[example, ..., parameter]`, for each single target."""

    @abstractmethod
    def distribution(self, parameters: Tensor, y: Tensor | None) -> dist.TorchDistribution:
        """Over each single target. There may be axes of particles before the examples'."""

    @abstractmethod
    def targets(self, y: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
        """The user's `y` as `[example, ...]`, for parameters of this shape; and what counts."""

    def __call__(self, parameters: Tensor, shape: torch.Size, y: Any) -> tuple[Any, Tensor | None]:
        """The distribution of each example's targets together, and the values to observe."""
        if y is None:
            distribution = self.distribution(parameters, None)
        else:
            y, counted = (part.to(parameters.device) for part in self.targets(y, shape))
            distribution = self.distribution(parameters, y)
            if not (checks.can_read_freely(y) and counted.all()):
                distribution = distribution.mask(counted)
                y = y.where(counted, 0)
        return distribution.to_event(len(shape) - 2), y


class _WeightedCategorical(dist.Categorical):
    weights: Tensor

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> Self:
        expanded = super().expand(batch_shape, _instance)
        expanded.weights = self.weights
        return expanded

    def log_prob(self, value: Tensor) -> Tensor:
        return self.weights * super().log_prob(value)


@dataclass(frozen=True)
class CategoricalLikelihood(Likelihood):
    """Classes: one for each example, pixel or token, or a yes or no for each label.

    `BayesianClassifier` documents the fields.
    """

    class_axis: int = -1
    ignore_index: int = IGNORED
    multi_label: bool = False
    class_weight: list | None = None

    def read(self, outputs: Tensor) -> Tensor:
        if self.multi_label or outputs.ndim == 1:
            logits = outputs[..., None]
        elif 0 < abs(self.class_axis) < outputs.ndim:
            logits = outputs.movedim(self.class_axis, -1)
        else:
            raise ValueError(
                f"class_axis={self.class_axis} is no class axis of outputs of shape "
                f"{tuple(outputs.shape)}"
            )
        # One logit z for two classes is the pair [0, z].
        return pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits

    def distribution(self, parameters: Tensor, y: Tensor | None) -> dist.TorchDistribution:
        if self.class_weight is None or y is None:
            return dist.Categorical(logits=parameters, validate_args=False)
        by_class = parameters.new_tensor(self.class_weight)
        if by_class.shape != parameters.shape[-by_class.ndim :]:
            raise ValueError(
                f"class_weight needs one weight for each of {parameters.shape[-1]} classes, or "
                f"with multi_label a pair for each label; it has the shape {tuple(by_class.shape)}"
            )
        counted = y != IGNORED
        weights = by_class.expand(*y.shape, -1).gather(-1, (y * counted)[..., None])[..., 0]
        weighted = _WeightedCategorical(logits=parameters, validate_args=False)
        # Their mean is 1, so that the data as a whole weighs as much against the KL as before.
        weighted.weights = weights * counted.sum() / (weights * counted).sum().clamp_min(1e-12)
        return weighted

    def targets(self, y: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
        labels = checks.as_targets(y)
        if self.multi_label and labels.is_floating_point():
            labels = labels.nan_to_num(self.ignore_index)
        labels = checks.fitted_to(checks.as_labels(labels), shape)
        counted = (labels != self.ignore_index) & (labels != IGNORED)
        if checks.can_read_freely(labels):
            checks.check_label_range(labels * counted, shape[-1])
        return labels.where(counted, IGNORED), counted


@dataclass(frozen=True)
class NormalLikelihood(Likelihood):
    """Numbers with Normal noise. The network gives the means, and then the noises' logarithms."""

    heteroscedastic: bool = False

    def read(self, outputs: Tensor) -> Tensor:
        if outputs.ndim < 2 or outputs.shape[1] % 2:
            raise ValueError(
                "with heteroscedastic=True the network must return [example, 2 × target]: the "
                f"means, and then the noises' logarithms. It returned {tuple(outputs.shape)}"
            )
        mean, log_noise = outputs.chunk(2, 1)
        noise = log_noise.clamp(-_LARGEST_LOG_NOISE, _LARGEST_LOG_NOISE).exp()
        return torch.stack([mean, noise], -1).squeeze(1)

    def distribution(self, parameters: Tensor, y: Tensor | None) -> dist.TorchDistribution:
        return dist.Normal(*parameters.unbind(-1), validate_args=False)

    def targets(self, y: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
        targets = at_least_float32(checks.as_inputs(y))
        if targets.squeeze().shape != tuple(size for size in shape[:-1] if size != 1):
            raise ValueError(
                f"targets of shape {tuple(targets.shape)} do not fit the network's means, of shape "
                f"{tuple(shape[:-1])}. If it gives the noise too, pass heteroscedastic=True"
            )
        targets = targets.reshape(shape[:-1])
        return targets, ~targets.isnan()
