"""Running a network for prediction, within a memory budget."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from bayes_avu.core.checks import check_network_output, warn_if_classes_come_first
from bayes_avu.core.uncertainty import at_least_float32

# A residual block holds its input, two results and the convolution's scratch space at once, and
# the allocator keeps some more.
LIVE_ACTIVATIONS = 8
# On a CPU, a layer's output should still be in cache when the next layer reads it.
_CPU_ACTIVATION_BYTES = 8 * 2**20
_LEAST_CPU_CHUNK = 4


def matched_to(net: nn.Module, x: Tensor) -> Tensor:
    """`x` on the network's device and, unless it holds indices, in its precision."""
    like = next(net.parameters(), x)
    return x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)


def activation_bytes(net: nn.Module, x: Tensor) -> int:
    """The size of the largest layer output for one example."""
    sizes = [x[:1].nbytes]

    def record(_layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            sizes.append(output.nbytes)

    probe = x[:2]
    with ExitStack() as hooks:
        for layer in net.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(record))
        output = net(probe)
    check_network_output(output, len(probe))
    warn_if_classes_come_first(output, probe)
    return max(sizes) // len(probe) + 1


def chunk_size(net: nn.Module, x: Tensor, memory: int) -> int:
    """How many examples like `x` to run at once, with `memory` bytes for activations."""
    each = activation_bytes(net, x)
    fitting = max(1, memory // (LIVE_ACTIVATIONS * each))
    if x.device.type == "cpu":
        return min(fitting, max(_LEAST_CPU_CHUNK, round(_CPU_ACTIVATION_BYTES / each)))
    return fitting


def run_in_chunks(forward: Callable[[Tensor], Tensor], x: Tensor, chunk: int) -> Tensor:
    """`[example, ...]` inputs to `[example, ..., class]` logits, in at least float32."""
    return at_least_float32(torch.cat([forward(part) for part in x.split(chunk)]))
