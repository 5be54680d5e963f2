"""The part of a forward pass that depends on the draw, so that the rest runs once for all draws.

One pass is watched. Each operation that reads a drawn tensor, or a result of one, is noted, and
its other arguments are kept as they were. Another draw repeats those operations alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bayes_avu._support.torch_internals import (
    Watching,
    is_view,
    reads_values,
    tensors_in,
    written_by,
)
from bayes_avu.networks.copies import State, cloned, private_copy
from bayes_avu.networks.functional import Inputs, call, layout_of, main_input, matched_to


@dataclass(frozen=True)
class _Slot:
    """A tensor that depends on the draw: a drawn one by name, or a result by number."""

    key: str | int


class _Step(NamedTuple):
    operation: Callable
    arguments: Any
    results: list[int]


@dataclass(frozen=True)
class _Overwritten:
    """A kept tensor that the step writes into, so that each draw needs its own copy."""

    value: Tensor


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    if type(value) is dict:
        return {key: _mapped(item, change) for key, item in value.items()}
    return change(value)


class Replay:
    """Records one pass, and then repeats its draw-dependent part for other draws.

    Args:
        net: The network that will be watched. Its own tensors need no copy.
        draw: The tensors that differ between draws, as the watched pass will use them.

    Attributes:
        usable: False if the pass chose its way by a value that depends on the draw.
        has_backbone: Whether any layer with weights ran before the first drawn tensor was read.
    """

    def __init__(self, net: nn.Module, draw: State) -> None:
        self._slots = WeakIdKeyDictionary({tensor: _Slot(name) for name, tensor in draw.items()})
        self._lasting = set(map(id, [*net.parameters(), *net.buffers()]))
        self._steps: list[_Step] = []
        self._last_use: dict[str | int, int] = {}
        self._count = 0
        self._with_gradients = torch.is_grad_enabled()
        self.usable = True
        self.has_backbone = False

    def record(self, forward: Callable[[], Any]) -> Any:
        with Watching(self._note):
            output = forward()
        self._output = self._slots.get(output) if isinstance(output, Tensor) else None
        self.usable &= self._output is not None
        self._expiring: dict[int, list[str | int]] = {}
        for key, index in self._last_use.items():
            if _Slot(key) != self._output:
                self._expiring.setdefault(index, []).append(key)
        return output

    def _note(self, operation: Callable, args: tuple, kwargs: dict) -> Any:
        inputs = tensors_in((args, kwargs))
        if not any(tensor in self._slots for tensor in inputs):
            result = operation(*args, **kwargs)
            if not self._steps and isinstance(result, Tensor):
                self.has_backbone |= any(id(t) in self._lasting and t.ndim > 1 for t in inputs)
            return result
        written = written_by(operation, args, kwargs)
        if not written and not tensors_in(result := operation(*args, **kwargs)):
            self.usable &= not reads_values(operation)
            return result
        # Gradients that a layer turns off, or writes by hand, would be different in a repeat.
        self.usable &= torch.is_grad_enabled() == self._with_gradients
        arguments = _mapped((args, kwargs), lambda value: self._kept(value, written))
        if written:
            result = operation(*args, **kwargs)
        made = [*tensors_in(result), *written]
        numbers = list(range(self._count, self._count + len(made)))
        self._count += len(made)
        self._slots.update({tensor: _Slot(n) for tensor, n in zip(made, numbers, strict=True)})
        self._steps.append(_Step(operation, arguments, numbers))
        return result

    def _kept(self, value: Any, written: list[Tensor]) -> Any:
        if not isinstance(value, Tensor):
            # Such as a slice that ends at a tensor, or a container of the network's own kind.
            inside = (value.start, value.stop) if isinstance(value, slice) else value
            self.usable &= not any(tensor in self._slots for tensor in tensors_in(inside))
            return value
        slot = self._slots.get(value)
        if slot is not None:
            self._last_use[slot.key] = len(self._steps)
            return slot
        if any(value is target for target in written):
            # The tensor behind a view would change unseen.
            self.usable &= not is_view(value) and id(value) not in self._lasting
            return _Overwritten(value.clone())
        # The pass may go on to change it in place.
        return value if id(value) in self._lasting else value.clone()

    def repeat(self, draw: State) -> Tensor:
        """What the watched pass would have returned with this draw."""
        values: dict[str | int, Tensor] = dict(draw.items())

        def filled(value: Any) -> Any:
            if isinstance(value, _Slot):
                return values[value.key]
            return value.value.clone() if isinstance(value, _Overwritten) else value

        for index, (operation, arguments, numbers) in enumerate(self._steps):
            args, kwargs = _mapped(arguments, filled)
            made = [*tensors_in(operation(*args, **kwargs)), *written_by(operation, args, kwargs)]
            values.update(zip(numbers, made, strict=True))
            for key in self._expiring.get(index, ()):
                del values[key]
        assert self._output is not None
        return values[self._output.key]


def agrees(attempt: Callable[[], Tensor], expected: Tensor) -> bool:
    """Whether a fast path runs, and gives the plain path's logits but for rounding."""
    try:
        logits = attempt()
    except Exception:  # Such as `.view` on channels-last data, or an operation that vmap lacks.
        return False
    # GPUs convolve float32 at about half precision by default.
    epsilon = torch.finfo(expected.dtype if expected.is_cpu else torch.float16).eps
    tolerance = epsilon**0.5 * expected.nan_to_num(0, 0, 0).abs().max().item()
    return logits.shape == expected.shape and torch.allclose(logits, expected, 0, tolerance)


# For each network, the batch of this step and its replay.
_STEP: ContextVar[dict[nn.Module, tuple[Inputs, Replay]] | None] = ContextVar("step", default=None)
_VERDICTS: WeakKeyDictionary[nn.Module, tuple[tuple, bool]] = WeakKeyDictionary()


@contextmanager
def sharing_backbones() -> Iterator[None]:
    """All passes inside must go through one backward pass, since they share their graph."""
    token = _STEP.set({})
    try:
        yield
    finally:
        _STEP.reset(token)


@torch.no_grad()
def _can_share(net: nn.Module, draw: State, x: Inputs) -> bool:
    """Checked against the plain path in evaluation mode, where nothing is random."""
    if net not in _VERDICTS or _VERDICTS[net][0] != layout_of(x):
        draw = cloned(draw.items())
        other = {name: 1.5 * tensor + 0.01 for name, tensor in draw.items()}
        watched = private_copy(net, draw)
        probe = matched_to(net, x[:2])
        replay = Replay(watched, draw)
        with torch.autocast(main_input(x).device.type, enabled=False):
            replay.record(lambda: call(watched, probe))
            verdict = (
                replay.usable
                and replay.has_backbone
                and agrees(lambda: replay.repeat(other), call(private_copy(net, other), probe))
            )
        _VERDICTS[net] = (layout_of(x), verdict)
    return _VERDICTS[net][1]


def run_particle(net: nn.Module, draw: State, x: Inputs, plainly: Callable[[], Any]) -> Any:
    """What `plainly()` gives, which runs `net` on `x` with `draw`."""
    step = _STEP.get()
    if step is None or not torch.is_grad_enabled() or not _can_share(net, draw, x):
        return plainly()
    if net in step and step[net][0] is x:
        return step[net][1].repeat(draw) if step[net][1].usable else plainly()
    step[net] = (x, Replay(net, draw))
    return step[net][1].record(plainly)
