"""A private copy of a posterior, from which numbered draws are made."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from bayes_avu._support.torch_internals import batch_norm_layers, forward_hook_ids
from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.core.samples import Samples
from bayes_avu.core.sampling import Sampling
from bayes_avu.networks.chunks import matched_to
from bayes_avu.networks.copies import copy_modules, in_training_mode, private_copy, stand_ins_for
from bayes_avu.prediction import batchnorm
from bayes_avu.prediction.batchnorm import DrawStatistics, ReferenceInputs


class WeightDraws(Protocol):
    """How a posterior's weights scatter about their means."""

    @property
    def samples(self) -> Samples | None:
        """The only draws that there are, or `None` if a seed makes any number."""

    def tensors(self) -> Sequence[Tensor]:
        """All that the draws depend on, beside the means."""

    def clone(self) -> "WeightDraws":
        """A copy that later training leaves alone."""

    def draw(
        self, means: Mapping[str, Tensor], seed: int, number: int, antithetic: bool
    ) -> dict[str, Tensor]:
        """One draw of each tensor, the same in every call."""


class Posterior(Protocol):
    """A network whose weights are uncertain, whatever their distribution."""

    @property
    def net(self) -> nn.Module: ...

    @property
    def reference(self) -> ReferenceInputs: ...

    @property
    def sampling(self) -> Sampling: ...

    @property
    def frozen_batch_norms(self) -> tuple[str, ...]: ...

    @property
    def beta(self) -> float | None: ...

    def means(self) -> Mapping[str, Tensor]: ...

    def weight_draws(self) -> WeightDraws: ...


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, total)
    return total


def posterior_checksum(bnn: Posterior) -> int:
    return checksum((*bnn.means().values(), *bnn.weight_draws().tensors()))


def estimated_layers(bnn: Posterior) -> list[str]:
    """The BatchNorm layers whose statistics are estimated for each draw."""
    frozen = bnn.frozen_batch_norms
    return [name for name in batch_norm_layers(bnn.net) if name not in frozen]


def _network_checksum(bnn: Posterior) -> int:
    tensors = (t for t in bnn.net.state_dict().values() if isinstance(t, Tensor))
    return checksum((*tensors, *bnn.weight_draws().tensors()))


def _reference_checksum(bnn: Posterior) -> int | None:
    return None if bnn.reference.inputs is None else checksum([bnn.reference.inputs])


def stored_statistics(bnn: Posterior) -> DrawStatistics | None:
    """Those that the model came with, unless it has changed since."""
    stored = bnn.reference.statistics
    fits = (
        stored is not None
        and {name.rpartition(".")[0] for name in stored.tensors} == set(estimated_layers(bnn))
        and _reference_checksum(bnn) in (None, stored.reference_checksum)
        and _network_checksum(bnn) == stored.network_checksum
    )
    return stored if fits else None


def _structure(bnn: Posterior) -> list:
    hooks = [(id(module), *forward_hook_ids(module)) for module in bnn.net.modules()]
    return [*hooks, bnn.frozen_batch_norms, id(bnn.reference.statistics)]


def _sources(bnn: Posterior) -> Iterator[Tensor]:
    yield from (*bnn.net.parameters(), *bnn.net.buffers())
    if bnn.reference.inputs is not None:
        yield bnn.reference.inputs


def _same(one: Tensor, other: Tensor) -> bool:
    if one is other:  # Stored samples, which never change.
        return True
    return (one.device, one.dtype) == (other.device, other.dtype) and torch.equal(one, other)


class Snapshot:
    """The posterior as it is now. Nothing done here touches the user's model.

    Args:
        per_draw: Give each draw its own BatchNorm statistics, if the model has them stored or has
            reference inputs to estimate them from.

    Attributes:
        net: The means, with the running statistics.
        distinct_draws: How many different draws can be made, if only stored statistics are there.
    """

    def __init__(self, bnn: Posterior, seed: int, per_draw: bool, antithetic: bool = False) -> None:
        self._asked = (seed, per_draw, antithetic, _structure(bnn))
        copies = {id(tensor): tensor.detach().clone() for tensor in _sources(bnn)}
        self._sources = [copies[id(tensor)] for tensor in _sources(bnn)]
        source = in_training_mode(copy_modules(bnn.net, copies))
        self.net = private_copy(source)
        weights = dict(source.named_parameters())
        self._means = {name: weights[name].detach() for name in bnn.means()}
        self._weights = bnn.weight_draws().clone()
        self._layers = estimated_layers(bnn) if per_draw else []
        self._statistics: dict[int, dict[str, Tensor]] = {}
        self.reference, self.distinct_draws = None, None
        if self._layers and bnn.reference.inputs is not None:
            self.reference = matched_to(self.net, self._sources[-1])
        stored = stored_statistics(bnn) if self._layers else None
        if stored is not None and self.reference is None:
            seed, antithetic, self.distinct_draws = stored.seed, stored.antithetic, len(stored)
        if stored is not None and (stored.seed, stored.antithetic) == (seed, antithetic):
            tensors = {name: matched_to(self.net, t) for name, t in stored.tensors.items()}
            self._statistics = {
                draw: {name: t[draw] for name, t in tensors.items()} for draw in range(len(stored))
            }
        self.lacks_statistics = bool(self._layers) and self.reference is None and stored is None
        self.per_draw = bool(self._layers) and not self.lacks_statistics
        self.origin = DrawOrigin(seed, posterior_checksum(bnn), antithetic)
        if self.per_draw:
            batchnorm.prepare_for_estimation(self.net, self._layers)
        batchnorm.warn_if_batch_dependent(self.net)

    def is_current(
        self, bnn: Posterior, seed: int, per_draw: bool, antithetic: bool = False
    ) -> bool:
        """By value, since version counters miss writes through `.data` and fused optimisers."""
        if (seed, per_draw, antithetic, _structure(bnn)) != self._asked:
            return False
        now = [*_sources(bnn), *bnn.weight_draws().tensors()]
        then = [*self._sources, *self._weights.tensors()]
        return len(now) == len(then) and all(map(_same, then, now))

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.net.parameters())

    @property
    def drawn_bytes(self) -> int:
        return sum(mean.nbytes for mean in self._means.values())

    def means(self) -> dict[str, Tensor]:
        return dict(self._means)

    def network(self, state: Mapping[str, Tensor]) -> nn.Module:
        """A new network for the caller alone, with these tensors in place."""
        return private_copy(self.net, stand_ins_for(self.net, state))

    def state(self, draw: int) -> dict[str, Tensor]:
        """The weights and BatchNorm statistics to put into `net` for one draw."""
        seed, antithetic = self.origin.seed, self.origin.antithetic
        draw = draw % self.distinct_draws if self.distinct_draws else draw
        weights = self._weights.draw(self._means, seed, draw, antithetic)
        if not self.per_draw:
            return weights
        if draw not in self._statistics:
            assert self.reference is not None
            with torch.autocast(self.reference.device.type, enabled=False):
                self._statistics[draw] = batchnorm.estimate_statistics(
                    self.network(weights), self._layers, self.reference
                )
        return weights | self._statistics[draw]

    def statistics(self, bnn: Posterior, num_draws: int) -> DrawStatistics | None:
        """Those of the first draws, to store with `bnn`, of which this is the current snapshot."""
        if not self.per_draw or self.reference is None:
            return stored_statistics(bnn) if self.per_draw else None
        for draw in range(num_draws):
            if draw not in self._statistics:
                self.state(draw)
        tensors = {
            name: torch.stack([self._statistics[draw][name] for draw in range(num_draws)]).cpu()
            for name in self._statistics[0]
        }
        checksums = _network_checksum(bnn), _reference_checksum(bnn)
        return DrawStatistics(tensors, self.origin.seed, self.origin.antithetic, *checksums)
