"""Temperature scaling, by likelihood or by an accuracy-versus-uncertainty objective (AvUTS)."""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import get_args

import numpy as np
from scipy.optimize import minimize_scalar

from bayes_avu import metrics
from bayes_avu.core.avuc import BatchScores, avuc_from_scores
from bayes_avu.core.checks import check_choice
from bayes_avu.core.choices import Objective, Uncertainty
from bayes_avu.core.prediction import Prediction
from bayes_avu.errors import TemperatureBoundWarning
from bayes_avu.metrics.certainty import require_both_outcomes
from bayes_avu.posthoc.adaptive import fit_adaptive
from bayes_avu.posthoc.calibration import Calibration, logit_checksum
from bayes_avu.posthoc.threshold import fit_threshold

Bounds = tuple[float, float]

DEFAULT_BOUNDS: Bounds = (0.05, 20.0)
# Hard counts and hard gates make the AvU objectives jagged; a grid finds the right valley first.
_GRID_POINTS = 41
_LOGITS_FOR_GRID, _FEWEST_FOR_GRID = 2**20, 1000


def _at(prediction: Prediction, temperature: float) -> Prediction:
    return Prediction(prediction.logits / temperature, prediction.labels)


def _search(cost: Callable[[Prediction], float], prediction: Prediction, bounds: Bounds) -> float:
    """The temperature at which `cost` of the scaled prediction is least."""
    if not 0 < bounds[0] < bounds[1] < math.inf:
        raise ValueError(f"bounds must be (low, high) with 0 < low < high; got {bounds}")
    grid, size = np.geomspace(*bounds, _GRID_POINTS), prediction.logits.numel()

    @cache
    def at(temperature: float) -> float:
        return cost(_at(prediction, temperature))

    # Of very many logits, a part finds the valley, and all of them its floor.
    stride = min(size // _LOGITS_FOR_GRID, len(prediction) // _FEWEST_FOR_GRID)
    part = prediction[::stride] if stride > 3 else None
    best = int(np.argmin([at(t) if part is None else cost(_at(part, t)) for t in grid]))
    for step in (-1, 1):
        while 0 <= best + step < _GRID_POINTS and at(grid[best + step]) < at(grid[best]):
            best += step
    refined = minimize_scalar(
        lambda log_temperature: at(math.exp(log_temperature)),
        bounds=np.log(grid[[max(best - 1, 0), min(best + 1, _GRID_POINTS - 1)]]),
        method="bounded",
        options={"xatol": 1e-5},
    )
    return math.exp(refined.x) if refined.fun < at(grid[best]) else float(grid[best])


def _finish(
    prediction: Prediction,
    temperature: float,
    bounds: Bounds,
    objective: str,
    uncertainty: Uncertainty,
) -> Calibration:
    for side, bound in zip(("lower", "upper"), bounds, strict=True):
        if math.isclose(temperature, bound, rel_tol=0.02):
            advice = (
                "This objective rewards overconfidence; use objective='balanced'."
                if objective in ("paper", "counts") and side == "lower"
                else "Check that the labels match the logits, use more validation data, or pass "
                "wider bounds=(low, high)."
            )
            warnings.warn(
                f"the {objective} temperature ended at its {side} bound, {bound:g}. {advice}",
                TemperatureBoundWarning,
                stacklevel=3,
            )
    threshold = fit_threshold(_at(prediction, temperature), uncertainty=uncertainty)
    return Calibration(temperature, threshold, uncertainty, objective, logit_checksum(prediction))


def _likelihood_temperature(prediction: Prediction, bounds: Bounds) -> float:
    require_both_outcomes(prediction, "a temperature")
    # A label given probability 0 costs the same at every temperature, and would drown the rest.
    log_likelihood = prediction.outcomes.log_likelihood
    assert log_likelihood is not None
    possible = prediction[log_likelihood > -1e29]
    return _search(metrics.nll, possible, bounds)


def fit_temperature(
    prediction: Prediction,
    *,
    uncertainty: Uncertainty = "entropy",
    bounds: Bounds = DEFAULT_BOUNDS,
    shifted: Prediction | None = None,
) -> Calibration:
    """The temperature, within `bounds`, that minimises the NLL of labelled validation data.

    With `shifted`, it depends on each input's novelty, as in `fit_avuts`.
    """
    temperature = _likelihood_temperature(prediction, bounds)
    plain = _finish(prediction, temperature, bounds, "nll", uncertainty)
    return plain if shifted is None else fit_adaptive(prediction, shifted, plain, bounds, None)


def _avu_cost(
    prediction: Prediction, objective: str, threshold: float, uncertainty: Uncertainty
) -> float:
    if objective == "counts":
        return -metrics.avu(prediction, threshold, uncertainty=uncertainty)
    outcomes = prediction.outcomes
    accurate = outcomes.correct.double()
    scores = BatchScores(
        outcomes.confidence.double(),
        outcomes.uncertainty(uncertainty).double(),
        accurate,
        1 - accurate,
        outcomes.num_classes,
    )
    return avuc_from_scores(scores, threshold, objective).item()


def fit_avuts(
    prediction: Prediction,
    *,
    objective: Objective = "balanced",
    uncertainty: Uncertainty = "entropy",
    bounds: Bounds = DEFAULT_BOUNDS,
    shifted: Prediction | None = None,
) -> Calibration:
    """AvU temperature scaling: the temperature that best separates right from wrong answers.

    Args:
        prediction: Labelled validation data, with both right and wrong predictions.
        objective: `paper` minimises the paper's loss and `counts` maximises hard AvU, both at the
            threshold of the unscaled prediction. They tend to sharpen until the model is
            overconfident. `balanced` takes its threshold at the NLL temperature, weighs right and
            wrong answers equally, and never goes below the NLL temperature; where it stops there,
            the result's `objective` is `nll`.
        uncertainty: `entropy` or `mutual_information`.
        bounds: The range of temperatures to search. Ending on one of them warns.
        shifted: A labelled prediction for perturbed copies of the validation images, such as
            `perturb` makes. With it, each input gets its own temperature, from its novelty, fitted
            by the NLL plus the AvUC term. Both predictions need novelty.
    """
    check_choice("objective", objective, get_args(Objective))
    if shifted is not None:
        check_choice("with shifted, objective", objective, ("balanced", "paper"))
        plain = fit_temperature(prediction, uncertainty=uncertainty, bounds=bounds)
        return fit_adaptive(prediction, shifted, plain, bounds, objective)
    require_both_outcomes(prediction, "a temperature")
    anchor = _likelihood_temperature(prediction, bounds) if objective == "balanced" else 1.0
    threshold = fit_threshold(_at(prediction, anchor), uncertainty=uncertainty)
    temperature = _search(
        lambda trial: _avu_cost(trial, objective, threshold, uncertainty), prediction, bounds
    )
    if objective == "balanced" and temperature <= anchor:
        return _finish(prediction, anchor, bounds, "nll", uncertainty)
    return _finish(prediction, temperature, bounds, objective, uncertainty)
