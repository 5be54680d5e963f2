"""Running a network: with other tensors in the place of its own, and within a memory budget."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, jit, nn
from torch.func import functional_call

from bayes_avu._support import torch_internals
from bayes_avu._support.torch_internals import record_operations, tensors_in
from bayes_avu.core.checks import (
    as_inputs,
    check_inputs,
    check_network_output,
)
from bayes_avu.core.choices import DEFAULT_MEMORY_MB
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.errors import UnsupportedNetworkError, warn
from bayes_avu.networks.copies import State, private_copy

# A residual block holds its input, two results and the convolution's scratch space at once, and
# the allocator keeps some more.
_LIVE_ACTIVATIONS = 8
# On a CPU, a layer's output should still be in cache when the next layer reads it.
_CPU_BYTES = _LIVE_ACTIVATIONS * 8 * 2**20
_LEAST_CPU_CHUNK = 4
INPUT_KEYS = [
    "x",
    "image",
    "images",
    "img",
    "pixel_values",
    "input_ids",
    "input",
    "inputs",
    "features",
]


@dataclass(frozen=True, eq=False)
class Keywords:
    """A network's keyword arguments, the main one first. Each has one row for each example."""

    tensors: dict[str, Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Keywords":
        return Keywords({name: change(tensor) for name, tensor in self.tensors.items()})

    def to(self, device: torch.device | None) -> "Keywords":
        return self.map(lambda tensor: tensor.to(device))

    def __len__(self) -> int:
        return len(main_input(self))

    def __getitem__(self, rows: Any) -> "Keywords":
        return self.map(lambda tensor: tensor[rows])


Inputs = Tensor | Keywords
_Inputs = TypeVar("_Inputs", bound=Inputs)


def main_input(x: Inputs) -> Tensor:
    return x if isinstance(x, Tensor) else next(iter(x.tensors.values()))


def checked_inputs(inputs: Any) -> Inputs:
    """From an array or a table; or from a mapping, whose text, such as a path, is left out."""
    if not isinstance(inputs, Mapping):
        x = as_inputs(inputs)
        check_inputs(x)
        return x
    tensors = {
        name: as_inputs(inputs[name])
        for name in sorted(inputs, key=lambda name: name not in INPUT_KEYS)
        if isinstance(inputs[name], Tensor) or np.asarray(inputs[name]).dtype.kind in "biuf"
    }
    if len({tensor.shape[:1] for tensor in tensors.values()}) != 1:
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        raise ValueError(f"each input must have one row for each example; the batch has {shapes}")
    check_inputs(next(iter(tensors.values())))
    return Keywords(tensors)


def layout_of(x: Inputs) -> tuple:
    """Equal for batches that take the same way through a network."""
    return main_input(x).shape[1:], *getattr(x, "tensors", ())


def arguments_for(net: Callable, x: Inputs) -> tuple[tuple, dict[str, Tensor]]:
    """The main input goes first, by position, unless the network knows it by name."""
    if isinstance(x, Tensor):
        return (x,), {}
    takes = inspect.getfullargspec(getattr(net, "forward", net))
    named = takes.args + takes.kwonlyargs
    keywords = dict(x.tensors)
    main = next(iter(keywords))
    by_position = main not in named and (takes.args[1:] or takes.varargs or not takes.varkw)
    positional = (keywords.pop(main),) if by_position else ()
    for name in () if takes.varkw else keywords.keys() - named:
        warn(f"the network takes no argument {name!r}; it is left out")
        del keywords[name]
    return positional, keywords


def unwrapped(output: Any) -> Any:
    """The logits, where an output holds them as those of transformers and torchvision do."""
    if isinstance(output, Mapping):
        return output.get("logits", output.get("out", output))
    return getattr(output, "logits", output)


def call(net: Callable, x: Inputs) -> Any:
    positional, keywords = arguments_for(net, x)
    return unwrapped(net(*positional, **keywords))


def matched_to(net: nn.Module, x: _Inputs) -> _Inputs:
    """`x` on the network's device and, unless it holds indices, in its precision."""

    def matched(tensor: Any) -> Any:
        like = next(net.parameters(), tensor)
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)

    return matched(x) if isinstance(x, Tensor) else x.map(matched)  # type: ignore[return-value]


def bytes_per_example(net: nn.Module, x: Inputs) -> int:
    """The most that one example's activations take at a time. It also checks the output's shape."""
    probe = x[:2]
    sizes = [main_input(probe).nbytes]

    def record(_layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.nbytes)

    with ExitStack() as hooks:
        for layer in net.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(record))
        output = call(net, probe)
    check_network_output(output, len(probe))
    return _LIVE_ACTIVATIONS * (max(sizes) // len(probe) + 1)


def chunk_size(net: nn.Module, x: Inputs, memory: int = DEFAULT_MEMORY_MB * 2**20) -> int:
    """How many examples like `x` to run at once, with `memory` bytes for activations."""
    each = bytes_per_example(net, x)
    fitting = max(1, memory // each)
    if main_input(x).is_cpu:
        return min(fitting, max(_LEAST_CPU_CHUNK, round(_CPU_BYTES / each)))
    return fitting


def split(x: Inputs, size: int) -> list[Inputs]:
    return [x[start : start + size] for start in range(0, len(x), size)]


def run_in_chunks(net: nn.Module, x: Inputs, chunk: int, run: Callable = call) -> Tensor:
    """`run(net, x)`, for `chunk` examples at a time, in at least float32."""
    return at_least_float32(torch.cat([run(net, part) for part in split(x, chunk)]))


_TAKES_CHANNELS_LAST: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class _ThroughTwins(nn.Module):
    """Runs shallow twins of a network's modules, made while a draw is in place.

    Activation checkpointing runs layers again during the backward pass, when the network has its
    means back. The twins keep the draw. Whatever they note down goes to the network itself.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Inputs) -> Any:
        twins: dict[nn.Module, nn.Module] = {}
        top = torch_internals.shallow_twin(self.net, twins)
        before = {module: vars(twin).copy() for module, twin in twins.items()}
        output = call(top, x)
        for module, twin in twins.items():
            old = before[module]
            vars(module).update({n: v for n, v in vars(twin).items() if old.get(n, old) is not v})
        return output


def run_with(net: nn.Module, state: State, x: Inputs, has_ties: bool) -> Any:
    """`net(x)` in its present mode, with `state` in the place of the tensors of those names."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        arguments = arguments_for(net, x)
        return unwrapped(functional_call(net, dict(state), *arguments, tie_weights=has_ties))
    if not any(module.training for module in net.modules()):
        # In this mode layers cache what they derive from their weights.
        return call(private_copy(net, state, with_gradients=True), x)
    inner = {f"net.{name}": tensor for name, tensor in state.items()}
    run = partial(functional_call, _ThroughTwins(net), inner, tie_weights=has_ties)
    if isinstance(x, Tensor) and x.is_cpu and x.ndim == 4 and _TAKES_CHANNELS_LAST.get(net, True):
        # A CPU convolves about a quarter faster in this layout. It changes no result.
        untried = net not in _TAKES_CHANNELS_LAST
        buffers = [(buffer, buffer.clone()) for buffer in net.buffers() if untried]
        try:
            _TAKES_CHANNELS_LAST[net] = True
            return run((x.to(memory_format=torch.channels_last),))
        except RuntimeError:  # Such as from `.view`. Any other fault shows again below.
            _TAKES_CHANNELS_LAST[net] = False
            for buffer, earlier in buffers:  # The failed pass must not count in any statistics.
                buffer.detach().copy_(earlier)
    return run((x,))


def refuse_reentrant_checkpoints(logits: Tensor) -> None:
    """That older kind of checkpointing cannot pass gradients to a draw, which is no leaf."""
    nodes = [logits.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen:
            continue
        if node.name() == "CheckpointFunctionBackward":
            raise UnsupportedNetworkError(
                "the network uses activation checkpointing with use_reentrant=True, which cannot "
                "pass gradients to a posterior. Pass use_reentrant=False to checkpoint()"
            )
        seen.add(node)
        nodes += [following for following, _ in node.next_functions]


def _kept_tensors(layer: nn.Module) -> list[Tensor]:
    kept = {name: value for name, value in vars(layer).items() if name != "_parameters"}
    return [tensor for tensor in tensors_in(kept) if tensor.is_floating_point()]


def check_draw_is_read(net: nn.Module, draw: State, x: Inputs) -> None:
    """Refuse a network that answers from what it derived from its weights at some earlier time.

    A tensor that is not read may belong to a layer for training alone, such as a second head. It
    is a fault only if its layer reads a kept tensor instead, or if no drawn tensor is read at all.
    """
    # A layer may read its weights already as it changes its mode, to merge them.
    copied: list[nn.Module] = []
    _, early_reads = record_operations(lambda: copied.append(private_copy(net, draw)))
    (net,) = copied
    if any(isinstance(layer, jit.ScriptModule) for layer in net.modules()):
        return  # Its operations cannot be watched.
    kept = {name: _kept_tensors(net.get_submodule(name.rpartition(".")[0])) for name in draw}
    _, reads = record_operations(lambda: call(net, x))
    read = reads | early_reads
    unread = [name for name, tensor in draw.items() if id(tensor) not in read]
    stale = [name for name in unread if any(id(tensor) in reads for tensor in kept[name])]
    if stale or len(unread) == len(draw):
        raise UnsupportedNetworkError(
            f"in evaluation mode the network does not read {(stale or unread)[0]}, so its draws "
            "would all be the same there. If its layer keeps something that it derived from it, "
            "clear that in the layer's train(); or leave the tensor out with select="
        )
