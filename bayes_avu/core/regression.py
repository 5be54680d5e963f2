"""Monte Carlo predictions of numbers: for each, a mixture of Normals with one for each draw."""

import math
import zlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Normal

from bayes_avu.core.avuc import chance_beyond
from bayes_avu.core.choices import check_share
from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.core.prediction import DrawOrigin

_HALVINGS = 40


@dataclass(frozen=True, eq=False)
class RegressionPrediction:
    """What `predict` gives for a regression. Its figures are `[example]` or `[example, target]`.

    Attributes:
        means: `[draw, example, ...]`.
        noises: Likewise: the standard deviation of the data about each of those means.
        targets: The true values, with NaN for a missing one; or `None`.
        tolerance: The error up to which an answer is accurate. A calibration brings its own.
            Without one, metrics take the root mean square of these errors.
    """

    means: Tensor = field(repr=False)
    noises: Tensor = field(repr=False)
    targets: Tensor | None = field(default=None, repr=False)
    tolerance: float | None = None
    origin: DrawOrigin | None = None
    temperature: float = 1.0
    fitted_temperature: bool = False

    def __post_init__(self) -> None:
        shape = self.means.shape
        if self.noises.shape != shape or getattr(self.targets, "shape", shape[1:]) != shape[1:]:
            raise ValueError(
                "means and noises must be [draw, example, ...], and targets [example, ...]"
            )

    def __len__(self) -> int:
        return self.means.shape[1]

    def __getitem__(self, examples: slice | Tensor | list[int]) -> Self:
        return replace(
            self,
            means=self.means[:, examples],
            noises=self.noises[:, examples],
            targets=None if self.targets is None else self.targets[examples],
            origin=self.origin and replace(self.origin, inputs=None),
        )

    @property
    def num_draws(self) -> int:
        return len(self.means)

    @property
    def shape(self) -> torch.Size:
        return self.means.shape[1:]

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.means[0].contiguous().numpy().data)

    @property
    def mean(self) -> Tensor:
        return self.means.mean(0)

    @property
    def epistemic_std(self) -> Tensor:
        """The doubt about the weights: how far the draws' means scatter."""
        return self.means.std(0, correction=0)

    @property
    def aleatoric_std(self) -> Tensor:
        """The noise in the data."""
        return self.noises.square().mean(0).sqrt()

    @property
    def std(self) -> Tensor:
        """Both together."""
        return self.epistemic_std.hypot(self.aleatoric_std)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The low and the high end of the central interval with this probability."""
        check_share("level", level)
        return self._quantile((1 - level) / 2), self._quantile((1 + level) / 2)

    def _quantile(self, share: float) -> Tensor:
        """By bisection: the mixture's lies among those of its parts."""
        parts = Normal(self.means, self.noises)
        low, high = parts.icdf(self.means.new_tensor(share)).aminmax(dim=0)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            below = parts.cdf(middle).mean(0) < share
            low = middle.where(below, low)
            high = high.where(below, middle)
        return low

    def log_likelihoods(self) -> Tensor:
        """`[draw, example, ...]`."""
        parts = Normal(self.means, self.noises, validate_args=False)
        return parts.log_prob(require_labels(self.targets))

    def scaled(self, temperature: float) -> Self:
        """With the same mean, and each deviation times `temperature`."""
        return replace(
            self,
            means=self.mean.lerp(self.means, temperature),
            noises=temperature * self.noises,
            temperature=temperature * self.temperature,
        )

    def with_tolerance(self, tolerance: float | None = None) -> Self:
        """With this one; or else its own, or the root mean square of its errors."""
        tolerance = tolerance or self.tolerance
        if tolerance is None:
            tolerance = (self.mean - require_labels(self.targets)).square().nanmean().sqrt().item()
        return replace(self, tolerance=tolerance)

    @cached_property
    def of_every_label(self) -> Outcomes:
        """As in training: the uncertainty is ln 2 times the chance of exceeding the tolerance."""
        tolerance = self.with_tolerance().tolerance or 0
        doubt = chance_beyond(tolerance, self.std).flatten()
        outcomes = Outcomes.of_answers(1 - doubt, math.log(2) * doubt, None)
        if self.targets is None:
            return outcomes
        errors = (self.mean - self.targets).flatten()
        log_density = self.log_likelihoods().logsumexp(0).flatten() - math.log(self.num_draws)
        right = (errors.abs() <= tolerance).long()
        return replace(outcomes, labels=right, log_likelihood=log_density, squared_error=errors**2)

    @property
    def outcomes(self) -> Outcomes:
        """What metrics and rules read: a row for each known target. An example's form a group."""
        groups = torch.arange(len(self), device="cpu").repeat_interleave(self.shape[1:].numel())
        outcomes = replace(self.of_every_label, groups=groups)
        return outcomes if self.targets is None else outcomes[~self.targets.isnan().flatten()]
