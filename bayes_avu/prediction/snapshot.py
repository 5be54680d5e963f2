"""A private copy of a posterior, and its draws, kept ready to run from one call to the next."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import checksum
from bayes_avu._support.torch_internals import (
    batch_norm_layers,
    forward_hook_ids,
    without_vmap_warnings,
)
from bayes_avu.core.choices import Sampling
from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.errors import SharedStatisticsWarning, warn
from bayes_avu.inference.guide import MeanField
from bayes_avu.inference.network import BayesianNetwork
from bayes_avu.networks import batchnorm, copies, functional
from bayes_avu.networks.batchnorm import DrawStatistics
from bayes_avu.networks.copies import State, private_copy
from bayes_avu.networks.functional import Inputs, call, check_draw_is_read, matched_to
from bayes_avu.networks.replay import Replay, agrees
from bayes_avu.prediction.descriptors import Describer, watch
from bayes_avu.prediction.latents import OtherWeights

# Beside the snapshot: its scales, and a draw in the making, before and after folding.
_WORKING_COPIES = 4
# With more examples than this, the calls' overhead no longer matters.
_MOST_STACKED_EXAMPLES = 2


def estimated_layers(bnn: BayesianNetwork) -> list[str]:
    """The BatchNorm layers that get statistics for each draw, if a draw can change their input."""
    frozen = bnn.frozen_batch_norms
    return [name for name in batch_norm_layers(bnn.net) if name not in frozen]


def _checksums(bnn: BayesianNetwork) -> tuple[int, int | None]:
    """Of all that a draw's statistics depend on: the network, and the reference inputs."""
    network = bnn.checksum(t for t in bnn.net.state_dict().values() if isinstance(t, Tensor))
    return network, None if bnn.reference.inputs is None else checksum([bnn.reference.inputs])


def _stored_statistics(bnn: BayesianNetwork) -> DrawStatistics | None:
    """Those that the model came with, unless it has changed since."""
    stored = bnn.reference.statistics
    if stored is None or stored.frozen != bnn.frozen_batch_norms:
        return None
    network, reference = _checksums(bnn)
    fits = network == stored.network_checksum and reference in (None, stored.reference_checksum)
    return stored if fits else None


def _settings(bnn: BayesianNetwork, sampling: Sampling) -> list:
    """All that the draws depend on, but for the values of tensors."""
    layers = [
        (
            id(layer),
            forward_hook_ids(layer),
            [
                v
                for name, v in vars(layer).items()
                if type(v) in copies.ATOMS and name != "training"
            ],
        )
        for layer in bnn.net.modules()
    ]
    model = bnn.frozen_batch_norms, bnn.reference.statistics, bnn.samples, dict(bnn.noise_names)
    return [layers, model, sampling.seed, sampling.antithetic, sampling.batchnorm]


def _tensors(net: nn.Module, guide: MeanField, reference: Tensor | None) -> list[Tensor]:
    tensors = [*net.parameters(), *net.buffers(), *guide.raw_scales]
    return tensors if reference is None else [*tensors, reference]


def _same(one: Tensor, other: Tensor) -> bool:
    return (one.device, one.dtype) == (other.device, other.dtype) and one.equal(other)


class Snapshot:
    """The posterior as it is now. Nothing done here touches the user's model.

    Args:
        other: The weights of another guide or of MCMC, in place of the network's own.

    Attributes:
        net: The means, with the running statistics.
        means: Those of its tensors that a draw replaces.
        layers: The BatchNorm layers that have their own statistics in each draw.
        distinct_draws: How many different draws can be made, if only stored statistics are there.
    """

    def __init__(
        self, bnn: BayesianNetwork, sampling: Sampling, other: OtherWeights | None = None
    ) -> None:
        net = copies.copy_modules(bnn.net, copies.cloned(bnn.net.named_parameters()))
        guide = copies.copy_network(bnn.mean_field)
        reference = None if bnn.reference.inputs is None else bnn.reference.inputs.clone()
        self._settings = _settings(bnn, sampling)
        self._tensors = _tensors(net, guide, reference)
        unmerged = copies.in_training_mode(net)
        weights = dict(unmerged.named_parameters())
        self.means: State = {name: weights[name] for name in bnn.bayesian_names}
        if other is not None:
            self.means = self._like_means(other.means)
        self.net = private_copy(unmerged, self.means)
        self.reference = None if reference is None else matched_to(net, reference)
        self.origin = DrawOrigin(
            sampling.seed, bnn.checksum(self.means.values()), sampling.antithetic
        )

        self._unfrozen = estimated_layers(bnn) if sampling.batchnorm == "per_draw" else []
        self.stored = _stored_statistics(bnn) if self._unfrozen and other is None else None
        self._statistics: dict[int, State] = {}
        self.layers: list[str] = []
        self.distinct_draws: int | None = None
        if self.stored is not None:
            self._use(self.stored)
        elif self.reference is not None:
            self.layers = self._layers_that_vary(self.reference[:2])
        batchnorm.prepare_for_estimation(self.net, self.layers)
        batchnorm.warn_if_batch_dependent(self.net)

        self._weights: Callable[[int], State]
        if other is not None:
            self._weights = other.draw
        elif bnn.samples is not None:
            self._weights = bnn.samples.at
        else:
            seeding = dict(bnn.noise_names), self.origin.seed, self.origin.antithetic
            self._weights = partial(guide.draw, self.means, *seeding)

    def _use(self, stored: DrawStatistics) -> None:
        self.layers = list({name.rpartition(".")[0] for name in stored.tensors})
        if self.reference is None:  # Other draws would have no statistics.
            self.origin = replace(self.origin, seed=stored.seed, antithetic=stored.antithetic)
            self.distinct_draws = len(stored)
        if (stored.seed, stored.antithetic) == (self.origin.seed, self.origin.antithetic):
            tensors = {name: matched_to(self.net, t) for name, t in stored.tensors.items()}
            for number in range(len(stored)):
                self._statistics[number] = {name: t[number] for name, t in tensors.items()}

    def _like_means(self, weights: State) -> dict[str, Tensor]:
        return {name: weights[name].to(mean) for name, mean in self.means.items()}

    def _layers_that_vary(self, x: Inputs) -> list[str]:
        """Those whose input changes with the Bayesian weights, or that have no statistics at all.

        The others keep their running statistics, which come from far more data than the reference.
        """
        if not self._unfrozen:
            return []
        changed = {name: mean.cos() for name, mean in self.means.items()}
        before, after = (
            watch(net, x, self._unfrozen, lambda _, inputs: checksum([inputs]))[1]
            for net in (private_copy(self.net), private_copy(self.net, changed))
        )
        same = dict(before.items() & after.items())
        layers = batch_norm_layers(self.net)
        return [n for n in self._unfrozen if n not in same or layers[n].running_mean is None]

    def warn_if_statistics_are_missing(self, x: Inputs) -> None:
        if self.reference is None and self.stored is None and self._layers_that_vary(x):
            warn(
                "the model has no reference inputs, so all draws share BatchNorm's running "
                "statistics, which makes predictions underconfident. Call "
                "bnn.set_reference(training_inputs), or pass batchnorm='shared'.",
                SharedStatisticsWarning,
            )

    def is_current(self, bnn: BayesianNetwork, sampling: Sampling) -> bool:
        """By value, since version counters miss writes through `.data` and fused optimisers."""
        now = _tensors(bnn.net, bnn.mean_field, bnn.reference.inputs)
        return (
            _settings(bnn, sampling) == self._settings
            and len(now) == len(self._tensors)
            and all(map(_same, self._tensors, now))
        )

    def state(self, number: int) -> dict[str, Tensor]:
        """The weights and BatchNorm statistics to put into `net` for one draw."""
        number = number % self.distinct_draws if self.distinct_draws else number
        weights = self._like_means(self._weights(number))
        if self.layers and number not in self._statistics:
            assert self.reference is not None
            with torch.autocast(self.reference.device.type, enabled=False):
                self._statistics[number] = batchnorm.estimate_statistics(
                    private_copy(self.net, weights), self.layers, self.reference
                )
        return {**weights, **self._statistics.get(number, {})}

    def statistics(self, count: int) -> dict[str, Tensor]:
        """`[draw, channel]` for the first draws, by the name of the buffer."""
        for number in set(range(count)) - set(self._statistics):
            self.state(number)
        each = [self._statistics[number] for number in range(count)]
        return {name: torch.stack([one[name] for one in each]).cpu() for name in each[0]}


class DrawBank:
    """Runs a snapshot's draws within a memory budget, by the fastest way that gives their answer.

    Draws that do not fit are made again from their seeds for each batch. With `fast`, the layers
    before the first drawn tensor run once; or else BatchNorm is folded, and a few examples run all
    draws in one call. Each of these is used only if it reproduces the plain network on a probe.

    Attributes:
        lock: Threads take turns with it. One pass already uses every core.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.lock = threading.RLock()
        self._settings: tuple = ()
        self._numbers: list[int] = []
        self.logit_shapes: dict[tuple, torch.Size] = {}

    def prepare(self, x: Inputs, numbers: Sequence[int], memory: int, fast: bool) -> None:
        """Get ready for inputs like `x`, and the draws of these numbers, unless it is ready."""
        settings = functional.layout_of(x), memory, fast
        if settings == self._settings and list(numbers) == self._numbers[: len(numbers)]:
            return
        self._settings = ()
        self._numbers = list(numbers)
        self._kept: dict[int, State] = {}
        self._stack: dict[str, Tensor] = {}
        self._can_stack: bool | None = None if fast else False
        probe = x[:2]
        with torch.autocast(functional.main_input(x).device.type, enabled=False):
            room_for_draws = self._divide(memory, probe)
            self.snapshot.warn_if_statistics_are_missing(probe)
            check_draw_is_read(self.snapshot.net, self.snapshot.means, probe)
            first = self._choose_path(probe, fast)
        self._capacity = min(len(numbers), room_for_draws // _bytes(first.values()))
        for name, tensor in first.items():
            self._stack[name] = tensor.new_empty_strided(
                (self._capacity, *tensor.shape), (tensor.numel(), *tensor.stride())
            )
        self._settings = settings

    def _divide(self, memory: int, probe: Inputs) -> int:
        """Set the number of examples to run at once, and give the bytes left for draws."""
        snapshot = self.snapshot
        net = private_copy(snapshot.net)
        free = memory - _bytes(net.parameters()) - _WORKING_COPIES * _bytes(snapshot.means.values())
        each = functional.bytes_per_example(net, probe)
        least = each
        if snapshot.layers and snapshot.reference is not None:  # Such as crops of larger images.
            per_reference = functional.bytes_per_example(net, snapshot.reference)
            least = max(each, per_reference * batchnorm.examples_per_pass(snapshot.reference))
        if free < least:
            raise ValueError(
                f"max_memory_mb={memory // 2**20} is too little for this network and these inputs; "
                f"it needs {(memory - free + least) // 2**20 + 1}"
            )
        self._chunk = functional.chunk_size(net, probe, free // 2)
        return free - max(least, self._chunk * each)

    def _choose_path(self, probe: Inputs, fast: bool) -> State:
        """Take the first fast path that works, or else the plain one. Gives a draw in its form."""
        state = self.snapshot.state(0)
        self._set_path(state, False, {}, torch.preserve_format)
        if not fast:
            return state
        expected = self._one_by_one(probe, [state])
        has_backbone = self._record(probe).has_backbone
        layouts = torch.channels_last, torch.preserve_format
        for shares_backbone, layout in product([True] * has_backbone + [False], layouts):
            pairs = {} if shares_backbone else batchnorm.foldable_pairs(self.snapshot.net, probe)
            self._set_path(state, shares_backbone, pairs, layout)
            converted = self._convert(state)
            run = self._through_backbone if shares_backbone else self._one_by_one
            if agrees(partial(run, probe, [converted]), expected):
                return converted
        return self._choose_path(probe, fast=False)

    def _set_path(
        self, drawn: State, shares_backbone: bool, pairs: dict, layout: torch.memory_format
    ) -> None:
        snapshot = self.snapshot
        self._shares_backbone = shares_backbone
        self._pairs = pairs
        self._layout = layout
        self._net = batchnorm.without_batch_norms(snapshot.net, pairs)
        if shares_backbone:
            for weight in self._net.parameters():
                weight.data = self._laid_out(weight.data)
        # In a recorded pass these stand for a draw. So that pass is the network of the means.
        at_means = dict(snapshot.net.named_buffers(), **snapshot.means)
        self._stand_ins = {name: at_means[name] for name in drawn}

    def _laid_out(self, tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=self._layout) if tensor.ndim == 4 else tensor

    def _convert(self, state: State) -> State:
        folded = batchnorm.folded_state(self.snapshot.net, self._pairs, state)
        return {name: self._laid_out(tensor) for name, tensor in folded.items()}

    def _state(self, draw: int) -> State:
        if draw not in self._kept:
            state = self._convert(self.snapshot.state(self._numbers[draw]))
            if draw >= self._capacity:
                return state
            self._kept[draw] = {name: self._stack[name][draw].copy_(state[name]) for name in state}
        return self._kept[draw]

    def _run(self, x: Inputs, state: State) -> Tensor:
        """The network is new for each draw, so that nothing which a layer keeps outlives one."""
        return functional.run_in_chunks(private_copy(self._net, state), x, self._chunk)

    def _one_by_one(self, x: Inputs, states: Iterable[State]) -> Tensor:
        return torch.stack([self._run(x, state) for state in states])

    def _record(self, x: Inputs, run: Callable = call) -> Replay:
        net = private_copy(self._net, self._stand_ins)
        replay = Replay(net, self._stand_ins)
        replay.record(partial(run, net, x))
        return replay

    def _through_backbone(self, x: Inputs, states: Iterable[State], run: Callable = call) -> Tensor:
        replay = self._record(x, run)
        if not replay.usable:
            return self._one_by_one(x, states)
        return at_least_float32(torch.stack([replay.repeat(state) for state in states]))

    def _stacked(self, x: Inputs, draws: range) -> Tensor:
        for draw in draws:
            self._state(draw)
        rows = slice(draws.start, draws.stop, draws.step)
        run = torch.vmap(partial(self._run, x), chunk_size=max(1, self._chunk // len(x)))
        return run({name: tensor[rows] for name, tensor in self._stack.items()})

    def outputs(self, x: Inputs, draws: range, describer: Describer | None) -> Tensor:
        """`[draw, example, ...]`. `describer` is shown the network of the means."""
        if self._shares_backbone:
            parts = [
                self._through_backbone(part, map(self._state, draws), describer or call)
                for part in functional.split(x, self._chunk)
            ]
            return torch.cat(parts, 1)
        if describer is not None:
            functional.run_in_chunks(private_copy(self.snapshot.net), x, self._chunk, describer)
        if len(x) <= _MOST_STACKED_EXAMPLES and max(2, draws.stop) <= self._capacity:
            if self._can_stack is None:
                without_vmap_warnings()
                with torch.autocast(functional.main_input(x).device.type, enabled=False):
                    expected = self._one_by_one(x, map(self._state, range(2)))
                    self._can_stack = agrees(partial(self._stacked, x, range(2)), expected)
            if self._can_stack:
                return self._stacked(x, draws)
        return self._one_by_one(x, map(self._state, draws))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


# Outside the model, so that copies and saved files carry no draws.
_BANKS: WeakKeyDictionary[BayesianNetwork, DrawBank] = WeakKeyDictionary()
_BANKS_LOCK = threading.RLock()


# What is cached in inference mode could not be used outside it.
@torch.inference_mode(False)
@torch.no_grad()
def bank_of(
    bnn: BayesianNetwork, sampling: Sampling, other: OtherWeights | None = None
) -> DrawBank:
    """The draws of the network's own posterior stay cached until it changes or is dropped."""
    if other is not None:
        return DrawBank(Snapshot(bnn, sampling, other))
    with _BANKS_LOCK:
        if bnn not in _BANKS or not _BANKS[bnn].snapshot.is_current(bnn, sampling):
            _BANKS.pop(bnn, None)  # Free the old draws before making new ones.
            _BANKS[bnn] = DrawBank(Snapshot(bnn, sampling))
        return _BANKS[bnn]


@torch.no_grad()
def draw_statistics(bnn: BayesianNetwork) -> DrawStatistics | None:
    """The BatchNorm statistics of the draws that the model makes by default, if it needs any."""
    bank = bank_of(bnn, bnn.sampling)
    snapshot = bank.snapshot
    if snapshot.reference is None or not snapshot.layers:
        return snapshot.stored
    with bank.lock:
        tensors = snapshot.statistics(
            bnn.samples.count if bnn.samples else bnn.sampling.num_samples
        )
    seeding = snapshot.origin.seed, snapshot.origin.antithetic
    return DrawStatistics(tensors, *seeding, *_checksums(bnn), bnn.frozen_batch_norms)
