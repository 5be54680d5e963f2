"""Logits from a user's own Pyro model, with its guide or with samples."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bayes_avu._support.seeding import GLOBAL_GENERATOR_LOCK, seeded_globally
from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.core.samples import Samples
from bayes_avu.core.sampling import Sampling
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.label_site import class_logits, find_label_site
from bayes_avu.prediction.latents import (
    RECORDED_BYTES,
    OtherDraws,
    by_site,
    latent_values,
    owner_of,
    recorded,
    unlabelled_arguments,
)
from bayes_avu.prediction.snapshot import checksum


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


def _global_latents(trace: Trace, label_site: str) -> dict[str, Tensor]:
    """Those in one of the label site's plates belong to single examples, and are left out."""
    plates = {frame.name for frame in trace.nodes[label_site]["cond_indep_stack"]}
    return {
        name: value
        for name, value in latent_values(trace).items()
        if name != label_site
        and not plates & {frame.name for frame in trace.nodes[name]["cond_indep_stack"]}
    }


class PyroDraws:
    def __init__(self, model: Callable, source: OtherDraws, sampling: Sampling) -> None:
        self.model, self.guide, self.obs_site = model, source.guide, source.obs_site
        self.seed, self.num_draws, self._beta = sampling.seed, sampling.num_samples, source.beta
        self._given: Samples | None = None
        self._recorded: Samples | None = None
        if source.samples is not None:
            shapes = self._latent_shapes(source.inputs, by_site(source.samples))
            self._given = source.read(shapes, sampling.num_samples)
            self.num_draws = self._given.count

    @property
    def origin(self) -> DrawOrigin | None:
        """`None` until a call of `logits` has made every draw."""
        if (samples := self._given or self._recorded) is None:
            return None
        return DrawOrigin(
            self.seed,
            checksum(samples.tensors.values()),
            samples=samples,
            beta=self._beta,
            model=self.model,
            obs_site=self.obs_site,
        )

    def mean_network(self) -> nn.Module:
        raise ValueError("novelty needs a classifier or a network, and not a Pyro model function")

    def network(self, draw: int) -> nn.Module:
        return self.mean_network()

    def _matched(self, x: Tensor) -> Tensor:
        """`x` on the device of the guide's or the model's parameters, where those can be found."""
        owners = [owner_of(part) for part in (self.guide, self.model) if part is not None]
        held = [p for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()]
        found = held or [p for _, p in pyro.get_param_store().named_parameters()]
        devices = {parameter.device for parameter in found}
        return x.to(devices.pop()) if len(devices) == 1 else x

    def _latent_shapes(self, x: Tensor | None, given: Collection[str]) -> dict[str, torch.Size]:
        if x is None:
            raise ValueError("samples of a Pyro model of your own can be used by predict alone")
        with GLOBAL_GENERATOR_LOCK, _evaluating_whatever_runs():
            _, latents = self._draw(self._matched(x), 0, given)
        return {name: value.shape for name, value in latents.items()}

    def logits(self, x: Tensor, draws: range, describer: Describer | None = None) -> Tensor:
        if describer is not None:
            self.mean_network()
        x, each = self._matched(x), list[Tensor]()

        def latents_of(draw: int) -> dict[str, Tensor]:
            logits, latents = self._draw(x, draw)
            each.append(logits)
            return latents

        # Pyro's handlers and torch's generator are shared by all threads.
        with GLOBAL_GENERATOR_LOCK, _evaluating_whatever_runs():
            if not (self._given or self._recorded) and len(draws) == self.num_draws:
                self._recorded = recorded(map(latents_of, draws), len(draws), RECORDED_BYTES)
            else:
                for draw in draws:
                    self._drop_what_changed(draw, latents_of(draw))
        return torch.stack(each).cpu()

    def _drop_what_changed(self, draw: int, latents: dict[str, Tensor]) -> None:
        """A latent that differs between batches is not behind the whole prediction."""
        if self._recorded is not None:
            same = {
                name: values
                for name, values in self._recorded.tensors.items()
                if name in latents and values[draw].equal(latents[name].cpu())
            }
            self._recorded = replace(self._recorded, tensors=same)

    def _draw(
        self, x: Tensor, draw: int, not_labels: Collection[str] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`[example, ..., class]` logits, and the latents that all examples share."""
        arguments, model = unlabelled_arguments(self.model, x), self.model
        with seeded_globally(x.device, self.seed, draw):
            if self.guide is not None:
                guided = prune_subsample_sites(poutine.trace(self.guide).get_trace(*arguments))
                model, not_labels = poutine.replay(model, guided), guided.nodes
            elif self._given is not None:
                values = {name: t.to(x.device) for name, t in self._given.at(draw).items()}
                model, not_labels = poutine.condition(model, values), values
            trace = poutine.trace(model).get_trace(*arguments)
        sites = prune_subsample_sites(trace).nodes
        sampled = [n for n in sites if n not in not_labels and sites[n]["type"] == "sample"]
        site = find_label_site(trace, self.obs_site, sampled)
        self.obs_site, logits = site["name"], class_logits(site)
        if logits.shape[-2:] == (1, 2) and logits.ndim == 3:
            logits = logits[:, 0]  # A Bernoulli on a network's [example, 1] output.
        if logits.ndim < 2 or len(logits) != len(x):
            raise ValueError(
                f"the model gave logits of shape {tuple(logits.shape)} for {len(x)} inputs. "
                "It must not subsample when it is called without labels"
            )
        return at_least_float32(logits), _global_latents(trace, site["name"])
