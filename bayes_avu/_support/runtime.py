"""The device, the precision and the processes that a command runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from bayes_avu._support.ranks import world_size

# The first rank calibrates alone, and on a large data set the others wait long for it.
_PATIENCE = timedelta(hours=6)


def choose_device(name: str = "auto") -> torch.device:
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
