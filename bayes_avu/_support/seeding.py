"""Independent random streams, addressed by name and number and not by order of use."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*keys: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, keys)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def seeded_generator(*keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))


@contextmanager
def seeded_globally(device: torch.device, *keys: int | str) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, and put them back afterwards."""
    seed, accelerated = derive_seed(*keys), device.type != "cpu"
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerated:
            torch.get_device_module(device).manual_seed(seed)
        yield
