"""The log of what people said about images. Lines are only ever added."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

LOG_VERSION = 1
_SECONDS_TO_WAIT = 60
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS answers (
    number INTEGER PRIMARY KEY, image TEXT NOT NULL, label TEXT, chosen TEXT NOT NULL,
    chance REAL, withdrawn INTEGER NOT NULL, time TEXT NOT NULL);
CREATE TRIGGER IF NOT EXISTS no_update BEFORE UPDATE ON answers
    BEGIN SELECT RAISE(ABORT, 'the log of answers is append-only'); END;
CREATE TRIGGER IF NOT EXISTS no_delete BEFORE DELETE ON answers
    BEGIN SELECT RAISE(ABORT, 'the log of answers is append-only'); END;
PRAGMA user_version = {LOG_VERSION};
COMMIT;
"""
_COLUMNS = "image, label, chosen, chance, withdrawn, time"

Chosen = Literal["hand", "deferred", "random"]


class Answer(NamedTuple):
    """One line of the log.

    Attributes:
        image: Its checksum.
        label: A class's name, or `None` for "cannot tell".
        chosen: How the image came before the person: picked by `hand` or by a model, `deferred` by
            a rule, or at `random`.
        chance: With which an image like it was chosen, if at random. 1 if all were.
        withdrawn: The line takes back the image's answer, and gives none.
        time: In ISO 8601. The log fills it in.
    """

    image: str
    label: str | None
    chosen: Chosen = "hand"
    chance: float | None = None
    withdrawn: bool = False
    time: str = ""


class AnswerLog:
    """An SQLite file, which any number of threads and processes may share."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, _SECONDS_TO_WAIT)) as database, database:
                version = database.execute("PRAGMA user_version").fetchone()[0]
                if version > LOG_VERSION:
                    raise ValueError(f"{self.path} has format {version}; upgrade bayes-avu")
                if not version:
                    database.executescript(_SCHEMA)
                yield database
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot use {self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            raise ValueError(f"{self.path} is damaged ({error}); put back a copy") from error

    def append(self, answers: Iterable[Answer]) -> None:
        """All of them or none. They are on the disk when it returns."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        lines = [answer._replace(time=answer.time or now) for answer in answers]
        with self._transaction() as database:
            database.executemany(
                f"INSERT INTO answers ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", lines
            )

    def lines(self) -> list[Answer]:
        """Every line, oldest first."""
        if not self.path.exists():
            return []
        with self._transaction() as database:
            rows = database.execute(f"SELECT {_COLUMNS} FROM answers ORDER BY number").fetchall()
        return [Answer(*row)._replace(withdrawn=bool(row[4])) for row in rows]
