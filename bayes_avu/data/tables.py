"""Images listed in a CSV file, as people and spreadsheets save one."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayes_avu.data.images import Images, Source
from bayes_avu.data.names import SPLIT_NAMES
from bayes_avu.errors import DataWarning

_HEADINGS = {
    "path": ("path", "file", "filename", "file_name", "filepath", "image", "image_path"),
    "label": ("label", "class", "category", "target"),
}
_DELIMITERS = ",;\t"
_NAMED, _TITLE_LINES = 5, 20

Row = dict[str, str]


def _some(items: Sequence[str]) -> str:
    more = f", and {len(items) - _NAMED:,} more" * (len(items) > _NAMED)
    return ", ".join(items[:_NAMED]) + more


def _text(table: Path) -> str:
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f'{table} is not text in UTF-8; in Excel, save it as "CSV UTF-8"')
    return text


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().replace('"', "").split())


def _is_heading(line: str) -> bool:
    names = set(map(_column_name, re.split(f"[{_DELIMITERS}]", line)))
    return bool(names.intersection(_HEADINGS["path"]))


def _cells(table: Path) -> list[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number."""
    lines = _text(table).split("\n")
    # A title, or Excel's `sep=;`, may stand above the headings.
    first = next((i for i, line in enumerate(lines[:_TITLE_LINES]) if _is_heading(line)), 0)
    delimiter = max(_DELIMITERS, key=lines[first].count)
    text = io.StringIO("\n".join([""] * first + lines[first:]))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [unicodedata.normalize("NFC", cell).strip() for cell in row])
            for row in reader
        ]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} of {table} is not CSV: {error}") from error
    return [(line, row) for line, row in rows if any(row)]


def _columns(table: Path, heading: list[str]) -> list[str]:
    columns = list(map(_column_name, heading))
    if repeated := sorted({name for name in columns if name and columns.count(name) > 1}):
        raise ValueError(f"{table} has more than one column called {repeated[0]}")
    for column, spellings in _HEADINGS.items():
        if not (found := [name for name in spellings if name in columns]):
            raise ValueError(
                f"the first row of {table} must name a {column} column; it holds "
                f"{_some([repr(cell[:40]) for cell in heading])}"
            )
        columns[columns.index(found[0])] = column
    return columns


def read_rows(table: Path) -> list[Row]:
    """One for each image, in order of path. Each has a `path` and a `label`."""
    if len(cells := _cells(table)) < 2:
        raise ValueError(f"{table} lists no images")
    columns, rows, repeats = _columns(table, cells[0][1]), dict[str, Row](), []
    for line, values in cells[1:]:
        if any(values[len(columns) :]):
            raise ValueError(f"line {line} of {table} has more cells than the first row")
        row = dict(zip(columns, values + [""] * len(columns), strict=False))
        if "decision" in row:  # `predict` wrote it, and marked what must stay text.
            row = {name: cell.removeprefix("'") for name, cell in row.items()}
        if empty := [name for name in ("path", "label") if not row[name]]:
            raise ValueError(f"line {line} of {table} has no {empty[0]}")
        if "\n" in row["path"] + row["label"]:
            raise ValueError(f"a quotation mark is left open before line {line} of {table}")
        path = row["path"] = Path(row["path"].replace("\\", "/")).as_posix()
        earlier = rows.setdefault(path, row)
        for name in ("label", "split", "group"):
            if earlier.get(name) != row.get(name):
                raise ValueError(
                    f"line {line} of {table} gives {path} the {name} {row[name]!r}, but an earlier "
                    f"line gives it {earlier[name]!r}"
                )
        repeats += [path] * (earlier is not row)
    if repeats:
        message = f"{table} repeats {len(repeats)} rows, which count once: {_some(repeats)}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return [rows[path] for path in sorted(rows)]


def _file(root: Path, name: str) -> Path:
    """Names are compared as one character for é, but macOS may have stored two."""
    path = root / Path(name).expanduser()
    return path if path.exists() else root / unicodedata.normalize("NFD", name)


def missing_files(rows: Sequence[Row], root: Path) -> list[str]:
    return [row["path"] for row in rows if not _file(root, row["path"]).is_file()]


def listed_images(table: Path, rows: Sequence[Row], root: Path, class_names: list[str]) -> Images:
    """The rows' images. Relative paths start at `root`."""
    if missing := missing_files(rows, root):
        raise ValueError(f"{table} lists {len(missing)} files that {root} lacks: {_some(missing)}")
    if unknown := sorted({row["label"] for row in rows} - set(class_names)):
        raise ValueError(f"{table} has classes that the training data lacks: {_some(unknown)}")
    columns = {name: np.array([row[name] for row in rows], object) for name in rows[0]}
    names, groups = columns.pop("path"), columns.pop("group", None)
    return Images(
        np.array([_file(root, name) for name in names], object),
        names,
        np.array([class_names.index(label) for label in columns.pop("label")]),
        None if groups is None else np.where(groups == "", "/" + names, groups),
        columns,
    )


def _by_split(table: Path, rows: list[Row]) -> dict[str, list[Row]]:
    known = {name: split for split, names in SPLIT_NAMES.items() for name in names} | {"": "train"}
    splits, homes = {split: list[Row]() for split in SPLIT_NAMES}, dict[str, str]()
    for row in rows:
        if (split := known.get(row.get("split", "").lower())) is None:
            raise ValueError(
                f"{table} puts {row['path']} in the split {row['split']!r}; use train, val or test"
            )
        if (group := row.get("group")) and homes.setdefault(group, split) != split:
            raise ValueError(f"{table} puts the group {group!r} in {homes[group]} and in {split}")
        splits[split].append(row)
    return {split: own for split, own in splits.items() if own}


def read_table(table: Path) -> Source:
    """The columns `path` and `label`, and optionally `split` and `group`."""
    splits = _by_split(table, read_rows(table))
    class_names = sorted({row["label"] for row in splits.get("train", [])})
    if len(class_names) < 2:
        found = _some(class_names) or "none"
        raise ValueError(f"{table} needs training images of at least two classes; found {found}")
    folded = [name.casefold() for name in class_names]
    if alike := [name for name in class_names if folded.count(name.casefold()) > 1]:
        message = f"{table} has classes that differ only by case, and stay apart: {_some(alike)}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return Source(
        {s: listed_images(table, rows, table.parent, class_names) for s, rows in splits.items()},
        class_names,
    )
