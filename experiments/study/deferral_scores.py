"""Scores that could take the entropy's place in a deferral rule.

The learned ones are linear in the confidence, the entropy and the novelty. They are fitted on the
images that fit a temperature and on perturbed copies of them, which each have half of the weight.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from bayes_avu import Prediction

STEPS, RATE, ERROR_WEIGHT = 300, 0.05, 5.0

Score = Callable[[Any], Tensor]
"""From outcomes to `[example]`. Higher is less sure."""


def _features(outcomes: Any) -> Tensor:
    doubts = torch.stack([1 - outcomes.confidence, outcomes.entropy], 1).clamp_min(1e-6).log()
    return torch.cat([doubts, outcomes.novelty[:, None]], 1)


def avuc(log_odds: Tensor, wrong: Tensor, weights: Tensor) -> Tensor:
    """ln(1 + (accurate and uncertain + inaccurate and certain) / the other two), in soft counts."""
    agreeing = (weights * log_odds.where(wrong, -log_odds).sigmoid()).sum()
    return torch.log1p((weights.sum() - agreeing) / agreeing)


def cross_entropy(log_odds: Tensor, wrong: Tensor, weights: Tensor) -> Tensor:
    return -(weights * logsigmoid(log_odds.where(wrong, -log_odds))).sum() / weights.sum()


def learned_score(loss: Callable[..., Tensor], clean: Prediction, perturbed: Prediction) -> Score:
    parts = [clean.outcomes, perturbed.outcomes]
    features, wrong = torch.cat([*map(_features, parts)]), ~torch.cat([p.correct for p in parts])
    weights = torch.cat([torch.full((len(part),), 1 / len(part)) for part in parts])
    weights = weights.where(~wrong, ERROR_WEIGHT * weights)
    centre, scale = features.mean(0), features.std(0).clamp_min(1e-6)
    slopes, offset = torch.zeros(3, requires_grad=True), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.Adam([slopes, offset], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss((features - centre) / scale @ slopes + offset, wrong, weights).backward()
        optimizer.step()
    # A threshold on uncertainty is never negative.
    return lambda found: ((_features(found) - centre) / scale @ slopes.detach()).double().exp()


def deferral_scores(clean: Prediction, perturbed: Prediction) -> dict[str, Score]:
    """From calibrated predictions."""
    return {
        "entropy": lambda found: found.entropy,
        "confidence": lambda found: 1 - found.confidence,
        "cross-entropy": learned_score(cross_entropy, clean, perturbed),
        "avuc": learned_score(avuc, clean, perturbed),
    }


def scored(prediction: Prediction, score: Score) -> Any:
    """Its outcomes, with the score where a rule and the metrics read the entropy."""
    return replace(prediction.outcomes, entropy=score(prediction.outcomes))
