"""Independent random streams, addressed by name and number and not by order of use."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Held by whatever seeds the global generator or puts it back, so that no other thread does.
GLOBAL_GENERATOR_LOCK = threading.RLock()


def derive_seed(*keys: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, keys)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def seeded_generator(*keys: int | str) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(derive_seed(*keys))


@contextmanager
def seeded_globally(device: torch.device, *keys: int | str) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, and put them back afterwards."""
    seed, accelerated = derive_seed(*keys), device.type != "cpu"
    devices = [device] if accelerated else []
    with GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerated:
            torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def keeping_global_generator() -> Iterator[None]:
    """Put the CPU's generator back afterwards, without keeping other threads waiting meanwhile."""
    with GLOBAL_GENERATOR_LOCK:
        state = torch.get_rng_state()
    try:
        yield
    finally:
        with GLOBAL_GENERATOR_LOCK:
            torch.set_rng_state(state)
