"""Safe writes, locks, versioned JSON files, and tables whose text stays text."""

import csv
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from bayes_avu.upgrade import upgrade

_SCRATCH_FILES = f".*.{'[0-9a-f]' * 8}.partial"
# A scratch file that has not grown for so long was left by a writer that was killed.
_ABANDONED_AFTER_SECONDS = 24 * 3600


@contextmanager
def locked(folder: Path, name: str = ".lock", wait: bool = False) -> Iterator[None]:
    """Keep other processes out of `folder`, which is made if it is missing.

    Any thread may leave the block. The system frees the lock however the process ends.

    Args:
        name: Of the lock's file. Locks of different names do not exclude each other.
        wait: For another process to finish. Without it, that is an error.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / name, thread_local=False)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout as error:
        raise ValueError(f"another process is working in {folder}; stop it first") from error
    except (OSError, NotImplementedError) as error:
        raise ValueError(
            f"cannot lock {folder} ({error}); choose a folder that you may write to, on a disk "
            "that has file locks, such as a local one"
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block ends without error.

    A symbolic link or a pipe is written through, and a file keeps its permissions.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(_SCRATCH_FILES):
        with suppress(OSError):
            if leftover.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                leftover.unlink()
    mark = uuid.uuid4().hex[:8]
    scratch = path.with_name(f".{path.name[:50]}.{mark}.partial")
    try:
        # What replaces a private file is private from its first byte.
        scratch.touch(path.stat().st_mode | 0o600 if path.exists() else 0o666)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    with suppress(OSError):  # There is no earlier file, or its disk knows no permissions.
        shutil.copymode(path, scratch)
    try:
        scratch.replace(path)
    except OSError as error:
        with suppress(OSError):
            scratch = scratch.rename(path.with_stem(f"{path.stem[:50]}-{mark}"))
        raise OSError(
            f"cannot replace {path} ({error.strerror or error}); is it open in another program? "
            f"The finished result is kept as {scratch}"
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_rows(
    path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str], bom: bool = False
) -> None:
    """A CSV file in UTF-8, written in place. Excel reads it as that only with `bom`."""
    encoding = "utf-8-sig" if bom else "utf-8"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


def write_table(path: Path, rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    with replacing(path) as scratch:
        write_rows(scratch, rows, columns)


Format = tuple[str, int]
"""A kind of file, and its newest version."""


def stamp(file_format: Format, content: Mapping[str, Any]) -> dict[str, Any]:
    kind, version = file_format
    return {"format": f"bayes-avu {kind}", "format_version": version, **content}


def unstamp(path: Path, file_format: Format, text: str, tensors: dict[str, Any]) -> dict[str, Any]:
    """The content of a stamped JSON text, in the newest format. `tensors` change with it."""
    kind, newest = file_format
    try:
        content = json.loads(text)
        if not isinstance(content, dict) or content.pop("format", None) != f"bayes-avu {kind}":
            raise ValueError(f"{path} is not a bayes-avu {kind} file")
        version = content.pop("format_version")
        if version > newest:
            raise ValueError(
                f"{path} has {kind} format {version}, and this release reads up to {newest}; "
                "upgrade bayes-avu"
            )
        upgrade(path, kind, version, content, tensors)
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    return content


def write_json(path: Path, file_format: Format, content: Mapping[str, Any]) -> None:
    text = json.dumps(stamp(file_format, content), indent=1, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path, file_format: Format) -> dict[str, Any]:
    return unstamp(path, file_format, path.read_text(encoding="utf-8-sig", errors="replace"), {})


_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
# 007, 1e5, 1-2, 3/4, 12:30, 5% and MAR1 would all be rewritten. A plain 12 survives.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(ch|t)?"
_NUMBER_LIKE = re.compile(
    rf"[$(.]?\d[\d\s.,:/%)-]*(e[+-]?\d+)?|{_MONTH}[ -]?\d+|\d+[ -]?{_MONTH}|true|false",
    re.IGNORECASE,
)
_PLAIN_INTEGER = re.compile(r"0|[1-9]\d{0,10}")


def as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would run or convert."""
    converted = _NUMBER_LIKE.fullmatch(cell.strip()) and not _PLAIN_INTEGER.fullmatch(cell)
    formula = cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if converted or formula else cell


def from_text(cell: str) -> str:
    """Undo `as_text`. An apostrophe that it would not have put there belongs to the text."""
    return cell[1:] if cell.startswith("'") and as_text(cell[1:]) == cell else cell


def free_name(path: Path, mark: str) -> Path:
    names = (path.with_stem(f"{path.stem}{mark}{number}") for number in count(1))
    return next(name for name in names if not name.exists())
