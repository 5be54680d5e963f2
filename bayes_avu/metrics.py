"""Scores of a prediction of any task. Single figures are floats, and rates are fractions.

A figure that the data leaves undefined, such as p(uncertain | inaccurate) with no errors, is NaN.
"""

import math
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from bayes_avu.core.avuc import AREA_THRESHOLDS
from bayes_avu.core.checks import IGNORED, as_inputs
from bayes_avu.core.choices import DeferralScore, Uncertainty, check_choice, check_count
from bayes_avu.core.outcomes import require_labels
from bayes_avu.core.prediction import LabelFigures, Scored


def accuracy(prediction: Scored) -> float:
    """Share of labels that are predicted right; in a regression, within the tolerance."""
    return prediction.outcomes.correct.double().mean().item()


def nll(prediction: Scored) -> float:
    """Mean of −ln p̄(label), in nats: minus the held-out log predictive density."""
    return -require_labels(prediction.outcomes.log_likelihood).double().mean().item()


def brier(prediction: Scored) -> float:
    """Mean squared distance of p̄ from the one-hot label, summed over classes: 0 to 2."""
    return require_labels(prediction.outcomes.squared_error).double().mean().item()


def rmse(prediction: Scored) -> float:
    """A regression's root mean squared error."""
    return math.sqrt(brier(prediction))


def iou(prediction: Scored, of_class: int | None = None) -> float:
    """Intersection over union of the pixels that are of a class, and that are predicted to be.

    By default that is class 1 of two; and of more, the mean over those that occur.
    """
    return _overlap(prediction, of_class, weight=1)


def dice(prediction: Scored, of_class: int | None = None) -> float:
    """2 TP / (2 TP + FP + FN), over all images together. `of_class` as in `iou`."""
    return _overlap(prediction, of_class, weight=2)


def _overlap(prediction: Scored, of_class: int | None, weight: int) -> float:
    outcomes = prediction.outcomes
    labels = require_labels(outcomes.labels)
    hits, actual, predicted = (
        classes.bincount(minlength=outcomes.num_classes).double()
        for classes in (labels[outcomes.correct], labels, outcomes.predicted)
    )
    scores = weight * hits / (actual + predicted + (weight - 2) * hits)
    if of_class is None and outcomes.num_classes > 2:
        return scores.nanmean().item()
    return scores[1 if of_class is None else of_class].item()


def pavpu(prediction: LabelFigures, threshold: float | None = None, *, patch: int = 4) -> float:
    """Patch-wise AvU (Mukhoti and Gal 2018), over squares of `patch` pixels a side.

    A patch is accurate if over half of its labelled pixels are right, and certain if their mean
    entropy is at most `threshold`. By default that is the mean entropy of these very pixels.
    """
    labels = require_labels(prediction.labels)
    if labels.ndim != 3:
        raise ValueError(f"pavpu needs [image, height, width] labels; got {tuple(labels.shape)}")
    known = labels != IGNORED
    counts, right, entropy = (
        avg_pool2d(known * figure.float(), patch, ceil_mode=True)
        for figure in (known, prediction.predicted == labels, prediction.entropy)
    )
    threshold = prediction.outcomes.entropy.mean().item() if threshold is None else threshold
    agree = (right > counts / 2) == (entropy <= threshold * counts)
    return agree[counts > 0].double().mean().item()


Binning = Literal["equal_width", "equal_mass"]


class Reliability(NamedTuple):
    """`[bin]` tensors, without the empty bins: what was claimed, what happened, and how often."""

    claimed: Tensor
    observed: Tensor
    share: Tensor

    @property
    def error(self) -> float:
        return (self.share * (self.claimed - self.observed).abs()).sum().item()


def assign_bins(values: Tensor, bins: int, binning: Binning = "equal_width") -> Tensor:
    """The (lo, hi] bin of each `[example]` value. The outer bins are open, so none is dropped."""
    check_count("bins", bins)
    check_choice("binning", binning, get_args(Binning))
    steps = torch.arange(1, bins, device=values.device)
    if binning == "equal_width":
        edges = (steps.double() / bins).to(values.dtype)
    else:
        # Edges by value keep ties in one bin; splitting by rank would depend on their order.
        ordered = values.sort().values
        edges = ordered[(steps * len(values) - 1) // bins]
        # A tie that spans whole bins gets one to itself, or it would swallow what lies below it.
        first = torch.searchsorted(ordered, edges)
        spanning = torch.searchsorted(ordered, edges, right=True) - first > len(values) / bins
        below = edges[spanning].nextafter(edges.new_tensor(-math.inf))
        edges = torch.cat([edges, below]).sort().values
    return torch.bucketize(values.contiguous(), edges)


def _bin(claimed: Tensor, happened: Tensor, bins: int, binning: Binning) -> Reliability:
    index = assign_bins(claimed, bins, binning)
    counts = index.bincount().double()
    used = counts > 0
    return Reliability(
        claimed=index.bincount(claimed.double())[used] / counts[used],
        observed=index.bincount(happened.double())[used] / counts[used],
        share=counts[used] / len(claimed),
    )


def normalised_entropy(prediction: Scored) -> Tensor:
    """`[example]`: entropy / ln K, in [0, 1]."""
    return prediction.outcomes.entropy / math.log(prediction.outcomes.num_classes)


def reliability(
    prediction: Scored, bins: int = 15, *, binning: Binning = "equal_width"
) -> Reliability:
    """Mean confidence and accuracy in each bin of confidence."""
    outcomes = prediction.outcomes
    return _bin(outcomes.confidence, outcomes.correct, bins, binning)


def uncertainty_reliability(
    prediction: Scored, bins: int = 15, *, binning: Binning = "equal_width"
) -> Reliability:
    """Mean of entropy / ln K, and error rate, in each bin of the former."""
    return _bin(normalised_entropy(prediction), ~prediction.outcomes.correct, bins, binning)


def ece(prediction: Scored, bins: int = 15, *, binning: Binning = "equal_width") -> float:
    """Expected calibration error: Σ bin share × |accuracy − mean confidence|.

    `binning` is `equal_width` or `equal_mass`.
    """
    return reliability(prediction, bins, binning=binning).error


def uce(prediction: Scored, bins: int = 15, *, binning: Binning = "equal_width") -> float:
    """Uncertainty calibration error: Σ bin share × |error rate − mean entropy / ln K|."""
    return uncertainty_reliability(prediction, bins, binning=binning).error


class AvUCurve(NamedTuple):
    """`[threshold]` tensors."""

    thresholds: Tensor
    avu: Tensor
    p_accurate_given_certain: Tensor
    p_uncertain_given_inaccurate: Tensor


def fit_threshold(prediction: Scored, *, uncertainty: Uncertainty = "entropy") -> float:
    """Halfway between the mean uncertainty of the accurate and of the inaccurate examples.

    Args:
        prediction: Labelled validation data, with both right and wrong predictions.
        uncertainty: `entropy` or `mutual_information`.

    Returns:
        The threshold in nats.
    """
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
    values = prediction.outcomes.uncertainty(uncertainty)
    correct = prediction.outcomes.correct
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
        threshold = fit_threshold(prediction, uncertainty=uncertainty)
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


class RiskCoverage(NamedTuple):
    """`[threshold]` tensors: accepting u ≤ threshold keeps `coverage`, with error rate `risk`."""

    thresholds: Tensor
    coverage: Tensor
    risk: Tensor


def error_auroc(prediction: Scored, *, uncertainty: DeferralScore = "entropy") -> float:
    """The chance that a wrong prediction is more uncertain than a right one."""
    values = prediction.outcomes.uncertainty(uncertainty)
    correct = prediction.outcomes.correct
    if correct.all() or not correct.any():
        return math.nan
    from sklearn.metrics import roc_auc_score  # Here, as in `detection_scores`.

    return float(roc_auc_score(~correct, values))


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
    if hasattr(source, "outcomes"):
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
    # Importing it takes over a second, which no prediction should wait for.
    from sklearn.metrics import auc, average_precision_score, roc_curve

    familiar = _values(inside, uncertainty)
    foreign = _values(outside, uncertainty)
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
