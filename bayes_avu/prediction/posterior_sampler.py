"""Logits from a `BayesianClassifier`, with its draws cached from one call to the next."""

import warnings
from dataclasses import dataclass
from typing import get_args
from weakref import WeakKeyDictionary

from torch import Tensor

from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.checks import check_choice
from bayes_avu.core.choices import BatchNormMode
from bayes_avu.errors import SharedStatisticsWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.prediction.draw_bank import DrawBank
from bayes_avu.prediction.execution import matched_to
from bayes_avu.prediction.snapshot import Snapshot


@dataclass
class _Cached:
    snapshot: Snapshot
    bank: DrawBank | None = None


# Outside the model, so that copies and saved files carry no draws.
_CACHE: WeakKeyDictionary[BayesianClassifier, _Cached] = WeakKeyDictionary()


def _can_estimate(bnn: BayesianClassifier) -> bool:
    if not batch_norm_layers(bnn.net):
        return False
    if bnn.reference.inputs is None:
        warnings.warn(
            "the model has no reference inputs, so all draws share BatchNorm's running statistics, "
            "which makes predictions underconfident. Call bnn.set_reference(training_inputs), or "
            "pass batchnorm='shared'.",
            SharedStatisticsWarning,
            stacklevel=5,
        )
    return bnn.reference.inputs is not None


class PosteriorSampler:
    def __init__(
        self,
        bnn: BayesianClassifier,
        num_samples: int,
        seed: int,
        memory: int,
        batchnorm: BatchNormMode,
        fast: bool,
        antithetic: bool,
    ) -> None:
        check_choice("batchnorm", batchnorm, get_args(BatchNormMode))
        per_draw = batchnorm == "per_draw" and _can_estimate(bnn)
        if bnn in _CACHE and not _CACHE[bnn].snapshot.is_current(bnn, seed, per_draw, antithetic):
            del _CACHE[bnn]
        if bnn not in _CACHE:
            _CACHE[bnn] = _Cached(Snapshot(bnn, seed, per_draw, antithetic))
        self._cached, self._settings = _CACHE[bnn], (num_samples, memory, fast)
        self.num_draws = num_samples
        self.origin = self._cached.snapshot.origin

    def logits(self, x: Tensor, draws: range) -> Tensor:
        cached = self._cached
        x = matched_to(cached.snapshot.net, x)
        if cached.bank is None or not cached.bank.suits(x, *self._settings):
            cached.bank = None  # Free the old draws before making new ones.
            cached.bank = DrawBank(cached.snapshot, x, *self._settings)
        return cached.bank.logits(x, draws).cpu()
