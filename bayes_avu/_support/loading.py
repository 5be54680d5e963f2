"""Making batches ahead of an accelerator, so that it never waits for them."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

_MOST_WORKERS = 8


class _Jobs(Dataset):
    def __init__(self, make: Callable[..., Any], jobs: Sequence[tuple]) -> None:
        self.make, self.jobs = make, jobs

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> Any:
        return self.make(*self.jobs[index])


def workers_for(device: torch.device) -> int:
    """None on a CPU, whose cores the network already keeps busy."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(_MOST_WORKERS, (os.cpu_count() or 1) // processes) if device.type == "cuda" else 0


def in_workers(make: Callable[..., Any], jobs: Sequence[tuple], device: torch.device) -> Iterator:
    """`make(*job)` for each job, in order. For CUDA, workers make them, into pinned memory."""
    loader = DataLoader(
        _Jobs(make, jobs),
        batch_size=None,
        num_workers=min(workers_for(device), len(jobs) // 2),
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or it would take a seed from the global one.
    )
    return iter(loader)
