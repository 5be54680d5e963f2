"""Draws from a posterior over a network's weights, cached from one call to the next."""

import threading
import warnings
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bayes_avu.core.sampling import Sampling
from bayes_avu.errors import SharedStatisticsWarning
from bayes_avu.networks.chunks import matched_to
from bayes_avu.prediction.batchnorm import DrawStatistics
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.draw_bank import DrawBank
from bayes_avu.prediction.latents import numbers_to_use
from bayes_avu.prediction.snapshot import Posterior, Snapshot


@dataclass
class _Cached:
    """Threads take turns with it. One pass already uses every core."""

    snapshot: Snapshot
    bank: DrawBank | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


# Outside the model, so that copies and saved files carry no draws.
_CACHE: WeakKeyDictionary[Posterior, _Cached] = WeakKeyDictionary()
_CACHE_LOCK = threading.RLock()


def _settled(bnn: Posterior, sampling: Sampling) -> Sampling:
    """Samples are what they are: no seed changes them, and they come in no pairs."""
    if bnn.weight_draws().samples is None:
        return sampling
    return sampling.but(seed=bnn.sampling.seed, antithetic=False)


def _cached(bnn: Posterior, sampling: Sampling) -> _Cached:
    settings = (sampling.seed, sampling.batchnorm == "per_draw", sampling.antithetic)
    with _CACHE_LOCK, torch.inference_mode(False), torch.no_grad():
        if bnn in _CACHE and not _CACHE[bnn].snapshot.is_current(bnn, *settings):
            del _CACHE[bnn]
        if bnn not in _CACHE:
            _CACHE[bnn] = _Cached(Snapshot(bnn, *settings))
        return _CACHE[bnn]


def _warn_of_missing_statistics(snapshot: Snapshot, sampling: Sampling) -> None:
    origin, most = snapshot.origin, snapshot.distinct_draws
    others = (origin.seed, origin.antithetic) != (sampling.seed, sampling.antithetic)
    if snapshot.lacks_statistics:
        message = (
            "the model has no reference inputs, so all draws share BatchNorm's running statistics, "
            "which makes predictions underconfident. Call bnn.set_reference(training_inputs), or "
            "pass batchnorm='shared'."
        )
    elif most is not None and (others or sampling.num_samples > most):
        message = (
            f"the model holds BatchNorm statistics for {most} draws of seed {origin.seed}, and "
            "repeats those. For other draws, load it from its run folder, or call "
            "bnn.set_reference(training_inputs)."
        )
    else:
        return
    warnings.warn(message, SharedStatisticsWarning, stacklevel=6)


@torch.no_grad()
def draw_statistics(bnn: Posterior) -> DrawStatistics | None:
    """The BatchNorm statistics of the draws that the model makes by default, if it needs any."""
    cached, samples = _cached(bnn, _settled(bnn, bnn.sampling)), bnn.weight_draws().samples
    with cached.lock:
        count = bnn.sampling.num_samples if samples is None else samples.count
        return cached.snapshot.statistics(bnn, count)


class PosteriorDraws:
    def __init__(self, bnn: Posterior, sampling: Sampling, fast: bool) -> None:
        sampling, count = _settled(bnn, sampling), sampling.num_samples
        self._cached, samples = _cached(bnn, sampling), bnn.weight_draws().samples
        self._numbers = range(count) if samples is None else numbers_to_use(samples, count)
        self._settings = (self._numbers, int(sampling.max_memory_mb * 2**20), fast)
        self.num_draws = len(self._numbers)
        used = None if samples is None else samples.thinned(count)
        self.origin = replace(self._cached.snapshot.origin, samples=used, beta=bnn.beta)
        _warn_of_missing_statistics(self._cached.snapshot, sampling.but(num_samples=self.num_draws))

    def mean_network(self) -> nn.Module:
        return self._cached.snapshot.network({})

    def network(self, draw: int) -> nn.Module:
        with self._cached.lock:
            return self._cached.snapshot.network(self._cached.snapshot.state(self._numbers[draw]))

    def logits(self, x: Tensor, draws: range, describer: Describer | None = None) -> Tensor:
        cached = self._cached
        x = matched_to(cached.snapshot.net, x)
        # What is cached in inference mode could not be used outside it.
        with cached.lock, torch.inference_mode(False), torch.no_grad():
            if cached.bank is None or not cached.bank.suits(x, *self._settings):
                cached.bank = None  # Free the old draws before making new ones.
                cached.bank = DrawBank(cached.snapshot, x, *self._settings)
            return cached.bank.logits(x, draws, describer).cpu()
