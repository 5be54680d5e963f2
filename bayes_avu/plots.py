"""Plots of calibration, deferral and training. Each returns its Matplotlib axes."""

from bayes_avu.analysis.plots import (
    accuracy_vs_confidence,
    avu_vs_threshold,
    line_styles,
    reliability,
    risk_coverage,
    shift_boxes,
    training_curves,
    uncertainty_histogram,
    uncertainty_reliability,
)

__all__ = [
    "accuracy_vs_confidence",
    "avu_vs_threshold",
    "line_styles",
    "reliability",
    "risk_coverage",
    "shift_boxes",
    "training_curves",
    "uncertainty_histogram",
    "uncertainty_reliability",
]
