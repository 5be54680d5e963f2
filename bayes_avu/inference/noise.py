"""Training noise that differs between the examples of a batch, in an unchanged network.

Local reparameterisation is from Kingma et al. 2015, and Flipout from Wen et al. 2018. Each is used
only where an example's output keeps the very distribution that a shared draw gives it, so that the
gradient keeps its mean.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from bayes_avu._support.torch_internals import (
    is_checkpointing,
    is_compiled,
    record_operations,
)
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.errors import warn
from bayes_avu.inference.guide import scale_from_raw, standard_normal
from bayes_avu.networks.copies import private_copy
from bayes_avu.networks.functional import Inputs, call, layout_of

Noise = Literal["shared", "local", "flipout"]

_LAYERS = frozenset(
    {linear, torch.conv1d, torch.conv2d, torch.conv3d}
    | {torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d}
)
# An input of zeros has no variance, and the root has no gradient there.
_LEAST_VARIANCE = 1e-30
_READ_ONCE: WeakKeyDictionary[nn.Module, tuple[tuple, set[str]]] = WeakKeyDictionary()


class Drawn(NamedTuple):
    """One draw of a tensor, and the Normal that it came from."""

    value: Tensor
    mean: Tensor
    raw_scale: Tensor


def _layer_call(args: tuple, kwargs: dict) -> tuple[Tensor, Tensor, Tensor | None, tuple, dict]:
    """The input, weight and bias of a linear or convolutional call, and its other arguments."""
    others = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    return others.pop("input"), others.pop("weight"), others.pop("bias", None), args[3:], others


@torch.no_grad()
def _probe(net: nn.Module, x: Inputs) -> set[str]:
    net = private_copy(net)
    steps, reads = record_operations(lambda: call(net, x))
    by_layers = set()
    for operation, args, kwargs, _ in steps:
        if operation in _LAYERS:
            inputs, weight, bias, *_ = _layer_call(args, kwargs)
            if inputs.ndim >= weight.ndim and len(inputs) == len(x):
                by_layers |= {id(weight), id(bias)}
    return {name for name, p in net.named_parameters() if id(p) in by_layers and reads[id(p)] == 1}


def _read_once(net: nn.Module, x: Inputs) -> set[str]:
    """The parameters that one linear or convolutional call reads, with the examples on axis 0.

    A tensor that is read twice must be the same draw both times, so its draw stays shared.
    """
    if net not in _READ_ONCE or _READ_ONCE[net][0] != layout_of(x):
        names: set[str] = set()
        if not any(map(is_compiled, net.modules())):
            # Two sizes, since another axis may happen to be as long as one of them.
            two, three = (_probe(net, x[[0] * count]) for count in (2, 3))
            names = two & three
        if not names:
            warn(
                "noise= changes nothing here: it needs linear or convolutional layers that are "
                "called once a pass, and are neither compiled nor scripted"
            )
        _READ_ONCE[net] = (layout_of(x), names)
    return _READ_ONCE[net][1]


class PerExampleNoise:
    """For `Watching`: while `net` runs on `x` with `draw`, each example gets a draw of its own."""

    def __init__(
        self,
        kind: Noise,
        net: nn.Module,
        draw: Mapping[str, Drawn],
        x: Inputs,
        generator: torch.Generator | None,
    ) -> None:
        names = _read_once(net, x)
        self._drawn = {id(drawn.value): drawn for name, drawn in draw.items() if name in names}
        self._kind = kind
        self._examples = len(x)
        self._generator = generator

    def __call__(self, func: Callable, args: tuple, kwargs: dict) -> Any:
        if func not in _LAYERS:
            return func(*args, **kwargs)
        x, weight, bias, more, options = _layer_call(args, kwargs)
        # A checkpointed layer runs again in the backward pass, where this mode is gone.
        if id(weight) not in self._drawn or len(x) != self._examples or is_checkpointing():
            return func(*args, **kwargs)

        def layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return func(x, weight, bias, *more, **options)

        weights = self._drawn[id(weight)]
        biases = self._drawn.get(id(bias))
        mean = layer(x, weights.mean, bias if biases is None else biases.mean)
        # Pixels and tokens share their example's weights. Local noise would make them independent.
        if self._kind == "local" and x.ndim == 2:
            return self._local(mean, x, weights, biases)
        axis = -1 if func is linear else 1
        offsets = weight - weights.mean, None if biases is None else biases.value - biases.mean
        flipped = layer(x * self._signs(x, axis), *offsets)
        return torch.addcmul(mean, flipped, self._signs(mean, axis))

    def _local(self, mean: Tensor, x: Tensor, weights: Drawn, biases: Drawn | None) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # Squared scales underflow in half.
            variance = linear(
                at_least_float32(x).square(),
                scale_from_raw(weights.raw_scale).square(),
                None if biases is None else scale_from_raw(biases.raw_scale).square(),
            )
        scale = variance.clamp_min(_LEAST_VARIANCE).sqrt()
        noise = standard_normal(scale.shape, scale, self._generator)
        return torch.addcmul(mean, scale, noise).to(mean.dtype)

    def _signs(self, like: Tensor, axis: int) -> Tensor:
        """±1 for each example and channel, and the same along every other axis."""
        shape = [len(like), *[1] * (like.ndim - 1)]
        shape[axis] = like.shape[axis]
        device = like.device if self._generator is None else self._generator.device
        coins = torch.rand(shape, generator=self._generator, device=device)
        return coins.round_().mul_(2).sub_(1).to(like)
