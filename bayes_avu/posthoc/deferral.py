"""Which cases the machine may decide, and which a person must see."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from scipy.stats import beta
from torch import Tensor

from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.prediction import Prediction, Scored
from bayes_avu.errors import DeferralWarning

CANDIDATES = 20
DEFER_ALL = -1.0
ACCEPT_ALL = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class DeferralRule:
    """Accept a case if its uncertainty is at most `threshold`; defer it otherwise.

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
    """

    threshold: float
    uncertainty: Uncertainty
    coverage: float
    risk_bound: float | None
    confidence: float
    examples: int
    max_risk: float | None = None
    review_budget: float | None = None

    def accept(self, prediction: Scored) -> Tensor:
        """`[example]` booleans. Apply the same calibration first as for the fitting data."""
        return prediction.outcomes.uncertainty(self.uncertainty).double() <= self.threshold


def _risk_bound(errors: int, accepted: int, failure_rate: float) -> float:
    """The one-sided Clopper-Pearson upper bound."""
    if errors == accepted:
        return 1.0
    return float(beta.ppf(1 - failure_rate, errors + 1, accepted - errors))


def _just_below(ordered: np.ndarray, rank: int) -> tuple[float, int]:
    """The threshold that accepts what lies strictly below `ordered[rank]`, and how many do.

    Given that order statistic, the cases below it are independent draws from the accepted
    region, so their errors are exactly binomial although the data chose the threshold.
    """
    if rank >= len(ordered):
        return ACCEPT_ALL, len(ordered)
    threshold = math.nextafter(float(ordered[rank]), -math.inf)
    return threshold, int(np.searchsorted(ordered, ordered[rank]))


def _certify(
    ordered: np.ndarray, wrong: np.ndarray, max_risk: float, confidence: float
) -> tuple[float, int, float | None]:
    """The widest candidate whose bound holds at a Bonferroni share of 1 − confidence."""
    total, failure_rate = len(ordered), 1 - confidence
    fewest = math.ceil(math.log(failure_rate / CANDIDATES) / math.log1p(-max_risk))
    ranks = np.unique(np.linspace(min(fewest, total), total, CANDIDATES).round().astype(int))
    for rank in ranks[::-1]:
        threshold, accepted = _just_below(ordered, rank)
        bound = _risk_bound(int(wrong[:accepted].sum()), accepted, failure_rate / len(ranks))
        if bound <= max_risk:
            return threshold, accepted, bound
    warnings.warn(
        f"{total} examples are too little, or hold too many confident errors, to certify a risk "
        f"of {max_risk:.1%} with {confidence:.0%} confidence, so the rule defers every case. It "
        f"takes about {fewest} accepted cases with no error among them. Use more data, a higher "
        "max_risk, or a review_budget.",
        DeferralWarning,
        stacklevel=3,
    )
    return DEFER_ALL, 0, None


def fit_deferral(
    prediction: Scored,
    *,
    max_risk: float | None = None,
    confidence: float = 0.95,
    review_budget: float | None = None,
    uncertainty: Uncertainty = "entropy",
) -> DeferralRule:
    """Fit the rule on held-out data that did not train the model or fit its temperature.

    The guarantee holds for new cases from the same distribution, and not after a shift.

    Args:
        prediction: Calibrated as it will be in use. Needs labels, except with `review_budget`.
        max_risk: The highest error rate allowed among accepted cases. If the data cannot certify
            it, a `DeferralWarning` says so and the rule defers everything.
        confidence: The probability, over the draw of this data, that the risk bound holds.
        review_budget: In place of `max_risk`, the share of cases to defer, such as 0.1. Cases tied
            with the first deferred one are deferred too.
        uncertainty: `entropy` or `mutual_information`.
    """
    if (max_risk is None) == (review_budget is None):
        raise ValueError("give either max_risk or review_budget")
    rates = {"max_risk": max_risk, "confidence": confidence, "review_budget": review_budget}
    for name, rate in rates.items():
        if rate is not None and not 0 < rate < 1:
            raise ValueError(f"{name} is a fraction between 0 and 1, such as 0.05; got {rate}")

    outcomes = prediction.outcomes
    values, order = outcomes.uncertainty(uncertainty).double().sort()
    ordered, total = values.numpy(), len(values)
    if max_risk is not None:
        wrong = (~outcomes.correct[order]).numpy()
        threshold, accepted, bound = _certify(ordered, wrong, max_risk, confidence)
    else:
        assert review_budget is not None
        threshold, accepted = _just_below(ordered, total - math.floor(review_budget * total + 1e-9))
        bound = None
        if outcomes.labels is not None:
            errors = int((~outcomes.correct[order[:accepted]]).sum())
            bound = _risk_bound(errors, accepted, 1 - confidence)

    if isinstance(prediction, Prediction) and prediction.fitted_temperature:
        bound = None
        warnings.warn(
            "this data also fitted the temperature, so the rule carries no guarantee. Fit the "
            "temperature on one part, prediction[:n], and the rule on the rest, prediction[n:].",
            DeferralWarning,
            stacklevel=2,
        )
    return DeferralRule(
        threshold, uncertainty, accepted / total, bound, confidence, total, max_risk, review_budget
    )
