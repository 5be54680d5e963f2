"""Checking that a draw reaches every layer that runs, so that no uncertainty is silently lost."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, jit, nn

from bayes_avu._support.operations import Watching, tensors_in
from bayes_avu.errors import UnsupportedNetworkError


def _kept_tensors(layer: nn.Module) -> list[Tensor]:
    kept = {name: value for name, value in vars(layer).items() if name != "_parameters"}
    return [tensor for tensor in tensors_in(kept) if tensor.is_floating_point()]


def check_draw_is_read(
    make: Callable[[dict[str, Tensor]], nn.Module], draw: dict[str, Tensor], x: Tensor
) -> None:
    """Refuse a network that answers from what it derived from its weights at some earlier time.

    A tensor that is not read may belong to a layer for training alone, such as a second head. It
    is a fault only if its layer reads a kept tensor instead, or if no drawn tensor is read at all.
    """
    read: dict[int, Tensor] = {}

    def note(operation: Callable, args: tuple, kwargs: dict) -> Any:
        result = operation(*args, **kwargs)
        if tensors_in(result):
            # Small stand-ins would do, but holding the tensors keeps their ids from being reused.
            read.update({id(tensor): tensor for tensor in tensors_in((args, kwargs))})
        return result

    with Watching(note):
        net = make(draw)
    read = {id(tensor): tensor for tensor in draw.values() if id(tensor) in read}
    if any(isinstance(layer, jit.ScriptModule) for layer in net.modules()):
        return  # Its operations cannot be watched.
    kept = {name: _kept_tensors(net.get_submodule(name.rpartition(".")[0])) for name in draw}
    with Watching(note):
        net(x)
    unread = [name for name, tensor in draw.items() if id(tensor) not in read]
    stale = [name for name in unread if any(id(tensor) in read for tensor in kept[name])]
    if stale or len(unread) == len(draw):
        raise UnsupportedNetworkError(
            f"in evaluation mode the network does not read {(stale or unread)[0]}, so its draws "
            "would all be the same there. If its layer keeps something that it derived from it, "
            "clear that in the layer's train(); or leave the tensor out with select="
        )
