"""Digests of content, and the random streams that they seed, whatever their order of use."""

import hashlib
import json
import re
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_GLOBAL_GENERATOR_LOCK = threading.RLock()
_TAKES_A_GENERATOR = re.compile(
    "(rand(n|int|perm)?(_like)?|normal|uniform|bernoulli|multinomial|poisson|binomial|exponential"
    "|cauchy|log_normal|geometric|random|_standard_gamma|_sample_dirichlet)_?"
)


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Of their values, whatever their device and memory layout. Model files store it."""
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, total)
    return total


def derive_seed(*keys: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, keys)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def seeded_generator(*keys: int | str) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(derive_seed(*keys))


@contextmanager
def seeded_globally(device: torch.device, *keys: int | str) -> Iterator[None]:
    """Seed the global generators of the CPU and of `device`, and put them back afterwards."""
    seed = derive_seed(*keys)
    accelerated = device.type != "cpu"
    devices = [device] if accelerated else []
    with _GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerated:
            torch.get_device_module(device).manual_seed(seed)
        yield


class SeededLocally(TorchDispatchMode):
    """The random numbers of `seeded_globally`, for this thread alone.

    Each random operation inside is handed a private generator. So a thread that trains meanwhile
    neither takes these numbers, nor has its own repeated.
    """

    def __init__(self, *keys: int | str) -> None:
        super().__init__()
        seed = derive_seed(*keys)
        self._generator = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _TAKES_A_GENERATOR.fullmatch(func.overloadpacket.__name__):
            device = kwargs.get("device") or next(a.device for a in args if torch.is_tensor(a))
            kwargs["generator"] = kwargs.get("generator") or self._generator(device)
            func = func.overloadpacket  # It picks the overload that takes a generator.
        return func(*args, **kwargs)


def digest(content: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=8).hexdigest()


def weights_digest(model: torch.nn.Module, without: str | None = None) -> str:
    """Of all its tensors, or of all but those of the layer called `without`."""
    total = hashlib.blake2b(digest_size=8)
    for name, tensor in sorted(model.state_dict().items()):
        if name.rpartition(".")[0] != without:
            total.update(tensor.cpu().contiguous().numpy().data)
    return total.hexdigest()
