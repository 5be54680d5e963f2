"""Entropies of Monte Carlo predictions, in nats, finite in value and gradient at saturation."""

import math
from typing import get_args

import torch
from torch import Tensor

from bayes_avu.core.checks import check_choice
from bayes_avu.core.choices import Uncertainty

# exp() of this is exactly 0, yet 0 × this is 0 where 0 × −inf would be NaN.
_LOG_ZERO = -1e30


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def log_probabilities(logits: Tensor) -> Tensor:
    """Finite log-softmax over the class axis, in at least float32."""
    return at_least_float32(logits).log_softmax(-1).clamp_min(_LOG_ZERO)


def log_mean_probabilities(log_probs: Tensor) -> Tensor:
    """Average probabilities, never logits: `[draw, ..., class]` to `[..., class]`."""
    if len(log_probs) == 1:
        return log_probs[0]
    return log_probs.logsumexp(0) - math.log(len(log_probs))


def entropy_of(log_probs: Tensor) -> Tensor:
    """`[..., class]` to `[...]`."""
    # Rounding in the mean over draws can leave a saturated entropy at −1e-7.
    return (log_probs.exp() * log_probs).sum(-1).abs()


def check_uncertainty(uncertainty: str, num_draws: int) -> None:
    check_choice("uncertainty", uncertainty, get_args(Uncertainty))
    if uncertainty == "mutual_information" and num_draws < 2:
        raise ValueError(
            "mutual information needs at least 2 draws, and there is only 1; "
            "take more draws or use the entropy"
        )


def uncertainty_of(log_probs: Tensor, log_mean: Tensor, uncertainty: str) -> Tensor:
    """The named uncertainty `[...]`, from `[draw, ..., class]` and its mean `[..., class]`."""
    check_uncertainty(uncertainty, len(log_probs))
    entropy = entropy_of(log_mean)
    if uncertainty == "entropy":
        return entropy
    return (entropy - entropy_of(log_probs).mean(0)).clamp_min(0)


def _draw_log_probabilities(logits: Tensor) -> Tensor:
    if logits.ndim < 2:
        raise ValueError(
            f"logits must be [example, class] or [draw, example, class]; got {tuple(logits.shape)}"
        )
    return log_probabilities(logits[None] if logits.ndim == 2 else logits)


def predictive_entropy(logits: Tensor) -> Tensor:
    """Entropy of the mean prediction: the total uncertainty.

    Args:
        logits: `[example, class]` or `[draw, example, ..., class]`.

    Returns:
        `[example, ...]`, in nats.
    """
    return entropy_of(log_mean_probabilities(_draw_log_probabilities(logits)))


def expected_entropy(logits: Tensor) -> Tensor:
    """Mean of the draws' entropies: the noise in the data. Shapes as in `predictive_entropy`."""
    return entropy_of(_draw_log_probabilities(logits)).mean(0)


def mutual_information(logits: Tensor) -> Tensor:
    """Predictive minus expected entropy: how much the draws disagree.

    Args:
        logits: `[draw, example, ..., class]`, with at least two draws.

    Returns:
        `[example, ...]`, in nats.
    """
    log_probs = _draw_log_probabilities(logits)
    return uncertainty_of(log_probs, log_mean_probabilities(log_probs), "mutual_information")
