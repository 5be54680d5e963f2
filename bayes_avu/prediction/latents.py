"""Reading the values of latent variables from any Pyro guide, or from MCMC."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.poutine import Trace
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn

from bayes_avu._support.pyro_internals import chain_diagnostics
from bayes_avu._support.seeding import seeded_globally
from bayes_avu.core.conversion import as_inputs
from bayes_avu.core.samples import Samples

GivenSamples: TypeAlias = Mapping[str, Any] | MCMC

# The most that a prediction keeps of a guide's draws, for ArviZ.
RECORDED_BYTES = 256 * 2**20

_BETAS: WeakKeyDictionary[Any, float] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class OtherDraws:
    """Where a user says that the latents come from: a guide, or samples, or else the prior.

    Attributes:
        inputs: A batch on which to run the guide, or to find the model's sites.
        all_samples: Use every one of `samples`, since no number of draws was asked for.
        obs_site: The model's label site.
    """

    guide: Callable | None = None
    samples: GivenSamples | None = None
    inputs: Tensor | None = None
    all_samples: bool = True
    obs_site: str | None = None

    @property
    def beta(self) -> float | None:
        """The weight of the AvUC term behind these draws, if it is known."""
        if self.guide is None:
            return 0.0 if isinstance(self.samples, MCMC) else None
        with suppress(TypeError):
            return _BETAS.get(owner_of(self.guide))
        return None

    def read(self, shapes: Mapping[str, torch.Size], wanted: int) -> Samples:
        """A checked copy of as many of the samples as are to be used, at the sites in `shapes`."""
        assert self.samples is not None
        samples = _read_samples(self.samples, shapes)
        return (
            samples if self.all_samples else samples.thinned(len(numbers_to_use(samples, wanted)))
        )


def owner_of(guide: Callable) -> Any:
    """The guide without its handlers; or, for a method, its object."""
    guide = poutine.unwrap(guide)
    return getattr(guide, "__self__", guide)


def note_beta(guide: Callable, beta: float) -> None:
    """Remember the weight of the AvUC term that trains this guide, for as long as it lives."""
    with suppress(TypeError):  # It has no hash, or takes no weak reference.
        _BETAS[owner_of(guide)] = beta


def unlabelled_arguments(function: Callable, x: Tensor | None) -> tuple:
    """`(x, None)` for a model or guide that takes labels, and else `(x,)`."""
    try:
        called = function.forward if isinstance(function, nn.Module) else function
        inspect.signature(called).bind(x, None)
    except TypeError:
        return (x,)
    return (x, None)


def latent_values(trace: Trace) -> dict[str, Tensor]:
    """The value at each unobserved sample site, but for those that an autoguide adds."""
    return {
        name: site["value"].detach()
        for name, site in prune_subsample_sites(trace).iter_stochastic_nodes()
        if not site["infer"].get("is_auxiliary")
    }


def seeded_latents(
    guide: Callable, arguments: tuple, device: torch.device, seed: int, number: int
) -> dict[str, Tensor]:
    """Draw number `number` of a guide. Pyro's handlers around the caller see nothing of it."""
    with seeded_globally(device, seed, number), poutine.block(), torch.no_grad():
        return latent_values(poutine.trace(guide).get_trace(*arguments))


def recorded(draws: Iterable[Mapping[str, Tensor]], count: int, memory: float) -> Samples:
    """The sites that every one of `count` draws has: the smallest ones, up to `memory` bytes."""
    tensors, left_out = dict[str, Tensor](), list[str]()
    for number, draw in enumerate(draws):
        if number == 0:
            for name in sorted(draw, key=lambda name: draw[name].nbytes):
                memory -= count * draw[name].nbytes
                left_out += [name] if memory < 0 else []
            tensors = {
                name: value.new_empty((count, *value.shape), device="cpu")
                for name, value in draw.items()
                if name not in left_out
            }
        for name in list(tensors):
            if name in draw and draw[name].shape == tensors[name].shape[1:]:
                tensors[name][number] = draw[name]
            else:
                del tensors[name]
    return Samples(tensors, count, left_out=tuple(left_out))


def _chain_statistics(mcmc: MCMC) -> dict[str, Tensor]:
    """All that Pyro keeps. Its acceptance rate is one number for a whole chain."""
    chains, shape = chain_diagnostics(mcmc), (mcmc.num_chains, mcmc.num_samples)
    stats = {}
    if "divergences" in chains[0]:
        stats["diverging"] = torch.zeros(shape, dtype=torch.bool, device="cpu")
        for row, chain in zip(stats["diverging"], chains, strict=True):
            row[chain["divergences"]] = True
    if "acceptance rate" in chains[0]:
        rates = torch.tensor([[chain["acceptance rate"]] for chain in chains], device="cpu")
        stats["chain_acceptance_rate"] = rates.expand(shape)
    return {name: values.flatten().clone() for name, values in stats.items()}


def by_site(given: GivenSamples) -> Mapping[str, Any]:
    if isinstance(given, MCMC):
        if chain_diagnostics(given)[0] is None:
            raise ValueError("this MCMC has no samples yet; call its run(x, y) first")
        return given.get_samples(group_by_chain=True)
    if not isinstance(given, Mapping):
        raise ValueError(
            "samples must be an MCMC, or a dict as its get_samples() gives; got a "
            f"{type(given).__name__}"
        )
    return given


def _read_samples(given: GivenSamples, shapes: Mapping[str, torch.Size]) -> Samples:
    sites = by_site(given)
    stats = _chain_statistics(given) if isinstance(given, MCMC) else {}
    if missing := [name for name in shapes if name not in sites]:
        raise ValueError(
            f"the samples lack the site {missing[0]!r}; they have "
            f"{', '.join(list(sites)[:8]) or 'none'}. Were they drawn for this model?"
        )
    tensors, leading = {}, None
    for name, shape in shapes.items():
        values = as_inputs(sites[name]).detach()
        axes = values.shape[: max(0, values.ndim - len(shape))]
        leading = axes if leading is None else leading
        fits = len(axes) in (1, 2) and axes.numel() and values.shape == leading + shape
        if not fits:
            raise ValueError(
                f"the samples of {name!r} have the shape {tuple(values.shape)}. Each site needs "
                f"the same [draw] or [chain, draw] before its own shape, here {tuple(shape)}"
            )
        if not values.isfinite().all():
            raise ValueError(f"the samples of {name!r} contain NaN or infinity")
        tensors[name] = values.reshape(-1, *shape).to("cpu", copy=True)
    if leading is None:
        raise ValueError("the model has no latent variables to take from the samples")
    # Pyro's Predictive gives [draw, 1, ...], where the 1 is the place of the examples' plate.
    chains = leading[0] if len(leading) == 2 and leading[1] > 1 else 1
    return Samples(tensors, leading.numel(), chains, stats)


def numbers_to_use(samples: Samples, wanted: int) -> Sequence[int]:
    if wanted > samples.count:
        warnings.warn(
            f"{wanted} draws were asked for, but there are only {samples.count} samples; "
            "all of them are used",
            stacklevel=2,
        )
    return samples.numbers(wanted)
