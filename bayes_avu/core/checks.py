"""Input checks shared by the losses and by `Prediction`."""

import math
import warnings

import torch
from torch import Tensor

from bayes_avu._support.torch_internals import is_transformed
from bayes_avu.core.choices import check_choice as check_choice
from bayes_avu.core.choices import check_count as check_count
from bayes_avu.errors import NonFiniteError


def can_read_freely(tensor: Tensor) -> bool:
    """Whether looking at the values costs no device synchronisation and no graph break."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_transformed()


def check_inputs(inputs: Tensor) -> None:
    """Check a `[example, ...]` batch before a network, and its BatchNorm buffers, see it."""
    if inputs.ndim == 0 or len(inputs) == 0:
        raise ValueError(f"the data is empty: inputs have shape {tuple(inputs.shape)}")
    if inputs.dtype == torch.uint8:
        raise ValueError("inputs are uint8 pixels; scale and standardise them as in training")
    if can_read_freely(inputs) and not inputs.detach().sum(dtype=torch.float32).isfinite():
        raise NonFiniteError("inputs contain NaN or infinity")


def check_logit_shape(logits: Tensor) -> None:
    """Check that `[..., class]` logits are non-empty and have at least two classes."""
    if logits.numel() == 0:
        raise ValueError(f"logits of shape {tuple(logits.shape)} are empty")
    if logits.shape[-1] < 2:
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} need at least two classes on the last axis; "
            "turn one binary logit z into [0, z]"
        )


def check_network_output(output: object, num_examples: int) -> None:
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != num_examples:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the network must return [example, class] logits for its {num_examples} inputs; "
            f"it returned {found}"
        )
    check_logit_shape(output)


def warn_if_classes_come_first(output: Tensor, inputs: Tensor) -> None:
    """A segmentation network's `[image, class, height, width]` has the inputs' proportions last."""
    if output.ndim != inputs.ndim or output.ndim < 4:
        return

    def proportional(sizes: torch.Size) -> bool:
        return len({size / side for size, side in zip(sizes, inputs.shape[2:], strict=True)}) == 1

    last, first = output.shape[2:], output.shape[1:-1]
    if proportional(last) and first != inputs.shape[2:] and not proportional(first):
        warnings.warn(
            f"the network's output of shape {tuple(output.shape)} looks like [image, class, "
            "height, width], but the class axis must be last. End it with .movedim(1, -1)",
            stacklevel=2,
        )


def check_logit_values(logits: Tensor) -> None:
    """Refuse NaN and +inf. A logit of −inf is a class with probability 0, and is allowed."""
    logits = logits.detach()
    if not math.isfinite(logits.sum()) and not logits.amax(-1).isfinite().all():
        raise NonFiniteError("logits contain NaN, +inf, or a row that is all −inf")


def check_label_type(labels: Tensor) -> None:
    if labels.is_floating_point():
        raise ValueError(f"labels must be integer class indices; got {labels.dtype}")


def check_label_range(labels: Tensor, num_classes: int) -> None:
    low, high = (int(end) for end in labels.aminmax())
    if low < 0 or high >= num_classes:
        raise ValueError(
            f"labels must lie in 0..{num_classes - 1} for {num_classes} classes; "
            f"found {low if low < 0 else high}"
        )
