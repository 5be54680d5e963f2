"""Accuracy versus uncertainty, from hard counts. An example is certain if u ≤ the threshold."""

from typing import NamedTuple

import torch
from torch import Tensor

from bayes_avu.core.avuc import AREA_THRESHOLDS
from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.outcomes import require_labels
from bayes_avu.core.prediction import Scored


class AvUCurve(NamedTuple):
    """`[threshold]` tensors."""

    thresholds: Tensor
    avu: Tensor
    p_accurate_given_certain: Tensor
    p_uncertain_given_inaccurate: Tensor


def midpoint_threshold(prediction: Scored, uncertainty: Uncertainty) -> float:
    """Halfway between the mean uncertainty of the accurate and of the inaccurate examples."""
    require_both_outcomes(prediction, "a threshold")
    values = prediction.outcomes.uncertainty(uncertainty).double()
    correct = prediction.outcomes.correct
    return (values[correct].mean() + values[~correct].mean()).item() / 2


def require_both_outcomes(prediction: Scored, purpose: str) -> None:
    outcomes = prediction.outcomes
    require_labels(outcomes.labels)
    if outcomes.correct.all() or not outcomes.correct.any():
        lacking = "errors" if outcomes.correct.all() else "correct predictions"
        raise ValueError(
            f"the {len(outcomes)} examples contain no {lacking}, so {purpose} cannot be fitted; "
            "use a larger validation set that the model was not trained on"
        )


def avu_curve(
    prediction: Scored, thresholds: Tensor | None = None, *, uncertainty: Uncertainty = "entropy"
) -> AvUCurve:
    """AvU and its two conditional rates, by default at 21 even thresholds from min u to max u."""
    values, correct = prediction.outcomes.uncertainty(uncertainty), prediction.outcomes.correct
    if thresholds is None:
        steps = torch.linspace(0, 1, AREA_THRESHOLDS, dtype=values.dtype, device=values.device)
        thresholds = torch.lerp(values.min(), values.max(), steps)
    thresholds = torch.as_tensor(thresholds, dtype=values.dtype, device=values.device)
    if thresholds.isnan().any():
        raise ValueError("the threshold is NaN")
    n_ac, n_ic = (
        torch.searchsorted(group.sort().values, thresholds, right=True).double()
        for group in (values[correct], values[~correct])
    )
    n_iu = (~correct).sum() - n_ic
    return AvUCurve(
        thresholds, (n_ac + n_iu) / len(values), n_ac / (n_ac + n_ic), n_iu / (n_ic + n_iu)
    )


def _at(prediction: Scored, threshold: float | None, uncertainty: Uncertainty) -> AvUCurve:
    if threshold is None:
        threshold = midpoint_threshold(prediction, uncertainty)
    thresholds = torch.tensor([threshold], dtype=torch.float64, device="cpu")
    return avu_curve(prediction, thresholds, uncertainty=uncertainty)


def avu(
    prediction: Scored, threshold: float | None = None, *, uncertainty: Uncertainty = "entropy"
) -> float:
    """Share of examples that are accurate and certain, or inaccurate and uncertain.

    Pass a threshold from validation data. Without one it is fitted on `prediction` itself, which
    describes that data but is no test result.
    """
    return _at(prediction, threshold, uncertainty).avu.item()


def p_accurate_given_certain(
    prediction: Scored, threshold: float | None = None, *, uncertainty: Uncertainty = "entropy"
) -> float:
    """n_AC / (n_AC + n_IC). `threshold` as in `avu`."""
    return _at(prediction, threshold, uncertainty).p_accurate_given_certain.item()


def p_uncertain_given_inaccurate(
    prediction: Scored, threshold: float | None = None, *, uncertainty: Uncertainty = "entropy"
) -> float:
    """n_IU / (n_IC + n_IU). `threshold` as in `avu`."""
    return _at(prediction, threshold, uncertainty).p_uncertain_given_inaccurate.item()


def avu_area(prediction: Scored, *, uncertainty: Uncertainty = "entropy") -> float:
    """Trapezoid area under the default `avu_curve`, with its thresholds mapped onto [0, 1]."""
    curve = avu_curve(prediction, uncertainty=uncertainty)
    return torch.trapezoid(curve.avu, dx=1 / (AREA_THRESHOLDS - 1)).item()
