"""Views of an image: fixed flips and shifts, of the kind that training augmented it with.

Among draws that share `views` views, draw d sees view `d % views`, and view 0 is the image itself.
"""

import torch
from torch import Tensor

from bayes_avu.core.sampling import VIEWS
from bayes_avu.core.uncertainty import entropy_of, log_mean_probabilities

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


def entropy_within_views(log_probs: Tensor, views: int) -> Tensor:
    """`[draw, ..., class]` to `[...]`: the entropy of each view's mean prediction, averaged.

    Less the draws' mean entropy, it is the mutual information, free of the spread between views.
    """
    return entropy_of(log_mean_probabilities(log_probs.unflatten(0, (-1, views)))).mean(0)
