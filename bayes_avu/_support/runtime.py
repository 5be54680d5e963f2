"""What the work runs on: the device, the precision, the processes of `torchrun`, the terminal."""

import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import bayes_avu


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


# The first rank calibrates alone, and on a large data set the others wait long for it.
_PATIENCE = timedelta(hours=6)


def choose_device(name: str) -> torch.device:
    """`auto` is CUDA, else MPS, else the CPU. Under `torchrun` each process takes its own GPU."""
    available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    kinds = [kind for kind, present in available.items() if present]
    kind, _, index = (kinds[0] if name == "auto" else str(name)).partition(":")
    if kind == "cuda" and not index:
        index = os.environ.get("LOCAL_RANK", "0")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in kinds or (index and not (index.isdigit() and int(index) < count)):
        raise ValueError(f"device {name!r} is not available; this machine has {', '.join(kinds)}")
    return torch.device(kind, int(index)) if kind == "cuda" else torch.device(kind)


@contextmanager
def running_on(name: str) -> Iterator[torch.device]:
    """Choose the device and, under `torchrun`, join the other processes."""
    device = choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield device
        return
    if device.type == "mps":
        raise ValueError(
            "torchrun cannot share work on Apple's MPS; run one process, or use --device cpu"
        )
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield device
    dist.destroy_process_group()


def wait_for_all_ranks() -> None:
    if world_size() > 1:
        dist.barrier()


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # The cache of cast weights is only emptied at the end, and would keep every draw.
    return torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False
    )


_MOST_WORKERS = 8


def workers_for(device: torch.device) -> int:
    """None on a CPU, whose cores the network already keeps busy."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(_MOST_WORKERS, (os.cpu_count() or 1) // processes) if device.type == "cuda" else 0


def in_workers(make: Callable, jobs: Sequence, device: torch.device) -> Iterator:
    """`make(job)` for each job, in order. For CUDA, workers make them, into pinned memory."""
    loader: DataLoader = DataLoader(
        jobs,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=make,
        num_workers=min(workers_for(device), len(jobs) // 2),
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or it would take a seed from the global one.
    )
    return iter(loader)


def progress_bar(
    description: str, total: int | None, unit: str, done: int = 0, shown: bool = True
) -> tqdm:
    """A bar on the first rank's standard error, if that is a terminal. It vanishes when done."""
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        disable=not (shown and rank() == 0 and (sys.stderr.isatty() or "ipykernel" in sys.modules)),
        leave=False,
        dynamic_ncols=True,
        mininterval=0.2,
    )


_LIBRARIES = ("torch", "torchvision", "pyro-ppl", "numpy")


def current_versions() -> dict[str, str]:
    return (
        {"bayes-avu": bayes_avu.__version__}
        | {name: version(name) for name in _LIBRARIES}
        | {"python": platform.python_version()}
    )
