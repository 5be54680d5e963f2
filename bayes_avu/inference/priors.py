"""The priors that a user gives: any distribution, by layer, and with a prior on its scale."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    Distribution,
    Independent,
    Transform,
    biject_to,
    constraints,
)

from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.inference.selection import select_names
from bayes_avu.inference.weights import (
    WeightPosterior,
    WeightPrior,
    raw_from_scale,
    scale_from_raw,
)

Prior = Distribution | Mapping[str, Distribution]

# Of the posterior of a prior's log scale. Many weights inform it, so it ends narrow.
_INITIAL_DEVIATION = 0.1


def scale_site(name: str) -> str:
    """The sample site of the scale of this tensor's prior."""
    return f"{name}_prior_scale"


def is_unbounded(distribution: Distribution) -> bool:
    support = distribution.support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint  # type: ignore[union-attr]
    return isinstance(support, type(constraints.real))


def without_event_axes(distribution: Distribution) -> Distribution:
    """What `.to_event` was called on."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def _by_name(argument: str, given: Prior | None, names: Iterable[str]) -> dict[str, Distribution]:
    """Where patterns overlap, the one that matches the fewest tensors wins."""
    if given is None:
        return {}
    matches = []
    for pattern, prior in (given if isinstance(given, Mapping) else {"*": given}).items():
        if not isinstance(prior, Distribution) or prior.support.is_discrete:  # type: ignore[union-attr]
            raise ValueError(
                f"{argument} must be a continuous distribution, such as dist.HalfNormal(1.0) for a "
                f"scale or dist.Laplace(0.0, 1.0) for weights, or map names to those; got {prior!r}"
            )
        matches.append((select_names(names, pattern), without_event_axes(prior)))
    matches.sort(key=lambda match: -len(match[0]))
    return {name: prior for chosen, prior in matches for name in chosen}


def _check_shape(argument: str, name: str, prior: Distribution, shape: torch.Size) -> None:
    sizes = prior.batch_shape + prior.event_shape
    whole = len(prior.event_shape)
    pairs = enumerate(zip(reversed(sizes), reversed(shape), strict=False))
    if len(sizes) > len(shape) or not all(a == b or (a == 1 and i >= whole) for i, (a, b) in pairs):
        raise ValueError(
            f"{argument} of shape {tuple(sizes)} does not fit {name}, of shape {tuple(shape)}. "
            f"Give each tensor its own, as {argument}={{name: distribution}}"
        )


def _moved(value: Any, like: Tensor, copies: dict[int, Any]) -> Any:
    """A distribution with its tensors on `like`'s device, in its precision or float32."""
    if isinstance(value, Tensor):
        dtype = torch.promote_types(like.dtype, torch.float32)
        return value.to(like.device, dtype if value.is_floating_point() else value.dtype)
    if type(value) in (list, tuple):
        return type(value)(_moved(item, like, copies) for item in value)
    if not isinstance(value, Distribution | Transform):
        return value
    if id(value) not in copies:  # A transform and its inverse refer to each other.
        copies[id(value)] = twin = copy.copy(value)
        vars(twin).update({key: _moved(item, like, copies) for key, item in vars(twin).items()})
    return copies[id(value)]


class _UnboundedPrior(dist.Independent):
    """Autoguides and NUTS refuse a support that they do not know, such as a mixture's."""

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)


class GivenPriors(nn.Module):
    """`prior=`, and a `prior_scale=` that is a distribution, for each tensor that they name.

    Args:
        means: The Bayesian tensors, as they start.
        centred: Whether each prior will be centred on its tensor's start.

    Attributes:
        of_weights: By the tensor's name. Those left out have a Normal prior.
        of_scales: By the tensor's name: the prior of a scale that multiplies its prior.
        posteriors: For each of `of_scales`, `[2, ...]`: the mean and the raw deviation of a Normal
            over the unconstrained scale.
    """

    def __init__(
        self, prior: Prior | None, scale: Prior | None, means: Mapping[str, Tensor], centred: bool
    ) -> None:
        super().__init__()
        self.of_weights = _by_name("prior", prior, means)
        scales = _by_name("prior_scale", scale, means)
        self.of_scales = {name: scales[name] for name in means if name in scales}
        for name, given in self.of_weights.items():
            _check_shape("prior", name, given, means[name].shape)
            if (centred or name in scales) and not is_unbounded(given):
                raise ValueError(
                    f"the prior of {name} is bounded, so moped_delta cannot shift it and "
                    "prior_scale cannot stretch it; give it the bounds that it should have"
                )
        self.posteriors = nn.ParameterList()
        for name, given in self.of_scales.items():
            _check_shape("prior_scale", name, given, means[name].shape)
            self.posteriors.append(self._start(name, means[name].detach()))

    def _start(self, name: str, mean: Tensor) -> Tensor:
        prior = _moved(self.of_scales[name], mean, {})
        to_scale = biject_to(prior.support)
        shape = prior.batch_shape + prior.event_shape
        size = at_least_float32(mean).square().mean().sqrt().expand(shape)
        if (to_scale(torch.full_like(size, -1e3)) < 0).any():
            raise ValueError(
                f"a scale is positive, but prior_scale={prior!r} is not; "
                "use one such as dist.HalfNormal(1.0) or dist.LogNormal(0.0, 1.0)"
            )
        loc = to_scale.inv(size).nan_to_num(0, 0, 0).clamp(math.log(1e-3), math.log(1e3))
        return torch.stack([loc, raw_from_scale(torch.full_like(loc, _INITIAL_DEVIATION))])

    def scale_priors(self) -> dict[str, Distribution]:
        """The model's distribution at each scale's site, by the name of the tensor."""
        pairs = zip(self.of_scales.items(), self.posteriors, strict=True)
        return {
            name: dist.Independent(_moved(prior, like, {}), len(prior.batch_shape))
            for (name, prior), like in pairs
        }

    def scale_posteriors(self, generator: torch.Generator | None) -> dict[str, Distribution]:
        """The guide's distribution at each scale's site: log-normal, for a positive scale."""
        pairs = zip(self.scale_priors().items(), self.posteriors, strict=True)
        return {
            name: dist.TransformedDistribution(
                WeightPosterior.over(loc, scale_from_raw(raw), generator), biject_to(prior.support)
            )
            for (name, prior), (loc, raw) in pairs
        }

    def typical_scales(self) -> dict[str, Tensor]:
        """The posterior median of each scale."""
        pairs = zip(self.scale_priors().items(), self.posteriors, strict=True)
        return {name: biject_to(prior.support)(loc) for (name, prior), (loc, _) in pairs}

    def over(
        self,
        name: str,
        like: Tensor,
        centre: Tensor | None,
        normal_scale: Tensor | float,
        drawn_scale: Tensor | None,
    ) -> Distribution:
        """The prior of one tensor.

        Args:
            like: Has its shape, device and precision.
            centre: Shifts the prior.
            normal_scale: The standard deviation if nothing was given for it.
            drawn_scale: `[*particle, ...]`: the value at its scale's site, if it has one.
        """
        if drawn_scale is not None:
            given = self.of_scales[name]
            axes = len(given.batch_shape + given.event_shape)
            particles = drawn_scale.shape[: drawn_scale.ndim - axes]
            spare = [1] * (like.ndim - axes)
            drawn_scale = drawn_scale.reshape(
                (*particles, *spare, *drawn_scale.shape[len(particles) :])
            )
        if name not in self.of_weights:
            scale = normal_scale if drawn_scale is None else drawn_scale
            return WeightPrior.over(like, centre, scale)
        prior = self.of_weights[name] = _moved(self.of_weights[name], like, {})
        shift, stretch = 0 if centre is None else centre, 1 if drawn_scale is None else drawn_scale
        if type(prior) in (dist.Normal, torch.distributions.Normal):  # Its KL has a closed form.
            return WeightPrior.over(like, shift + stretch * prior.loc, stretch * prior.scale)
        axes = like.ndim - len(prior.event_shape)
        kind = _UnboundedPrior if is_unbounded(prior) else dist.Independent
        prior = prior.expand(like.shape[:axes])
        if centre is not None or drawn_scale is not None:
            prior = dist.TransformedDistribution(prior, AffineTransform(shift, stretch))
        return kind(prior, axes)
