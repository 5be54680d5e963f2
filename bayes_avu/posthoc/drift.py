"""An alarm for when the inputs stop looking like the validation data."""

import math
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayes_avu._support.seeding import derive_seed
from bayes_avu.core.choices import DEFAULT_FALSE_ALARM

WINDOWS = (8, 16, 32, 64, 128, 256, 512)
MOST_REFERENCES = 2000
_FEWEST_REFERENCES_A_CLASS = 3
# Lehmann's alternatives: a new score is like the largest of k old ones, or has a tail heavier by θ.
_MAXIMA, _TAILS = np.array([3.0, 10.0]), np.array([0.5, 0.25, 0.08])
# The first this many windows of each length get half of its false-alarm rate.
_EARLY_WINDOWS = 10


def _scores(prediction: Any) -> tuple[np.ndarray, np.ndarray]:
    outcomes = getattr(prediction, "outcomes", prediction)
    if getattr(outcomes, "novelty", None) is None:
        raise ValueError(
            "a DriftMonitor needs predictions with novelty: call fit_novelty, and then "
            "predict(..., novelty=)"
        )
    return outcomes.novelty.double().numpy(), outcomes.predicted.numpy()


def _log_ratios(new: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[weight]`: ln of how much likelier these ranks are if new cases have that weight.

    Args:
        new: `[case]` booleans in the order of group and score.
        starts: `[case]`: the place at which each one's group begins.
    """
    running = np.concatenate([[0], new.cumsum()])
    share = (running[1:] - running[starts]) / (np.arange(1, len(new) + 1) - starts)
    return new.sum() * np.log(weights) - np.log1p(np.outer(weights - 1, share)).sum(1)


def log_e_value(scores: np.ndarray, groups: np.ndarray, new: np.ndarray) -> float:
    """Evidence that the `new` scores are higher than the others of their groups.

    It is a likelihood ratio of ranks (Savage 1956), so the mean of its exponential is at most 1 if
    scores are exchangeable within each group. Ties count against it.
    """
    rising = np.lexsort((~new, scores, groups))
    ratios = []
    for order, signed, weights in ((rising, groups, _MAXIMA), (rising[::-1], -groups, _TAILS)):
        starts = np.searchsorted(signed[order], signed[order])
        ratios.append(_log_ratios(new[order], starts, weights))
    return float(logsumexp(np.concatenate(ratios))) - math.log(len(_MAXIMA) + len(_TAILS))


class DriftMonitor:
    """Watches a stream of predictions, and alarms once their novelty is clearly above the usual.

    Each run of 8, 16, … 512 inputs is ranked against the reference. The false-alarm rate is shared
    out over all the runs that there will ever be, so it holds however long you watch. Inputs are
    compared with references of the same predicted class, so a stream that is sorted by class, or
    has another mix of classes, is no drift. That takes 3 references a class on average; with fewer,
    all are compared together, and only the order within one `update` is harmless.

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
        if not 0 < false_alarm < 1:
            raise ValueError(f"false_alarm is a fraction between 0 and 1; got {false_alarm}")
        scores, classes = _scores(reference)
        kept = np.random.default_rng(0).permutation(len(scores))[:MOST_REFERENCES]
        self._by_class = len(kept) >= _FEWEST_REFERENCES_A_CLASS * reference.num_classes
        self._scores, self._groups = scores[kept], classes[kept] * self._by_class
        self.false_alarm = false_alarm
        self.seen, self.evidence = 0, 0.0
        self.alarmed_at: int | None = None
        self._recent_scores, self._recent_groups = scores[:0], classes[:0]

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
        groups = np.concatenate([self._recent_groups, classes[order] * self._by_class])
        first, step = self.seen - len(self._recent_scores), WINDOWS[0]
        for end in range(self.seen // step * step + step, first + len(scores) + 1, step):
            for length in (length for length in WINDOWS if not (end % length or self.alarmed)):
                window = slice(end - length - first, end - first)
                self._test(scores[window], groups[window], end)
        self.seen += len(order)
        self._recent_scores, self._recent_groups = scores[-WINDOWS[-1] :], groups[-WINDOWS[-1] :]
        return self.alarmed

    def _test(self, scores: np.ndarray, groups: np.ndarray, end: int) -> None:
        place = end // len(scores) + _EARLY_WINDOWS
        # These shares add up to 1 over all windows of all lengths.
        share = _EARLY_WINDOWS / (place * (place - 1)) / len(WINDOWS)
        new = np.arange(len(self._scores) + len(scores)) >= len(self._scores)
        found = log_e_value(np.append(self._scores, scores), np.append(self._groups, groups), new)
        evidence = found / -math.log(self.false_alarm * share)
        self.evidence = max(self.evidence, evidence)
        if evidence >= 1:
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
            "recent_groups": self._recent_groups.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, which a monitor with the same reference gave."""
        if state["reference"] != self._fingerprint():
            raise ValueError("this state belongs to a monitor with another reference")
        for name in ("false_alarm", "seen", "evidence", "alarmed_at"):
            setattr(self, name, state[name])
        self._recent_scores = np.array(state["recent_scores"], float)
        self._recent_groups = np.array(state["recent_groups"], int)

    def _fingerprint(self) -> str:
        # Rounded, so that a reference that was predicted again still counts as the same.
        return f"{len(self._scores)}/{self._scores.mean():.3f}/{self._scores.std():.3f}"
