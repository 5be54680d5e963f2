"""How well uncertainty ranks a model's own errors."""

import math
from typing import NamedTuple

from sklearn.metrics import roc_auc_score
from torch import Tensor

from bayes_avu.core.choices import DeferralScore
from bayes_avu.core.prediction import Scored


class RiskCoverage(NamedTuple):
    """`[threshold]` tensors: accepting u ≤ threshold keeps `coverage`, with error rate `risk`."""

    thresholds: Tensor
    coverage: Tensor
    risk: Tensor


def error_auroc(prediction: Scored, *, uncertainty: DeferralScore = "entropy") -> float:
    """The chance that a wrong prediction is more uncertain than a right one."""
    values, correct = prediction.outcomes.uncertainty(uncertainty), prediction.outcomes.correct
    if correct.all() or not correct.any():
        return math.nan
    return float(roc_auc_score((~correct).numpy(), values.numpy()))


def risk_coverage(prediction: Scored, *, uncertainty: DeferralScore = "entropy") -> RiskCoverage:
    """One point for each distinct uncertainty, so tied examples are accepted together."""
    values, order = prediction.outcomes.uncertainty(uncertainty).sort()
    thresholds, ties = values.unique_consecutive(return_counts=True)
    accepted = ties.cumsum(0)
    errors = (~prediction.outcomes.correct[order]).cumsum(0)[accepted - 1]
    return RiskCoverage(thresholds, accepted.double() / len(values), errors.double() / accepted)


def aurc(prediction: Scored, *, uncertainty: DeferralScore = "entropy") -> float:
    """Area under the risk-coverage steps. Lower is better."""
    _, coverage, risk = risk_coverage(prediction, uncertainty=uncertainty)
    return (risk * coverage.diff(prepend=coverage.new_zeros(1))).sum().item()
