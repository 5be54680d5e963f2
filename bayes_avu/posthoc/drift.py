"""An alarm for when the inputs stop looking like the validation data."""

import math
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayes_avu._support.seeding import derive_seed
from bayes_avu.core.choices import DEFAULT_FALSE_ALARM, check_share

WINDOWS = (8, 16, 32, 64, 128, 256, 512)
MOST_REFERENCES = 2000
# The first this many windows of each length get half of its false-alarm rate.
_EARLY_WINDOWS = 10
# The latest batch is also tested whole, which shows a small share of strange inputs. A small batch
# waits for more, and is tested with the inputs before it.
_BATCHES_SHARE = 0.6
_BETWEEN_BATCHES = 64
_SHORTEST_BATCH = 200
# Lehmann's alternatives: a new score is like the largest of k old ones, or has a tail heavier by θ.
_MAXIMA = np.array([3.0, 10.0, 50.0])
_TAILS = np.array([0.5, 0.25, 0.08])
# How a test's rate is shared among those two, and the model of classes with few references.
_MAXIMA_SHARE = 0.65
_TAILS_SHARE = 0.25
_MODEL_SHARE = 0.1
_ENOUGH_REFERENCES = 10
# The model's alternatives: shifts in standard deviations, and the shares of classes that they hit.
_SHIFTS = np.array([1.0, 2.0, 4.0])
_SHARES_HIT = np.array([0.95, 0.1])
_UNKNOWN_CLASS = -1


def _scores(prediction: Any) -> tuple[np.ndarray, np.ndarray]:
    outcomes = getattr(prediction, "outcomes", prediction)
    if getattr(outcomes, "novelty", None) is None:
        raise ValueError(
            "a DriftMonitor needs predictions with novelty: call fit_novelty, and then "
            "predict(..., novelty=)"
        )
    outcomes = outcomes.one_of_each_group()
    return outcomes.novelty.double().numpy(), outcomes.predicted.numpy()


def _best_log_ratio(new: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> float:
    """Bet, case after case, that the next is new, at `[weight]` times its odds within its class.

    The capital is a likelihood ratio of ranks (Savage 1956) and a martingale, so it may stop at its
    best (Ville 1939). That finds a few strange cases among many usual ones.
    """
    order = classes.argsort(kind="stable")
    ends = np.bincount(classes).cumsum()[classes[order]]
    counted = np.concatenate([[0], new[order].cumsum()])
    chance = np.empty(len(new))
    chance[order] = (counted[ends] - counted[:-1]) / (ends - np.arange(len(new)))
    gains = np.outer(np.log(weights), new) - np.log1p(np.outer(weights - 1, chance))
    return math.log(np.exp(gains.cumsum(1).clip(-50, 500)).mean(0).max())


def _rank_evidence(scores: np.ndarray, classes: np.ndarray, new: np.ndarray) -> float:
    """Evidence that the `new` scores are higher than the others of their classes.

    If scores are exchangeable within each class, it reaches ln(1/α) with a chance of at most α.
    Ties count against it.
    """
    rising = np.lexsort((~new, scores))
    new = new[rising]
    classes = classes[rising]
    return max(
        _best_log_ratio(new[::-1], classes[::-1], _MAXIMA) + math.log(_MAXIMA_SHARE),
        _best_log_ratio(new, classes, _TAILS) + math.log(_TAILS_SHARE),
    )


class _ClassLevels:
    """A random-effects model of each class's usual score, for classes with few references or none.

    Ranks within such a class prove little. Its level is taken to vary as the other classes' do.
    """

    def __init__(self, scores: np.ndarray, classes: np.ndarray, num_classes: int) -> None:
        counts = np.bincount(classes, minlength=num_classes)
        present = counts > 0
        self.few = counts < _ENOUGH_REFERENCES
        # Junk among the references must not hide a shift.
        tame = scores.clip(max=np.quantile(scores, 0.98, method="higher"))
        self.variance = max(tame.var() * (1 + 10 / len(scores)), 1e-4)
        means = np.bincount(classes, tame, num_classes) / counts.clip(1)
        within = np.square(tame - means[classes]).sum() / (len(scores) - present.sum() + 2)
        between = max(self.variance - within / 2, self.variance / 2)
        overall = means[present].mean() + math.sqrt(self.variance / max(present.sum(), 10))
        # A class's references may raise its level freely, and lower it only as far as they weigh.
        means = np.bincount(classes, scores, num_classes) / counts.clip(1)
        weights = counts * between / (counts * between + self.variance)
        levels = overall + weights * (means - overall)
        self.levels = np.where(present, np.maximum(means, levels), overall)
        self.level_variances = np.minimum(between, self.variance / counts.clip(1))

    def evidence(self, scores: np.ndarray, classes: np.ndarray) -> float:
        """The log likelihood ratio for a rise in the classes with few references."""
        scores = scores[self.few[classes]]
        classes = classes[self.few[classes]]
        present, members, counts = np.unique(classes, return_inverse=True, return_counts=True)
        deviation = math.sqrt(self.variance)
        excess = (scores - self.levels[classes]).clip(max=8 * deviation)
        # One wild input is no drift, so a class counts for no more than its inputs could.
        errors = np.sqrt(self.level_variances[present] + self.variance / counts)
        rises = np.minimum(np.bincount(members, excess) / counts / errors, 1.5 * np.sqrt(counts))
        shifts = _SHIFTS[:, None, None] * deviation / errors
        hit = _SHARES_HIT[:, None]
        ratios = np.logaddexp(np.log1p(-hit), np.log(hit) + shifts * (rises - shifts / 2))
        totals = ratios.sum(-1)
        return logsumexp(totals, b=_MODEL_SHARE / totals.size)


class DriftMonitor:
    """Watches a stream of predictions, and alarms once their novelty is clearly above the usual.

    Each run of 8, 16, … 512 inputs, and each batch, is ranked against the reference. The
    false-alarm rate is shared out over all the tests that there will ever be, so it holds however
    long you watch. Inputs are compared with references of the same predicted class, so a stream
    that is sorted by class, or has another mix of classes, is no drift. A class with under 10
    references is also compared with the other classes; for it, the rate rests on their levels of
    novelty being roughly normal. Of a prediction with `groups`, one random example of each group
    counts, in the reference and in each update.

    Args:
        reference: A prediction with novelty on held-out inputs, or a model's `validation`. About 50
            are enough, and at most 2,000 are used. Labels are not needed.
        false_alarm: The chance of ever alarming on independent inputs like the reference.

    Attributes:
        seen: The number of inputs so far.
        alarmed_at: How many had been counted when it alarmed, or `None`.
        evidence: The strongest evidence so far, on a scale where 1 sets off the alarm.
    """

    def __init__(self, reference: Any, false_alarm: float = DEFAULT_FALSE_ALARM) -> None:
        check_share("false_alarm", false_alarm)
        scores, classes = _scores(reference)
        if not len(scores):
            raise ValueError("the reference is empty; give the predictions of held-out inputs")
        kept = np.random.default_rng(0).permutation(len(scores))[:MOST_REFERENCES]
        self._scores = scores[kept]
        self._classes = classes[kept]
        self._levels = _ClassLevels(self._scores, self._classes, reference.num_classes)
        self.false_alarm = false_alarm
        self.seen = 0
        self.evidence = 0.0
        self.alarmed_at: int | None = None
        self._batches = 0
        self._last_batch_end = 0
        self._recent_scores = scores[:0]
        self._recent_classes = classes[:0]

    @property
    def alarmed(self) -> bool:
        return self.alarmed_at is not None

    def __repr__(self) -> str:
        state = f"alarmed after {self.alarmed_at:,}" if self.alarmed_at else "quiet"
        return f"DriftMonitor({self.seen:,} inputs, {state})"

    def update(self, prediction: Any) -> bool:
        """Count a prediction with novelty, or `decide`'s answers. Returns whether it has alarmed.

        An alarm stays on. Start a new monitor once its cause is mended.
        """
        scores, classes = _scores(prediction)
        order = np.random.default_rng(derive_seed("drift", self.seen)).permutation(len(scores))
        scores = np.concatenate([self._recent_scores, scores[order]])
        classes = np.concatenate([self._recent_classes, classes[order]])
        first = self.seen - len(self._recent_scores)
        step = WINDOWS[0]
        for end in range(self.seen // step * step + step, first + len(scores) + 1, step):
            for length in (length for length in WINDOWS if not end % length):
                # These shares add up to 1 over all windows of all lengths.
                place = end // length + _EARLY_WINDOWS
                share = _EARLY_WINDOWS / (place * (place - 1)) / len(WINDOWS)
                window = slice(end - length - first, end - first)
                self._test(scores[window], classes[window], end, share * (1 - _BATCHES_SHARE))
        self.seen += len(order)
        if self.seen >= self._last_batch_end + _BETWEEN_BATCHES:
            self._batches += 1
            self._last_batch_end = self.seen
            share = _BATCHES_SHARE / (self._batches * (self._batches + 1))
            batch = slice(-max(len(order), _SHORTEST_BATCH), None)
            self._test(scores[batch], classes[batch], self.seen, share)
        self._recent_scores = scores[-WINDOWS[-1] :]
        self._recent_classes = classes[-WINDOWS[-1] :]
        return self.alarmed

    def _test(self, scores: np.ndarray, classes: np.ndarray, end: int, share: float) -> None:
        if self.alarmed or not (known := classes != _UNKNOWN_CLASS).any():
            return
        scores = scores[known]
        classes = classes[known]
        peers = np.bincount(classes, minlength=len(self._levels.few))[self._classes] > 0
        new = np.repeat([False, True], [peers.sum(), len(scores)])
        log_ratio = _rank_evidence(
            np.append(self._scores[peers], scores), np.append(self._classes[peers], classes), new
        )
        if self._levels.few[classes].any():
            log_ratio = max(log_ratio, self._levels.evidence(scores, classes))
        self.evidence = max(self.evidence, log_ratio / -math.log(self.false_alarm * share))
        if self.evidence >= 1:
            self.alarmed_at = end

    def state_dict(self) -> dict[str, Any]:
        """What it has seen, as JSON-ready numbers. It does not grow with the stream."""
        return {
            "reference": self._fingerprint(),
            "false_alarm": self.false_alarm,
            "seen": self.seen,
            "evidence": self.evidence,
            "alarmed_at": self.alarmed_at,
            "recent_scores": self._recent_scores.tolist(),
            "recent_groups": self._recent_classes.tolist(),
            "batches": [self._batches, self._last_batch_end],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, which a monitor with the same reference gave."""
        if state["reference"] != self._fingerprint():
            raise ValueError("this state belongs to a monitor with another reference")
        for name in ("false_alarm", "seen", "evidence", "alarmed_at"):
            setattr(self, name, state[name])
        self._recent_scores = np.array(state["recent_scores"], float)
        self._recent_classes = np.array(state["recent_groups"], int)
        self._batches, self._last_batch_end = state["batches"]

    def _fingerprint(self) -> str:
        # Rounded, so that a reference that was predicted again still counts as the same.
        return f"{len(self._scores)}/{self._scores.mean():.3f}/{self._scores.std():.3f}"
