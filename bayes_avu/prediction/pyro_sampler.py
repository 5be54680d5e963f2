"""Logits from a user's own Pyro model and guide."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bayes_avu._support.seeding import seeded_globally
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.inference.label_site import class_logits, find_label_site


@contextmanager
def _evaluating_whatever_runs() -> Iterator[None]:
    """A model is a function, so its networks show themselves only by being called."""
    modes: dict[nn.Module, bool] = {}

    def switch(module: nn.Module, _inputs: object) -> None:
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


class PyroSampler:
    origin = None

    def __init__(
        self, model: Callable, guide: Callable, num_samples: int, seed: int, obs_site: str | None
    ) -> None:
        self.model, self.guide, self.seed, self.obs_site = model, guide, seed, obs_site
        self.num_draws = num_samples

    def logits(self, x: Tensor, draws: range) -> Tensor:
        with _evaluating_whatever_runs():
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
