"""Mean-field Normal distributions over weight tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from bayes_avu._support.seeding import seeded_generator
from bayes_avu._support.torch_internals import is_transformed
from bayes_avu.core.uncertainty import at_least_float32

# Keeps ln(scale) finite however far an optimiser pushes the raw value.
_SCALE_FLOOR = 1e-12
# δ·|w| is 0 for a pruned weight, and softplus has no gradient left there.
_LEAST_INITIAL_SCALE = 1e-8


def scale_from_raw(raw: Tensor) -> Tensor:
    return softplus(at_least_float32(raw)) + _SCALE_FLOOR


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


def normal_kl(
    loc: Tensor, scale: Tensor, prior_loc: Tensor | None, prior_scale: Tensor | float
) -> Tensor:
    """Σ KL(N(loc, scale) ‖ N(prior_loc or 0, prior_scale)) over every element."""
    offset = loc if prior_loc is None else loc - prior_loc
    if isinstance(prior_scale, Tensor):
        offset, scale, prior_scale = offset / prior_scale, scale / prior_scale, 1.0
    if is_transformed():
        ratio = scale / prior_scale
        return (ratio.square() + (offset / prior_scale).square() - 1 - 2 * ratio.log()).sum() / 2
    return _NormalKl.apply(offset, scale, prior_scale)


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
        prior.fixed_loc, prior.fixed_scale = loc, scale
        return prior

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> Self:
        expanded = super().expand(batch_shape, _instance)
        expanded.fixed_loc, expanded.fixed_scale = self.fixed_loc, self.fixed_scale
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
        loc, scale = self.base_dist.loc, self.base_dist.scale
        noise = standard_normal((*sample_shape, *loc.shape), loc, self.generator)
        if not (sample_shape or self.batch_shape):
            noise = torch.empty_like(scale).copy_(noise)  # Mixed layouts are slow, both ways.
        return torch.addcmul(loc, scale, noise)

    def kl(self, prior: WeightPrior) -> Tensor:
        """Summed over the tensor, and over vectorised particles."""
        normal = self.base_dist
        return normal_kl(normal.loc, normal.scale, prior.fixed_loc, prior.fixed_scale)


def seeded_draw(
    name: str, loc: Tensor, scale: Tensor, seed: int, draw: int, antithetic: bool = False
) -> Tensor:
    """Draw number `draw` of one tensor: the same on any device and in any memory layout."""
    draw, negated = divmod(draw, 2) if antithetic else (draw, 0)
    noise = torch.randn(loc.shape, generator=seeded_generator(seed, draw, name), device="cpu")
    return torch.addcmul(loc, scale, noise.to(scale), value=-1 if negated else 1).to(loc.dtype)


@dataclass(frozen=True, eq=False)
class MeanFieldDraws:
    """The `WeightDraws` of a mean-field Normal, with a raw scale for each of the means.

    Attributes:
        noise_names: The name that seeds a tensor's noise, where that is not its present one.
    """

    raw_scales: Sequence[Tensor]
    noise_names: Mapping[str, str] = field(default_factory=dict)
    samples: None = None

    def tensors(self) -> Sequence[Tensor]:
        return self.raw_scales

    def clone(self) -> "MeanFieldDraws":
        return MeanFieldDraws([raw.detach().clone() for raw in self.raw_scales], self.noise_names)

    def draw(
        self, means: Mapping[str, Tensor], seed: int, number: int, antithetic: bool
    ) -> dict[str, Tensor]:
        return {
            name: seeded_draw(
                self.noise_names.get(name, name),
                mean,
                scale_from_raw(raw),
                seed,
                number,
                antithetic,
            )
            for (name, mean), raw in zip(means.items(), self.raw_scales, strict=True)
        }
