"""A job's pictures by number, and which of them can no longer be used."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bayes_avu._support import files
from bayes_avu.data.folders import walk_images
from bayes_avu.data.names import file_checksum

PICTURES_FORMAT = ("pictures", 3)
_CHANGED = "it has changed since the job first read it"


@dataclass(slots=True)
class _File:
    """`stamp` is the size and the time of the last change, when it had this checksum."""

    name: str
    checksum: str | None = None
    stamp: str | None = None


class Pictures:
    """The images below `root`. New ones get the next numbers. Files are read only when asked for.

    Attributes:
        problems: Why each picture that is left out is.
    """

    def __init__(self, root: Path, job: Path) -> None:
        self.root, self._record = root, job / "pictures.json"
        self.problems: dict[int, str] = {}
        stored = (
            files.read_json(self._record, *PICTURES_FORMAT)["files"]
            if self._record.exists()
            else []
        )
        self._files = [_File(*entry) for entry in stored]
        inside, start = f"{job}{os.sep}", len(str(root / "_")) - 1
        paths = (path for path in map(str, walk_images(root)) if not path.startswith(inside))
        found = dict.fromkeys(path[start:].replace(os.sep, "/") for path in paths)
        self._numbers = {file.name: number for number, file in enumerate(self._files)}
        if not found:
            raise ValueError(f"{root} holds no images")
        if stored and found.keys().isdisjoint(self._numbers):
            raise ValueError(f"{root} holds none of the images of the job in {job}")
        self.problems = {
            n: "it is missing" for name, n in self._numbers.items() if name not in found
        }
        for name in found:
            if self._numbers.setdefault(name, len(self._files)) == len(self._files):
                self._files.append(_File(name))
        self._unsaved = len(self._files) > len(stored)

    def __len__(self) -> int:
        return len(self._files)

    def name(self, picture: int) -> str:
        """Its path from `root`. Bytes that are no text are escaped."""
        return os.fsencode(self._files[picture].name).decode(errors="backslashreplace")

    def path(self, picture: int) -> Path:
        return self.root / self._files[picture].name

    def number_of(self, path: str | os.PathLike) -> int:
        """From a path that starts at `root`, or at the working folder."""
        for whole in (self.root / path, Path(path).absolute(), Path(path).resolve()):
            name = whole.is_relative_to(self.root) and whole.relative_to(self.root).as_posix()
            if name and name in self._numbers:
                return self._numbers[name]
        raise ValueError(f"{path} is none of the job's images, which lie in {self.root}")

    def checksum(self, picture: int) -> str | None:
        """`None` until it is first verified."""
        return self._files[picture].checksum

    def usable(self) -> np.ndarray:
        """`[picture]` booleans."""
        usable = np.ones(len(self), bool)
        usable[list(self.problems)] = False
        return usable

    def verify(self, picture: int) -> str | None:
        """Why it cannot be used, if it cannot. The first call takes its checksum."""
        file, path = self._files[picture], os.path.join(self.root, self._files[picture].name)
        try:
            status = os.stat(path)
            if (stamp := f"{status.st_size} {status.st_mtime_ns}") == file.stamp:
                return None
            checksum = file_checksum(Path(path))
        except FileNotFoundError:
            return "it is missing"
        except OSError as error:
            return f"it cannot be read: {error.strerror}"
        if file.checksum not in (None, checksum):
            return _CHANGED
        file.checksum, file.stamp, self._unsaved = checksum, stamp, True
        return None

    def forget(self, picture: int) -> None:
        """So that a damaged file is taken afresh once it is mended."""
        self._files[picture], self._unsaved = _File(self._files[picture].name), True

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            entries = [(file.name, file.checksum, file.stamp) for file in self._files]
            files.write_json(self._record, *PICTURES_FORMAT, {"files": entries})
