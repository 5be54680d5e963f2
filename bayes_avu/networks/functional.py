"""Running a network: with other tensors in the place of its own, and within a memory budget."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, jit, nn
from torch.func import functional_call

from bayes_avu._support import torch_internals
from bayes_avu._support.torch_internals import Watching, tensors_in
from bayes_avu.core.checks import check_network_output, warn_if_classes_come_first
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


@dataclass(frozen=True, eq=False)
class Keywords:
    """A network's input, with its keyword arguments. Each has one row for each example."""

    main: Tensor
    others: dict[str, Tensor]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Keywords":
        return Keywords(change(self.main), {name: change(t) for name, t in self.others.items()})

    def to(self, device: torch.device | None) -> "Keywords":
        return self.map(lambda tensor: tensor.to(device))

    def __len__(self) -> int:
        return len(self.main)

    def __getitem__(self, rows: Any) -> "Keywords":
        return self.map(lambda tensor: tensor[rows])


Inputs = Tensor | Keywords
_Inputs = TypeVar("_Inputs", bound=Inputs)


def main_input(x: Inputs) -> Tensor:
    return x if isinstance(x, Tensor) else x.main


def layout_of(x: Inputs) -> tuple:
    """Equal for batches that take the same way through a network."""
    return main_input(x).shape[1:], *getattr(x, "others", ())


def call(net: Callable, x: Inputs, *args: Any) -> Any:
    """`net(x, *args)`, with the keyword arguments that `x` has."""
    if not isinstance(x, Keywords):
        return net(x, *args)
    inner = net.func if isinstance(net, partial) else net  # Pyro's handlers wrap a model so.
    takes = inspect.getfullargspec(getattr(inner, "forward", inner))
    keywords = {}
    for name, tensor in x.others.items():
        if takes.varkw or name in takes.args + takes.kwonlyargs:
            keywords[name] = tensor
        else:
            warn(f"the network takes no argument {name!r}; it is left out")
    return net(x.main, *args, **keywords)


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
    warn_if_classes_come_first(output, main_input(probe))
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

    def forward(self, x: Tensor) -> Any:
        twins: dict[nn.Module, nn.Module] = {}
        top = torch_internals.shallow_twin(self.net, twins)
        before = {module: vars(twin).copy() for module, twin in twins.items()}
        output = top(x)
        for module, twin in twins.items():
            old = before[module]
            vars(module).update({n: v for n, v in vars(twin).items() if old.get(n, old) is not v})
        return output


def run_with(net: nn.Module, state: State, x: Tensor, has_ties: bool) -> Any:
    """`net(x)` in its present mode, with `state` in the place of the tensors of those names."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return functional_call(net, dict(state), (x,), tie_weights=has_ties)
    if not any(module.training for module in net.modules()):
        # In this mode layers cache what they derive from their weights.
        return private_copy(net, state, with_gradients=True)(x)
    inner = {f"net.{name}": tensor for name, tensor in state.items()}
    run = partial(functional_call, _ThroughTwins(net), inner, tie_weights=has_ties)
    if x.is_cpu and x.ndim == 4 and _TAKES_CHANNELS_LAST.get(net, True):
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
    nodes, seen = [logits.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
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
    read: dict[int, Tensor] = {}

    def note(operation: Callable, args: tuple, kwargs: dict) -> Any:
        result = operation(*args, **kwargs)
        if tensors_in(result):
            # Small stand-ins would do, but holding the tensors keeps their ids from being reused.
            read.update({id(tensor): tensor for tensor in tensors_in((args, kwargs))})
        return result

    with Watching(note):
        net = private_copy(net, draw)
    read = {id(tensor): tensor for tensor in draw.values() if id(tensor) in read}
    if any(isinstance(layer, jit.ScriptModule) for layer in net.modules()):
        return  # Its operations cannot be watched.
    kept = {name: _kept_tensors(net.get_submodule(name.rpartition(".")[0])) for name in draw}
    with Watching(note):
        call(net, x)
    unread = [name for name, tensor in draw.items() if id(tensor) not in read]
    stale = [name for name in unread if any(id(tensor) in read for tensor in kept[name])]
    if stale or len(unread) == len(draw):
        raise UnsupportedNetworkError(
            f"in evaluation mode the network does not read {(stale or unread)[0]}, so its draws "
            "would all be the same there. If its layer keeps something that it derived from it, "
            "clear that in the layer's train(); or leave the tensor out with select="
        )
