"""Fitting each method's temperature, threshold and deferral rule on the validation logits."""

import math
import warnings

from bayes_avu.core.prediction import Prediction
from bayes_avu.errors import CalibrationWarning
from bayes_avu.metrics.certainty import require_both_outcomes
from bayes_avu.posthoc.deferral import fit_deferral
from bayes_avu.posthoc.temperature import Calibration, fit_avuts, fit_temperature
from bayes_avu.posthoc.threshold import fit_threshold
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.store.fitted import Fitted


def _calibration(
    data: Prediction, posthoc: str | None, settings: CalibrationSettings
) -> Calibration:
    uncertainty = settings.uncertainty
    try:
        require_both_outcomes(data, "a temperature or a threshold")
    except ValueError as error:
        # Hours of training must not be lost to this.
        warnings.warn(
            f"{error}. Until then the temperature is 1.", CalibrationWarning, stacklevel=2
        )
        return Calibration(1.0, math.log(data.num_classes) / 2, uncertainty)
    if posthoc == "nll":
        return fit_temperature(data, uncertainty=uncertainty)
    if posthoc == "avuts":
        return fit_avuts(data, objective=settings.objective, uncertainty=uncertainty)
    return Calibration(1.0, fit_threshold(data, uncertainty=uncertainty), uncertainty)


def fit_method(
    for_calibration: Prediction,
    for_deferral: Prediction,
    posthoc: str | None,
    settings: CalibrationSettings,
) -> Fitted:
    """Warnings are kept as notes, for the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calibration = _calibration(for_calibration, posthoc, settings)
        deferral = fit_deferral(
            calibration.apply(for_deferral),
            max_risk=None if settings.review_budget else settings.max_risk,
            review_budget=settings.review_budget,
            confidence=settings.confidence,
            uncertainty=settings.uncertainty,
        )
    return Fitted(calibration, deferral, [str(warning.message) for warning in caught])
