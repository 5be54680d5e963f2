"""Interleaved timing, so that a slow minute of the machine falls on every contender alike."""

import os
import platform
import time
from collections.abc import Callable

import numpy as np
import torch


def describe_machine() -> None:
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"
    )


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(
    title: str, contenders: dict[str, Callable[[], object]], rounds: int, warm_up: int = 1
) -> dict[str, float]:
    """Print each one's median time, and the median and quartiles of its ratio to the first's."""
    names = list(contenders)
    times = {name: np.empty(rounds) for name in names}
    for round_number in range(-warm_up, rounds):
        for name in np.roll(names, round_number):
            times[name][max(round_number, 0)] = seconds(contenders[name])
    print(f"\n{title} ({rounds} rounds)")
    for name in names:
        low, middle, high = np.percentile(times[name] / times[names[0]], [25, 50, 75])
        ratio = f"{middle:7.2f} × ({low:.2f}–{high:.2f})" * (name != names[0])
        print(f"  {name:44}{1000 * np.median(times[name]):11.2f} ms{ratio}", flush=True)
    return {name: float(np.median(values)) for name, values in times.items()}


def stepping(
    module: torch.nn.Module, loss: Callable[[], torch.Tensor], rate: float = 1e-4
) -> Callable[[], None]:
    optimizer = torch.optim.Adam(module.parameters(), rate)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step
