"""Which cases the machine may decide, and which a person must see."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu.core.choices import DEFAULT_CAUTIOUS, DEFAULT_GATE, DeferralScore, check_share
from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.core.prediction import Scored
from bayes_avu.errors import DeferralWarning, warn
from bayes_avu.posthoc.bounds import (
    ACCEPT_ALL,
    DEFER_ALL,
    certify,
    fewest_cases,
    just_below,
    p_value,
    risk_bound,
    times_more_needed,
)

OUTLIER_NOVELTY = 4.0
"""In standard deviations. A few cases beyond this do not set the gate."""
_OUTLIERS = 5
_OUTLIER_SHARE = 0.03
# Ties may move the share that is deferred by this much without a warning.
_BUDGET_TOLERANCE = 0.01
# Photos from other cameras stay below this novelty. Beyond it, sureness means nothing.
_UTTERLY_STRANGE = 5.0


class UncertifiedWarning(DeferralWarning):
    """Some cases, or all, are always deferred, since their risk could not be certified.

    Attributes:
        classes: The predicted classes that are always deferred.
        more_labels: About how many more labelled examples would do. `None` if more are unlikely to.
    """

    def __init__(
        self, message: str, classes: Iterable[int] = (), more_labels: int | None = None
    ) -> None:
        super().__init__(message)
        self.classes = tuple(classes)
        self.more_labels = more_labels


def _check_tolerance(prediction: Scored) -> None:
    if getattr(prediction, "tolerance", 0) is None:
        raise ValueError(
            "a rule must know which errors are too large. Apply a calibration, or use "
            "prediction.with_tolerance(...)"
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
        per_class: The predicted classes that have their own threshold, and with `max_risk` their
            own bound. `threshold` is for the others.
        class_thresholds: One for each of `per_class`.
        cautious_thresholds: What takes the place of `(*class_thresholds, threshold)` once the
            inputs have drifted. Empty if nothing does.
        max_miss: By class: with probability `confidence`, at most this share of it is accepted as
            something else, on data like the fitting data.
        sure_passes: The gate lets a case through if the cautious threshold would accept it, unless
            it is utterly strange. No bound covers those cases.
    """

    threshold: float
    uncertainty: DeferralScore
    coverage: float
    risk_bound: float | None
    confidence: float
    examples: int
    max_risk: float | None = None
    review_budget: float | None = None
    novelty_limit: float | None = None
    per_class: tuple[int, ...] = ()
    class_thresholds: tuple[float, ...] = ()
    cautious_thresholds: tuple[float, ...] = ()
    max_miss: dict[int, float] = field(default_factory=dict, hash=False)
    sure_passes: bool = False

    def __post_init__(self) -> None:
        for name in ("per_class", "class_thresholds", "cautious_thresholds"):  # Files hold lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(
            self, "max_miss", {int(key): rate for key, rate in self.max_miss.items()}
        )

    @property
    def cautious(self) -> "DeferralRule":
        """The rule for inputs that have drifted. No bound holds for those."""
        if not self.cautious_thresholds:
            return self
        *by_class, other = self.cautious_thresholds
        return replace(self.without_bounds(), threshold=other, class_thresholds=tuple(by_class))

    def without_bounds(self) -> "DeferralRule":
        return replace(self, risk_bound=None, max_miss={})

    def thresholds_for(self, predicted: Tensor) -> Tensor:
        """The threshold of each of `[example]` predicted classes."""
        thresholds = torch.full_like(predicted, self.threshold, dtype=torch.float64)
        for label, threshold in zip(self.per_class, self.class_thresholds, strict=True):
            thresholds = thresholds.masked_fill(predicted == label, threshold)
        return thresholds

    def is_sure(self, uncertainty: Tensor, predicted: Tensor) -> Tensor:
        """Which of `[example]` uncertainties lie within their predicted class's threshold."""
        return uncertainty.double() <= self.thresholds_for(predicted)

    def unfamiliar(self, prediction: Scored) -> Tensor:
        """`[example]` booleans: the cases that the gate defers."""
        outcomes = prediction.outcomes
        if self.novelty_limit is not None and outcomes.novelty is not None:
            return outcomes.novelty.double() > self.novelty_limit
        if self.novelty_limit is not None and len(outcomes):
            warn(
                "the rule has a gate, but this prediction has no novelty, so the gate is left "
                "open. Use predict(..., novelty=) as for the data that fitted the rule.",
                DeferralWarning,
            )
        return torch.zeros_like(outcomes.predicted, dtype=torch.bool)

    def accept(self, prediction: Any, drifted: Tensor | bool | None = None) -> Tensor:
        """Booleans, shaped as the labels. Apply the same calibration first as for the fitting data.

        Args:
            drifted: Whether the cautious thresholds apply: to all, or to each `[example]`. By
                default they apply where `Outcomes.drifted` says so, and otherwise nowhere.
        """
        if not isinstance(prediction, Outcomes):
            _check_tolerance(prediction)
            return self.accept(prediction.of_every_label, drifted).view(prediction.shape)
        outcomes = prediction
        scores = (outcomes.uncertainty(self.uncertainty), outcomes.predicted)
        accept = self.is_sure(*scores) & ~self.unfamiliar(outcomes)
        if self.sure_passes and outcomes.novelty is not None:
            accept = accept | (
                self.cautious.is_sure(*scores) & (outcomes.novelty < _UTTERLY_STRANGE)
            )
        if drifted is None:
            drifted = outcomes.drifted
        if drifted is None:
            return accept
        return accept & (self.cautious.is_sure(*scores) | ~torch.as_tensor(drifted, device="cpu"))


def stated_risk(rule: DeferralRule) -> float | None:
    """The bound that runs, reports and ONNX files state: the certified risk, or a budget's."""
    if rule.risk_bound is None or not rule.coverage:
        return None
    return rule.max_risk or rule.risk_bound


def gate_limit(outcomes: Outcomes, share: float) -> float | None:
    """The novelty above which the strangest `share` of `outcomes` lie, and a few outliers.

    It depends on no label, and on no novelty below it, which leaves the cases below it a random
    sample of those that the gate lets through.
    """
    novelty = outcomes.one_of_each_group().novelty
    # Novelty that never varies tells nothing, and its gate would stop every case.
    if novelty is None or not share or novelty.min() == novelty.max():
        return None
    ordered = np.sort(novelty.double().numpy())
    total = len(ordered)
    few = min(max(_OUTLIERS, math.floor(_OUTLIER_SHARE * total)), total // 5)
    outliers = min((ordered > OUTLIER_NOVELTY).sum(), few)
    return float(just_below(ordered, total - max(outliers + 1, math.floor(share * total))))


def _ranked(
    outcomes: Outcomes, rule: DeferralRule, classes: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Of what `rule` accepts as one of `classes`: the rising uncertainties, and which are wrong.

    Ties are shuffled.
    """
    in_classes = torch.isin(outcomes.predicted, outcomes.predicted.new_tensor(classes))
    outcomes = outcomes[rule.accept(outcomes) & in_classes]
    values = outcomes.uncertainty(rule.uncertainty).double().numpy()
    order = np.lexsort((np.random.default_rng(0).random(len(values)), values))
    wrong = np.empty(0, bool) if outcomes.labels is None else ~outcomes.correct.numpy()[order]
    return values[order], wrong


def _weight(outcomes: Outcomes) -> float:
    """The part of an independent case that an example is worth, if its group errs as one (Kish)."""
    return 1 / outcomes.group_sizes().mean().item()


def _both_counts(outcomes: Outcomes) -> list[tuple[Outcomes, float]]:
    """The cases and the weight of each, in the two ways that a bound must pass if it has groups."""
    return [(outcomes.one_of_each_group(), 1), (outcomes, _weight(outcomes))]


def _chosen_classes(per_class: bool | Iterable[int], num_classes: int) -> set[int]:
    if isinstance(per_class, bool):
        return set(range(num_classes)) if per_class else set()
    labels = list(per_class) if isinstance(per_class, Iterable) else [per_class]
    if any(isinstance(label, str) or int(label) not in range(num_classes) for label in labels):
        raise ValueError(
            f"per_class and max_miss take class indices from 0 to {num_classes - 1}; "
            f"got {per_class!r}"
        )
    return set(map(int, labels))


def _class_sets(rule: DeferralRule, num_classes: int) -> list[list[int]]:
    """The classes of each of `(*class_thresholds, threshold)`. The last may have none."""
    others = sorted(set(range(num_classes)) - set(rule.per_class))
    return [*([label] for label in rule.per_class), others]


def _narrowed(rule: DeferralRule, thresholds: Sequence[float]) -> DeferralRule:
    *by_class, other = map(min, (*rule.class_thresholds, rule.threshold), thresholds)
    return replace(rule, threshold=other, class_thresholds=tuple(by_class))


def miss_threshold(
    outcomes: Outcomes, label: int, rate: float, failure_rate: float, uncertainty: str
) -> float:
    """The widest threshold under which at most `rate` of a class is taken for something else.

    Misses only grow with the threshold. So if a binomial test allows k of them, the threshold just
    below the (k + 1)-th surest mistake holds, exactly. The gate is left out: it only stops more.
    """
    members = outcomes[require_labels(outcomes.labels) == label]
    if not len(members):
        return DEFER_ALL
    thresholds = []
    for cases, weight in _both_counts(members):
        mistakes = np.sort(cases.uncertainty(uncertainty)[~cases.correct].double().numpy())
        counts = weight * np.arange(len(mistakes) + 1)
        passing = int((p_value(counts, np.array(weight * len(cases)), rate) <= failure_rate).sum())
        thresholds.append(float(just_below(mistakes, passing - 1)) if passing else DEFER_ALL)
    return min(thresholds)


def cases_lacking(outcomes: Outcomes, label: int, rate: float, failure_rate: float) -> int:
    """How many more of a class, or groups with it, any bound on its misses needs."""
    members = outcomes[require_labels(outcomes.labels) == label]
    count = (
        min(len(cases) * weight for cases, weight in _both_counts(members)) if len(members) else 0
    )
    return math.ceil(fewest_cases(rate, failure_rate) - count)


def _miss_limits(
    rule: DeferralRule, outcomes: Outcomes, failure_rate: float, class_names: Sequence[str] | None
) -> list[float]:
    """The widest value of each of `(*class_thresholds, threshold)` that keeps `max_miss`."""
    limits = {}
    for label, rate in rule.max_miss.items():
        limits[label] = miss_threshold(outcomes, label, rate, failure_rate, rule.uncertainty)
        if limits[label] == DEFER_ALL:
            name = class_names[label] if class_names else label
            more = cases_lacking(outcomes, label, rate, failure_rate)
            message = (
                f"there are too few cases of the class {name} to certify that at most {rate:.1%} "
                "of it is missed, so the rule accepts nothing as another class. It would take "
                f"{more:,} more of them, chosen at random. Or allow more misses."
            )
            warn(UncertifiedWarning(message, set(range(outcomes.num_classes)) - {label}, more))
    return [
        min((limit for label, limit in limits.items() if classes != [label]), default=ACCEPT_ALL)
        for classes in _class_sets(rule, outcomes.num_classes)
    ]


def _for_risk(
    rule: DeferralRule,
    outcomes: Outcomes,
    max_risk: float,
    failure_rate: float,
    limits: list[float],
    class_names: Sequence[str] | None,
) -> DeferralRule:
    """`rule`, narrowed until it is certified. Each threshold stays within its one of `limits`."""
    require_labels(outcomes.labels)
    class_sets = _class_sets(rule, outcomes.num_classes)
    # Each class with its own bound, and the others together, share the chance of failure.
    failure_rate /= sum(map(bool, class_sets))
    independent = outcomes.one_of_each_group()
    weight = _weight(outcomes)
    thresholds = []
    uncertified = []
    factor = 0.0
    for classes, limit in zip(class_sets, limits, strict=True):
        certified = certify(*_ranked(independent, rule, classes), max_risk, failure_rate)
        ordered, wrong = _ranked(outcomes, rule, classes)
        accepted = ordered.searchsorted(certified, "right")
        errors = wrong.cumsum()[accepted - 1]
        certified = certified[p_value(weight * errors, weight * accepted, max_risk) <= failure_rate]
        # A narrower threshold may have a higher risk, so it too must be a certified one.
        thresholds.append(float(certified[certified <= limit].max(initial=DEFER_ALL)))
        if len(certified) and thresholds[-1] == DEFER_ALL < limit:
            warn(
                "max_miss leaves too few cases to certify max_risk too; ask for max_miss alone",
                DeferralWarning,
            )
        if classes and not len(certified):
            uncertified += classes
            factor = max(factor, times_more_needed(wrong, weight, max_risk, failure_rate))
    if uncertified:
        deferred = [
            f"the class {class_names[label]}" if class_names else f"class {label}"
            for label in uncertified
            if label in rule.per_class
        ]
        if len(deferred) < len(uncertified):
            deferred.append("the other classes" if rule.per_class else "every case")
        data = f"{len(outcomes)} examples"
        unit = "cases"
        if len(independent) < len(outcomes):
            data = f"{data} in {len(independent)} groups, which count once each,"
            unit = "groups"
        more = None
        remedy = "more labels are unlikely to help"
        if factor < math.inf:
            more = math.ceil((factor - 1) * len(outcomes))
            remedy = f"about {more:,} more labelled examples, of new {unit}, would do"
        message = (
            f"{data} are too few, or hold too many confident errors, to certify a risk of "
            f"{max_risk:.1%} with {100 * rule.confidence:g}% confidence, so the rule defers "
            f"{', '.join(deferred)}. It takes about {fewest_cases(max_risk, failure_rate)} "
            f"accepted {unit} with no error among them. At these error rates, {remedy}. Or use a "
            "higher max_risk, or a review_budget."
        )
        warn(UncertifiedWarning(message, sorted(uncertified), more))
    bound = max_risk if len(uncertified) < outcomes.num_classes else None
    return replace(_narrowed(rule, thresholds), risk_bound=bound)


def _for_budget(
    rule: DeferralRule, outcomes: Outcomes, budget: float, sample: Outcomes
) -> DeferralRule:
    """`rule`, narrowed to defer `budget` of `outcomes`, with the bound that `sample` supports."""
    familiar = outcomes[~rule.unfamiliar(outcomes)]
    ordered = np.sort(familiar.uncertainty(rule.uncertainty).double().numpy())
    total = len(outcomes)
    wanted = min(len(ordered), total - math.floor(budget * total + 1e-9))
    accepted = ordered.searchsorted(just_below(ordered, wanted), "right")
    failure_rate = 1 - rule.confidence
    tolerance = max(1, _BUDGET_TOLERANCE * total)
    if wanted - accepted > tolerance:
        tied = (ordered == ordered[wanted]).sum()
        # The data chooses between two thresholds, so they share the chance of failure.
        failure_rate /= 2
        if accepted + tied - wanted < wanted - accepted:
            accepted += tied
        if abs(accepted - wanted) > tolerance:
            warn(
                f"{tied} of {total} examples are tied at one uncertainty, so the nearest that a "
                f"threshold comes to a review budget of {budget:.1%} is "
                f"{1 - accepted / total:.1%}. If the probabilities were rounded, use the logits.",
                DeferralWarning,
            )
    rule = _narrowed(rule, [float(just_below(ordered, accepted))] * (len(rule.per_class) + 1))
    if sample.labels is None:
        return rule
    bounds = []
    for cases, weight in _both_counts(sample):
        wrong = ~cases.correct[rule.accept(cases)]
        bounds.append(risk_bound(weight * wrong.sum().item(), weight * len(wrong), failure_rate))
    return replace(rule, risk_bound=max(bounds))


def _cautious_threshold(ordered: np.ndarray, share: float) -> float:
    return float(ordered[math.ceil(share * len(ordered)) - 1]) if len(ordered) else DEFER_ALL


def fit_deferral(
    prediction: Scored,
    *,
    max_risk: float | None = None,
    max_miss: Mapping[int, float] | None = None,
    confidence: float = 0.95,
    review_budget: float | None = None,
    uncertainty: DeferralScore = "entropy",
    gate: float = DEFAULT_GATE,
    novelty_limit: float | None = None,
    per_class: bool | Iterable[int] = False,
    cautious: float = DEFAULT_CAUTIOUS,
    within: DeferralRule | None = None,
    certifies: Tensor | None = None,
    class_names: Sequence[str] | None = None,
) -> DeferralRule:
    """Fit the rule on held-out data that did not train the model or fit its temperature.

    The guarantee holds for new cases from the same distribution, and not after a shift.

    With `groups`, only the groups need be independent. The bound is proved on one random example
    of each: those are independent, so it is exact for a random example of a new group. Large
    groups may err more than small ones, so all examples together must support the bound too, each
    as a fraction of a case. Without groups, the two tests are the same.

    Args:
        prediction: Calibrated as it will be in use. Needs labels, except with `review_budget`.
        max_risk: The highest error rate allowed among accepted cases. If the data cannot certify
            it, a `DeferralWarning` says so and the rule defers everything. That warning has the
            deferred `classes`, and how many `more_labels` would do, as attributes.
        max_miss: Such as `{1: 0.02}`: the most of class 1 that may be accepted as something else.
            It works alone, or with `max_risk`. A warning says if the class has too few cases.
        confidence: The probability, over the draw of this data, that all the bounds hold.
        review_budget: In place of `max_risk`, the share of cases to defer, such as 0.1. It includes
            those that the gate stops. A warning says if tied uncertainties put it out of reach.
        uncertainty: `entropy`, `mutual_information`, or `min_entropy`: −ln of the predicted class's
            probability, which suits a calibrated prediction best.
        gate: If `prediction` has novelty, this share of it, the strangest, sets the gate. That is
            at least one case, beside a few outliers whose novelty is above 4. 0 means no gate.
        novelty_limit: In place of `gate`, a limit that was chosen on other data.
        per_class: `True` bounds the errors among the accepted cases of each predicted class, all at
            once. Class indices do so for those classes, and for the others together.
        cautious: The share of its accepted cases, the surest, that the rule still accepts once the
            inputs have drifted. 1 means that drift changes nothing.
        within: A rule that was chosen on other data. No class gets a wider threshold than it has
            there, and its `per_class` stay. Its gate is not taken: pass that as `novelty_limit`.
        certifies: `[example]` booleans: those that were chosen at random, and so count in the
            bound. By default all. The others only help to place the gate and a budget's threshold.
        class_names: For the warnings.
    """
    max_miss = dict(max_miss or {})
    if (max_risk is None and not max_miss) == (review_budget is None):
        raise ValueError(
            "give either max_risk or review_budget; max_miss goes alone or with max_risk"
        )
    rates = {"max_risk": max_risk, "confidence": confidence, "review_budget": review_budget}
    rates |= {"gate": gate or None, "cautious": None if cautious == 1 else cautious}
    rates |= {f"max_miss[{label!r}]": rate for label, rate in max_miss.items()}
    for name, rate in rates.items():
        if rate is not None:
            check_share(name, rate)
    _check_tolerance(prediction)
    outcomes = prediction.outcomes
    classes = _chosen_classes(per_class, outcomes.num_classes)
    if classes and max_risk is None:
        raise ValueError("per_class bounds each class's risk, so it needs max_risk")
    missed = _chosen_classes(max_miss, outcomes.num_classes)
    if max_risk is None:
        classes = missed  # An answer of that class misses none of it, so it needs no limit.
    within = within or DeferralRule(ACCEPT_ALL, uncertainty, 1, None, confidence, 0)
    if within.uncertainty != uncertainty:
        raise ValueError(f"within is a rule on {within.uncertainty}; pass that as uncertainty")
    chosen = sorted(classes | _chosen_classes(within.per_class, outcomes.num_classes))

    rule = DeferralRule(
        threshold=within.threshold,
        uncertainty=uncertainty,
        coverage=0,
        risk_bound=None,
        confidence=confidence,
        examples=len(outcomes),
        max_risk=max_risk,
        review_budget=review_budget,
        max_miss=max_miss,
        novelty_limit=gate_limit(outcomes, gate) if novelty_limit is None else novelty_limit,
        per_class=tuple(chosen),
        class_thresholds=tuple(
            within.thresholds_for(outcomes.predicted.new_tensor(chosen)).tolist()
        ),
    )
    sample = outcomes if certifies is None else outcomes[certifies]
    failure_rate = (1 - confidence) / (len(max_miss) + (max_risk is not None) or 1)
    limits = _miss_limits(rule, sample, failure_rate, class_names)
    if max_risk is not None:
        rule = _for_risk(rule, sample, max_risk, failure_rate, limits, class_names)
    elif review_budget is not None:
        rule = _for_budget(rule, outcomes, review_budget, sample)
    else:
        rule = _narrowed(rule, limits)
    rule = replace(rule, coverage=rule.accept(outcomes).double().mean().item())
    if cautious < 1:
        thresholds = tuple(
            _cautious_threshold(_ranked(outcomes, rule, classes)[0], cautious)
            for classes in _class_sets(rule, outcomes.num_classes)
        )
        rule = replace(rule, cautious_thresholds=thresholds)

    if getattr(prediction, "fitted_temperature", False):
        warn(
            "this data also fitted the temperature, so the rule carries no guarantee. Fit the "
            "temperature on one part, prediction[:n], and the rule on the rest, prediction[n:].",
            DeferralWarning,
        )
        return rule.without_bounds()
    return rule
