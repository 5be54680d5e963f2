"""A private copy of a posterior, from which numbered draws are made."""

import zlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from bayes_avu._support.torch_internals import batch_norm_layers, forward_hook_ids
from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.private import private_copy, stand_ins_for
from bayes_avu.inference.reference import DrawStatistics
from bayes_avu.inference.weights import scale_from_raw, seeded_draw
from bayes_avu.prediction import batchnorm
from bayes_avu.prediction.execution import matched_to


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, total)
    return total


def posterior_checksum(bnn: BayesianClassifier) -> int:
    return checksum((*bnn.means().values(), *bnn.raw_scales))


def estimated_layers(bnn: BayesianClassifier) -> list[str]:
    """The BatchNorm layers whose statistics are estimated for each draw."""
    frozen = bnn.frozen_batch_norms
    return [name for name in batch_norm_layers(bnn.net) if name not in frozen]


def _network_checksum(bnn: BayesianClassifier) -> int:
    tensors = (t for t in bnn.net.state_dict().values() if isinstance(t, Tensor))
    return checksum((*tensors, *bnn.raw_scales))


def _reference_checksum(bnn: BayesianClassifier) -> int | None:
    return None if bnn.reference.inputs is None else checksum([bnn.reference.inputs])


def stored_statistics(bnn: BayesianClassifier) -> DrawStatistics | None:
    """Those that the model came with, unless it has changed since."""
    stored = bnn.reference.statistics
    fits = (
        stored is not None
        and {name.rpartition(".")[0] for name in stored.tensors} == set(estimated_layers(bnn))
        and _reference_checksum(bnn) in (None, stored.reference_checksum)
        and _network_checksum(bnn) == stored.network_checksum
    )
    return stored if fits else None


def _structure(bnn: BayesianClassifier) -> list:
    hooks = [(id(module), *forward_hook_ids(module)) for module in bnn.net.modules()]
    return [*hooks, bnn.frozen_batch_norms, id(bnn.reference.statistics)]


def _sources(bnn: BayesianClassifier) -> Iterator[Tensor]:
    yield from (*bnn.net.parameters(), *bnn.net.buffers(), *bnn.raw_scales)
    if bnn.reference.inputs is not None:
        yield bnn.reference.inputs


def _same(one: Tensor, other: Tensor) -> bool:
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

    def __init__(
        self, bnn: BayesianClassifier, seed: int, per_draw: bool, antithetic: bool = False
    ) -> None:
        self._asked = (seed, per_draw, antithetic, _structure(bnn))
        copies = {id(tensor): tensor.detach().clone() for tensor in _sources(bnn)}
        self._sources = [copies[id(tensor)] for tensor in _sources(bnn)]
        self.net = private_copy(bnn.net, copies)
        self._means = {name: copies[id(mean)] for name, mean in bnn.means().items()}
        self._raw_scales = [copies[id(raw)] for raw in bnn.raw_scales]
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
        self, bnn: BayesianClassifier, seed: int, per_draw: bool, antithetic: bool = False
    ) -> bool:
        """By value, since version counters miss writes through `.data` and fused optimisers."""
        if (seed, per_draw, antithetic, _structure(bnn)) != self._asked:
            return False
        now = list(_sources(bnn))
        return len(now) == len(self._sources) and all(map(_same, self._sources, now))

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
        weights = {
            name: seeded_draw(name, mean, scale_from_raw(raw), seed, draw, antithetic)
            for (name, mean), raw in zip(self._means.items(), self._raw_scales, strict=True)
        }
        if not self.per_draw:
            return weights
        if draw not in self._statistics:
            assert self.reference is not None
            with torch.autocast(self.reference.device.type, enabled=False):
                self._statistics[draw] = batchnorm.estimate_statistics(
                    self.network(weights), self._layers, self.reference
                )
        return weights | self._statistics[draw]

    def statistics(self, bnn: BayesianClassifier, num_draws: int) -> DrawStatistics | None:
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
