"""Several draws on one batch in training, with the layers before the first draw run once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bayes_avu.inference.private import private_copy, stand_ins_for
from bayes_avu.inference.tail import Tail, agrees

# For each network, the batch of this step and its tail.
_STEP: ContextVar[dict[nn.Module, tuple[Tensor, Tail]] | None] = ContextVar("step", default=None)
_VERDICTS: WeakKeyDictionary[nn.Module, tuple[torch.Size, bool]] = WeakKeyDictionary()


@contextmanager
def sharing_trunks() -> Iterator[None]:
    """All passes inside must go through one backward pass, since they share their graph."""
    token = _STEP.set({})
    try:
        yield
    finally:
        _STEP.reset(token)


@torch.no_grad()
def _can_share(net: nn.Module, draw: Mapping[str, Tensor], x: Tensor) -> bool:
    """Checked against the plain path in evaluation mode, where nothing is random."""
    if net not in _VERDICTS or _VERDICTS[net][0] != x.shape[1:]:
        means = {name: net.get_parameter(name).detach().clone() for name in draw}
        other = {name: 1.5 * tensor.detach() + 0.01 for name, tensor in draw.items()}
        first, second = (private_copy(net, stand_ins_for(net, own)) for own in (means, other))
        tail = Tail(means, [*first.parameters(), *first.buffers()])
        with torch.autocast(x.device.type, enabled=False):
            probe = x[:2].to(next(iter(means.values())).dtype) if x.is_floating_point() else x[:2]
            tail.record(lambda: first(probe))
            useful = tail.usable and tail.has_trunk
            verdict = useful and agrees(lambda: tail.repeat(other), second(probe))
        _VERDICTS[net] = (x.shape[1:], verdict)
    return _VERDICTS[net][1]


def run_particle(
    net: nn.Module, draw: Mapping[str, Tensor], x: Tensor, plainly: Callable[[], Any]
) -> Any:
    """What `plainly()` gives, which runs `net` on `x` with `draw`."""
    step = _STEP.get()
    if step is None or not torch.is_grad_enabled() or not _can_share(net, draw, x):
        return plainly()
    if net in step and step[net][0] is x:
        return step[net][1].repeat(draw) if step[net][1].usable else plainly()
    step[net] = (x, Tail(draw, [*net.parameters(), *net.buffers()]))
    return step[net][1].record(plainly)
