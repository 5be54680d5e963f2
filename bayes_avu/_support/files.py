"""Writes that leave either the old file or the whole new one, and versioned JSON files."""

import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

if sys.platform != "win32":
    import fcntl

_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial", re.DOTALL)


@contextmanager
def _claimed(scratch: Path, wait: bool) -> Iterator[None]:
    """The system frees the claim however its process ends. Windows deletes no open file anyway."""
    if sys.platform == "win32":
        yield
        return
    with scratch.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            if not wait:  # A writer goes on without, since not every disk has locks.
                raise
        yield


def clear_partial_files(folder: Path) -> None:
    """Delete the scratch files that killed writers left in `folder`."""
    for scratch in folder.glob(".*.partial"):
        if _PARTIAL.fullmatch(scratch.name):
            with suppress(OSError), _claimed(scratch, wait=False):
                scratch.unlink()


@contextmanager
def replacing(path: Path, share: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block ends without error.

    A symbolic link or a pipe is written through, and a file keeps its permissions.

    Args:
        share: Write through hard links too, although that is not atomic.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_partial_files(path.parent)
    scratch = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.touch()
        if path.exists():
            scratch.chmod(path.stat().st_mode | 0o600)
        with _claimed(scratch, wait=True):
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    try:
        if path.exists():
            shutil.copymode(path, scratch)
        if share and path.exists() and path.stat().st_nlink > 1:
            shutil.copyfile(scratch, path)
            scratch.unlink()
        else:
            scratch.replace(path)
    except OSError as error:
        kept = path.with_name(f"{path.stem[:50]}-{uuid.uuid4().hex[:8]}{path.suffix}")
        try:
            scratch.rename(kept)
        except OSError:
            kept = scratch
        raise OSError(
            f"cannot replace {path} ({error.strerror or error}); is it open in another program? "
            f"The finished result is kept as {kept}"
        ) from error


def write_bytes(path: Path, content: bytes, share: bool = False) -> None:
    with replacing(path, share) as scratch:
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
    return unstamp(path, kind, version, path.read_text(encoding="utf-8-sig", errors="replace"))
