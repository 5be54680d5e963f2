"""From data as people hold it to checked batches of tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from bayes_avu._support.seeding import GLOBAL_GENERATOR_LOCK
from bayes_avu.core import checks
from bayes_avu.core.conversion import IGNORED, as_inputs, as_labels, fitted_to

Data = Tensor | np.ndarray | Iterable[Any]

_TENSOR_BATCH = 1024
_INPUT_KEYS = ("x", "image", "images", "img", "pixel_values", "input", "inputs", "features")
_LABEL_KEYS = ("y", "label", "labels", "target", "targets")


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, Dataset)


def _is_numbers(value: Any) -> bool:
    """Whether it is a plain list of numbers or names, at any depth."""
    while isinstance(value, list | tuple | range) and len(value):
        value = value[0]
    return isinstance(value, int | float | str | np.generic) or getattr(value, "ndim", 1) == 0


def _is_pair(data: Any) -> bool:
    """Whether it is `(x, y)`, and not two batches of inputs."""
    if not (isinstance(data, list | tuple) and len(data) == 2):
        return False
    x, y = data
    if not _is_array(x):
        rows = isinstance(x, list | tuple) and bool(x) and isinstance(x[0], list | tuple)
        return rows and _is_numbers(x) and (_is_array(y) or np.ndim(y) < np.ndim(x))
    if not _is_array(y):
        return y is None or _is_numbers(y)
    if len(x.shape) != len(y.shape) or x.shape[1:] != y.shape[1:]:
        return len(y.shape) < len(x.shape) or x.shape[0] == y.shape[0]
    # Tokens and their labels have one shape, as have two batches. A tuple of indices is a pair.
    whole = not as_inputs(y).is_floating_point()
    if whole and isinstance(data, list) and x.shape == y.shape:
        raise ValueError(
            "a list of two integer arrays of one shape could be inputs and labels, or two batches. "
            "Pass a tuple (x, y) for the first, and [(x1,), (x2,)] for the second"
        )
    return whole and x.shape == y.shape


def _from_mapping(batch: Mapping) -> tuple[Any, Any]:
    inputs, labels = ([k for k in keys if k in batch] for keys in (_INPUT_KEYS, _LABEL_KEYS))
    if len(inputs) != 1 or len(labels) > 1:
        raise ValueError(
            f"a batch must be x, (x, y), or a dict with one of the keys {', '.join(_INPUT_KEYS)} "
            f"and at most one of {', '.join(_LABEL_KEYS)}; this has {', '.join(map(str, batch))}"
        )
    return batch[inputs[0]], batch[labels[0]] if labels else None


def _tensors(batch: Any) -> tuple[Tensor, Tensor | None]:
    if isinstance(batch, Mapping):
        x, y = _from_mapping(batch)
    elif isinstance(batch, list | tuple) and batch and (_is_pair_like(batch)):
        x, y = (*batch, None)[:2]
    else:
        x, y = batch, None
    x = as_inputs(x)
    checks.check_inputs(x)
    if y is not None and (y := as_labels(y)).shape[:1] != x.shape[:1]:
        raise ValueError(
            f"labels of shape {tuple(y.shape)} do not fit inputs of shape {tuple(x.shape)}. Each "
            "item of a list or a loader must be a batch, and not one example"
        )
    return x, y


def _is_pair_like(batch: list | tuple) -> bool:
    return not _is_numbers(batch[0]) or _is_pair(batch)


def _each_batch(data: Data) -> Iterable[Any]:
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        return DataLoader(data, 256, generator=torch.Generator())
    if _is_array(data) or isinstance(data, Mapping) or _is_pair(data):
        return [data]
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise ValueError(
            f"the data must be inputs x, a pair (x, y), or batches of those; got a "
            f"{type(data).__name__}. For image files, use model.decide()"
        )
    if isinstance(data, list | tuple) and data and _is_numbers(data):
        return [as_inputs(data)]
    # A DataLoader takes a seed from the global generator even when it does not shuffle.
    with GLOBAL_GENERATOR_LOCK:
        return iter(data)


def batches(data: Data) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Checked `(x, y or None)` batches."""
    labelled = None
    for batch in _each_batch(data):
        x, y = _tensors(batch)
        if labelled not in (None, y is not None):
            raise ValueError("some batches have labels and some have none")
        labelled = y is not None
        for start in range(0, len(x), _TENSOR_BATCH):
            part = slice(start, start + _TENSOR_BATCH)
            yield x[part], None if y is None else y[part]
    if labelled is None:
        raise ValueError("the data is empty: it gave no batches")


def as_examples(
    logits: Tensor, y: Tensor | None, layer_novelty: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`[draw, input, ..., class]` logits as `[draw, example, class]`, and the rest to match.

    Examples labelled −100 are left out. Each pixel or token has its input's novelty.
    """
    if layer_novelty is not None:
        layer_novelty = layer_novelty.repeat_interleave(logits.shape[2:-1].numel(), 0)
    if y is None:
        return logits.flatten(1, -2), None, layer_novelty
    y, logits = fitted_to(y, logits.shape[1:]).reshape(-1).cpu(), logits.flatten(1, -2)
    if (counted := y != IGNORED).all():
        return logits, y, layer_novelty
    return logits[:, counted], y[counted], None if layer_novelty is None else layer_novelty[counted]
