"""Logits from a user's own Pyro model and guide."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bayes_avu._support.seeding import GLOBAL_GENERATOR_LOCK, seeded_globally
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.label_site import class_logits, find_label_site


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


def _unlabelled_arguments(model: Callable, x: Tensor) -> tuple:
    try:
        inspect.signature(model.forward if isinstance(model, nn.Module) else model).bind(x, None)
    except TypeError:
        return (x,)
    return (x, None)


class PyroDraws:
    origin = None

    def __init__(
        self, model: Callable, guide: Callable, num_samples: int, seed: int, obs_site: str | None
    ) -> None:
        self.model, self.guide, self.seed, self.obs_site = model, guide, seed, obs_site
        self.num_draws = num_samples

    def mean_network(self) -> nn.Module:
        raise ValueError("novelty needs a classifier or a network, and not a Pyro model function")

    def network(self, draw: int) -> nn.Module:
        return self.mean_network()

    def _matched(self, x: Tensor) -> Tensor:
        """`x` on the device of the guide's or the model's parameters, where those can be found."""
        owners = (getattr(part, "__self__", part) for part in (self.guide, self.model))
        own = [p for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()]
        found = own or [p for _, p in pyro.get_param_store().named_parameters()]
        devices = {parameter.device for parameter in found}
        return x.to(devices.pop()) if len(devices) == 1 else x

    def logits(self, x: Tensor, draws: range, describer: Describer | None = None) -> Tensor:
        if describer is not None:
            self.mean_network()
        x = self._matched(x)
        # Pyro's handlers and torch's generator are shared by all threads.
        with GLOBAL_GENERATOR_LOCK, _evaluating_whatever_runs():
            return torch.stack([self._draw_logits(x, draw) for draw in draws]).cpu()

    def _draw_logits(self, x: Tensor, draw: int) -> Tensor:
        arguments = _unlabelled_arguments(self.model, x)
        with seeded_globally(x.device, self.seed, draw):
            latents = prune_subsample_sites(poutine.trace(self.guide).get_trace(*arguments))
            trace = poutine.trace(poutine.replay(self.model, latents)).get_trace(*arguments)
        unguided = [name for name in prune_subsample_sites(trace).nodes if name not in latents]
        sampled = [name for name in unguided if trace.nodes[name]["type"] == "sample"]
        logits = class_logits(find_label_site(trace, self.obs_site, sampled))
        if logits.shape[-2:] == (1, 2) and logits.ndim == 3:
            logits = logits[:, 0]  # A Bernoulli on a network's [example, 1] output.
        if logits.ndim < 2 or len(logits) != len(x):
            raise ValueError(
                f"the model gave logits of shape {tuple(logits.shape)} for {len(x)} inputs. "
                "It must not subsample when it is called without labels"
            )
        return at_least_float32(logits)
