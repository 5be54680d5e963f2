"""The one place where a user's inputs and labels become tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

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


def as_labels(value: Any) -> Tensor:
    """Class indices as an int64 tensor of the same shape. Booleans and whole floats count."""
    labels = _as_tensor(value, _LABELS, _NAMES)
    if labels.is_floating_point() and not bool((labels.frac() == 0).all()):
        raise ValueError(f"{_LABELS}; got {labels.dtype} with fractions or missing values")
    return labels.long()


def fitted_to(labels: Tensor, logit_shape: torch.Size) -> Tensor:
    """Labels in the shape of `[*example, class]` logits. They may come as a column."""
    wanted = logit_shape[:-1]
    if labels.shape in (wanted, (*wanted, 1)):
        return labels.reshape(wanted)
    advice = ""
    if labels.shape == logit_shape:
        advice = (
            ". Each example takes one class index. Several labels for one example are unsupported"
        )
        if bool(((labels != 0).sum(-1) == 1).all()):
            advice += "; these rows are one-hot, so pass the position of each row's 1"
    elif labels.shape == (logit_shape[0], *logit_shape[2:]):
        advice = ". The class axis must be last: end the network with .movedim(1, -1)"
    raise ValueError(
        f"labels of shape {tuple(labels.shape)} do not fit logits of shape "
        f"{tuple(logit_shape)}; expected {tuple(wanted)}{advice}"
    )
