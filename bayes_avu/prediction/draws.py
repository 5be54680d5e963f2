"""Numbered draws, from three sources: weights, ordinary networks, and a user's Pyro model."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bayes_avu._support import torch_internals
from bayes_avu._support.seeding import checksum, seeded_generator
from bayes_avu.core.choices import UNCHANGED, Sampling
from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.core.uncertainty import apply_view, at_least_float32
from bayes_avu.errors import SharedStatisticsWarning, warn
from bayes_avu.inference.elbo import owner_of
from bayes_avu.inference.label_site import class_logits, find_label_site, is_label_site
from bayes_avu.inference.likelihood import CategoricalLikelihood, Likelihood, NormalLikelihood
from bayes_avu.inference.network import BayesianNetwork
from bayes_avu.networks.batchnorm import warn_if_batch_dependent
from bayes_avu.networks.copies import private_copy
from bayes_avu.networks.functional import (
    Inputs,
    call,
    chunk_size,
    layout_of,
    main_input,
    matched_to,
    run_in_chunks,
)
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction import latents
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.latents import GivenLatents, GivenSamples, OtherWeights
from bayes_avu.prediction.snapshot import bank_of

Model = nn.Module | Sequence[nn.Module] | Callable[..., Any]


class Draws(ABC):
    """All that prediction knows of a model. Each draw costs a pass, so each may see a view too.

    Args:
        count: The number of draws of the model.
        random: Such draws keep their number, and each view gets two or more, which mutual
            information needs. Otherwise each runs once more, on the first of `sampling.views`.

    Attributes:
        views: Draw d sees `views[d % len(views)]`. They are as many as the draws share evenly.
        likelihood: It reads the network's outputs, and the targets.
    """

    likelihood: Likelihood = CategoricalLikelihood()

    def __init__(self, count: int, sampling: Sampling, random: bool = True) -> None:
        views = (UNCHANGED, *sampling.views)
        if random:
            even = (n for n in range(1, len(views) + 1) if count % n == 0 and count >= 2 * n)
            self.views = views[: max(even, default=1)]
        else:
            self.views = views[:2]
        self._repeats = 1 if random else len(self.views)
        self.num_draws = count * self._repeats
        self._sampling = sampling
        self._memory = int(sampling.max_memory_mb * 2**20)

    @property
    def origin(self) -> DrawOrigin | None:
        """What lies behind the draws, for ArviZ."""
        return None

    @abstractmethod
    def _logits(self, x: Inputs, draws: range, describer: Describer | None) -> Tensor:
        """`[draw, example, ...]` outputs of the model's own draws, with no views."""

    def _read(self, x: Inputs, draws: range, describer: Describer | None) -> Tensor:
        outputs = self._logits(x, draws, describer).cpu()
        return self.likelihood.read(outputs.flatten(0, 1)).unflatten(0, outputs.shape[:2])

    def logit_shape(self, x: Inputs) -> torch.Size:
        """`[..., class]`, for one example like those of `x`."""
        return self._read(x[:3], range(1), None).shape[2:]

    def _network(self, draw: int) -> nn.Module:
        return self.mean_network()

    def mean_network(self) -> nn.Module:
        """The posterior means, or an ensemble's first member, for the caller alone."""
        raise ValueError("novelty needs a classifier or a network, and not a Pyro model function")

    def network(self, draw: int) -> nn.Module:
        """One draw with its view, as an ordinary network for the caller alone."""
        net = self._network(draw // self._repeats)
        view = self.views[draw % len(self.views)]
        if view != UNCHANGED:
            net.register_forward_pre_hook(lambda _, args: (apply_view(args[0], view), *args[1:]))
        return net

    def logits(self, x: Inputs, draws: range, describer: Describer | None = None) -> Tensor:
        """`[draw, example, ..., class]`, on the CPU.

        Args:
            describer: For draws that start at 0. It is shown `mean_network` on `x` as it is.
        """
        count = len(self.views)
        if count == 1:
            return self._read(x, draws, describer)
        if not isinstance(x, Tensor):
            raise ValueError("views would change the images but not the other keys; pass views=()")
        by_draw: dict[int, Tensor] = {}
        for first in draws[:count]:
            same_view = range(first, draws.stop, count)
            repeats = self._repeats
            of_model = range(first // repeats, same_view[-1] // repeats + 1, count // repeats)
            view = apply_view(x, self.views[first % count])
            logits = self._read(view, of_model, None if first else describer)
            if logits.ndim != 3:
                raise ValueError("views need one answer an image, not one a pixel; pass views=()")
            by_draw.update(zip(same_view, logits, strict=True))
        return torch.stack([by_draw[draw] for draw in draws])


class WeightDraws(Draws):
    """One network, with weights from its own posterior, or from `other`."""

    def __init__(
        self,
        bnn: BayesianNetwork,
        sampling: Sampling,
        fast: bool,
        other: OtherWeights | None = None,
    ) -> None:
        source = other or bnn
        samples = source.samples
        self._numbers: Sequence[int] = range(sampling.num_samples)
        if other is not None:
            self._numbers = range(other.samples.count)
            sampling = sampling.but(antithetic=False)
        elif samples is not None:
            self._numbers = samples.numbers(sampling.num_samples)
            samples = samples.thinned(len(self._numbers))
            # Samples are what they are: no seed changes them, and they come in no pairs.
            sampling = sampling.but(seed=bnn.sampling.seed, antithetic=False)
        else:
            bnn.warn_if_only_another_guide_was_trained()
        super().__init__(len(self._numbers), sampling)
        self._fast = fast
        self.likelihood = bnn.likelihood
        self._bank = bank_of(bnn, sampling, other)
        self._snapshot = snapshot = self._bank.snapshot
        self._origin = origin = replace(snapshot.origin, samples=samples, beta=source.beta)

        most = snapshot.distinct_draws
        as_stored = (origin.seed, origin.antithetic) == (sampling.seed, sampling.antithetic)
        if most is not None and (self.num_draws > most or not as_stored):
            warn(
                f"the model holds BatchNorm statistics for {most} draws of seed {origin.seed}, and "
                "repeats those. For other draws, load it from its run folder, or call "
                "bnn.set_reference(training_inputs).",
                SharedStatisticsWarning,
            )

    @property
    def origin(self) -> DrawOrigin:
        return self._origin

    def mean_network(self) -> nn.Module:
        return private_copy(self._snapshot.net)

    def _network(self, draw: int) -> nn.Module:
        with self._bank.lock:
            return private_copy(self._snapshot.net, self._snapshot.state(self._numbers[draw]))

    def _logits(self, x: Inputs, draws: range, describer: Describer | None) -> Tensor:
        x = matched_to(self._snapshot.net, x)
        with self._bank.lock, torch.inference_mode(False), torch.no_grad():
            self._bank.prepare(x, self._numbers, self._memory, self._fast)
            return self._bank.outputs(x, draws, describer)

    def logit_shape(self, x: Inputs) -> torch.Size:
        key = layout_of(x), repr(self.likelihood)
        if key not in self._bank.logit_shapes:
            self._bank.logit_shapes[key] = super().logit_shape(x)
        return self._bank.logit_shapes[key]


class Networks(nn.Module):
    """Ordinary networks as one model. `Ensemble` documents the arguments."""

    sampling: Sampling = Sampling()

    def __init__(self, members: Iterable[nn.Module], *, dropout: bool = False) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.dropout = dropout
        if not self.members:
            raise ValueError("an ensemble needs at least one network")
        if any(isinstance(member, BayesianNetwork | Networks) for member in self.members):
            raise ValueError("the members of an ensemble must be ordinary networks")
        if dropout and not any(isinstance(m, torch_internals.DROPOUTS) for m in self.modules()):
            raise ValueError("dropout=True needs networks with nn.Dropout layers")

    def mean_network(self) -> nn.Module:
        """A copy of the first member, in evaluation mode."""
        return private_copy(self.members[0])


def _fix_dropout_masks(net: nn.Module, generator: torch.Generator) -> None:
    start = generator.get_state()

    def rewind(*_: object) -> None:
        generator.set_state(start)

    def drop(layer: nn.Dropout, _: object, output: Tensor) -> Tensor:
        shape = output.shape[1:]
        if isinstance(layer, torch_internals.CHANNEL_DROPOUTS):
            shape = torch.Size([shape[0], *[1] * (len(shape) - 1)])
        kept = torch.rand(shape, generator=generator, device="cpu") >= layer.p
        return output * (kept / max(1 - layer.p, 1e-12)).to(output)

    net.register_forward_pre_hook(rewind)
    for layer in net.modules():
        if isinstance(layer, torch_internals.DROPOUTS):
            layer.register_forward_hook(drop)


class NetworkDraws(Draws):
    """One draw from each member, or with dropout one from each set of masks."""

    def __init__(self, model: Networks, sampling: Sampling) -> None:
        count = sampling.num_samples if model.dropout else len(model.members)
        super().__init__(count, sampling, random=model.dropout)
        warn_if_batch_dependent(model)
        self._model = model
        self._chunks: dict[tuple, int] = {}

    def mean_network(self) -> nn.Module:
        return self._model.mean_network()

    def _network(self, draw: int) -> nn.Module:
        members = self._model.members
        net = private_copy(members[draw % len(members)])
        if self._model.dropout:
            _fix_dropout_masks(net, seeded_generator(self._sampling.seed, draw, "dropout"))
        return net

    def _logits(self, x: Inputs, draws: range, describer: Describer | None) -> Tensor:
        if describer is not None and self._model.dropout:
            self._run(self.mean_network(), 0, x, describer)
            describer = None
        each = [self._run(self._network(d), d, x, None if d else describer) for d in draws]
        shapes = sorted({tuple(logits.shape) for logits in each})
        if len(shapes) > 1:
            raise ValueError(f"the networks return logits of different shapes: {shapes}")
        return torch.stack(each)

    def _run(self, net: nn.Module, draw: int, x: Inputs, describer: Describer | None) -> Tensor:
        x = matched_to(net, x)
        key = draw % len(self._model.members), layout_of(x)
        if key not in self._chunks:
            self._chunks[key] = chunk_size(net, x, self._memory)
        return run_in_chunks(net, x, self._chunks[key], describer or call).cpu()


@contextmanager
def _evaluating_whatever_runs() -> Iterator[None]:
    """A model is a function, so its networks show themselves only by being called."""
    modes: dict[nn.Module, bool] = {}
    caller = threading.get_ident()

    def switch(module: nn.Module, _inputs: object) -> None:
        if threading.get_ident() == caller:  # torch's hook is process-wide.
            modes.setdefault(module, module.training)
            module.training = False

    try:
        with register_module_forward_pre_hook(switch):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


class PyroDraws(Draws):
    """A user's own Pyro model, with its guide or with samples."""

    def __init__(
        self, model: Callable, source: GivenLatents, sampling: Sampling, obs_site: str | None
    ) -> None:
        super().__init__(sampling.num_samples, sampling)
        self._model = model
        self._source = source
        self._obs_site = obs_site
        self._samples = None
        if source.samples is not None:
            if source.inputs is None:
                raise ValueError("samples of a Pyro model of your own can be used by predict alone")
            _, values = self._draw(source.inputs, 0, latents.by_site(source.samples))
            self._samples = source.read({site: value.shape for site, value in values.items()})
            super().__init__(self._samples.count, sampling)
        self._recorder = latents.Recorder(self.num_draws, latents.RECORDED_BYTES)

    @property
    def origin(self) -> DrawOrigin | None:
        """`None` until every draw has been made."""
        samples = self._samples or self._recorder.samples
        if samples is None:
            return None
        return DrawOrigin(
            self._sampling.seed,
            checksum(samples.tensors.values()),
            samples=samples,
            beta=self._source.beta,
            model=self._model,
            obs_site=self._obs_site,
        )

    def _logits(self, x: Inputs, draws: range, describer: Describer | None) -> Tensor:
        if describer is not None:
            self.mean_network()
        each = []
        for draw in draws:
            logits, values = self._draw(x, draw)
            each.append(logits)
            if self._samples is None:
                self._recorder.add(draw, values)
        return torch.stack(each)

    def _read(self, x: Inputs, draws: range, describer: Describer | None) -> Tensor:
        return self._logits(x, draws, describer).cpu()  # Its site has read the outputs already.

    def logit_shape(self, x: Inputs) -> torch.Size:
        return self._draw(x[:2], 0)[0].shape[1:]

    def _device(self) -> torch.device | None:
        """That of the guide's or the model's parameters, where those can be found."""
        owners = map(owner_of, (self._source.guide, self._model))
        held = [p for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()]
        devices = {
            p.device for p in held or dict(pyro.get_param_store().named_parameters()).values()
        }
        return devices.pop() if len(devices) == 1 else None

    def _draw(
        self, x: Inputs, draw: int, not_labels: Collection[str] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`[example, ..., class]` logits, and the latents that all examples share."""
        x = x.to(self._device())
        model = self._model
        guide = self._source.guide
        with latents.drawing(self._sampling.seed, draw), _evaluating_whatever_runs():
            if guide is not None:
                guided = latents.trace_of(guide, x)
                model = poutine.replay(model, guided)
                not_labels = guided.nodes
            elif self._samples is not None:
                device = main_input(x).device
                not_labels = {site: t.to(device) for site, t in self._samples.at(draw).items()}
                model = poutine.condition(model, not_labels)
            trace = latents.trace_of(model, x)
        sampled = [
            n for n, s in trace.nodes.items() if s["type"] == "sample" and n not in not_labels
        ]
        if self._obs_site is None and not any(is_label_site(trace.nodes[n]) for n in sampled):
            sampled = sampled[-1:]  # Normal latents look like a Normal target, which comes last.
        site = find_label_site(trace, self._obs_site, sampled)
        self._obs_site = site["name"]
        logits = class_logits(site)
        if not is_label_site(site):
            self.likelihood = NormalLikelihood()
        if logits.shape[1:] == (1, 2):
            logits = logits[:, 0]  # A Bernoulli on a network's [example, 1] output.
        if logits.ndim < 2 or len(logits) != len(x):
            raise ValueError(
                f"the model gave logits of shape {tuple(logits.shape)} for {len(x)} inputs. "
                "It must not subsample when it is called without labels"
            )
        # Latents in one of the label site's plates belong to single examples.
        plates = {frame.name for frame in site["cond_indep_stack"]}
        shared = {
            name: value
            for name, value in latents.latent_values(trace).items()
            if name != site["name"]
            and plates.isdisjoint(frame.name for frame in trace.nodes[name]["cond_indep_stack"])
        }
        return at_least_float32(logits), shared


def _resolved(model: Any, guide: Callable | None) -> tuple[Any, Callable | None]:
    """`bnn` for `bnn.model` or a compiled `bnn`, and `None` for its own guide."""
    owner = getattr(model, "__self__", None)
    if isinstance(owner, BayesianNetwork) and model == owner.model:
        model = owner
    model = torch_internals.uncompiled(model)
    is_own_guide = isinstance(model, BayesianNetwork) and guide == model.guide
    return model, None if is_own_guide else guide


def as_networks(model: Any) -> BayesianNetwork | Networks:
    """Any model but a Pyro model of the user's own."""
    model, _ = _resolved(model, None)
    if isinstance(model, BayesianNetwork | Networks):
        return model
    if isinstance(model, list | tuple | nn.ModuleList):
        return Networks(model)
    if isinstance(model, nn.Module):
        return Networks([model])
    raise ValueError("give a network, a list of them, or a Pyro model with guide= or samples=")


def novelty_of(
    model: Model,
    novelty: Novelty | bool | None,
    guide: Callable | None,
    samples: GivenSamples | None,
) -> Novelty | None:
    """The model's own describes its own posterior means, so other draws do not get it."""
    if novelty is not None and novelty is not True:
        return novelty or None
    model, guide = _resolved(model, guide)
    return getattr(as_networks(model), "novelty", None) if guide is samples is None else None


def draws_of(
    model: Model,
    *,
    guide: Callable[..., Any] | None = None,
    samples: GivenSamples | None = None,
    inputs: Inputs | None = None,
    obs_site: str | None = None,
    fast: bool = True,
    **settings: Any,
) -> Draws:
    """`settings` are fields of `Sampling`. Those left out or `None` are the model's own.

    `inputs` is a batch on which to run a guide, or to find the sites of a Pyro model.
    """
    if guide is not None and samples is not None:
        raise ValueError("give guide= or samples=, and not both")
    if guide is samples is None and inspect.ismethod(model):
        raise ValueError("a Pyro model needs guide= or samples=; or pass the classifier itself")
    resolved, guide = _resolved(model, guide)
    if guide is samples is None:
        resolved = as_networks(resolved)
        sampling = resolved.sampling.but(**settings)
        if isinstance(resolved, Networks):
            return NetworkDraws(resolved, sampling)
        return WeightDraws(resolved, sampling, fast)

    source = GivenLatents(guide, samples, inputs, settings.get("num_samples"))
    if isinstance(resolved, Networks) or not callable(resolved):
        raise ValueError("guide= and samples= need a BayesianClassifier or a Pyro model")
    if not isinstance(resolved, BayesianNetwork):
        return PyroDraws(resolved, source, Sampling().but(**settings), obs_site)
    sampling = resolved.sampling.but(**settings)
    if type(resolved).model is not BayesianNetwork.model:  # Its logits may not be the network's.
        return PyroDraws(resolved.model, source, sampling, obs_site)
    other = latents.other_weights(resolved, source, sampling, latents.RECORDED_BYTES)
    return WeightDraws(resolved, sampling, fast, other)
