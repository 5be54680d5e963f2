"""Fitting each method's temperature, deferral rule and candidate sets on held-out answers."""

import math
import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.errors import CalibrationWarning, DeferralWarning
from bayes_avu.metrics.certainty import require_both_outcomes
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.candidates import fit_sets
from bayes_avu.posthoc.deferral import DeferralRule, fit_deferral
from bayes_avu.posthoc.temperature import fit_avuts, fit_temperature, fit_threshold
from bayes_avu.workflow.config.methods import Posthoc
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.store.fitted import Fitted
from bayes_avu.workflow.training.resolving import class_indices


@dataclass(frozen=True)
class HeldOut:
    """Uncalibrated answers on images that did not train the model that gave them.

    Attributes:
        for_deferral: In a cross-fitted run, the same as `for_calibration`.
        perturbed: On perturbed copies of `for_calibration`'s images, for an adaptive temperature.
        novelty_limit: The gate, if other images have set it.
        earlier: The calibration to keep if these answers cannot fit one.
    """

    for_calibration: Prediction
    for_deferral: Prediction
    perturbed: Prediction | None = None
    novelty_limit: float | None = None
    earlier: Calibration | None = None

    @cached_property
    def whole(self) -> Prediction:
        if self.for_calibration is self.for_deferral:
            return self.for_calibration
        return Prediction.concatenate([self.for_calibration, self.for_deferral])


def _calibration(
    held: HeldOut, posthoc: Posthoc | None, settings: CalibrationSettings
) -> Calibration:
    data, uncertainty = held.for_calibration, settings.uncertainty
    try:
        require_both_outcomes(data, "a temperature or a threshold")
    except ValueError as error:
        # Hours of training must not be lost to this.
        kept = held.earlier or Calibration(1.0, math.log(data.num_classes) / 2, uncertainty)
        message = f"{error}. Until then the temperature is {kept.describe()}."
        warnings.warn(message, CalibrationWarning, stacklevel=2)
        return kept
    if posthoc == "adaptive" and held.perturbed is None and held.earlier is not None:
        return held.earlier
    if posthoc is None:
        return Calibration(1.0, fit_threshold(data, uncertainty=uncertainty), uncertainty)
    fits: dict[Posthoc, Any] = {
        "nll": fit_temperature,
        "avuts": partial(fit_avuts, objective=settings.objective),
        "adaptive": partial(fit_avuts, shifted=held.perturbed),
    }
    return fits[posthoc](data, uncertainty=uncertainty)


def _rule(
    outcomes: Outcomes,
    settings: CalibrationSettings,
    per_class: bool | list[int],
    novelty_limit: float | None,
) -> DeferralRule:
    fit = partial(
        fit_deferral,
        outcomes,
        uncertainty=settings.uncertainty,
        gate=settings.gate,
        novelty_limit=novelty_limit,
    )
    if settings.review_budget:
        return fit(review_budget=settings.review_budget, confidence=settings.confidence)
    if not settings.fallback_budget:
        return fit(max_risk=settings.max_risk, confidence=settings.confidence, per_class=per_class)
    # The data chooses between two bounds, so they share the chance of failure.
    each = (1 + settings.confidence) / 2
    with warnings.catch_warnings(record=True) as caught:
        rule = fit(max_risk=settings.max_risk, confidence=each, per_class=per_class)
    notes = [str(warning.message) for warning in caught]
    if not rule.coverage:
        rule = fit(review_budget=settings.fallback_budget, confidence=each)
        needed = "".join(re.findall(r" At these error rates.*?\.", " ".join(notes)))
        notes = [
            f"{len(outcomes)} examples cannot certify a risk of {settings.max_risk:.1%}.{needed} "
            f"The rule defers the least sure {settings.fallback_budget:.0%} instead, and what "
            f"they do support is a risk of at most {rule.risk_bound:.1%}."
            + " No class has a bound of its own."
            * bool(per_class)
        ]
    for note in notes:
        warnings.warn(note, DeferralWarning, stacklevel=2)
    return replace(rule, confidence=settings.confidence)


def fit_method(
    held: HeldOut, posthoc: Posthoc | None, settings: CalibrationSettings, class_names: list[str]
) -> Fitted:
    """Warnings are kept as notes, for the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calibration = _calibration(held, posthoc, settings)
        calibrated = calibration.apply(held.for_deferral)
        per_class = class_indices(settings.per_class, class_names)
        rule = _rule(
            calibrated.outcomes, settings, per_class=per_class, novelty_limit=held.novelty_limit
        )
        sets = fit_sets(calibrated, settings.candidates) if settings.candidates else None
    notes = [
        re.sub(r"\bclass (\d+)", lambda n: f"the class {class_names[int(n[1])]}", str(w.message))
        for w in caught
    ]
    return Fitted(calibration, rule, notes, sets)
