"""Writes that leave either the old file or the whole new one, and versioned tensor files."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

_HEADER_KEY = "bayes_avu"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block ends without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _stamp(kind: str, version: int, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": f"bayes-avu {kind}", "format_version": version, **content}


def _unstamp(path: Path, kind: str, version: int, text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or content.pop("format", None) != f"bayes-avu {kind}":
        raise ValueError(f"{path} is not a bayes-avu {kind} file")
    if (found := content.pop("format_version")) > version:
        raise ValueError(
            f"{path} has {kind} format {found}, and this release reads up to {version}; "
            "upgrade bayes-avu"
        )
    return content


def write_json(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    text = json.dumps(_stamp(kind, version, content), indent=1, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    return _unstamp(path, kind, version, path.read_text(encoding="utf-8-sig"))


def write_tensors(
    path: Path, kind: str, version: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    # safetensors refuses tensors that share memory or are channels-last.
    plain = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata = {_HEADER_KEY: json.dumps(_stamp(kind, version, header))}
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
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). Pickled files such as .pt and "
            ".pth are never opened"
        ) from error


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, metadata = read_safetensors(path)
    return tensors, _unstamp(path, kind, version, metadata.get(_HEADER_KEY, "{}"))
