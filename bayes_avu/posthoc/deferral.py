"""Which cases the machine may decide, and which a person must see."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bayes_avu.core.choices import DEFAULT_GATE, Uncertainty
from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.core.prediction import Prediction, Scored
from bayes_avu.errors import DeferralWarning
from bayes_avu.posthoc.bounds import (
    DEFER_ALL,
    certify,
    fewest_cases,
    just_below,
    risk_bound,
    times_more_needed,
)


@dataclass(frozen=True)
class DeferralRule:
    """Accept a case if it is familiar and its uncertainty is at most `threshold`.

    Attributes:
        threshold: In nats. Negative if every case is deferred.
        uncertainty: The uncertainty that `threshold` applies to.
        coverage: The share of the fitting data that the rule accepts.
        risk_bound: With probability `confidence`, the error rate among accepted cases is at most
            this, on data like the fitting data. `None` if nothing is certified.
        confidence: See `risk_bound`.
        examples: The size of the fitting data.
        max_risk: The risk that was asked for, if one was.
        review_budget: The review budget that was asked for, if one was.
        novelty_limit: The gate: a case with more novelty than this is deferred, however sure the
            model is. `None` if there is no gate.
        per_class: The predicted classes that have their own bound. `threshold` is for the others.
        class_thresholds: One for each of `per_class`.
    """

    threshold: float
    uncertainty: Uncertainty
    coverage: float
    risk_bound: float | None
    confidence: float
    examples: int
    max_risk: float | None = None
    review_budget: float | None = None
    novelty_limit: float | None = None
    per_class: tuple[int, ...] = ()
    class_thresholds: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name in ("per_class", "class_thresholds"):  # Files hold lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def thresholds_for(self, predicted: Tensor) -> Tensor:
        """The threshold of each of `[example]` predicted classes."""
        thresholds = torch.full_like(predicted, self.threshold, dtype=torch.float64)
        for label, own in zip(self.per_class, self.class_thresholds, strict=True):
            thresholds = thresholds.masked_fill(predicted == label, own)
        return thresholds

    def is_sure(self, uncertainty: Tensor, predicted: Tensor) -> Tensor:
        """Which of `[example]` uncertainties lie within their predicted class's threshold."""
        return uncertainty.double() <= self.thresholds_for(predicted)

    def stops(self, novelty: Tensor) -> Tensor:
        """Which of `[example]` novelties the gate stops."""
        return novelty.double() > (math.inf if self.novelty_limit is None else self.novelty_limit)

    def unfamiliar(self, prediction: Scored) -> Tensor:
        """`[example]` booleans: the cases that the gate defers."""
        outcomes = prediction.outcomes
        if outcomes.novelty is not None:
            return self.stops(outcomes.novelty)
        if self.novelty_limit is not None:
            warnings.warn(
                "the rule has a gate, but this prediction has no novelty, so the gate is left "
                "open. Use predict(..., novelty=) as for the data that fitted the rule.",
                DeferralWarning,
                stacklevel=3,
            )
        return torch.zeros_like(outcomes.predicted, dtype=torch.bool)

    def accept(self, prediction: Scored) -> Tensor:
        """`[example]` booleans. Apply the same calibration first as for the fitting data."""
        outcomes = prediction.outcomes
        sure = self.is_sure(outcomes.uncertainty(self.uncertainty), outcomes.predicted)
        return sure & ~self.unfamiliar(outcomes)


def stated_risk(rule: DeferralRule) -> float | None:
    """The risk that was asked for and certified, or else the bound that a budget left."""
    return None if rule.risk_bound is None else rule.max_risk or rule.risk_bound


def gate_limit(outcomes: Outcomes, share: float) -> float | None:
    """The novelty above which the strangest `share` of `outcomes` lie."""
    # Novelty that never varies tells nothing, and its gate would stop every case.
    if outcomes.novelty is None or not share or outcomes.novelty.min() == outcomes.novelty.max():
        return None
    ordered = np.sort(outcomes.novelty.double().numpy())
    return just_below(ordered, len(ordered) - max(1, math.floor(share * len(ordered))))[0]


def _ranked(outcomes: Outcomes, uncertainty: str) -> tuple[np.ndarray, np.ndarray]:
    """The uncertainties in rising order, and which of those cases are wrong."""
    values, order = outcomes.uncertainty(uncertainty).double().sort()
    wrong = np.empty(0, bool) if outcomes.labels is None else (~outcomes.correct[order]).numpy()
    return values.numpy(), wrong


def _own_classes(per_class: bool | Iterable[int], num_classes: int) -> tuple[int, ...]:
    if isinstance(per_class, bool):
        return tuple(range(num_classes)) if per_class else ()
    given = list(per_class) if isinstance(per_class, Iterable) else [per_class]
    if any(isinstance(label, str) or int(label) not in range(num_classes) for label in given):
        raise ValueError(
            f"per_class is True, or class indices from 0 to {num_classes - 1}; got {per_class!r}"
        )
    return tuple(sorted(set(map(int, given))))


def _certified(rule: DeferralRule, familiar: Outcomes) -> DeferralRule:
    """Each class with its own bound, and the others together, share the chance of failure."""
    assert rule.max_risk is not None
    require_labels(familiar.labels)
    groups = {f"class {label}": familiar.predicted == label for label in rule.per_class}
    if len(groups) < familiar.num_classes:
        own = torch.isin(familiar.predicted, familiar.predicted.new_tensor(rule.per_class))
        groups["the other classes" if groups else "every case"] = ~own
    failure_rate, thresholds, bounds, lacking = (1 - rule.confidence) / len(groups), [], [], {}
    for name, members in groups.items():
        ordered, wrong = _ranked(familiar[members], rule.uncertainty)
        threshold, bound = certify(ordered, wrong, rule.max_risk, failure_rate)
        thresholds.append(threshold)
        if bound is None:
            lacking[name] = times_more_needed(wrong, rule.max_risk, failure_rate)
        else:
            bounds.append(bound)
    if lacking:
        _warn_uncertified(rule, lacking, fewest_cases(rule.max_risk, failure_rate))
    return replace(
        rule,
        threshold=thresholds[-1] if len(thresholds) > len(rule.per_class) else DEFER_ALL,
        class_thresholds=tuple(thresholds[: len(rule.per_class)]),
        risk_bound=max(bounds, default=None),
    )


def _warn_uncertified(rule: DeferralRule, lacking: dict[str, float], fewest: int) -> None:
    factor = max(lacking.values())
    remedy = (
        "At these error rates, more labels are unlikely to help"
        if math.isinf(factor)
        else f"At these error rates, about {math.ceil((factor - 1) * rule.examples):,} more "
        "labelled examples would do"
    )
    warnings.warn(
        f"{rule.examples} examples are too little, or hold too many confident errors, to certify a "
        f"risk of {rule.max_risk:.1%} with {100 * rule.confidence:g}% confidence, so the rule "
        f"defers {', '.join(lacking)}. It takes about {fewest} accepted cases with no error among "
        f"them. {remedy}. Or use a higher max_risk, or a review_budget.",
        DeferralWarning,
        stacklevel=4,
    )


def _within_budget(rule: DeferralRule, familiar: Outcomes) -> DeferralRule:
    assert rule.review_budget is not None
    ordered, wrong = _ranked(familiar, rule.uncertainty)
    deferred = math.floor(rule.review_budget * rule.examples + 1e-9)
    threshold, accepted = just_below(ordered, rule.examples - deferred)
    bound = None
    if familiar.labels is not None:
        bound = risk_bound(int(wrong[:accepted].sum()), accepted, 1 - rule.confidence)
    return replace(rule, threshold=threshold, risk_bound=bound)


def fit_deferral(
    prediction: Scored,
    *,
    max_risk: float | None = None,
    confidence: float = 0.95,
    review_budget: float | None = None,
    uncertainty: Uncertainty = "entropy",
    gate: float = DEFAULT_GATE,
    novelty_limit: float | None = None,
    per_class: bool | Iterable[int] = False,
) -> DeferralRule:
    """Fit the rule on held-out data that did not train the model or fit its temperature.

    The guarantee holds for new cases from the same distribution, and not after a shift.

    Args:
        prediction: Calibrated as it will be in use. Needs labels, except with `review_budget`.
        max_risk: The highest error rate allowed among accepted cases. If the data cannot certify
            it, a `DeferralWarning` says so and the rule defers everything.
        confidence: The probability, over the draw of this data, that the risk bound holds.
        review_budget: In place of `max_risk`, the share of cases to defer, such as 0.1. It includes
            those that the gate stops. Cases tied with the first deferred one are deferred too.
        uncertainty: `entropy` or `mutual_information`.
        gate: If `prediction` has novelty, this share of it, the strangest, sets the gate. That is
            at least one case. 0 means no gate.
        novelty_limit: In place of `gate`, a limit that was chosen on other data.
        per_class: `True` bounds the errors among the accepted cases of each predicted class, all at
            once. Class indices do so for those classes, and for the others together.
    """
    if (max_risk is None) == (review_budget is None):
        raise ValueError("give either max_risk or review_budget")
    rates = {"max_risk": max_risk, "confidence": confidence, "review_budget": review_budget}
    for name, rate in (rates | {"gate": gate or None}).items():
        if rate is not None and not 0 < rate < 1:
            raise ValueError(f"{name} is a fraction between 0 and 1, such as 0.05; got {rate}")
    outcomes = prediction.outcomes
    classes = _own_classes(per_class, outcomes.num_classes)
    if classes and max_risk is None:
        raise ValueError("per_class bounds each class's risk, so it needs max_risk")

    limit = gate_limit(outcomes, gate) if novelty_limit is None else novelty_limit
    asked = (confidence, len(outcomes), max_risk, review_budget, limit, classes)
    rule = DeferralRule(DEFER_ALL, uncertainty, 0, None, *asked)
    familiar = outcomes[~rule.unfamiliar(outcomes)]
    rule = _within_budget(rule, familiar) if max_risk is None else _certified(rule, familiar)
    rule = replace(rule, coverage=int(rule.accept(outcomes).sum()) / len(outcomes))

    if isinstance(prediction, Prediction) and prediction.fitted_temperature:
        warnings.warn(
            "this data also fitted the temperature, so the rule carries no guarantee. Fit the "
            "temperature on one part, prediction[:n], and the rule on the rest, prediction[n:].",
            DeferralWarning,
            stacklevel=2,
        )
        return replace(rule, risk_bound=None)
    return rule
