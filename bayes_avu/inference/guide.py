"""The mean-field guide: an independent Normal over each weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to, kl_divergence
from torch.nn.functional import softplus

from bayes_avu._support.seeding import seeded_generator
from bayes_avu._support.torch_internals import is_transformed
from bayes_avu.core.uncertainty import at_least_float32

# Keeps ln(scale) finite however far an optimiser pushes the raw value.
_SCALE_FLOOR = 1e-12
_MANY_WEIGHTS = 4096
_LINEAR_FROM = 20
# δ·|w| is 0 for a pruned weight, and softplus has no gradient left there.
_LEAST_INITIAL_SCALE = 1e-8
# Of the posterior of a prior's log scale. Many weights inform it, so it ends narrow.
_INITIAL_DEVIATION = 0.1


def scale_from_raw(raw: Tensor) -> Tensor:
    """Softplus. On a CPU, torch's own takes a third of a small network's training step."""
    raw = at_least_float32(raw)
    if not raw.is_cpu or raw.numel() < _MANY_WEIGHTS:
        return softplus(raw) + _SCALE_FLOOR
    power = raw.clamp_max(_LINEAR_FROM).exp()
    total = 1 + power
    with torch.no_grad():
        rounding = (power - (total - 1)).div_(total).add_(_SCALE_FLOOR)  # What the sum has lost.
    return total.log() + rounding + (raw - _LINEAR_FROM).relu()


def raw_from_scale(scale: Tensor) -> Tensor:
    scale = at_least_float32(scale).clamp_min(_LEAST_INITIAL_SCALE)
    return scale + torch.log(-torch.expm1(-scale))


def standard_normal(
    shape: Sequence[int], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Noise of `like`'s type and device, from `generator` or else from the global one."""
    device = like.device if generator is None else generator.device
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=device).to(like.device)


class _NormalKl(torch.autograd.Function):
    """Autograd's own version takes twice the passes over every weight."""

    @staticmethod
    def forward(ctx: Any, offset: Tensor, scale: Tensor, prior_scale: float) -> Tensor:
        ctx.save_for_backward(offset, scale)
        ctx.precision = prior_scale**-2
        ratio = scale / prior_scale
        squares = torch.addcmul(ratio.square(), offset, offset, value=ctx.precision)
        return (squares.sub_(ratio.log_(), alpha=2).sum() - scale.numel()) / 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        offset, scale = ctx.saved_tensors
        by_scale = scale.reciprocal().sub(scale, alpha=ctx.precision) * -gradient
        return offset * (gradient * ctx.precision), by_scale, None


class WeightPrior(dist.Independent):
    """A Normal prior on one tensor. Its mean and scale do not depend on any other weights."""

    fixed_loc: Tensor | None
    fixed_scale: Tensor | float

    @classmethod
    def over(cls, like: Tensor, loc: Tensor | None, scale: Tensor | float) -> Self:
        dtype = torch.promote_types(like.dtype, torch.float32)
        deviation = scale if isinstance(scale, Tensor) else like.new_full((), scale, dtype=dtype)
        centre = like.new_zeros((), dtype=dtype) if loc is None else loc.to(dtype)
        centre = torch.broadcast_tensors(centre, like)[0]
        prior = cls(dist.Normal(centre, deviation, validate_args=False), like.ndim, False)
        prior.fixed_loc = loc
        prior.fixed_scale = scale
        return prior

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> Self:
        expanded = super().expand(batch_shape, _instance)
        expanded.fixed_loc = self.fixed_loc
        expanded.fixed_scale = self.fixed_scale
        return expanded


class WeightPosterior(dist.Independent):
    """The variational Normal of one tensor. Against a `WeightPrior`, its KL is analytic."""

    generator: torch.Generator | None

    @classmethod
    def over(cls, loc: Tensor, scale: Tensor, generator: torch.Generator | None = None) -> Self:
        normal = dist.Normal(at_least_float32(loc), scale, validate_args=False)
        posterior = cls(normal, loc.ndim, False)
        posterior.generator = generator
        return posterior

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> Self:
        expanded = super().expand(batch_shape, _instance)
        expanded.generator = self.generator
        return expanded

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        loc = self.base_dist.loc
        scale = self.base_dist.scale
        noise = standard_normal((*sample_shape, *loc.shape), loc, self.generator)
        if not (sample_shape or self.batch_shape):
            noise = torch.empty_like(scale).copy_(noise)  # Mixed layouts are slow, both ways.
        return torch.addcmul(loc, scale, noise)

    def kl(self, prior: WeightPrior) -> Tensor:
        """KL(self ‖ prior), summed over the tensor, and over vectorised particles."""
        if is_transformed():
            return kl_divergence(self.base_dist, prior.base_dist).sum()
        offset = self.base_dist.loc
        scale = self.base_dist.scale
        prior_scale = prior.fixed_scale
        if prior.fixed_loc is not None:
            offset = offset - prior.fixed_loc
        if isinstance(prior_scale, Tensor):
            offset = offset / prior_scale
            scale = scale / prior_scale
            prior_scale = 1.0
        return _NormalKl.apply(offset, scale, prior_scale)


def seeded_draw(
    name: str, loc: Tensor, scale: Tensor, seed: int, draw: int, antithetic: bool = False
) -> Tensor:
    """Draw number `draw` of one tensor: the same on any device and in any memory layout."""
    draw, negated = divmod(draw, 2) if antithetic else (draw, 0)
    noise = torch.randn(loc.shape, generator=seeded_generator(seed, draw, name), device="cpu")
    return torch.addcmul(loc, scale, noise.to(scale), value=-1 if negated else 1).to(loc.dtype)


class MeanField:
    """The guide's parameters, but for the means, which are the network's own weights.

    Args:
        scales: The standard deviation at the start, by the tensor's name.

    Attributes:
        raw_scales: For each tensor, the inverse softplus of its standard deviation.
        hyperparameters: For each latent scale of the prior, `[2, ...]`: the mean and the raw
            deviation of a Normal over the unconstrained scale.
    """

    def __init__(self, scales: Mapping[str, Tensor]) -> None:
        self.names = list(scales)
        self.raw_scales = nn.ParameterList(raw_from_scale(s).to(s.dtype) for s in scales.values())
        self.hyperparameters = nn.ParameterList()

    def add_prior_scale(self, prior: Distribution, weights: Tensor) -> None:
        """Cover one more latent scale, which starts at the root mean square of its weights."""
        size = at_least_float32(weights).square().mean().sqrt().expand(prior.event_shape)
        loc = biject_to(prior.support).inv(size).nan_to_num(0, 0, 0)
        loc = loc.clamp(math.log(1e-3), math.log(1e3))
        raw = raw_from_scale(torch.full_like(loc, _INITIAL_DEVIATION))
        self.hyperparameters.append(torch.stack([loc, raw]))

    def scales(self) -> dict[str, Tensor]:
        return dict(zip(self.names, map(scale_from_raw, self.raw_scales), strict=True))

    def over_weights(
        self, means: Mapping[str, Tensor], generator: torch.Generator | None
    ) -> dict[str, WeightPosterior]:
        scales = self.scales()
        return {name: WeightPosterior.over(means[name], scales[name], generator) for name in means}

    def over_prior_scales(
        self, priors: Mapping[str, Distribution], generator: torch.Generator | None
    ) -> dict[str, Distribution]:
        """By site, as `priors` are: log-normal, for a positive scale."""
        return {
            site: dist.TransformedDistribution(
                WeightPosterior.over(loc, scale_from_raw(raw), generator), biject_to(prior.support)
            )
            for (site, prior), (loc, raw) in zip(priors.items(), self.hyperparameters, strict=True)
        }

    def median_prior_scales(self, priors: Mapping[str, Distribution]) -> dict[str, Tensor]:
        pairs = zip(priors.items(), self.hyperparameters, strict=True)
        return {site: biject_to(prior.support)(loc) for (site, prior), (loc, _) in pairs}

    def draw(
        self,
        means: Mapping[str, Tensor],
        noise_names: Mapping[str, str],
        seed: int,
        antithetic: bool,
        number: int,
    ) -> dict[str, Tensor]:
        """The seeded draw of each tensor that is in `means`."""
        raw = dict(zip(self.names, self.raw_scales, strict=True))
        return {
            name: seeded_draw(
                noise_names.get(name, name),
                mean,
                scale_from_raw(raw[name]),
                seed,
                number,
                antithetic,
            )
            for name, mean in means.items()
        }
