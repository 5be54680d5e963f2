"""The rows of a CSV file of labels, as people, spreadsheets and labelling tools save one."""

import csv
import io
import re
import unicodedata
import warnings
from pathlib import Path

from bayes_avu._support.spreadsheet import from_text
from bayes_avu.data.class_names import folded
from bayes_avu.data.names import some
from bayes_avu.errors import DataWarning

# In order of preference: Label Studio, for one, has both `image` and `id`.
_PATH_HEADINGS = (
    *("path", "file", "filename", "file_name", "filepath", "image", "image_path", "file_path"),
    *("image_name", "image_file", "image_url", "img", "img_path", "img_name", "fname", "photo"),
    *("image_id", "imageid", "img_id", "id_code", "name", "id"),
)
_LABEL_HEADINGS = (
    *("label", "class", "category", "target"),
    *("labels", "class_name", "classname", "choice", "diagnosis", "species", "breed"),
)
_OWN_HEADINGS = {"answer", "decision", "source"}
_DECISIONS, _FIGURES = ("accept", "defer"), {"confidence", "entropy", "novelty"}
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_FLAGS = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}

Row = dict[str, str]


def _text(table: Path) -> str:
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f'{table} is not text in UTF-8; in Excel, save it as "CSV UTF-8"')
    return text


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower().replace('"', "").strip(" \t\xa0\ufeff#"))


def _names_in(line: str) -> set[str]:
    return set(map(_column_name, re.split(f"[{_DELIMITERS}]", line)))


def _cells(table: Path) -> list[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number."""
    lines = _text(table).split("\n")
    # A title, or Excel's `sep=;`, may stand above the headings.
    names = list(map(_names_in, lines[:_TITLE_LINES]))
    with_path = [i for i, found in enumerate(names) if found.intersection(_PATH_HEADINGS)]
    first = min(with_path, key=lambda i: names[i].isdisjoint(_LABEL_HEADINGS), default=0)
    delimiter = max(_DELIMITERS, key=lines[first].count)
    # In our own files, a space after a comma is part of a name.
    exact = names[first] & _OWN_HEADINGS and f"{delimiter} " not in lines[first]
    text = io.StringIO("\n".join([""] * first + lines[first:]))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=not exact)
    try:
        return [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} of {table} is not CSV: {error}") from error


def _clean(cell: str) -> str:
    return from_text(unicodedata.normalize("NFC", cell).strip()).strip()


def _lacks(table: Path, column: str, heading: list[str]) -> ValueError:
    return ValueError(
        f"the first row of {table} must name a {column} column; it holds "
        f"{some([repr(cell[:40]) for cell in heading])}"
    )


def _columns(table: Path, heading: list[str]) -> list[str]:
    columns = list(map(_column_name, heading))
    if repeated := sorted({name for name in columns if name and columns.count(name) > 1}):
        raise ValueError(f"{table} has more than one column called {repeated[0]}")
    for column, spellings in (("path", _PATH_HEADINGS), ("label", _LABEL_HEADINGS)):
        if found := [name for name in spellings if name in columns]:
            columns[columns.index(found[0])] = column
    if "path" not in columns:
        raise _lacks(table, "path", heading)
    return columns


def _add_labels(table: Path, heading: dict[str, str], rows: dict[int, Row]) -> None:
    """With no `label` column, the labels are the only other one, or a 0 or 1 for each class."""
    others = [name for name in heading if name not in ("", "path", "split", "group")]
    flags = all(row[name].lower() in _FLAGS for row in rows.values() for name in others)
    lone = len(others) == 1 and 2 * len({row[others[0]] for row in rows.values()}) <= len(rows)
    if not ("answer" in others or lone or (flags and len(others) > 1)):
        raise _lacks(table, "label", list(heading.values()))
    for line, row in rows.items():
        if "answer" in others:
            row["label"] = ""
        elif lone:
            row["label"] = row.pop(others[0])
        else:
            marked = [_clean(heading[name]) for name in others if _FLAGS[row.pop(name).lower()]]
            if len(marked) > 1:
                raise ValueError(
                    f"line {line} of {table} marks {' and '.join(marked)}; an image has one class"
                )
            row["label"] = "".join(marked)


def is_predicted(row: Row) -> bool:
    """Whether `predict` wrote the row, so that its `label` is the model's guess."""
    return (
        "answer" in row
        or "mutual_information" in row
        or row.get("decision", "").lower() in _DECISIONS
    )


def _is_ours(row: Row) -> bool:
    return is_predicted(row) or row.get("source") in ("person", "model")


def _check(table: Path, line: int, row: Row) -> None:
    if not row["path"].strip():
        raise ValueError(f"line {line} of {table} has no path; fill it in, or delete the line")
    if not (row["label"] or is_predicted(row)):
        raise ValueError(f"line {line} of {table} has no label; fill it in, or delete the line")
    if "\n" in row["label"] + row.get("answer", "") or ("\n" in row["path"] and not _is_ours(row)):
        raise ValueError(f"a quotation mark is left open before line {line} of {table}")
    if row["label"].startswith('{"choices"'):  # Label Studio's form for several.
        raise ValueError(f"line {line} of {table} has several labels; an image has one class")


def _distinct(table: Path, rows: dict[int, Row]) -> list[Row]:
    kept, repeats = dict[tuple[str, str], Row](), []
    for line, row in rows.items():
        earlier = kept.setdefault(key := (row["path"], row.get("checksum", "")), row)
        if earlier is row:
            continue
        repeats.append(row["path"])
        if row.get("answer") and not earlier["answer"]:
            kept[key] = earlier = row
        for name in ("answer" if row.get("answer") else "label", "split", "group"):
            differs = folded(earlier.get(name, "")) != folded(row.get(name, ""))
            if differs and not (name == "label" and earlier.get("answer")):
                raise ValueError(
                    f"line {line} of {table} gives {row['path']} the {name} {row[name]!r}, but an "
                    f"earlier line gives it {earlier[name]!r}"
                )
    if repeats:
        message = f"{table} repeats {len(repeats)} rows, which count once: {some(repeats)}"
        warnings.warn(message, DataWarning, stacklevel=2)
    return [kept[key] for key in sorted(kept)]


def read_rows(table: Path) -> list[Row]:
    """One for each image, in order of path. Each has a `path`, a `label` and the other columns.

    Only a row that `predict` wrote may have an empty label.
    """
    if len(cells := _cells(table)) < 2:
        raise ValueError(f"{table} lists no images")
    (_, heading), *body = cells
    columns, rows = _columns(table, heading), dict[int, Row]()
    for line, values in body:
        if values[0].removeprefix("\ufeff") == heading[0] and values[1:] == heading[1:]:
            continue  # Several files were joined into one.
        if "".join(values[len(columns) :]).strip():
            raise ValueError(f"line {line} of {table} has more cells than the first row")
        written = dict(zip(columns, values + [""] * len(columns), strict=False))
        row = rows[line] = {name: _clean(cell) for name, cell in written.items()}
        if _is_ours(row):
            row["path"] = from_text(written["path"])
        elif row["path"] and "://" not in row["path"]:
            row["path"] = Path(row["path"].replace("\\", "/")).as_posix()
    if not rows:
        raise ValueError(f"{table} lists no images")
    # A user's own column of that name, as with accept and reject, is no sign of `predict`.
    if any(row.get("decision", "").lower() not in ("", *_DECISIONS) for row in rows.values()):
        for row in rows.values():
            row["decision"] = row["decision"] if _FIGURES & row.keys() else ""
    if "label" not in columns:
        _add_labels(table, dict(zip(columns, heading, strict=True)), rows)
    for line, row in rows.items():
        _check(table, line, row)
    return _distinct(table, rows)


def answered_rows(table: Path, rows: list[Row]) -> list[Row]:
    """The rows that a person labelled, with that as their `label`. A model's guess is no label."""
    if any(map(is_predicted, rows)):
        kept = [row | {"label": row["answer"]} for row in rows if row.get("answer")]
        advice = "Write a person's labels in a column called answer"
    else:
        reviewed = all(map(_is_ours, rows))
        kept = [row for row in rows if not reviewed or row["source"] == "person"]
        advice = "Delete the column source to take them as true"
    if not kept:
        raise ValueError(f"the labels in {table} are a model's guesses, not reviewed. {advice}")
    if left := sorted({row["path"] for row in rows} - {row["path"] for row in kept}):
        warnings.warn(
            f"{len(left):,} rows of {table} hold only a model's guess, and are left out: "
            f"{some(left)}. {advice}",
            DataWarning,
            stacklevel=2,
        )
    return kept
