"""Scores of a `Prediction`. Single figures are floats, and rates are fractions.

A figure that the data leaves undefined, such as p(uncertain | inaccurate) with no errors, is NaN.
"""

from bayes_avu.metrics.calibration import (
    Reliability,
    ece,
    reliability,
    uce,
    uncertainty_reliability,
)
from bayes_avu.metrics.certainty import (
    AvUCurve,
    avu,
    avu_area,
    avu_curve,
    p_accurate_given_certain,
    p_uncertain_given_inaccurate,
)
from bayes_avu.metrics.detection import DetectionScores, detection_scores
from bayes_avu.metrics.scores import accuracy, brier, nll
from bayes_avu.metrics.selective import RiskCoverage, aurc, error_auroc, risk_coverage

__all__ = [
    "AvUCurve",
    "DetectionScores",
    "Reliability",
    "RiskCoverage",
    "accuracy",
    "aurc",
    "avu",
    "avu_area",
    "avu_curve",
    "brier",
    "detection_scores",
    "ece",
    "error_auroc",
    "nll",
    "p_accurate_given_certain",
    "p_uncertain_given_inaccurate",
    "reliability",
    "risk_coverage",
    "uce",
    "uncertainty_reliability",
]
