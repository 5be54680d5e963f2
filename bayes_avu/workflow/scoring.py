"""All the figures of one method on one set."""

import math
from typing import get_args

from bayes_avu import metrics
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.uncertainty import Uncertainty
from bayes_avu.workflow.run_folder import Fitted


def _labelled_scores(outcomes: Outcomes, fitted: Fitted) -> dict[str, float]:
    threshold, uncertainty = fitted.calibration.threshold, fitted.calibration.uncertainty
    accepted = fitted.deferral.accept(outcomes)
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
        "accepted_risk": (~outcomes.correct[accepted]).double().mean().item(),
    }


def scores_of(outcomes: Outcomes, fitted: Fitted, clean: Outcomes | None) -> dict[str, float]:
    """With `clean`, also how well the set is told from it. Undefined figures are left out."""
    scores = {} if outcomes.labels is None else _labelled_scores(outcomes, fitted)
    scores["deferred"] = 1 - fitted.deferral.accept(outcomes).double().mean().item()
    scores["mean_confidence"] = outcomes.confidence.double().mean().item()
    for uncertainty in get_args(Uncertainty)[: outcomes.num_draws]:
        scores[f"mean_{uncertainty}"] = outcomes.uncertainty(uncertainty).double().mean().item()
        if clean is not None:
            detection = metrics.detection_scores(clean, outcomes, uncertainty=uncertainty)
            scores |= {f"{uncertainty}_{n}": value for n, value in detection._asdict().items()}
    return {name: value for name, value in scores.items() if math.isfinite(value)}
