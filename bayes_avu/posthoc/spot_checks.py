"""Random checks that bound how many of a model's labels are wrong.

Go through the labels from the surest down, and toss a coin with chance `rate` for each. Heads are
checked by a person, and a check that differs from the model's label is a catch. The model's share
ends at the `catches`-th catch. Each wrong label has a coin of its own, so the number that slip
through until then is at most negative binomial, whatever the model and the data. This is
acceptance sampling (Dodge 1943), ordered by uncertainty.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor

from bayes_avu._support.seeding import derive_seed
from bayes_avu.core.choices import check_count, check_share

CANNOT_TELL = -1
UNANSWERED = -2
# With fewer, one early catch can leave most of the labels to the person.
_LEAST_CATCHES = 3
# Added to each label's chance of being wrong, since no model is as sure as it says.
_LEAST_RISK = 0.005
# A class's errors are allowed on this part of its expected size, which is known only at the end.
_CLASS_SIZE_MARGIN = 0.9
_CANDIDATES = 30
_ROWS_FOR_ESTIMATES = 250


def _allowed(max_error: float, size: float) -> int:
    return math.floor(max_error * size + 1e-9)  # 0.29 × 100 is 28.999… in floating point.


class Count(NamedTuple):
    """One count of catches, over all labels or those of the class `label`.

    `nbinom.sf(allowed, catches, rate)` is at most its share of the chance of failure. `rate` is 0
    where the model has no more than `allowed` labels.
    """

    label: int | None
    max_error: float
    allowed: int
    rate: float
    catches: int


@dataclass(frozen=True, eq=False)
class CheckPlan:
    """All that is fixed before the first check. What follows depends only on the answers.

    Answers are `[example]` class numbers, `CANNOT_TELL` or `UNANSWERED`.

    Attributes:
        rows: `[place]`: the examples that the model may label, surest first.
        labels: `[place]`: its labels.
        risks: `[place]`: their chances of being wrong. They bear on the work, not on the bound.
        coins: `[place]`, uniform on [0, 1). A coin below a count's rate is heads for that count.
        counts: Those of single classes, then that of all labels.
    """

    rows: np.ndarray
    labels: np.ndarray
    risks: np.ndarray
    coins: np.ndarray
    counts: tuple[Count, ...]

    def _members(self, count: Count) -> np.ndarray:
        return np.ones(len(self.rows), bool) if count.label is None else self.labels == count.label

    @cached_property
    def heads(self) -> np.ndarray:
        """`[place]`: whether it is a check."""
        return np.any([self._members(c) & (self.coins < c.rate) for c in self.counts], axis=0)

    def caught(self, answers: np.ndarray) -> np.ndarray:
        """`[place]`: whether it is a check whose answer differs from the model's label."""
        said = answers[self.rows]
        return self.heads & (said != UNANSWERED) & (said != self.labels)

    def _before_last_catch(self, answers: np.ndarray) -> np.ndarray:
        caught = self.caught(answers)
        inside = np.ones(len(self.rows), bool)
        for count in self.counts:
            # Labels that a class's count has handed to the person cannot slip through.
            members = self._members(count) & inside
            catches = np.flatnonzero(members & caught & (self.coins < count.rate))
            if len(catches) >= count.catches:
                end = catches[count.catches - 1]
                inside[end:] &= ~members[end:]
        return inside

    def model_share(self, answers: np.ndarray) -> np.ndarray:
        """`[place]`: whether the model's label stands. It ends before the first open check."""
        unanswered = answers[self.rows] == UNANSWERED
        share = unanswered & self._before_last_catch(answers)
        still_open = self.heads & unanswered
        if still_open.any():
            share[still_open.argmax() :] = False
        elif share.sum() == (answers == UNANSWERED).sum():
            for count in self.counts[:-1]:
                # The class has its final size. If that is too small for the errors that were
                # allowed, the model keeps only as many labels as may all be wrong.
                members = np.flatnonzero(share & self._members(count))
                most = _allowed(count.max_error, len(members) + (answers == count.label).sum())
                if most < count.allowed:
                    share[members[most:]] = False
        return share

    def expected_work(self, answers: np.ndarray) -> float:
        """How many more of `rows` the person will label, going by their risks."""
        unanswered = answers[self.rows] == UNANSWERED
        still_open = self.heads & unanswered
        if not still_open.any():
            return float((unanswered & ~self.model_share(answers)).sum())
        caught = self.caught(answers)
        kept = np.ones(len(self.rows))
        for count in self.counts:
            members = self._members(count)
            heads = members & (self.coins < count.rate) & (kept > 0)
            lacking = count.catches - np.cumsum(heads & caught)
            expected = np.cumsum(self.risks * kept * (heads & still_open))
            # The chance changes only at a check, so it is computed only there.
            chances = special.gammaincc(lacking[heads].clip(1), expected[heads])
            chances[lacking[heads] <= 0] = 0
            kept[members] *= np.append(1.0, chances)[np.cumsum(heads)][members]
        return float(still_open.sum() + (1 - kept)[unanswered & ~self.heads].sum())


def _cheapest(
    risks: np.ndarray, allowed: int, failure: float, kept: np.ndarray, rates: np.ndarray
) -> tuple[float, int, np.ndarray]:
    """The rate and catches that leave the model the most, and each label's chance to be reached.

    Args:
        kept, rates: `[place]`: what the counts of single classes leave, and already check.
    """
    if len(risks) <= allowed:
        return 0.0, 1, np.ones(len(risks))
    most = max(4 * allowed, 10 * _LEAST_CATCHES)
    catches = np.unique(np.geomspace(_LEAST_CATCHES, most, _CANDIDATES).round())[:, None]
    # nbinom.sf(allowed, c, p) = 1 − I_p(c, allowed + 1). The nudge outweighs rounding.
    rate = (special.betaincinv(catches, allowed + 1, 1 - failure) + 1e-9).clip(max=1)
    at = np.linspace(0, len(risks) - 1, min(len(risks), _ROWS_FOR_ESTIMATES)).astype(int)
    reached = special.gammaincc(catches, rate * np.cumsum(risks * kept)[at])  # Poisson.
    best = (reached * kept[at] * (1 - np.maximum(rate, rates[at]))).sum(1).argmax()
    return rate[best].item(), int(catches[best, 0]), np.interp(range(len(kept)), at, reached[best])


@dataclass(frozen=True, eq=False)
class Design:
    """The cheapest counts for a model's labels. No coin is tossed yet, so one may still try others.

    Attributes:
        rows, labels, risks, counts: As in `CheckPlan`.
        checks: The expected number of checks.
        leftover: That of other examples that come after the last catch, and so go to the person.
    """

    rows: np.ndarray
    labels: np.ndarray
    risks: np.ndarray
    counts: tuple[Count, ...]
    checks: float
    leftover: float

    def toss(self, seed: int | None) -> CheckPlan:
        # A stream of their own: the caller may have made the labels from the same seed.
        generator = np.random.default_rng(None if seed is None else derive_seed(seed, "coins"))
        coins = generator.random(len(self.rows))
        return CheckPlan(self.rows, self.labels, self.risks, coins, self.counts)


def design_checks(
    labels: np.ndarray,
    confidence: np.ndarray,
    answers: np.ndarray,
    max_error: float,
    per_class: Mapping[int, float],
    level: float,
) -> Design:
    """For the examples that have no answer.

    Args:
        labels, confidence: `[example]`: the model's class numbers, and their probabilities.
        answers: `[example]`: what a person has already said. These count towards the whole.
    """
    rows = np.flatnonzero(answers == UNANSWERED)
    rows = rows[np.argsort(-confidence[rows], kind="stable")]
    labels = labels[rows]
    risks = (1 - confidence[rows] + _LEAST_RISK).clip(max=1)
    failure = (1 - level) / (1 + len(per_class))
    counts = []
    kept = np.ones(len(rows))
    rates = np.zeros(len(rows))
    for label, error in per_class.items():
        members = labels == label
        size = (answers == label).sum() + _CLASS_SIZE_MARGIN * (1 - risks[members]).sum()
        allowed = _allowed(error, size)
        rate, catches, kept[members] = _cheapest(
            risks[members], allowed, failure, kept[members], rates[members]
        )
        rates[members] = rate
        counts.append(Count(label, error, allowed, rate, catches))
    allowed = _allowed(max_error, len(answers))
    rate, catches, reached = _cheapest(risks, allowed, failure, kept, rates)
    counts.append(Count(None, max_error, allowed, rate, catches))
    rates = np.maximum(rates, rate)
    leftover = ((1 - rates) * (1 - kept * reached)).sum()
    return Design(rows, labels, risks, tuple(counts), float(rates.sum()), float(leftover))


def _flat(name: str, array: ArrayLike | Tensor) -> np.ndarray:
    values = np.atleast_1d(array.tolist() if isinstance(array, Tensor) else array)
    if values.ndim != 1:
        raise ValueError(f"{name} needs one value an example; got the shape {values.shape}")
    return values


class SpotChecks:
    """Which of a model's labels a person must look at, for a bound on the errors among all.

    Once `next` is empty, then with probability `level` at most `max_error` of `labels` differ
    from what the person would have said. Show the person the example, not the model's label.
    Use one `SpotChecks` for a set of labels: starting again after a bad result voids the bound.

    Args:
        labels: `[example]`: the model's labels, as integers or strings.
        confidence: `[example]`: their probabilities. Poor ones cost work, never the bound.
        per_class: For dangerous classes, the share of that class's labels that may be wrong. All
            the bounds hold together.
        seed: For the coins. By default they are random.
    """

    def __init__(
        self,
        labels: ArrayLike | Tensor,
        confidence: ArrayLike | Tensor,
        max_error: float = 0.05,
        *,
        per_class: Mapping[Any, float] | None = None,
        level: float = 0.95,
        seed: int | None = None,
    ) -> None:
        labels = _flat("labels", labels)
        confidence = _flat("confidence", confidence).astype(float)
        if len(labels) != len(confidence) or not len(labels):
            raise ValueError(
                f"give at least one label, and a confidence for each; got {len(labels)} labels "
                f"and {len(confidence)} confidences"
            )
        if labels.dtype.kind == "f":
            raise ValueError("labels are integers or strings; did you swap them and confidence?")
        if not ((confidence >= 0) & (confidence <= 1 + 1e-6)).all():
            raise ValueError("confidence must hold probabilities from 0 to 1, with no NaN")
        check_share("max_error", max_error)
        check_share("level", level)
        self._numbers: dict[Hashable, int] = {}
        self._model_labels = self._numbered(labels)
        self._is_text = isinstance(next(iter(self._numbers)), str)
        for label, error in (per_class := per_class or {}).items():
            check_share(f"per_class[{label!r}]", error)
            if label not in self._numbers:
                raise ValueError(f"per_class names {label!r}, which is not among the labels")
        self._answers = np.full(len(labels), UNANSWERED)
        bounds = {self._numbers[label]: error for label, error in per_class.items()}
        self._plan = design_checks(
            self._model_labels, confidence, self._answers, max_error, bounds, level
        ).toss(seed)

    def _numbered(self, labels: np.ndarray) -> np.ndarray:
        numbers = self._numbers
        numbered = (
            CANNOT_TELL if label is None else numbers.setdefault(label, len(numbers))
            for label in labels.tolist()
        )
        return np.fromiter(numbered, int)

    def next(self, count: int = 1) -> np.ndarray:
        """Up to `count` rows for the person, the same until they are answered. Empty when done."""
        check_count("count", count)
        plan = self._plan
        unanswered = self._answers[plan.rows] == UNANSWERED
        checks = plan.heads & unanswered
        if checks.any():
            return plan.rows[checks][:count]
        return plan.rows[unanswered & ~plan.model_share(self._answers)][:count]

    def answer(self, rows: ArrayLike | Tensor, labels: ArrayLike | Tensor | list[Any]) -> None:
        """Record the person's labels for any rows. `None` is "cannot tell". The last one stands."""
        rows = _flat("rows", rows)
        labels = _flat("labels", labels)
        if len(rows) != len(labels):
            raise ValueError(f"got {len(labels)} labels for {len(rows)} rows")
        if not len(rows):
            return
        if rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= len(self._answers):
            raise ValueError(f"rows are integers from 0 to {len(self._answers) - 1}, as in next()")
        said = (label for label in labels.tolist() if label is not None)
        if labels.dtype.kind == "f" or any(isinstance(x, str) != self._is_text for x in said):
            kind = "strings" if self._is_text else "integers"
            raise ValueError(f"answer with {kind}, as the model did, or with None")
        self._answers[rows] = self._numbered(labels)

    @property
    def by_person(self) -> np.ndarray:
        """`[example]`: whether the person has answered."""
        return self._answers != UNANSWERED

    @property
    def by_model(self) -> np.ndarray:
        """`[example]`: whether the model's label stands, so far."""
        stands = np.zeros(len(self._answers), bool)
        stands[self._plan.rows] = self._plan.model_share(self._answers)
        return stands

    @property
    def labels(self) -> np.ndarray:
        """`[example]`: the person's labels, and elsewhere the model's.

        Until `next` is empty, the bound covers only `by_person | by_model`.
        """
        numbers = np.where(self.by_person, self._answers, self._model_labels)
        none = [None] if (numbers == CANNOT_TELL).any() else []
        return np.array([*self._numbers, *none])[numbers]

    @property
    def max_wrong(self) -> int:
        """With probability `level`, at most so many of `by_model` are wrong, whenever one stops."""
        return min(self._plan.counts[-1].allowed, int(self.by_model.sum()))
