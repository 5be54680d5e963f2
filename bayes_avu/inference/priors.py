"""The prior: any distribution, by layer, and with a prior on its scale."""

import copy
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Transform, biject_to, constraints

from bayes_avu._support.torch_internals import NORMALISATIONS
from bayes_avu.inference.guide import WeightPrior, scale_from_raw

# Over the root of a layer's number of inputs. `experiments/defaults.py` measures it.
_PRIOR_WIDTH = 3.0

Prior = Distribution | Mapping[str, Distribution]
Selection = str | Iterable[str] | Callable[[str], bool]


def select_names(names: Iterable[str], select: Selection) -> list[str]:
    """Those `names` that pass a test, or match a parameter name, a module name or a glob."""
    names = list(names)

    def matching(pattern: Any) -> set[str]:
        if callable(pattern):
            matches = set(filter(pattern, names))
        else:
            matches = {n for n in names if fnmatchcase(n, pattern) or n.startswith(f"{pattern}.")}
        if not matches:
            shown = names if len(names) <= 8 else [*names[:4], "...", *names[-4:]]
            what = repr(pattern) if isinstance(pattern, str) else "the selection"
            raise ValueError(f"{what} matches no parameter; there are: {', '.join(shown)}")
        return matches

    patterns = [select] if isinstance(select, str) or callable(select) else list(select)
    chosen = set[str]().union(*map(matching, patterns or [""]))
    return [name for name in names if name in chosen]


def bayesian_names(net: nn.Module, select: Selection | None) -> list[str]:
    """The parameters to put a posterior on. A tied tensor appears once, under its first name."""
    every_name = dict(net.named_parameters(remove_duplicate=False))
    if select is None:
        normalising = {
            parameter
            for module in net.modules()
            if isinstance(module, NORMALISATIONS)
            for parameter in module.parameters()
        }
        chosen = {p for p in every_name.values() if p.requires_grad and p not in normalising}
        if not chosen:
            raise ValueError("the network has no trainable weights; name some with select=")
    else:
        chosen = {every_name[name] for name in select_names(every_name, select)}
    return [name for name, parameter in net.named_parameters() if parameter in chosen]


def scale_site(name: str) -> str:
    """The sample site of the scale of this tensor's prior."""
    return f"{name}_prior_scale"


def fan_in_scale(weights: Tensor) -> float:
    """The size of weights that keeps a layer's outputs as large as its inputs."""
    return weights[0].numel() ** -0.5


def _usual_scale(weights: Tensor) -> float:
    """Never narrower than the weights are, as an embedding's would be."""
    if weights.ndim < 2 or weights.is_meta:
        return 1.0
    return max(_PRIOR_WIDTH * fan_in_scale(weights), weights.float().square().mean().sqrt().item())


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


def _check_shape(argument: str, name: str, prior: Distribution, shape: torch.Size) -> None:
    sizes = prior.batch_shape + prior.event_shape
    whole = len(prior.event_shape)
    pairs = enumerate(zip(reversed(sizes), reversed(shape), strict=False))
    if len(sizes) > len(shape) or not all(a == b or (a == 1 and i >= whole) for i, (a, b) in pairs):
        raise ValueError(
            f"{argument} of shape {tuple(sizes)} does not fit {name}, of shape {tuple(shape)}. "
            f"Give each tensor its own, as {argument}={{name: distribution}}"
        )


def _by_name(argument: str, priors: Any, tensors: Mapping[str, Tensor]) -> dict[str, Distribution]:
    """In the order of `tensors`. Where patterns overlap, the one with the fewest matches wins."""
    if priors is None:
        return {}
    matches = []
    for pattern, prior in (priors if isinstance(priors, Mapping) else {"*": priors}).items():
        if not isinstance(prior, Distribution) or prior.support.is_discrete:  # type: ignore[union-attr]
            raise ValueError(
                f"{argument} must be a continuous distribution, such as dist.HalfNormal(1.0) for a "
                f"scale or dist.Laplace(0.0, 1.0) for weights, or map names to those; got {prior!r}"
            )
        matches.append((select_names(tensors, pattern), without_event_axes(prior)))
    matches.sort(key=lambda match: -len(match[0]))
    chosen = {name: prior for names, prior in matches for name in names}
    for name, prior in chosen.items():
        _check_shape(argument, name, prior, tensors[name].shape)
    return {name: chosen[name] for name in tensors if name in chosen}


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


class NetworkPrior:
    """The prior of each Bayesian tensor. `BayesianNetwork` documents the arguments.

    Args:
        start: The Bayesian tensors, as they start.
        centred: Whether each prior is centred on its tensor's start.

    Attributes:
        of_weights: By the tensor's name. Those left out have a Normal prior.
        of_scales: By the tensor's name: the prior of a latent scale that multiplies its prior.
        scales: By the tensor's name, the standard deviation of a Normal prior that has no other.
        means: For each tensor, a buffer that shifts its prior, or `None`.
        raw_scales: For each tensor, a buffer with its Normal's own raw scales, or `None`.
    """

    def __init__(
        self,
        start: Mapping[str, Tensor],
        prior: Prior | None,
        scale: float | Prior | None,
        centred: bool,
    ) -> None:
        hierarchical = isinstance(scale, Distribution | Mapping)
        number = 1.0 if hierarchical or (centred and scale is None) else scale
        self.scales = {name: float(number or _usual_scale(w)) for name, w in start.items()}  # type: ignore[arg-type]
        self.of_weights = _by_name("prior", prior, start)
        self.of_scales = _by_name("prior_scale", scale if hierarchical else None, start)
        self._places = {name: str(place) for place, name in enumerate(start)}
        self.means = nn.Module()
        self.raw_scales = nn.Module()
        for name, tensor in start.items():
            self.set_normal(name, tensor.detach().clone() if centred else None, None)

        for name, distribution in self.of_weights.items():
            if (centred or name in self.of_scales) and not is_unbounded(distribution):
                raise ValueError(
                    f"the prior of {name} is bounded, so moped_delta cannot shift it and "
                    "prior_scale cannot stretch it; give it the bounds that it should have"
                )
        for distribution in self.over_scales(torch.empty(0)).values():
            least = biject_to(distribution.support)(torch.full(distribution.event_shape, -1e3))
            if (least < 0).any():
                raise ValueError(
                    f"a scale is positive, but prior_scale={scale!r} is not; "
                    "use one such as dist.HalfNormal(1.0) or dist.LogNormal(0.0, 1.0)"
                )
        if len(self.of_weights) == len(start) and number not in (None, 1):
            raise ValueError(
                f"prior= covers every tensor, so prior_scale={scale} would do nothing; "
                "give the scale to the distribution itself"
            )

    def normal(self, name: str) -> tuple[Tensor | None, Tensor | None]:
        """A tensor's own mean and raw scale. `None` stands for 0, and for its entry in `scales`."""
        place = self._places[name]
        return getattr(self.means, place), getattr(self.raw_scales, place)

    def set_normal(self, name: str, mean: Tensor | None, raw_scale: Tensor | None) -> None:
        self.means.register_buffer(self._places[name], mean)
        self.raw_scales.register_buffer(self._places[name], raw_scale)

    def over_scales(self, like: Tensor) -> dict[str, Distribution]:
        """The distribution at the site of each latent scale, on `like`'s device."""
        return {
            scale_site(name): dist.Independent(_moved(prior, like, {}), len(prior.batch_shape))
            for name, prior in self.of_scales.items()
        }

    def over(self, name: str, like: Tensor, latent_scale: Tensor | None) -> Distribution:
        """The distribution at one tensor's site.

        Args:
            like: Has the tensor's shape, device and precision.
            latent_scale: `[*particle, ...]`: the value at its scale's site, if it has one.
        """
        centre, raw_scale = self.normal(name)
        if latent_scale is not None:  # Particles go before all of the tensor's axes.
            shape = self.of_scales[name].batch_shape + self.of_scales[name].event_shape
            particles = latent_scale.shape[: latent_scale.ndim - len(shape)]
            spare_axes = [1] * (like.ndim - len(shape))
            latent_scale = latent_scale.reshape((*particles, *spare_axes, *shape))
        if name not in self.of_weights:
            scale = self.scales[name] if raw_scale is None else scale_from_raw(raw_scale)
            return WeightPrior.over(like, centre, scale if latent_scale is None else latent_scale)

        prior = self.of_weights[name] = _moved(self.of_weights[name], like, {})
        shift = 0 if centre is None else centre
        stretch = 1 if latent_scale is None else latent_scale
        if type(prior) in (dist.Normal, torch.distributions.Normal):  # Its KL has a closed form.
            return WeightPrior.over(like, shift + stretch * prior.loc, stretch * prior.scale)
        axes = like.ndim - len(prior.event_shape)
        kind = _UnboundedPrior if is_unbounded(prior) else dist.Independent
        prior = prior.expand(like.shape[:axes])
        if centre is not None or latent_scale is not None:
            affine = dist.transforms.AffineTransform(shift, stretch)
            prior = dist.TransformedDistribution(prior, affine)
        return kind(prior, axes)
