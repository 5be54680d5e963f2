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
    running_mean: Tensor,
    running_var: Tensor,
    *,
    weight: Tensor,
    bias: Tensor,
    momentum: float,
    eps: float,
) -> Tensor:
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    # Squares are summed about the running mean, so that little cancels in the variance.
    origin = running_mean.clone()
    offsets = at_least_float32(x) - origin.view(shape)
    count = torch.full_like(origin, x.numel() / len(origin))
    sums = torch.stack([count, offsets.sum(axes), offsets.square().sum(axes)])
    count, first, second = sum_across_ranks(sums)
    mean = first / count
    variance = (second / count - mean.square()).clamp_min(0)
    with torch.no_grad():
        running_mean.lerp_(origin + mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    gain = weight * (variance + eps).rsqrt()
    return torch.addcmul((bias - mean * gain).view(shape), offsets, gain.view(shape)).to(x.dtype)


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
