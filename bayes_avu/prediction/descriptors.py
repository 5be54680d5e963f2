"""Which layers of a network to watch, and a summary of their inputs for each example.

These functions put hooks on the network, so nothing else may be running it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.torch_internals import unwatched
from bayes_avu.errors import UnsupportedNetworkError
from bayes_avu.networks.functional import Inputs, call
from bayes_avu.posthoc.novelty import WatchedLayer

MOST_WATCHED = 20
# Wider layers are thinned evenly, which bounds the size and the cost of the fit.
_MOST_CHANNELS = 256
_MOST_FEATURES = 2048
_FEWEST_NORMS = 3


def watch(
    net: nn.Module,
    x: Inputs,
    layers: Iterable[str],
    look: Callable[[str, Tensor], Any],
    run: Callable = call,
) -> tuple[Any, dict[str, Any]]:
    """The output, and `look` of each layer's first floating-point input, in the order of use."""
    seen: dict[str, Any] = {}

    def record(name: str, _layer: nn.Module, args: tuple, kwargs: dict) -> None:
        inputs = next(iter((*args, *kwargs.values())), None)
        if name not in seen and isinstance(inputs, Tensor) and inputs.is_floating_point():
            seen[name] = look(name, inputs)

    modules = dict(net.named_modules())
    with ExitStack() as hooks:
        for name in layers:
            if name in modules and not isinstance(modules[name], torch.jit.ScriptModule):
                hook = partial(record, name)
                hooks.enter_context(modules[name].register_forward_pre_hook(hook, with_kwargs=True))
        return run(net, x), seen


def _is_norm(layer: nn.Module) -> bool:
    """By name, since timm and transformers have many of their own, with no common base."""
    return any("Norm" in kind.__name__ for kind in type(layer).__mro__) and (
        hasattr(layer, "eps") or hasattr(layer, "variance_epsilon")
    )


def _has_weights(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "weight", None), Tensor)


def _with_axes(
    name: str, layer: nn.Module, of_two: torch.Size, of_three: torch.Size
) -> WatchedLayer | None:
    """From its input's shapes for two and three examples. `None` if no axis counts them."""
    changes = [(a, b) for a, b in zip(of_two, of_three, strict=False)]
    if len(of_two) < 2 or [pair for pair in changes if pair[0] != pair[1]] != [(2, 3)]:
        return None
    example_axis = changes.index((2, 3))
    # LayerNorm's subclasses for convolutional networks take their channels first.
    last = isinstance(layer, nn.Linear) or type(layer) in (nn.LayerNorm, nn.RMSNorm)
    if not last and _is_norm(layer) and _has_weights(layer):
        last = of_two[1] != len(layer.weight) == of_two[-1]  # type: ignore[arg-type]
    channel_axis = len(of_two) - 1 if last or example_axis == 1 else 1
    return None if channel_axis == example_axis else WatchedLayer(name, example_axis, channel_axis)


@torch.no_grad()
def choose_watched(
    net: nn.Module, x: Inputs, *, head: str | None = None
) -> tuple[WatchedLayer, ...]:
    """Up to 20 layers, evenly spread: the normalisations, or else those with weights; and the head.

    Args:
        net: In evaluation mode.
        x: `[example, ...]` inputs, on its device. Only the first is used.
        head: The layer whose input is the last features. By default, the last with weights.
    """
    modules = dict(net.named_modules())
    names = [n for n, m in modules.items() if _is_norm(m) or _has_weights(m) or n == head]
    two, three = (
        watch(net, x[[0] * count], names, lambda _, inputs: inputs.shape)[1] for count in (2, 3)
    )
    watched = [
        entry for n in two if n in three and (entry := _with_axes(n, modules[n], two[n], three[n]))
    ]
    if not watched or (head is not None and head not in [entry.layer for entry in watched]):
        raise UnsupportedNetworkError(
            "novelty watches the inputs of a network's layers, and found none that it can watch. "
            "Pass an ordinary nn.Module that calls its layers, and not a TorchScript one"
        )
    end = len(watched) - 1 if head is None else [entry.layer for entry in watched].index(head)
    norms = [entry for entry in watched[:end] if _is_norm(modules[entry.layer])]
    body = norms if len(norms) >= _FEWEST_NORMS else watched[:end]
    if len(body) >= MOST_WATCHED:
        step = (len(body) - 1) / (MOST_WATCHED - 2)
        body = [body[round(index * step)] for index in range(MOST_WATCHED - 1)]
    return (*body, watched[end])


def summarise(entry: WatchedLayer, inputs: Tensor) -> Tensor:
    """`[example, dimension]`: each channel's mean and log deviation over positions, if any."""
    inputs = inputs.movedim((entry.example_axis, entry.channel_axis), (0, 1))
    channels = inputs.shape[1]
    positions = tuple(range(2, inputs.ndim))
    if math.prod(inputs.shape[2:]) == 1:
        # A copy, since the layer may work in place.
        return inputs.flatten(1)[:, :: math.ceil(channels / _MOST_FEATURES)].float().clone()
    inputs = inputs[:, :: math.ceil(channels / _MOST_CHANNELS)].float()
    mean = inputs.mean(positions, keepdim=True)
    variance = (inputs - mean).square_().mean(positions)
    # This is ln(variance + 1e-8). Written so, an ONNX optimiser would take the 1e-8 for 0.
    log_variance = (1e6 * variance + 0.01).log() - math.log(1e6)
    return torch.cat([mean.flatten(1), 0.5 * log_variance], 1)


class Describer:
    """Runs a network, and keeps an `[example, dimension]` descriptor for each watched layer.

    The last is the head's input itself, if that is a vector of at most 2,048 features.
    """

    def __init__(self, watched: Sequence[WatchedLayer]) -> None:
        self._by_layer = {entry.layer: entry for entry in watched}
        self._parts: list[list[Tensor]] = []

    def _look(self, name: str, inputs: Tensor) -> Tensor:
        with unwatched():
            return summarise(self._by_layer[name], inputs).cpu()

    def __call__(self, net: nn.Module, x: Inputs) -> Any:
        output, seen = watch(net, x, self._by_layer, self._look)
        if missing := [name for name in self._by_layer if name not in seen]:
            raise ValueError(
                f"this novelty belongs to another network: it watches the layer {missing[0]!r}, "
                "which this one does not run"
            )
        self._parts.append([seen[name] for name in self._by_layer])
        return output

    def descriptors(self) -> list[Tensor]:
        """For each watched layer, those of all examples so far."""
        return [torch.cat(parts) for parts in zip(*self._parts, strict=True)]
