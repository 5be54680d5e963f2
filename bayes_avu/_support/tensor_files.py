"""Files of tensors: our versioned safetensors files, and users' NumPy archives."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from bayes_avu._support.files import Format, stamp, unstamp, write_bytes

_HEADER_KEY = "bayes_avu"


class Stored(NamedTuple):
    """The content of one file."""

    tensors: dict[str, Tensor]
    header: dict[str, Any]

    def put(self, group: str, tensors: Mapping[str, Tensor]) -> None:
        self.tensors.update({f"{group}/{name}": tensor for name, tensor in tensors.items()})

    def under(self, group: str) -> dict[str, Tensor]:
        prefix = f"{group}/"
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}


def write_tensors(
    path: Path, file_format: Format, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    # safetensors refuses tensors that share memory or are channels-last.
    plain = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata = {_HEADER_KEY: json.dumps(stamp(file_format, header))}
    write_bytes(path, safetensors.torch.save(plain, metadata))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of any safetensors file."""
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        cause = (
            "It is cut short or damaged"
            if path.suffix == ".safetensors"
            else "Pickled files such as .pt and .pth are never opened"
        )
        raise ValueError(f"{path} is not a whole safetensors file ({error}). {cause}") from error


def read_tensors(path: Path, file_format: Format) -> Stored:
    tensors, metadata = read_safetensors(path)
    return Stored(tensors, unstamp(path, file_format, metadata.get(_HEADER_KEY, "{}"), tensors))


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Every array of an `.npz` file. Pickled objects are refused."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: np.atleast_1d(archive[name]) for name in archive.files}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is not a whole .npz file of plain arrays, as numpy.savez writes ({error}). "
            "Pickled objects are never opened"
        ) from error


def describe(arrays: dict[str, np.ndarray]) -> str:
    return ", ".join(f"{n} {a.dtype}{list(a.shape)}" for n, a in arrays.items()) or "nothing"
