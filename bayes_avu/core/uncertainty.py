"""Entropies of Monte Carlo predictions, in nats, finite in value and gradient at saturation.

Among draws that share `views` views, draw d sees view `d % views`, and view 0 is the image itself.
"""

import math
from typing import get_args

import torch
from torch import Tensor

from bayes_avu.core.choices import VIEWS, Uncertainty, check_choice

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


# Half of the most that training shifts by.
_SHIFT_SHARE = 1 / 16


def _shifted(length: int, direction: int, device: torch.device) -> Tensor:
    step = direction * max(1, round(_SHIFT_SHARE * length))
    return (torch.arange(length, device=device) + step).clamp(0, length - 1)


def apply_view(x: Tensor, view: str) -> Tensor:
    """`[example, channel, height, width]` inputs in that view. A shift repeats the edge."""
    if x.ndim != 4:
        raise ValueError(
            f"views need [example, channel, height, width] images; got {tuple(x.shape)}. "
            "Pass views=() for other inputs"
        )
    flip, *directions = VIEWS[view]
    for axis, direction in zip((2, 3), directions, strict=True):
        if direction:
            x = x.index_select(axis, _shifted(x.shape[axis], direction, x.device))
    return x.flip(3) if flip else x


def pool_views(log_probs: Tensor, views: int) -> tuple[Tensor, Tensor]:
    """From `[draw, ..., class]`: the answer `[..., class]`, and each view's `[view, ..., class]`.

    Both are log probabilities. The draws of one view are samples of a posterior, so their
    probabilities are averaged. Views are not, and a geometric mean of them ranks errors better.
    """
    if views == 1:
        return (log_mean := log_mean_probabilities(log_probs)), log_mean[None]
    by_view = log_mean_probabilities(log_probs.unflatten(0, (-1, views)))
    return log_probabilities(by_view.mean(0)), by_view
