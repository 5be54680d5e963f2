"""A job's images by number. A number stays with its content, whatever the file is called."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bayes_avu._support import files
from bayes_avu.data.folders import walk_images
from bayes_avu.data.names import read_checksum

PICTURES_FORMAT = ("pictures", 3)


@dataclass(slots=True)
class _File:
    """Where an image was last seen, and the file's `stamp` when it had this checksum."""

    name: str
    checksum: str | None = None
    stamp: str | None = None


def _stamp(path: str | Path) -> str:
    """It starts with the size, and changes when the file is rewritten or another takes its name."""
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _size(stamp: str | None) -> str | None:
    return stamp and stamp.split()[0]


class Pictures:
    """The images below `root`. A file is read only when it is needed, so a large folder opens fast.

    Args:
        planned: The checksums that the plan of spot checks knows the first numbers by.

    Attributes:
        present: Each file's number by its name, as of the last scan.
        problems: Why a file that is present cannot be used.
        away: None of the images is in the folder. The other attributes keep their last state.
    """

    def __init__(self, root: Path, job: Path, planned: Sequence[str | None] = ()) -> None:
        self.root = root
        self._job = job
        self._record = job / "pictures.json"
        self._files: list[_File] = []
        if self._record.exists():
            stored = files.read_json(self._record, PICTURES_FORMAT)["files"]
            self._files = [_File(*entry) for entry in stored]
        if len(self) < len(planned) or any(
            checksum not in (None, file.checksum)
            for checksum, file in zip(planned, self._files, strict=False)
        ):
            self._files = [_File(checksum or "", checksum) for checksum in planned]
        self._copies = defaultdict[str, list[int]](list)
        for picture, file in enumerate(self._files):
            if file.checksum:
                self._copies[file.checksum].append(picture)
        self.present: dict[str, int] = {}
        self.problems: dict[int, str] = {}
        self.away = False
        self._scanned: dict[str, str] = {}
        self._unsaved = False

    def __len__(self) -> int:
        return len(self._files)

    def name(self, picture: int) -> str:
        """Its path from `root`. Bytes that are no text are escaped."""
        return os.fsencode(self._files[picture].name).decode(errors="backslashreplace")

    def path(self, picture: int) -> Path:
        return self.root / self._files[picture].name

    def checksum(self, picture: int) -> str | None:
        """`None` until the file is first read."""
        return self._files[picture].checksum

    def holding(self, checksum: str) -> list[int]:
        """The pictures with this content: several if there are exact copies."""
        return self._copies.get(checksum, [])

    def at(self, path: str | os.PathLike) -> int | None:
        """The picture at a path that starts at `root`, or at the working folder."""
        for whole in (self.root / path, Path(path).absolute(), Path(path).resolve()):
            if whole.is_relative_to(self.root):
                picture = self.present.get(whole.relative_to(self.root).as_posix())
                if picture is not None:
                    return picture
        return None

    def _identify(self, picture: int, file: _File) -> None:
        if file.checksum and not self._files[picture].checksum:
            self._copies[file.checksum].append(picture)
        self._unsaved |= file != self._files[picture]
        self._files[picture] = file

    def _add(self, file: _File) -> int:
        self._files.append(_File(""))
        self._identify(len(self) - 1, file)
        return len(self) - 1

    def _read(self, name: str) -> _File:
        path = self.root / name
        stamp = _stamp(path)  # First, so that a change during the reading is noticed later.
        return _File(name, read_checksum(path), stamp)

    def verify(self, picture: int) -> bool:
        """Whether its file still holds it. The first call takes the checksum."""
        file = self._files[picture]
        try:
            if file.checksum:
                return _stamp(self.path(picture)) == file.stamp
            self._identify(picture, self._read(file.name))
        except OSError as error:
            if not file.checksum:
                self.problems[picture] = f"it cannot be read: {error.strerror}"
            return False
        return True

    def _listing(self) -> dict[str, str]:
        """Each file's stamp by its name."""
        stamps = {}
        inside_job = f"{self._job}{os.sep}"
        start = len(str(self.root / "_")) - 1
        try:
            for path in map(str, walk_images(self.root, warn=not self._scanned and not self.away)):
                with suppress(OSError):
                    if not path.startswith(inside_job):
                        stamps[path[start:].replace(os.sep, "/")] = _stamp(path)
        except OSError:
            if not self._scanned:
                raise
            return {}
        return stamps

    def needs_scan(self) -> bool:
        """It changes nothing, so it needs no lock."""
        unreadable = any(not self.checksum(picture) for picture in list(self.problems))
        return self.away or unreadable or self._listing() != self._scanned

    def scan(self, expected: Iterable[str] = ()) -> None:
        """Find each image under its present name, and give new files a number.

        Args:
            expected: Checksums of images that the job has had, though it may not have saved where.
        """
        listing = self._listing()
        present: dict[str, int] = {}
        unread: dict[str, int] = {}
        lost = defaultdict[str | None, list[int]](list)
        for picture, file in enumerate(self._files):
            if not file.checksum:
                unread[file.name] = picture
            elif file.stamp and listing.get(file.name) == file.stamp:
                present[file.name] = picture
            else:
                lost[file.checksum].append(picture)

        # Only a file of a lost image's size can be that image, so the others are not read yet.
        unknown = [checksum for checksum in expected if not self.holding(checksum)]
        sizes = {_size(self._files[p].stamp) for pictures in lost.values() for p in pictures}
        others = {name: _File(name) for name in listing if name not in present}
        for name in others:
            if unknown or sizes & {None, _size(listing[name])} or unread.get(name) in self.problems:
                with suppress(OSError):
                    others[name] = self._read(name)

        recognised = present or any(f.checksum in lost or f.name in unread for f in others.values())
        self.away = not listing or bool(lost and not recognised)
        if self.away:
            return

        vacant = [picture for name, picture in unread.items() if name not in listing]
        # Among exact copies, those that kept their names choose first.
        kept_name = {self._files[p].name: p for pictures in lost.values() for p in pictures}
        for name, file in sorted(others.items(), key=lambda entry: entry[0] not in kept_name):
            if candidates := lost.get(file.checksum):
                picture = kept_name[name] if kept_name.get(name) in candidates else candidates[0]
                candidates.remove(picture)
            elif name in unread:
                picture = unread[name]
            else:
                picture = vacant.pop() if vacant else self._add(file)
            if file.checksum:
                self.problems.pop(picture, None)
            self._identify(picture, file)
            present[name] = picture
        for checksum in unknown:
            if not self.holding(checksum):
                self._add(_File(checksum, checksum))
        self.present = present
        self.problems = {
            picture: problem
            for picture, problem in self.problems.items()
            if present.get(self._files[picture].name) == picture
        }
        self._scanned = listing

    def save(self) -> None:
        if self._unsaved:
            entries = [(file.name, file.checksum, file.stamp) for file in self._files]
            files.write_json(self._record, PICTURES_FORMAT, {"files": entries})
            self._unsaved = False
