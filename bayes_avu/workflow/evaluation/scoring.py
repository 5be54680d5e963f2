"""All the figures of one method on one set."""

import math
from typing import NamedTuple, get_args

from bayes_avu import metrics
from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.workflow.store.record import Fitted


class RuleEffect(NamedTuple):
    """What a deferral rule does with a set. `risk` is `None` with no labels or nothing accepted."""

    deferred: float
    risk: float | None


def decisions(rule: DeferralRule, outcomes: Outcomes) -> RuleEffect:
    accepted, risk = rule.accept(outcomes), None
    if outcomes.labels is not None and accepted.any():
        risk = (~outcomes.correct[accepted]).double().mean().item()
    return RuleEffect(1 - accepted.double().mean().item(), risk)


def _labelled_scores(outcomes: Outcomes, fitted: Fitted) -> dict[str, float]:
    threshold, uncertainty = fitted.calibration.threshold, fitted.calibration.uncertainty
    plain = (metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.uce)
    at_threshold = (
        metrics.avu,
        metrics.p_accurate_given_certain,
        metrics.p_uncertain_given_inaccurate,
    )
    ranking = (metrics.avu_area, metrics.error_auroc, metrics.aurc)
    return {
        **{metric.__name__: metric(outcomes) for metric in plain},
        "ece_equal_mass": metrics.ece(outcomes, binning="equal_mass"),
        **{m.__name__: m(outcomes, threshold, uncertainty=uncertainty) for m in at_threshold},
        **{metric.__name__: metric(outcomes, uncertainty=uncertainty) for metric in ranking},
    }


def scores_of(outcomes: Outcomes, fitted: Fitted, clean: Outcomes | None) -> dict[str, float]:
    """With `clean`, also how well the set is told from it. Undefined figures are left out."""
    scores = {} if outcomes.labels is None else _labelled_scores(outcomes, fitted)
    deferred, risk = decisions(fitted.deferral, outcomes)
    if risk is not None:
        scores["accepted_risk"] = risk
    scores["deferred"], scores["accepted"] = deferred, 1 - deferred
    if outcomes.novelty is not None:
        scores["mean_novelty"] = outcomes.novelty.double().mean().item()
        scores["unfamiliar"] = fitted.deferral.unfamiliar(outcomes).double().mean().item()
    scores["mean_confidence"] = outcomes.confidence.double().mean().item()
    for uncertainty in get_args(Uncertainty)[: outcomes.num_draws]:
        scores[f"mean_{uncertainty}"] = outcomes.uncertainty(uncertainty).double().mean().item()
        if clean is not None:
            detection = metrics.detection_scores(clean, outcomes, uncertainty=uncertainty)
            scores |= {f"{uncertainty}_{n}": value for n, value in detection._asdict().items()}
    return {name: value for name, value in scores.items() if math.isfinite(value)}
