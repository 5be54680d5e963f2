"""Reading the values of latent variables from any Pyro guide, or from MCMC."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from pyro import poutine
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from bayes_avu._support.pyro_internals import chain_diagnostics
from bayes_avu._support.seeding import SeededLocally
from bayes_avu.core.checks import as_inputs
from bayes_avu.core.choices import Sampling
from bayes_avu.core.prediction import Samples
from bayes_avu.inference.elbo import beta_of, owner_of
from bayes_avu.inference.network import BayesianNetwork
from bayes_avu.networks.copies import State
from bayes_avu.networks.functional import INPUT_KEYS, Inputs, Keywords, call, main_input, matched_to

GivenSamples: TypeAlias = Mapping[str, Any] | MCMC

# The most that a prediction keeps of a guide's draws, for ArviZ.
RECORDED_BYTES = 256 * 2**20
_PYRO_LOCK = threading.RLock()


class GivenLatents(NamedTuple):
    """Where a user says that the latents come from: a guide, or samples.

    Attributes:
        inputs: A batch on which to run the guide, or to find the model's sites.
        wanted: The number of draws that was asked for. Without one, every sample is used.
    """

    guide: Callable | None
    samples: GivenSamples | None
    inputs: Inputs | None
    wanted: int | None

    @property
    def beta(self) -> float | None:
        """The weight of the AvUC term behind these draws, if it is known."""
        return 0.0 if isinstance(self.samples, MCMC) else beta_of(self.guide)

    def read(self, shapes: Mapping[str, torch.Size]) -> Samples:
        """A checked copy of as many of the samples as are to be used, at the sites in `shapes`."""
        samples = _read_samples(self.samples, shapes)
        return samples.thinned(self.wanted or samples.count)


@contextmanager
def drawing(seed: int, number: int) -> Iterator[None]:
    """Pyro code inside makes this draw, and the handlers around the caller see nothing of it."""
    # Pyro's handlers are shared by all threads.
    with _PYRO_LOCK, poutine.block(), torch.no_grad(), SeededLocally(seed, number):
        yield


def trace_of(function: Callable, x: Any, labels: Tensor | None = None) -> poutine.Trace:
    """Of a model or guide on `(x, labels)`, or on `x` alone if it takes no labels."""
    inner = poutine.unwrap(function)
    arguments: tuple = (labels,)
    signature = inspect.signature(getattr(inner, "forward", inner))
    try:
        signature.bind_partial(x, labels)
    except TypeError:
        arguments = ()
    keywords = {}
    if isinstance(x, Keywords):
        # A model that does not name the other keys takes the whole dict, as it did in training.
        keywords = dict(list(x.tensors.items())[1:])
        named = keywords.keys() <= signature.parameters.keys()
        by_position = named and next(iter(x.tensors)) in INPUT_KEYS
        x, keywords = (main_input(x), keywords) if by_position else (x.tensors, {})
    with poutine.trace() as tracer:
        function(x, *arguments, **keywords)
    return prune_subsample_sites(tracer.trace)


def latent_values(trace: poutine.Trace) -> dict[str, Tensor]:
    """The value at each unobserved sample site, but for those that an autoguide adds."""
    return {
        name: site["value"].detach()
        for name, site in trace.iter_stochastic_nodes()
        if not site["infer"].get("is_auxiliary")
    }


def draw_latents(
    guide: Callable, seed: int, number: int, x: Tensor | None = None, y: Tensor | None = None
) -> dict[str, Tensor]:
    """Draw number `number` of a guide."""
    with drawing(seed, number):
        return latent_values(trace_of(guide, x, y))


class Recorder:
    """Keeps the sites that all of `count` draws have: the smallest ones, up to `memory` bytes."""

    def __init__(self, count: int, memory: float) -> None:
        self._count = count
        self._memory = memory
        self._numbers: set[int] = set()
        self._tensors: dict[str, Tensor] = {}
        self._left_out: list[str] = []

    def add(self, number: int, values: State) -> None:
        if not self._numbers:
            for name in sorted(values, key=lambda name: values[name].nbytes):
                self._memory -= self._count * values[name].nbytes
                if self._memory < 0:
                    self._left_out.append(name)
            for name, value in values.items():
                if name not in self._left_out:
                    self._tensors[name] = value.new_empty((self._count, *value.shape), device="cpu")
        for name, kept in list(self._tensors.items()):
            fits = name in values and values[name].shape == kept.shape[1:]
            # A latent that differs between batches is not behind the whole prediction.
            if fits and (number not in self._numbers or kept[number].equal(values[name].cpu())):
                kept[number] = values[name]
            else:
                del self._tensors[name]
        self._numbers.add(number)

    @property
    def samples(self) -> Samples | None:
        """`None` until every draw has been added."""
        if len(self._numbers) < self._count:
            return None
        return Samples(dict(self._tensors), self._count, left_out=tuple(self._left_out))


class OtherWeights(NamedTuple):
    """A Bayesian network's weights from any guide or from MCMC, in place of its own posterior.

    Attributes:
        draw: Gives the weights of a draw from its number, also if `samples` cannot hold them.
    """

    draw: Callable[[int], State]
    means: State
    samples: Samples
    beta: float | None


def other_weights(
    bnn: BayesianNetwork, source: GivenLatents, sampling: Sampling, memory: float
) -> OtherWeights:
    """`memory` is the most bytes to keep of a guide's draws. The rest are drawn when needed."""
    shapes = bnn.latent_shapes()
    if source.guide is None:
        samples = source.read(shapes)
        means = {name: values.mean(0) for name, values in samples.tensors.items()}
        return OtherWeights(samples.at, means, samples, source.beta)

    # A posterior over weights does not depend on the data, but a guide may expect some.
    x = bnn.reference.inputs if source.inputs is None else source.inputs
    y = None
    if x is not None:
        x = matched_to(bnn.net, x[[0, -1]])
        guide = owner_of(source.guide)
        is_new = isinstance(guide, AutoGuide) and guide.prototype_trace is None
        if is_new or isinstance(guide, GuideMessenger):
            # These run the model, and would take missing labels for one more latent.
            parameters = bnn.likelihood.read(call(bnn.mean_network(), x))
            y = bnn.likelihood.distribution(parameters, None).mode
    draw = partial(_checked_draw, source.guide, shapes, x, y, sampling.seed)
    recorder = Recorder(sampling.num_samples, memory)
    sums: Any = Counter()
    for number in range(sampling.num_samples):
        values = draw(number)
        recorder.add(number, values)
        sums.update(values)
    means = {name: total / sampling.num_samples for name, total in sums.items()}
    recorded = recorder.samples
    assert recorded is not None
    return OtherWeights(draw if recorded.left_out else recorded.at, means, recorded, source.beta)


def _checked_draw(
    guide: Callable, shapes: Mapping[str, torch.Size], x: Any, y: Any, seed: int, number: int
) -> dict[str, Tensor]:
    try:
        values = draw_latents(guide, seed, number, x, y)
    except (TypeError, AttributeError, ValueError) as error:
        if x is not None:
            raise
        raise ValueError(
            f"the guide failed without inputs ({error}); give it some, with "
            "bnn.with_draws(guide=guide, inputs=x)"
        ) from error
    for name, shape in shapes.items():
        if name not in values or values[name].shape != shape:
            raise ValueError(
                f"the guide must sample the site {name!r} in the shape {tuple(shape)}, as it must "
                "each of bnn.latent_shapes(). Was it made for this classifier?"
            )
    return {name: values[name] for name in shapes}


def _chain_statistics(mcmc: MCMC) -> dict[str, Tensor]:
    """All that Pyro keeps. Its acceptance rate is one number for a whole chain."""
    chains = chain_diagnostics(mcmc)
    shape = (mcmc.num_chains, mcmc.num_samples)
    stats = {}
    if "divergences" in chains[0]:
        stats["diverging"] = torch.zeros(shape, dtype=torch.bool, device="cpu")
        for row, chain in zip(stats["diverging"], chains, strict=True):
            row[chain["divergences"]] = True
    if "acceptance rate" in chains[0]:
        rates = torch.tensor([[chain["acceptance rate"]] for chain in chains], device="cpu")
        stats["chain_acceptance_rate"] = rates.expand(shape)
    return {name: values.flatten().clone() for name, values in stats.items()}


def by_site(samples: Any) -> Mapping[str, Any]:
    if isinstance(samples, MCMC):
        if chain_diagnostics(samples)[0] is None:
            raise ValueError("this MCMC has no samples yet; call its run(x, y) first")
        return samples.get_samples(group_by_chain=True)
    if not isinstance(samples, Mapping):
        raise ValueError(
            "samples must be an MCMC, or a dict as its get_samples() gives; got a "
            f"{type(samples).__name__}"
        )
    return samples


def _read_samples(samples: Any, shapes: Mapping[str, torch.Size]) -> Samples:
    sites = by_site(samples)
    stats = _chain_statistics(samples) if isinstance(samples, MCMC) else {}
    if missing := [name for name in shapes if name not in sites]:
        raise ValueError(
            f"the samples lack the site {missing[0]!r}; they have "
            f"{', '.join(list(sites)[:8]) or 'none'}. Were they drawn for this model?"
        )
    tensors = {}
    leading = None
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
