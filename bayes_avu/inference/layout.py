"""Training a user's convolutions channels-last, which a CPU runs about a quarter faster."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import keeping_global_generator
from bayes_avu.inference.private import private_copy, stand_ins_for
from bayes_avu.inference.tail import agrees

_MOST_SHAPES = 8


def _channels_last(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: own.to(memory_format=torch.channels_last) if own.ndim == 4 else own
        for name, own in tensors.items()
    }


@torch.no_grad()
def _works(net: nn.Module, draw: Mapping[str, Tensor], x: Tensor) -> bool:
    """Whether it gives the same logits, and also runs in training mode. A `view` often does not."""

    def run(tensors: Mapping[str, Tensor], training: bool) -> Tensor:
        state = {name: own.clone() for name, own in (*net.named_buffers(), *tensors.items())}
        copy = private_copy(net, stand_ins_for(net, state))
        copy.train(training)
        return copy(x)

    def turned() -> Tensor:
        run(_channels_last(draw), training=True)
        return run(_channels_last(draw), training=False)

    try:
        with keeping_global_generator():
            return agrees(turned, run(draw, training=False))
    except Exception:  # The real pass comes next, and reports what is wrong with the input.
        return False


class Layouts:
    """Remembers, for each shape of input, whether a network can run channels-last."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], bool] = {}

    def fastest(self, net: nn.Module, draw: dict[str, Tensor], x: Tensor) -> dict[str, Tensor]:
        """`draw`, whose layout a convolution passes on to all that follows it."""
        kernels = (own for own in draw.values() if own.ndim == 4)
        if x.ndim != 4 or all(k.is_contiguous(memory_format=torch.channels_last) for k in kernels):
            return draw
        if (shape := tuple(x.shape[1:])) not in self._known and len(self._known) < _MOST_SHAPES:
            self._known[shape] = _works(net, draw, x[:2])
        return _channels_last(draw) if self._known.get(shape) else draw
