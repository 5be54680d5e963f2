"""Posterior draws, kept ready to run, and the fastest way that gives the plain answer."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.func import vmap

from bayes_avu._support.torch_internals import without_vmap_warnings
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.networks import chunks
from bayes_avu.networks.copies import private_copy, stand_ins_for
from bayes_avu.networks.folding import FoldedNetwork, foldable_pairs
from bayes_avu.networks.functional import check_draw_is_read
from bayes_avu.networks.replay import Replay, agrees
from bayes_avu.prediction.batchnorm import examples_per_pass
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.snapshot import Snapshot

# Beside the snapshot: its scales, and a draw in the making, before and after folding.
_WORKING_COPIES = 4
# With more examples than this, the calls' overhead no longer matters.
_MOST_STACKED_EXAMPLES = 2

State = dict[str, Tensor]


class DrawBank:
    """Runs a snapshot's draws with these `numbers` on inputs like `x`, within `memory` bytes.

    Draws that do not fit are made again from their seeds for each batch. With `fast`, the layers
    before the first drawn tensor run once; or else BatchNorm is folded, and a few examples run all
    draws in one call. Each of these is used only if it reproduces the plain network on `x`.
    """

    def __init__(
        self, snapshot: Snapshot, x: Tensor, numbers: Sequence[int], memory: int, fast: bool
    ) -> None:
        self.snapshot, self.numbers, self.fast = snapshot, list(numbers), fast
        self._settings = (x.shape[1:], x.dtype, memory, fast)
        self._probe = x[:2].clone()
        with torch.autocast(x.device.type, enabled=False):
            self.chunk, room_for_draws = self._divide(memory)
            check_draw_is_read(snapshot.network, snapshot.means(), self._probe)
            state = snapshot.state(0)
            self.backbone: tuple[nn.Module, State] | None = None
            self.backbone = self._shared_backbone(state) if fast else None
            self.folded = self._fastest_network(state)
        first = self._converted(state)
        del state
        draw_bytes = sum(tensor.nbytes for tensor in first.values())
        self.capacity = min(len(numbers), room_for_draws // draw_bytes)
        self._stack = {
            name: tensor.new_empty_strided(
                (self.capacity, *tensor.shape), (tensor.numel(), *tensor.stride())
            )
            for name, tensor in first.items()
        }
        self._kept: dict[int, State] = {}

    def suits(self, x: Tensor, numbers: Sequence[int], memory: int, fast: bool) -> bool:
        same_draws = list(numbers) == self.numbers[: len(numbers)]
        return self._settings == (x.shape[1:], x.dtype, memory, fast) and same_draws

    def _divide(self, memory: int) -> tuple[int, int]:
        """The examples to run at once, and the bytes left for draws."""
        snapshot, net = self.snapshot, self.snapshot.network({})
        free = memory - snapshot.weight_bytes - _WORKING_COPIES * snapshot.drawn_bytes
        each = chunks.LIVE_ACTIVATIONS * chunks.activation_bytes(net, self._probe)
        least = 1 if snapshot.reference is None else examples_per_pass(snapshot.reference)
        if free < least * each:
            raise ValueError(
                f"max_memory_mb={memory // 2**20} is too little for this network and these inputs; "
                f"it needs {(memory - free + least * each) // 2**20 + 1}"
            )
        chunk = chunks.chunk_size(net, self._probe, free // 2)
        return chunk, free - max(least, chunk) * each

    def _shared_backbone(self, state: State) -> tuple[nn.Module, State] | None:
        """A network to watch, and its tensors that stand for a draw; or `None`."""
        snapshot, varying = self.snapshot, self.snapshot.means()
        net = snapshot.network(varying)
        if not self._recorded(net, varying, self._probe).has_backbone:
            return None
        other = snapshot.state(1)
        if any(state[name].equal(other[name]) for name in varying):
            return None  # As when a chain stays where it is: nothing shows what a draw changes.
        # The backbone's BatchNorm statistics are the same in every draw.
        varying |= {n: t for n, t in state.items() if n not in varying and not t.equal(other[n])}
        expected = snapshot.network(other)(self._probe)
        for layout in (torch.channels_last, torch.preserve_format):
            weights = {name: p for name, p in net.named_parameters() if p.ndim == 4} | varying
            laid = {n: t.to(memory_format=layout) if t.ndim == 4 else t for n, t in weights.items()}
            self.backbone = snapshot.network(state | laid), {name: laid[name] for name in varying}
            if agrees(partial(self._repeated, other), expected):
                return self.backbone
        return None

    def _repeated(self, state: State) -> Tensor:
        assert self.backbone is not None
        replay = self._recorded(self._network(self.backbone[1]), self.backbone[1], self._probe)
        return replay.repeat(state) if replay.usable else torch.empty(0)

    @staticmethod
    def _recorded(
        net: nn.Module, varying: State, x: Tensor, describer: Describer | None = None
    ) -> Replay:
        replay = Replay(varying, [*net.parameters(), *net.buffers()])
        replay.record(lambda: net(x) if describer is None else describer(net, x))
        return replay

    def _fastest_network(self, state: State) -> FoldedNetwork:
        net = self.snapshot.net
        if self.fast and self.backbone is None:
            expected = self.snapshot.network(state)(self._probe)
            pairs = foldable_pairs(net, self._probe)
            for channels_last in (True, False):
                self.folded = FoldedNetwork(net, pairs, channels_last)
                if agrees(partial(self._call, self._converted(state), self._probe), expected):
                    return self.folded
        return FoldedNetwork(net, {}, channels_last=False)

    def _converted(self, state: State) -> State:
        if self.backbone is None:
            return self.folded.convert(state)
        return {n: torch.empty_like(like).copy_(state[n]) for n, like in self.backbone[1].items()}

    def _state(self, draw: int) -> State:
        if draw not in self._kept:
            state = self._converted(self.snapshot.state(self.numbers[draw]))
            if draw >= self.capacity:
                return state
            self._kept[draw] = {name: self._stack[name][draw].copy_(state[name]) for name in state}
        return self._kept[draw]

    def _network(self, state: State) -> nn.Module:
        """New for each use, so that nothing which a layer keeps outlives its draw."""
        net = self.folded.net if self.backbone is None else self.backbone[0]
        return private_copy(net, stand_ins_for(net, state))

    def _call(self, state: State, x: Tensor) -> Tensor:
        return self._network(state)(x)

    def _one_by_one(self, x: Tensor, draws: range) -> Tensor:
        networks = (self._network(self._state(draw)) for draw in draws)
        return torch.stack([chunks.run_in_chunks(net, x, self.chunk) for net in networks])

    def _stacked(self, x: Tensor, draws: range) -> Tensor:
        for draw in draws:
            self._state(draw)
        run, step = vmap(self._call, in_dims=(0, None)), max(1, self.chunk // len(x))
        slices = [draws[start : start + step] for start in range(0, len(draws), step)]
        groups = [
            run({n: t[s.start : s.stop : s.step] for n, t in self._stack.items()}, x)
            for s in slices
        ]
        return at_least_float32(torch.cat(groups))

    def _through_backbone(self, x: Tensor, draws: range, describer: Describer | None) -> Tensor:
        assert self.backbone is not None
        parts = []
        for part in x.split(self.chunk):
            replay = self._recorded(
                self._network(self.backbone[1]), self.backbone[1], part, describer
            )
            if replay.usable:
                parts.append(torch.stack([replay.repeat(self._state(draw)) for draw in draws]))
            else:
                parts.append(self._one_by_one(part, draws))
        return at_least_float32(torch.cat(parts, 1))

    @cached_property
    def can_stack(self) -> bool:
        if not self.fast or self.capacity < 2:
            return False
        without_vmap_warnings()
        with torch.autocast(self._probe.device.type, enabled=False):
            expected = self._one_by_one(self._probe, range(2))
            return agrees(partial(self._stacked, self._probe, range(2)), expected)

    def logits(self, x: Tensor, draws: range, describer: Describer | None = None) -> Tensor:
        """`[draw, example, ..., class]`. `describer` is shown the network of the means."""
        # With the running statistics, the recorded pass is that very network.
        if describer is not None and (self.backbone is None or self.snapshot.per_draw):
            chunks.run_in_chunks(partial(describer, self.snapshot.network({})), x, self.chunk)
            describer = None
        if self.backbone is not None:
            return self._through_backbone(x, draws, describer)
        few = len(x) <= _MOST_STACKED_EXAMPLES and draws.stop <= self.capacity
        return self._stacked(x, draws) if few and self.can_stack else self._one_by_one(x, draws)
