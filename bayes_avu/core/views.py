"""Views of an image: fixed flips and shifts, of the kind that training augmented it with.

Among draws that share `views` views, draw d sees view `d % views`, and view 0 is the image itself.
"""

import torch
from torch import Tensor

from bayes_avu.core.sampling import VIEWS
from bayes_avu.core.uncertainty import log_mean_probabilities, log_probabilities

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
