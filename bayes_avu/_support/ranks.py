"""Sums over the processes of a `torchrun` job. In a single process they do nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)


def sum_across_ranks(local: Tensor) -> Tensor:
    """Sum `local` over ranks. Its gradient is that of the sum of all ranks' losses."""
    return _Sum.apply(local) if world_size() > 1 else local


def max_across_ranks(local: Tensor) -> Tensor:
    """Elementwise maximum over ranks, without gradient."""
    largest = local.detach().clone()
    if world_size() > 1:
        dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest
