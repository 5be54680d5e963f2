"""The one place where a user's inputs and labels become tensors, and are checked."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.torch_internals import is_transformed
from bayes_avu.errors import NonFiniteError, warn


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
    if not isinstance(output, Tensor) or output.shape[:1] != (num_examples,):
        described = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the network must return [example, ...] outputs, such as [example, class] logits, for "
            f"its {num_examples} inputs; it returned {described}"
        )


def warn_if_classes_come_first(output: torch.Size, inputs: torch.Size) -> None:
    """By one example's shapes. A segmentation network's logits end in the inputs' proportions."""
    if len(output) != len(inputs) or len(output) < 3:
        return

    def proportional(sizes: torch.Size) -> bool:
        return len({size / side for size, side in zip(sizes, inputs[1:], strict=True)}) == 1

    if proportional(output[1:]) and not proportional(output[:-1]):
        warn(
            f"an example's output of shape {tuple(output)} looks like [class, height, width], but "
            "its last axis is taken for the classes. Pass class_axis=1"
        )


def check_logit_values(logits: Tensor) -> None:
    """Refuse NaN and +inf. A logit of −inf is a class with probability 0, and is allowed."""
    logits = logits.detach()
    if not math.isfinite(logits.sum()) and not logits.amax(-1).isfinite().all():
        raise NonFiniteError("logits contain NaN, +inf, or a row that is all −inf")


def check_label_range(labels: Tensor, num_classes: int) -> None:
    low, high = (int(end) for end in labels.aminmax())
    if low < 0 or high >= num_classes:
        raise ValueError(
            f"labels must lie in 0..{num_classes - 1} for {num_classes} classes; "
            f"found {low if low < 0 else high}. If that marks a missing label, pass it "
            "as ignore_index="
        )


IGNORED = -100

_INPUTS = "inputs must be numbers of shape [example, ...], in a tensor, array, table or list"
_LABELS = "labels must be integer class indices from 0, in a tensor, array, column or list"
_NAMES = "; number class names first, as with [class_names.index(name) for name in labels]"


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        raise TypeError("it is a mapping")
    if np.ma.is_masked(value):
        raise ValueError("some values are masked")
    array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    if array.dtype == object:  # Nullable or mixed columns, or a column of arrays.
        array = np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise TypeError("it holds text" if array.dtype.kind in "SUT" else "it holds other objects")
    return array


def _as_tensor(value: Any, wanted: str, advice_for_text: str = "") -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(v, Tensor) for v in value):
            return torch.stack(list(value))
        array = _as_array(value)
        # A copy, since torch takes no read-only, reversed or big-endian array.
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        advice = advice_for_text if str(error) == "it holds text" else ""
        raise ValueError(f"{wanted}; got a {type(value).__name__}, and {error}{advice}") from error


def as_inputs(value: Any) -> Tensor:
    """`[example, ...]` numbers as a tensor of the same type. A tensor is returned as it is."""
    return _as_tensor(value, _INPUTS)


def as_targets(value: Any) -> Tensor:
    """Labels of any task as a tensor of the same type."""
    return _as_tensor(value, _LABELS, _NAMES)


def as_labels(value: Any) -> Tensor:
    """Class indices as an int64 tensor of the same shape. Booleans and whole floats count."""
    labels = as_targets(value)
    if labels.is_floating_point() and not bool((labels.frac() == 0).all()):
        raise ValueError(
            f"{_LABELS}; got {labels.dtype} with fractions or missing values. For numbers, "
            "use BayesianRegressor"
        )
    return labels.long()


def fitted_to(labels: Tensor, logit_shape: torch.Size) -> Tensor:
    """Labels in the shape of `[*example, class]` logits. They may have a channel axis of 1."""
    wanted = logit_shape[:-1]
    if labels.shape in (wanted, (*wanted, 1), (wanted[0], 1, *wanted[1:])):
        return labels.reshape(wanted)
    advice = ""
    if labels.shape == logit_shape:
        advice = ". Each example takes one class index. For several labels, pass multi_label=True"
        if bool(((labels != 0).sum(-1) == 1).all()):
            advice += "; but these rows are one-hot, so pass the position of each row's 1"
    elif labels.ndim > 1 and labels.shape[2 - len(logit_shape) :] == logit_shape[2:]:
        advice = ". If the classes are on the second axis, pass class_axis=1"
    raise ValueError(
        f"labels of shape {tuple(labels.shape)} do not fit logits of shape "
        f"{tuple(logit_shape)}; expected {tuple(wanted)}{advice}"
    )
