"""BatchNorm over all ranks' batches. torch's own `SyncBatchNorm` runs on CUDA alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bayes_avu._support.ranks import sum_across_ranks
from bayes_avu.core.uncertainty import at_least_float32


def _joined_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    # Squares are summed about the running mean, so that little cancels in the variance.
    origin = (
        x.new_zeros(x.shape[1], dtype=torch.float32)
        if running_mean is None
        else running_mean.clone()
    )
    offsets = at_least_float32(x) - origin.view(shape)
    count = torch.full_like(origin, x.numel() / len(origin))
    sums = torch.stack([count, offsets.sum(axes), offsets.square().sum(axes)])
    count, first, second = sum_across_ranks(sums)
    mean = first / count
    variance = (second / count - mean.square()).clamp_min(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(origin + mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
    gain = (1 if weight is None else weight) * (variance + eps).rsqrt()
    offset = (0 if bias is None else bias) - mean * gain
    return torch.addcmul(offset.view(shape), offsets, gain.view(shape)).to(x.dtype)


class JoinedBatchNorm(TorchFunctionMode):
    """Within it, BatchNorm layers in training mode take their statistics across ranks."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.batch_norm and kwargs["training"]:
            del kwargs["training"]
            return _joined_batch_norm(*args, **kwargs)
        return func(*args, **kwargs)
