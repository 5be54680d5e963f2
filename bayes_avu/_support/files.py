"""Writes that leave either the old file or the whole new one, and versioned JSON files."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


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


def stamp(kind: str, version: int, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": f"bayes-avu {kind}", "format_version": version, **content}


def unstamp(path: Path, kind: str, version: int, text: str) -> dict[str, Any]:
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
    text = json.dumps(stamp(kind, version, content), indent=1, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    return unstamp(path, kind, version, path.read_text(encoding="utf-8-sig"))
