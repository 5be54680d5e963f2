"""Conformal candidate classes: a short list for the reviewer, which holds the right class."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from bayes_avu.core.outcomes import require_labels
from bayes_avu.core.prediction import Prediction
from bayes_avu.errors import CalibrationWarning


@dataclass(frozen=True)
class CandidateSets:
    """A class is a candidate if its probability is at least `least_probability`.

    Attributes:
        coverage: The right class is among the candidates at least this often, on average over the
            fitting data and new cases like it.
        examples: The size of the fitting data.
    """

    least_probability: float
    coverage: float
    examples: int

    def members(self, prediction: Prediction | Tensor) -> Tensor:
        """`[example, class]` booleans, from a calibrated prediction or its `probs`.

        The most probable class is always in, so that no list is empty.
        """
        probs = prediction.probs if isinstance(prediction, Prediction) else prediction
        classes = torch.arange(probs.shape[1], device=probs.device)
        return (probs >= self.least_probability) | (classes == probs.argmax(1, keepdim=True))


def fit_sets(prediction: Prediction, coverage: float = 0.95) -> CandidateSets:
    """Split conformal prediction, with the score of Sadinle, Lei and Wasserman (2019).

    With `groups`, each group has the weight of one example, shared among its own. A new group is
    exchangeable with those, so the coverage holds for a random example of it. Where sizes differ,
    the lists must also cover that share with all examples weighted alike, as in `fit_deferral`.

    Args:
        prediction: Labelled, held-out data, calibrated as it will be in use.
        coverage: How often the right class must be a candidate. That is over all cases: among the
            deferred ones alone, it is less often.
    """
    if not 0 < coverage < 1:
        raise ValueError(f"coverage is a fraction between 0 and 1, such as 0.95; got {coverage}")
    labels = require_labels(prediction.labels)
    scores, order = prediction.probs.gather(1, labels[:, None])[:, 0].sort()
    sizes = prediction.outcomes.group_sizes()[order]
    least = 1.0
    for weights in (1 / sizes, torch.ones_like(sizes) / sizes.mean()):
        # The new case's group counts as a miss, since its scores may all be the lowest.
        misses = 1 + weights.cumsum(0) - weights
        allowed = scores[misses <= (weights.sum() + 1) * (1 - coverage) + 1e-9]
        least = min(least, allowed[-1].item() if len(allowed) else 0.0)
    if not len(allowed):
        warnings.warn(
            f"a coverage of {coverage:.1%} needs {math.ceil(coverage / (1 - coverage) - 1e-9)} "
            f"examples or groups, and there are {weights.sum():.0f}, so every class is a candidate",
            CalibrationWarning,
            stacklevel=2,
        )
    return CandidateSets(least, coverage, len(prediction))
