"""Running a network for prediction, within a memory budget."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bayes_avu.core.checks import check_network_output, warn_if_classes_come_first
from bayes_avu.core.choices import DEFAULT_MEMORY_MB
from bayes_avu.core.uncertainty import at_least_float32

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
    takes = inspect.getfullargspec(getattr(net, "forward", net))
    keywords = {}
    for name, tensor in x.others.items():
        if takes.varkw or name in takes.args + takes.kwonlyargs:
            keywords[name] = tensor
        else:
            warnings.warn(f"the network takes no argument {name!r}; it is left out", stacklevel=2)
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
