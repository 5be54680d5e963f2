"""Binned calibration errors: confidence against accuracy, and entropy against error rate."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from bayes_avu.core.checks import check_choice, check_count
from bayes_avu.core.prediction import Scored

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
    return prediction.outcomes.entropy / math.log(prediction.num_classes)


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
