"""From data as people hold it to checked batches of tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu.core import checks

Data = Tensor | np.ndarray | Iterable[Any]

_TENSOR_BATCH = 1024


def _is_inputs_and_labels(data: Data) -> bool:
    return (
        isinstance(data, tuple)
        and len(data) == 2
        and all(isinstance(part, Tensor | np.ndarray) for part in data)
        and data[1].ndim < data[0].ndim
    )


def _as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.tensor(array)


def batches(data: Data) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Checked `(x, y or None)` batches."""
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        data = torch.utils.data.DataLoader(data, 256, generator=torch.Generator())
    whole = isinstance(data, Tensor | np.ndarray) or _is_inputs_and_labels(data)
    labelled = None
    for batch in [data] if whole else data:
        x, *rest = map(_as_tensor, batch[:2] if isinstance(batch, list | tuple) else [batch])
        checks.check_inputs(x)
        if labelled not in (None, bool(rest)):
            raise ValueError("some batches have labels and some have none")
        labelled = bool(rest)
        if labelled and rest[0].shape[:1] != x.shape[:1]:
            raise ValueError(
                f"labels of shape {tuple(rest[0].shape)} do not fit inputs of shape "
                f"{tuple(x.shape)}"
            )
        for start in range(0, len(x), _TENSOR_BATCH):
            part = slice(start, start + _TENSOR_BATCH)
            yield x[part], rest[0][part] if labelled else None
    if labelled is None:
        raise ValueError("the data is empty: it gave no batches")


def as_examples(logits: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`[draw, input, ..., class]` logits as `[draw, example, class]`, with `[example]` labels."""
    if y is not None:
        if y.shape != logits.shape[1:-1]:
            raise ValueError(
                f"labels of shape {tuple(y.shape)} do not fit logits of shape "
                f"{tuple(logits.shape[1:])}"
            )
        # Bernoulli labels are floats in Pyro.
        whole = y.is_floating_point() and torch.equal(y, y.round())
        y = (y.long() if whole else y).reshape(-1).cpu()
    return logits.flatten(1, -2), y
