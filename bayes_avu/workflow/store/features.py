"""The feature store: what frozen backbones made of images, by the checksums of both.

It is a cache. It may be deleted, damaged, locked or read-only at any time, and then costs only the
time to compute the features again.
"""

import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

DEFAULT_GIGABYTES = 5.0
# Each is one float32 vector for an image. The small ones come first, so they can be read alone.
PARTS = ("head_inputs", "thumbnails", "descriptors", "moments")
_SCHEMA = """CREATE TABLE IF NOT EXISTS features (
    backbone TEXT, image TEXT, head_inputs BLOB, thumbnails BLOB, descriptors BLOB, moments BLOB,
    UNIQUE (backbone, image))"""
_EVICT = "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY rowid LIMIT 16)"
_BYTES_IN_USE = """SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
# A store that stays locked for the first is left alone for the second.
_SECONDS_TO_WAIT = 2
_SECONDS_TO_PAUSE = 60

Row = dict[str, np.ndarray]


def _byte_limit() -> float:
    gigabytes = os.environ.get("BAYES_AVU_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        return float(gigabytes) * 1e9
    except ValueError as error:
        raise ValueError(
            f"BAYES_AVU_CACHE_GB must be a number, such as 5; it is {gigabytes}"
        ) from error


class FeatureStore:
    """One backbone's part of the store. Any number of threads and processes may share it.

    Args:
        backbone: A checksum of all that shapes the features. Without one, nothing is stored.
    """

    def __init__(self, backbone: str | None) -> None:
        folder = os.environ.get("BAYES_AVU_CACHE") or "~/.cache/bayes-avu"
        self.path = Path(os.path.expanduser(folder), "features.sqlite")
        self.backbone = backbone
        self.byte_limit = _byte_limit() if backbone else 0
        self._paused_until = 0.0

    def _attempt(self, work: Callable[[sqlite3.Connection], None]) -> None:
        """One transaction, which may fail. It opens the file, so a deleted store begins again."""
        if self.byte_limit <= 0 or time.monotonic() < self._paused_until:
            return
        with suppress(OSError):
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with closing(sqlite3.connect(self.path, _SECONDS_TO_WAIT)) as database, database:
                    database.text_factory = bytes
                    database.execute(_SCHEMA)
                    work(database)
            except sqlite3.OperationalError as error:  # Read-only, full or locked.
                if "locked" in str(error):
                    self._paused_until = time.monotonic() + _SECONDS_TO_PAUSE
            except (sqlite3.DatabaseError, UnicodeError):
                self.path.unlink()

    def _sealed(self, image: str, content: bytes) -> bytes:
        """With a checksum of the vector and of whose it is. SQLite notices no damage to either."""
        return content + zlib.crc32(f"{self.backbone}{image}".encode() + content).to_bytes(4)

    def read(self, images: Sequence[str], parts: Sequence[str]) -> dict[str, Row]:
        """By checksum, those of the images that have all these `parts` stored, and whole."""
        query = f"SELECT {', '.join(parts)} FROM features WHERE backbone = ? AND image = ?"
        rows = dict[str, Row]()

        def select(database: sqlite3.Connection) -> None:
            for image in images:
                for blobs in database.execute(query, (self.backbone, image)):
                    if all(type(b) is bytes and b == self._sealed(image, b[:-4]) for b in blobs):
                        vectors = (np.frombuffer(blob, "<f4")[:-1] for blob in blobs)
                        rows[image] = dict(zip(parts, vectors, strict=True))

        self._attempt(select)
        return rows

    def write(self, rows: Mapping[str, Row]) -> None:
        """All of them or none. The oldest rows, of any backbone, make room."""

        def insert(database: sqlite3.Connection) -> None:
            for image, row in rows.items():
                blobs = {p: self._sealed(image, row[p].astype("<f4").tobytes()) for p in row}
                values = (self.backbone, image, *map(blobs.get, PARTS))
                database.execute("REPLACE INTO features VALUES (?, ?, ?, ?, ?, ?)", values)
            while database.execute(_BYTES_IN_USE).fetchone()[0] > self.byte_limit:
                if not database.execute(_EVICT).rowcount:
                    break

        self._attempt(insert)
