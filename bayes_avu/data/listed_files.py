"""The files that a table's rows mean, which its paths often do not spell out."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from bayes_avu.data.names import (
    IMAGE_SUFFIXES,
    expanded,
    file_checksum,
    folded,
    is_hidden,
    is_output,
)

_SEARCHED_LEVELS = 4
_UPLOAD = re.compile(r"(?:\w+://[^/]+)?/data/upload/(?:\d+/)?(?:[0-9a-f]{8}-)?(.+)")
_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=(.+)")
_ADDRESS = re.compile(r"\w+:/.*/([^/?]+)(?:\?.*)?")
_TABLE_FOLDERS = ("annotations", "labels", "metadata")

Row = dict[str, str]


def _key(name: str) -> str:
    # `predict` writes a name that is not UTF-8 with backslashes.
    name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    name = folded(name.encode(errors="backslashreplace").decode())
    return str(int(name)) if name.isdecimal() else name  # A spreadsheet drops an id's zeros.


def _spellings(path: str) -> list[tuple[str, ...]]:
    """The parts of a path, as it stands and as Label Studio or a web address wraps it."""
    plain = path.replace("\\", "/")
    spellings = [path, plain]
    if wrapped := _UPLOAD.fullmatch(plain) or _LOCAL_FILE.fullmatch(plain):
        spellings += [unquote(PurePosixPath(plain).name), unquote(wrapped[1])]
    elif "://" in plain and (address := _ADDRESS.fullmatch(plain)):
        spellings.append(unquote(address[1]))
    return [PurePosixPath(name).parts for name in dict.fromkeys(spellings)]


class _Tree:
    """Looks names up without regard to case, Unicode form, outer spaces or a missing extension."""

    def __init__(self) -> None:
        self.entries = functools.cache(self._entries)

    @staticmethod
    def _entries(folder: Path) -> dict[str, list[Path]]:
        entries = defaultdict(list)
        for entry in sorted(folder.glob("*")):
            entries[_key(entry.name)].append(entry)
            if entry.suffix.lower() in IMAGE_SUFFIXES:
                entries[_key(entry.stem)].append(entry)
        return entries

    def files(self, base: Path, parts: Sequence[str]) -> list[Path]:
        reached = [base]
        for part in parts:
            near = [
                entry for folder in reached for entry in self.entries(folder).get(_key(part), ())
            ]
            reached = [entry for entry in near if part in (entry.name, entry.stem)] or near
        return [path for path in reached if path.is_file()]


def _folders_below(root: Path) -> list[Path]:
    level = [root]
    folders = list[Path]()
    for _ in range(_SEARCHED_LEVELS):
        below = (path for folder in level for path in sorted(folder.glob("*/")))
        level = [path for path in below if not (is_hidden(path.name) or is_output(path))]
        folders += level
    return folders


def _from_root(row: Row, root: Path, tree: _Tree) -> list[Path]:
    """Where the path leads from `root`, perhaps once the folders above `root` are left off."""
    for path in (root / row["path"], root / expanded(row["path"].replace("\\", "/"))):
        if os.path.isfile(path):
            return [path]
    for parts in _spellings(row["path"]):
        # One folder must still agree, since cameras give the same names on every day.
        for start in range(max(1, len(parts) - 1)):
            if files := tree.files(root, parts[start:]):
                return files
        if len(parts) > 1 and (files := tree.files(root.absolute().parent, parts[-2:])):
            return files
    return []


def _words(folder: Path) -> set[str]:
    names = list(map(_key, folder.parts))
    return {*names, *(word for name in names for word in name.split())}


def _share_names(one: Path, other: Path, tree: _Tree) -> bool:
    shared = tree.entries(one).keys() & tree.entries(other).keys()
    return any(tree.entries(one)[key][0].suffix.lower() in IMAGE_SUFFIXES for key in shared)


def _search(rows: Sequence[Row], root: Path, tree: _Tree, table_name: str) -> list[list[Path]]:
    """Where the paths lead from the folders below `root`."""
    if root.name.lower() in _TABLE_FOLDERS:
        root = root.parent
    holders = defaultdict(list)
    fits = list[dict[Path, list[Path]]]()
    words = {folder: _words(folder.relative_to(root)) for folder in _folders_below(root)}
    for folder in words:
        for key in tree.entries(folder):
            holders[key].append(folder)
    for row in rows:
        by_folder = {
            folder: files
            for parts in filter(None, _spellings(row["path"]))
            for folder in holders.get(_key(parts[0]), ())
            if (files := [file for file in tree.files(folder, parts) if _is_same(row, file)])
        }
        for hint in map(_key, (row.get("split", ""), table_name.partition("_")[0], row["label"])):
            by_folder = {
                f: files for f, files in by_folder.items() if hint in words[f]
            } or by_folder
        fits.append(by_folder)
    counts = Counter(folder for by_folder in fits for folder in by_folder)
    most = max(counts.values(), default=0)
    best = {folder for folder, count in counts.items() if count == most}
    # What the fullest folder lacks is missing, if another folder numbers its files alike.
    namesakes = any(_share_names(min(best), other, tree) for other in counts.keys() - best)
    by_row = any(row.get("split") or row.get("checksum") for row in rows) or any(
        _key(row["label"]) in words[min(best)] for row in rows if best
    )
    allowed = best if most == len(rows) or (namesakes and not by_row) else counts.keys()
    return [[file for f in sorted(fit.keys() & allowed) for file in fit[f]] for fit in fits]


def _is_same(row: Row, file: Path) -> bool:
    """A row that our own commands wrote names its image by content too."""
    written = row.get("checksum") if "unchecked" in row else None
    return not written or written.lower() == file_checksum(file)


def find_files(
    rows: Sequence[Row], roots: list[Path], table_name: str, remembered: Sequence[Path]
) -> list[Path | None]:
    """Each row's file, or `None` if it is missing or is not the one that the row's checksum names.

    Paths start at the one of `roots` where most lead to a file, or else in a folder below it.

    Args:
        table_name: Chooses among folders with the same file names: `train` means `train_images`.
        remembered: Where else they may start, if the rows have checksums. Without those, nothing
            tells one day's photos from the next day's.
    """
    tree = _Tree()
    checked = all("unchecked" in row and row.get("checksum") for row in rows)
    attempts = [(root, False) for root in (*roots, *remembered) if checked]
    attempts += [(root, checked or "answer" not in rows[0]) for root in roots]
    matches: list[list[Path]] = [[]] * len(rows)
    for root, search in attempts:
        near = [[f for f in _from_root(row, root, tree) if _is_same(row, f)] for row in rows]
        if search and (checked or not any(near)):
            searched = _search(rows, root, tree, table_name)
            near = [files or far for files, far in zip(near, searched, strict=True)]
        if near.count([]) < matches.count([]):
            matches = near
        if all(matches):
            break
    owners = dict[Path, Row]()
    for row, files in zip(rows, matches, strict=True):
        first = owners.setdefault(files[0], row) if files and not checked else row
        if folded(first["label"]) != folded(row["label"]):
            raise ValueError(
                f"the table's {first['path']} and {row['path']} both lead to {files[0]}, with "
                "different labels; correct one of the paths"
            )
        if len(files) > 1 and len(set(map(file_checksum, files))) > 1:
            raise ValueError(
                f"the table's {row['path']} could be {files[0]} or {files[1]}; write its folder "
                "and extension too, or move the table into the right folder"
            )
    return [files[0] if files else None for files in matches]
