"""From held-out answers to a policy."""

import math
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bayes_avu.core.choices import check_choice
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.errors import CalibrationWarning, DeferralWarning, warn
from bayes_avu.metrics import fit_threshold, require_both_outcomes
from bayes_avu.posthoc.bounds import DEFER_ALL
from bayes_avu.posthoc.deferral import DeferralRule, fit_deferral
from bayes_avu.posthoc.drift import MOST_REFERENCES
from bayes_avu.posthoc.policy import fit_sets
from bayes_avu.posthoc.temperature import Calibration, fit_avuts, fit_temperature
from bayes_avu.workflow.config.methods import Posthoc
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.run import Fitted
from bayes_avu.workflow.store.cases import HeldOut

# With a weaker bound than this, nothing shows that accepted cases are even mostly right.
_WEAKEST_FALLBACK = 0.5


def bounded_classes(settings: CalibrationSettings, class_names: list[str]) -> dict[str, Any]:
    """`per_class` and `max_miss` as `fit_deferral` takes them: by index."""

    def index(name: str) -> int:
        check_choice("a class in per_class or max_miss", name, class_names)
        return class_names.index(name)

    per_class = settings.per_class
    return {
        "per_class": per_class if isinstance(per_class, bool) else list(map(index, per_class)),
        "max_miss": {index(name): rate for name, rate in settings.max_miss.items()},
    }


def _calibration(
    held: HeldOut, posthoc: Posthoc | None, settings: CalibrationSettings
) -> Calibration:
    unfittable = not held.calibrates.any() or (posthoc == "adaptive" and held.perturbed is None)
    if unfittable and held.earlier is not None:
        return held.earlier
    data = held.answers[held.calibrates]
    uncertainty = settings.uncertainty
    try:
        require_both_outcomes(data, "a temperature or a threshold")
    except ValueError as error:
        # Hours of training must not be lost to this.
        kept = held.earlier or Calibration(1.0, math.log(data.num_classes) / 2, uncertainty)
        message = f"{error}. Until then the temperature is {kept.describe()}."
        warn(message, CalibrationWarning)
        return kept
    if posthoc is None:
        return Calibration(1.0, fit_threshold(data, uncertainty=uncertainty), uncertainty)
    fits: dict[Posthoc, Any] = {
        "nll": fit_temperature,
        "avuts": partial(fit_avuts, objective=settings.objective),
        "adaptive": partial(fit_avuts, shifted=held.perturbed),
    }
    return fits[posthoc](data, uncertainty=uncertainty)


def _fit_rule(
    outcomes: Outcomes, held: HeldOut, settings: CalibrationSettings, class_names: list[str]
) -> DeferralRule:
    """From calibrated answers. Only the certifying cases ever give the rule a bound."""
    sample = outcomes[held.certifies]
    must_suit = held.must_suit
    fit: Any = partial(
        fit_deferral,
        uncertainty=settings.score,
        gate=settings.gate,
        cautious=settings.cautious,
        novelty_limit=held.novelty_limit,
        class_names=class_names,
    )

    def unproven(rule: DeferralRule) -> DeferralRule:
        limit = held.novelty_limit or rule.novelty_limit
        return replace(rule.without_bounds(), novelty_limit=limit)

    def for_risk(confidence: float) -> DeferralRule:
        classes = bounded_classes(settings, class_names)
        certify = partial(fit, max_risk=settings.max_risk, confidence=confidence, **classes)
        within = (
            certify(outcomes[must_suit], within=held.within) if must_suit.any() else held.within
        )
        if len(sample):
            return certify(sample, within=within)
        as_strict = within is not None and (within.max_risk or 1) <= (settings.max_risk or 1)
        if (
            within is not None
            and as_strict
            and classes["max_miss"].items() <= within.max_miss.items()
        ):
            return unproven(within)
        warn(
            "no labelled case was chosen at random, so none can certify a bound, and the rule "
            "defers every case. Label all of some period's images, and update with --all-reviewed.",
            DeferralWarning,
        )
        return DeferralRule(DEFER_ALL, settings.score, 0.0, None, confidence, 0, settings.max_risk)

    def for_budget(budget: float, confidence: float) -> DeferralRule:
        pool = held.certifies | must_suit
        within_budget = partial(
            fit, review_budget=budget, confidence=confidence, within=held.within
        )
        if len(sample):
            # The bound must hold for a newer kind of case on its own too.
            samples = (held.certifies, held.certifies & must_suit)
            rules = [within_budget(outcomes[pool], certifies=s[pool]) for s in samples if s.any()]
            return max(rules, key=lambda rule: rule.risk_bound)
        if pool.any():
            return unproven(within_budget(outcomes[pool]))
        return unproven(held.within or within_budget(outcomes))

    if settings.review_budget:
        return for_budget(settings.review_budget, settings.confidence)
    if settings.max_miss or not settings.fallback_budget:
        return for_risk(settings.confidence)
    # The data chooses between two bounds, so they share the chance of failure.
    each = (1 + settings.confidence) / 2
    with warnings.catch_warnings(record=True) as caught:
        rule = for_risk(each)
    notes = [warning.message for warning in caught]
    if not rule.coverage:
        fallback = for_budget(settings.fallback_budget, each)
        if (fallback.risk_bound or 0) <= _WEAKEST_FALLBACK:
            rule = fallback
            notes = [_fallback_warning(rule, sample, settings, notes)]
    for note in notes:
        warn(note)
    return replace(rule, confidence=settings.confidence)


def _fallback_warning(
    rule: DeferralRule, sample: Outcomes, settings: CalibrationSettings, notes: list[Any]
) -> DeferralWarning:
    examples = f"{len(sample)} examples" if len(sample) else "Cases that were not chosen at random"
    if len(sample) and sample.groups is not None:
        examples += f" in {len(sample.groups.unique())} groups"
    sentences = [f"{examples} cannot certify a risk of {settings.max_risk:.1%}."]
    more = max((getattr(note, "more_labels", None) or 0 for note in notes), default=0)
    if more:
        sentences.append(f"About {more:,} more would do.")
    sentences.append(f"The rule defers the least sure {settings.fallback_budget:.0%} instead.")
    if rule.risk_bound is not None:
        sentences.append(f"What they do support is a risk of at most {rule.risk_bound:.1%}.")
    sentences.append("With --max-risk, what cannot be certified is deferred.")
    return DeferralWarning(" ".join(sentences))


def fit_method(
    held: HeldOut, posthoc: Posthoc | None, settings: CalibrationSettings, class_names: list[str]
) -> Fitted:
    """Warnings are kept as notes, for the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calibration = _calibration(held, posthoc, settings)
        calibrated = calibration.apply(held.answers)
        sets = None
        rule = _fit_rule(calibrated.outcomes, held, settings, class_names)
        if settings.sure_passes and rule.cautious_thresholds and not settings.max_miss:
            rule = replace(rule, sure_passes=True)
        if settings.candidates:
            sample = calibrated[held.certifies] if held.certifies.any() else calibrated
            sets = fit_sets(sample, settings.candidates)
    return Fitted(calibration, rule, list(dict.fromkeys(str(w.message) for w in caught)), sets)


def alarm_reference(outcomes: Outcomes, domain: Tensor | None = None) -> Outcomes:
    """At most as many as the alarm uses, without labels.

    With an `[example]` domain, each rank takes the highest novelty of any domain at that rank. So
    no one of them, alone, sets off the alarm.
    """
    assert outcomes.novelty is not None
    novelty = outcomes.novelty.clone()
    if domain is not None and len(domain.unique()) > 1:
        each = [outcomes.novelty[domain == number] for number in domain.unique()]
        for number, values in zip(domain.unique(), each, strict=True):
            ranks = (values.argsort().argsort() + 0.5) / len(values)
            novelty[domain == number] = torch.stack([v.quantile(ranks) for v in each]).amax(0)
    unlabelled = without_labels(replace(outcomes, novelty=novelty)).one_of_each_group()
    return replace(unlabelled, groups=None)[:: math.ceil(len(unlabelled) / MOST_REFERENCES)]


def without_labels(outcomes: Outcomes) -> Outcomes:
    return replace(outcomes, labels=None, log_likelihood=None, squared_error=None)
