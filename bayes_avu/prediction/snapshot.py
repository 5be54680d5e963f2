"""A private copy of a posterior, from which numbered draws are made."""

import copy
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.weights import scale_from_raw, seeded_draw
from bayes_avu.prediction import batchnorm
from bayes_avu.prediction.execution import matched_to


def posterior_checksum(bnn: BayesianClassifier) -> int:
    checksum = 0
    for tensor in (*bnn.means().values(), *bnn.raw_scales):
        checksum = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, checksum)
    return checksum


def _structure(bnn: BayesianClassifier) -> list[tuple]:
    return [(id(m), *m._forward_hooks, *m._forward_pre_hooks) for m in bnn.net.modules()]


def _same(one: Tensor, other: Tensor) -> bool:
    return (one.device, one.dtype) == (other.device, other.dtype) and torch.equal(one, other)


class Snapshot:
    """The posterior as it is now. Nothing done here touches the user's model.

    Args:
        per_draw: Estimate BatchNorm statistics for each draw, from the reference inputs.
    """

    def __init__(
        self, bnn: BayesianClassifier, seed: int, per_draw: bool, antithetic: bool = False
    ) -> None:
        self.origin, self.per_draw = DrawOrigin(seed, posterior_checksum(bnn), antithetic), per_draw
        self.net = copy.deepcopy(bnn.net).eval().requires_grad_(False)
        self._structure = _structure(bnn)
        parameters = dict(self.net.named_parameters())
        self._means = {name: parameters[name] for name in bnn.bayesian_names}
        self._raw_scales = [raw.detach().clone() for raw in bnn.raw_scales]
        self._others = [tensor.clone() for tensor in self._other_tensors(bnn)]
        self._statistics: dict[int, dict[str, Tensor]] = {}
        self.reference = matched_to(self.net, self._others[-1]) if per_draw else None
        if per_draw:
            batchnorm.prepare_for_estimation(self.net)
        batchnorm.warn_if_batch_dependent(self.net)

    def _other_tensors(self, bnn: BayesianClassifier) -> Iterator[Tensor]:
        yield from bnn.net.buffers()
        if self.per_draw and bnn.reference.inputs is not None:
            yield bnn.reference.inputs

    def is_current(
        self, bnn: BayesianClassifier, seed: int, per_draw: bool, antithetic: bool = False
    ) -> bool:
        """By value, since version counters miss writes through `.data` and fused optimisers."""
        settings = (self.origin.seed, self.origin.antithetic, self.per_draw, self._structure)
        if (seed, antithetic, per_draw, _structure(bnn)) != settings:
            return False
        then = [*self.net.parameters(), *self._raw_scales, *self._others]
        now = [*bnn.net.parameters(), *bnn.raw_scales, *self._other_tensors(bnn)]
        return len(then) == len(now) and all(map(_same, then, now))

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.net.parameters())

    def state(self, draw: int) -> dict[str, Tensor]:
        """The weights and BatchNorm statistics to put into `net` for one draw."""
        seed, antithetic = self.origin.seed, self.origin.antithetic
        weights = {
            name: seeded_draw(name, mean, scale_from_raw(raw), seed, draw, antithetic)
            for (name, mean), raw in zip(self._means.items(), self._raw_scales, strict=True)
        }
        if self.reference is None:
            return weights
        if draw not in self._statistics:
            with torch.autocast(self.reference.device.type, enabled=False):
                self._statistics[draw] = batchnorm.estimate_statistics(
                    self.net, weights, self.reference
                )
        return weights | self._statistics[draw]
