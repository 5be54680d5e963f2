"""The feature store: what frozen backbones made of images, by the checksums of both.

It is a cache. It may be deleted, damaged or read-only at any time, and then costs only time.
"""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

DEFAULT_GIGABYTES = 5.0
# Each is one float32 vector for an image. The small ones come first, so they can be read alone.
PARTS = ("head_inputs", "thumbnails", "descriptors", "moments")
_SCHEMA = f"""CREATE TABLE IF NOT EXISTS features (
    backbone TEXT, image TEXT, {", ".join(f"{part} BLOB" for part in PARTS)},
    UNIQUE (backbone, image))"""
_SECONDS_TO_WAIT = 60
_EVICTED_AT_ONCE = 16

Row = dict[str, np.ndarray]


def _byte_limit() -> float:
    given = os.environ.get("BAYES_AVU_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(given) * 1e9
    except ValueError as error:
        raise ValueError(
            f"BAYES_AVU_CACHE_GB must be a number, such as 5; it is {given}"
        ) from error


def _bytes_in_use(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


class FeatureStore:
    """One backbone's part of the store. Any number of threads and processes may share it.

    Args:
        backbone: A checksum of all that shapes the features.
    """

    def __init__(self, backbone: str) -> None:
        folder = os.environ.get("BAYES_AVU_CACHE") or "~/.cache/bayes-avu"
        self.path = Path(os.path.expanduser(folder), "features.sqlite")
        self.backbone, self.byte_limit = backbone, _byte_limit()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Opened each time, so that a deleted store begins again."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, _SECONDS_TO_WAIT)) as database, database:
            database.execute(_SCHEMA)
            yield database

    def read(self, images: Sequence[str], parts: Sequence[str]) -> dict[str, Row]:
        """By checksum, those of the images that have all these `parts` stored."""
        if self.byte_limit <= 0:
            return {}
        query = (
            f"SELECT image, {', '.join(parts)} FROM features "
            f"WHERE backbone = ? AND image IN ({', '.join('?' * len(images))})"
        )
        try:
            with self._transaction() as database:
                rows = database.execute(query, [self.backbone, *images]).fetchall()
        except (OSError, sqlite3.DatabaseError):
            return {}
        return {
            image: {n: np.frombuffer(blob, "<f4") for n, blob in zip(parts, blobs, strict=True)}
            for image, *blobs in rows
            if None not in blobs
        }

    def write(self, rows: Mapping[str, Row]) -> None:
        """All of them or none. The oldest rows, of any backbone, make room."""
        if self.byte_limit <= 0 or not rows:
            return
        values = [
            (
                self.backbone,
                image,
                *(row[n].astype("<f4").tobytes() if n in row else None for n in PARTS),
            )
            for image, row in rows.items()
        ]
        oldest = f"SELECT rowid FROM features ORDER BY rowid LIMIT {_EVICTED_AT_ONCE}"
        try:
            with self._transaction() as database:
                database.executemany("REPLACE INTO features VALUES (?, ?, ?, ?, ?, ?)", values)
                while _bytes_in_use(database) > self.byte_limit:
                    if not database.execute(
                        f"DELETE FROM features WHERE rowid IN ({oldest})"
                    ).rowcount:
                        break
        except (OSError, sqlite3.OperationalError):  # Read-only, full or busy.
            pass
        except sqlite3.DatabaseError:
            self.path.unlink(missing_ok=True)
