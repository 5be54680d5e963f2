"""All the figures of one method on one set."""

import math
from typing import get_args

from torch import Tensor

from bayes_avu import metrics
from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.workflow.run import Fitted


def _mean(values: Tensor) -> float:
    return values.double().mean().item()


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
    accepted = fitted.deferral.accept(outcomes)
    if outcomes.labels is not None:
        scores["accepted_risk"] = _mean(~outcomes.correct[accepted])
    scores["deferred"] = 1 - _mean(accepted)
    scores["accepted"] = 1 - scores["deferred"]
    if outcomes.novelty is not None:
        scores["mean_novelty"] = _mean(outcomes.novelty)
        scores["unfamiliar"] = _mean(fitted.deferral.unfamiliar(outcomes))
    scores["mean_confidence"] = _mean(outcomes.confidence)
    for uncertainty in get_args(Uncertainty)[: outcomes.num_draws]:
        scores[f"mean_{uncertainty}"] = _mean(outcomes.uncertainty(uncertainty))
        if clean is not None:
            detection = metrics.detection_scores(clean, outcomes, uncertainty=uncertainty)
            scores |= {f"{uncertainty}_{n}": value for n, value in detection._asdict().items()}
    return {name: value for name, value in scores.items() if math.isfinite(value)}
