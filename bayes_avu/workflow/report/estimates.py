"""Each method's figures, with 95% intervals over the test examples and not over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.metrics.calibration import assign_bins, normalised_entropy
from bayes_avu.metrics.scores import accuracy
from bayes_avu.posthoc.bounds import exact_interval

RESAMPLES = 400
_BINS = 15
HELD, EXCEEDED, UNCLEAR = "held", "exceeded", "too few cases to tell"
NOTHING_ACCEPTED, NO_VERDICT = "nothing accepted", "–"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@lru_cache(maxsize=4)
def _weights(examples: int, stream: str) -> Tensor:
    """`[1 + resample, example]`, each row summing to 1. The first is the data as it is.

    Sets of one size share their resamples, since corrupted sets repeat the same images.
    """
    picks = torch.randint(examples, (RESAMPLES, examples), generator=seeded_generator(stream))
    counts = torch.zeros(picks.shape).scatter_add_(1, picks, torch.ones(picks.shape))
    return torch.cat([torch.ones(1, examples), counts]) / examples


def _estimate(figures: Tensor) -> Estimate:
    """Resampling inflates binned errors, so the percentiles are moved back by that bias."""
    value, resampled = figures[0], figures[1:]
    shares = torch.tensor([0.025, 0.975], dtype=figures.dtype)
    low, high = (resampled.nanquantile(shares) + value - resampled.nanmean()).clamp_min(0).tolist()
    return Estimate(value.item(), low, high)


def _binned_gaps(claimed: Tensor, happened: Tensor) -> Tensor:
    return one_hot(assign_bins(claimed, _BINS), _BINS) * (claimed - happened.float())[:, None]


def _resampled_scores(outcomes: Outcomes) -> Tensor:
    correct = outcomes.correct
    columns = [
        correct[:, None],
        -require_labels(outcomes.log_likelihood)[:, None],
        _binned_gaps(outcomes.confidence, correct),
        _binned_gaps(normalised_entropy(outcomes), ~correct),
    ]
    means = _weights(len(outcomes), "test") @ torch.cat(columns, 1).float()
    return torch.cat([means[:, :2], means[:, 2:].unflatten(1, (2, _BINS)).abs().sum(-1)], 1)


def score_estimates(sets: Sequence[Outcomes]) -> dict[str, Estimate]:
    """Accuracy, NLL, ECE and UCE, each as the mean over `sets`."""
    means = torch.stack([_resampled_scores(outcomes) for outcomes in sets]).mean(0).double()
    estimates = dict(zip(("accuracy", "nll", "ece", "uce"), map(_estimate, means.T), strict=True))
    # Resampling 60 right answers of 60 gives an interval of no width. Corrupted sets repeat the
    # same images, so together they count as one set.
    value, count = fmean(map(accuracy, sets)), len(sets[0])
    low, high = exact_interval(round(value * count), count)
    if len(sets) > 1 and 0 < value < 1:
        low, high = estimates["accuracy"].low, min(estimates["accuracy"].high, 1.0)
    return estimates | {"accuracy": Estimate(value, low, high)}


def _auroc(low: Tensor, low_weights: Tensor, high: Tensor, high_weights: Tensor) -> Estimate:
    """The weighted chance that one of `high` exceeds one of `low`, with ties counting half."""
    ordered, order = low.sort()
    cumulative = torch.nn.functional.pad(low_weights[:, order].cumsum(1), (1, 0))
    below, up_to = (
        cumulative[:, torch.searchsorted(ordered, high, right=r)] for r in (False, True)
    )
    wins = ((below + up_to) * high_weights).sum(1) / 2
    value, least, most = _estimate(wins / (cumulative[:, -1] * high_weights.sum(1)))
    return Estimate(value, least, min(most, 1.0))


def error_auroc(outcomes: Outcomes) -> Estimate | None:
    right, weights = outcomes.correct, _weights(len(outcomes), "test")
    if right.all() or not right.any():
        return None
    entropy = outcomes.entropy
    return _auroc(entropy[right], weights[:, right], entropy[~right], weights[:, ~right])


def detection_auroc(inside: Outcomes, outside: Outcomes) -> Estimate:
    inside_weights, outside_weights = _weights(len(inside), "test"), _weights(len(outside), "ood")
    return _auroc(inside.entropy, inside_weights, outside.entropy, outside_weights)


@dataclass(frozen=True)
class Check:
    """One set under the rule.

    Attributes:
        errors: Among the `accepted`, or `None` without labels.
        independent: How many the accepted cases count as, where they repeat the same images.
    """

    name: str
    outcomes: Outcomes
    accepted: int
    errors: int | None
    bound: float | None
    independent: int

    @property
    def risk(self) -> Estimate | None:
        if self.errors is None or not self.accepted:
            return None
        share = self.errors / self.accepted
        return Estimate(share, *exact_interval(share * self.independent, self.independent))  # type: ignore[arg-type]

    @property
    def verdict(self) -> str:
        """It needs the risk's whole interval on one side of the bound."""
        if self.errors is None or self.bound is None:
            return NO_VERDICT
        if (risk := self.risk) is None:
            return NOTHING_ACCEPTED
        if risk.high <= self.bound:
            return HELD
        return EXCEEDED if risk.low > self.bound else UNCLEAR

    def __str__(self) -> str:
        text = f"it accepted {self.accepted:,} of {len(self.outcomes):,}"
        if risk := self.risk:
            text += f", and {self.errors:,} of those were wrong ({risk.value:.1%})"
        return text
