"""Telling shifted or foreign inputs from familiar ones by their uncertainty."""

from typing import NamedTuple

import numpy as np
from sklearn.metrics import auc, average_precision_score, roc_curve
from torch import Tensor

from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.conversion import as_inputs
from bayes_avu.core.prediction import Scored


class DetectionScores(NamedTuple):
    """Scores of telling outside inputs from inside (in-distribution) ones.

    Attributes:
        auroc: The chance that an outside input is more uncertain than an inside one.
        aupr_in: Average precision with inside inputs as the positives.
        aupr_out: Average precision with outside inputs as the positives.
        fpr_at_95_tpr: Share of outside inputs let through when 95% of inside ones are.
        detection_accuracy: The best mean of the true positive and true negative rates.
    """

    auroc: float
    aupr_in: float
    aupr_out: float
    fpr_at_95_tpr: float
    detection_accuracy: float


def _values(source: Scored | Tensor, uncertainty: Uncertainty) -> np.ndarray:
    if isinstance(source, Scored):
        return source.outcomes.uncertainty(uncertainty).numpy()
    values = as_inputs(source).detach().cpu().double()
    if values.ndim != 1 or len(values) == 0 or not values.isfinite().all():
        raise ValueError(
            f"uncertainties must be finite, non-empty and [example]; got {tuple(values.shape)}"
        )
    return values.numpy()


def detection_scores(
    inside: Scored | Tensor, outside: Scored | Tensor, *, uncertainty: Uncertainty = "entropy"
) -> DetectionScores:
    """Compare two predictions, or two `[example]` tensors in which higher is more uncertain."""
    familiar, foreign = _values(inside, uncertainty), _values(outside, uncertainty)
    values = np.concatenate([familiar, foreign])
    is_inside = np.arange(len(values)) < len(familiar)
    fpr, tpr, _ = roc_curve(is_inside, -values, drop_intermediate=False)
    return DetectionScores(
        auroc=float(auc(fpr, tpr)),
        aupr_in=float(average_precision_score(is_inside, -values)),
        aupr_out=float(average_precision_score(~is_inside, values)),
        fpr_at_95_tpr=float(fpr[np.searchsorted(tpr, 0.95)]),
        detection_accuracy=float((tpr + 1 - fpr).max() / 2),
    )
