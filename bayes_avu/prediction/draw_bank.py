"""Posterior draws, kept ready to run, and the fastest way that gives the plain answer."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.func import functional_call, vmap

from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.prediction import execution
from bayes_avu.prediction.batchnorm import examples_per_pass
from bayes_avu.prediction.folding import FoldedNetwork, foldable_pairs
from bayes_avu.prediction.snapshot import Snapshot

# The snapshot's means and scales, and a draw in the making, before and after folding.
_WORKING_COPIES = 5
# With more examples than this, the calls' overhead no longer matters.
_MOST_STACKED_EXAMPLES = 2


def _agrees(attempt: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        found = attempt()
    except Exception:  # Such as `.view` on channels-last data, or an operation that vmap lacks.
        return False
    # GPUs convolve float32 at about half precision by default.
    epsilon = torch.finfo(expected.dtype if expected.is_cpu else torch.float16).eps
    tolerance = epsilon**0.5 * expected.nan_to_num(0, 0, 0).abs().max().item()
    return found.shape == expected.shape and torch.allclose(found, expected, 0, tolerance)


class DrawBank:
    """Runs a snapshot's draws on inputs shaped like `x`, within `memory` bytes.

    Draws that do not fit are made again from their seeds for each batch. With `fast`, BatchNorm
    is folded and a few examples run all draws in one call, each only if it reproduces the plain
    network on `x`.
    """

    def __init__(
        self, snapshot: Snapshot, x: Tensor, num_draws: int, memory: int, fast: bool
    ) -> None:
        self.snapshot, self.num_draws, self.fast = snapshot, num_draws, fast
        self._settings = (x.shape[1:], x.dtype, memory, fast)
        self._probe = x[:2].clone()
        with torch.autocast(x.device.type, enabled=False):
            self.chunk, room_for_draws = self._divide(memory)
            state = snapshot.state(0)
            self.folded = self._fastest_network(state)
        first = self.folded.convert(state)
        del state
        draw_bytes = sum(tensor.nbytes for tensor in first.values())
        self.capacity = min(num_draws, room_for_draws // draw_bytes)
        self._stack = {
            name: tensor.new_empty_strided(
                (self.capacity, *tensor.shape), (tensor.numel(), *tensor.stride())
            )
            for name, tensor in first.items()
        }
        self._kept: dict[int, dict[str, Tensor]] = {}

    def suits(self, x: Tensor, num_draws: int, memory: int, fast: bool) -> bool:
        return (
            self._settings == (x.shape[1:], x.dtype, memory, fast) and num_draws <= self.num_draws
        )

    def _divide(self, memory: int) -> tuple[int, int]:
        """The examples to run at once, and the bytes left for draws."""
        snapshot = self.snapshot
        free = memory - _WORKING_COPIES * snapshot.weight_bytes
        each = execution.LIVE_ACTIVATIONS * execution.activation_bytes(snapshot.net, self._probe)
        least = 1 if snapshot.reference is None else examples_per_pass(snapshot.reference)
        if free < least * each:
            raise ValueError(
                f"max_memory_mb={memory // 2**20} is too little for this network and these inputs; "
                f"it needs {(memory - free + least * each) // 2**20 + 1}"
            )
        chunk = execution.chunk_size(snapshot.net, self._probe, free // 2)
        return chunk, free - max(least, chunk) * each

    def _fastest_network(self, state: dict[str, Tensor]) -> FoldedNetwork:
        net = self.snapshot.net
        if self.fast:
            expected = functional_call(net, state, (self._probe,))
            pairs = foldable_pairs(net)
            for channels_last in (True, False):
                folded = FoldedNetwork(net, pairs, channels_last)
                attempt = partial(
                    functional_call, folded.net, folded.convert(state), (self._probe,)
                )
                if _agrees(attempt, expected):
                    return folded
        return FoldedNetwork(net, {}, channels_last=False)

    def _state(self, draw: int) -> dict[str, Tensor]:
        if draw not in self._kept:
            state = self.folded.convert(self.snapshot.state(draw))
            if draw >= self.capacity:
                return state
            self._kept[draw] = {name: self._stack[name][draw].copy_(state[name]) for name in state}
        return self._kept[draw]

    def _call(self, state: dict[str, Tensor], x: Tensor) -> Tensor:
        return functional_call(self.folded.net, state, (x,))

    def _one_by_one(self, x: Tensor, draws: range) -> Tensor:
        return torch.stack(
            [
                execution.run_in_chunks(partial(self._call, self._state(draw)), x, self.chunk)
                for draw in draws
            ]
        )

    def _stacked(self, x: Tensor, draws: range) -> Tensor:
        for draw in draws:
            self._state(draw)
        run, step = vmap(self._call, in_dims=(0, None)), max(1, self.chunk // len(x))
        groups = [
            run({n: t[start : min(start + step, draws.stop)] for n, t in self._stack.items()}, x)
            for start in range(draws.start, draws.stop, step)
        ]
        return at_least_float32(torch.cat(groups))

    @cached_property
    def can_stack(self) -> bool:
        if not self.fast or self.capacity < 2:
            return False
        with torch.autocast(self._probe.device.type, enabled=False):
            expected = self._one_by_one(self._probe, range(2))
            return _agrees(partial(self._stacked, self._probe, range(2)), expected)

    def logits(self, x: Tensor, draws: range) -> Tensor:
        """`[draw, example, ..., class]`."""
        few = len(x) <= _MOST_STACKED_EXAMPLES and draws.stop <= self.capacity
        return self._stacked(x, draws) if few and self.can_stack else self._one_by_one(x, draws)
