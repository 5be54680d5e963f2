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
from bayes_avu.workflow.evaluation.scoring import RuleEffect, decisions
from bayes_avu.workflow.report.results import MethodResults

RESAMPLES = 400
_BINS = 15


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


@dataclass(eq=False)
class Row:
    """One method's figures, for the tables and the sentences."""

    results: MethodResults
    clean: dict[str, Estimate]
    shift: dict[str, Estimate]
    error_auroc: Estimate | None
    ood_auroc: Estimate | None
    decisions: dict[str, RuleEffect | None]

    @property
    def label(self) -> str:
        return self.results.label


def row_of(results: MethodResults) -> Row:
    clean, ood = results.clean, results.all_ood
    sets = {"clean": clean, "shift": results.all_shifted, "ood": ood}
    rule = results.fitted.deferral
    return Row(
        results,
        score_estimates([clean]),
        score_estimates(list(results.shifted.values())) if results.shifted else {},
        error_auroc(clean),
        None if ood is None else detection_auroc(clean, ood),
        {
            kind: None if outcomes is None else decisions(rule, outcomes)
            for kind, outcomes in sets.items()
        },
    )
