"""Tables of labels, as people, spreadsheets, labelling tools and our own commands save them.

`predict` and a review write a model's guesses into the column `label`, and again into `guess`. A
guess is never taken for a label, whichever cells a person has edited since.
"""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayes_avu._support.files import from_text
from bayes_avu.data.images import Images
from bayes_avu.data.listed_files import Row, find_files
from bayes_avu.data.names import folded, match_class, opens_with, some, split_called, value_of
from bayes_avu.errors import DataWarning, warn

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
_OWN_HEADINGS = {"answer", "decision", "source", "guess"}
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_FLAGS = {"0": False, "0.0": False, "false": False, "": False, "1": True, "1.0": True, "true": True}


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower().replace('"', "").strip(" \t\xa0\ufeff#"))


def _cells(table: Path) -> list[tuple[int, list[str]]]:
    """Each row that is not blank, with its line number."""
    try:
        content = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        content = "\0"
    if "\0" in content:
        raise ValueError(f'{table} is not text in UTF-8; in Excel, save it as "CSV UTF-8"')
    lines = content.split("\n")
    # A title, or Excel's `sep=;`, may stand above the headings.
    names = [
        set(map(_column_name, re.split(f"[{_DELIMITERS}]", line))) for line in lines[:_TITLE_LINES]
    ]
    with_path = [i for i, line in enumerate(names) if line.intersection(_PATH_HEADINGS)]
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
        present = [name for name in spellings if name in columns]
        if present:
            columns[columns.index(present[0])] = column
    if "path" not in columns:
        raise _lacks(table, "path", heading)
    return columns


def _add_labels(table: Path, heading: dict[str, str], rows: dict[int, Row]) -> None:
    """With no `label` column, the labels are the only other one, or a 0 or 1 for each class."""
    others = [name for name in heading if name not in ("", "path", "split", "group")]
    flags = all(row[name].lower() in _FLAGS for row in rows.values() for name in others)
    lone = len(others) == 1 and 2 * len({row[others[0]] for row in rows.values()}) <= len(rows)
    if "guess" in others or not (lone or (flags and len(others) > 1)):
        raise _lacks(table, "label", list(heading.values()))
    for line, row in rows.items():
        if lone:
            marked = [row.pop(others[0])]
        else:
            marked = [_clean(heading[name]) for name in others if _FLAGS[row.pop(name).lower()]]
        if len(marked) > 1:
            raise ValueError(
                f"line {line} of {table} marks {' and '.join(marked)}; an image has one class"
            )
        row["label"] = "".join(marked)


def read_cells(table: Path) -> dict[int, Row]:
    """By line, each row's cells as they stand, without the apostrophes that protect text.

    Each row has a `path` and a `label`, which may be a model's guess.
    """
    (_, titles), *body = _cells(table) or [(0, [])]
    # The headings come again where several files were joined into one.
    body = [(n, cells) for n, cells in body if [cells[0].lstrip("\ufeff"), *cells[1:]] != titles]
    if not body:
        raise ValueError(f"{table} lists no images")
    columns = _columns(table, titles)
    rows = dict[int, Row]()
    for line, cells in body:
        if "".join(cells[len(columns) :]).strip():
            raise ValueError(f"line {line} of {table} has more cells than the first row")
        written = dict(zip(columns, cells + [""] * len(columns), strict=False))
        rows[line] = {"label": ""} | {name: _clean(cell) for name, cell in written.items()}
        rows[line]["path"] = from_text(written["path"])  # A file's name may start with a space.
    if "label" not in columns and "answer" not in columns:
        _add_labels(table, dict(zip(columns, titles, strict=True)), rows)
    return rows


def _is_edited(row: Row) -> bool:
    """Whether `label` differs from the guess that was written, by more than its spelling."""
    guess = row.get("guess", "")
    return bool(guess) and match_class(row["label"], [guess]) is None


def _from_predict(row: Row) -> Row:
    """Without a `guess` to compare it with, an edited `label` cannot be told from a guess."""
    answer = row.get("answer", "")
    label = answer or (row["label"] if _is_edited(row) else "")
    # People answer the cases that they doubt, so these are no random choice.
    return row | {"label": label, "answer": answer, "unchecked": row["label"], "chance": "0"}


def _from_review(row: Row) -> Row:
    """`source` decides only where the columns `guess` and `answered` do not."""
    if row.get("guess"):
        by_person = _is_edited(row)
    else:
        by_person = bool(row.get("answered")) or folded(row.get("source", "")) not in ("model", "")
    chance = row.get("chance") if row.get("answered") and not row.get("guess") else ""
    label = row["label"] if by_person else ""
    return row | {"label": label, "unchecked": row["label"], "chance": chance or "0"}


def _without_guesses(rows: dict[int, Row]) -> dict[int, Row]:
    """Tells who wrote the table from all of its rows, so that no edited cell can disguise it."""
    columns = next(iter(rows.values())).keys()
    decisions, sources = (
        {row.get(column, "").lower() for row in rows.values()} - {""}
        for column in ("decision", "source")
    )
    # A user's own column of decisions, as with accept and reject, is no sign of `predict`.
    decided = "defer" in decisions or decisions == {"accept"}
    if decided or columns & {"answer", "mutual_information"}:
        return {line: _from_predict(row) for line, row in rows.items()}
    if "model" in sources or columns & {"guess", "answered"}:
        return {line: _from_review(row) for line, row in rows.items()}
    for row in rows.values():
        if "person" in sources:  # A review in which the person gave every label.
            row["unchecked"] = ""
        elif row["path"].strip() and "://" not in row["path"]:
            row["path"] = Path(_clean(row["path"]).replace("\\", "/")).as_posix()
    return rows


def _check(table: Path, line: int, row: Row) -> None:
    ours = "unchecked" in row
    if not row["path"].strip():
        raise ValueError(f"line {line} of {table} has no path; fill it in, or delete the line")
    if not (row["label"] or ours):
        raise ValueError(f"line {line} of {table} has no label; fill it in, or delete the line")
    if "\n" in row["label"] + row.get("unchecked", row["path"]):
        raise ValueError(f"a quotation mark is left open before line {line} of {table}")
    if row["label"].startswith('{"choices"'):  # Label Studio's form for several.
        raise ValueError(f"line {line} of {table} has several labels; an image has one class")
    chance = value_of(row.get("chance", "1"))
    if ours and (isinstance(chance, str) or not 0 <= chance <= 1):
        raise ValueError(f"line {line} of {table} has the chance {chance}; it must be 0 to 1")


def read_rows(table: Path) -> list[Row]:
    """One for each image, in order of path, with a `label` only if a person gave it.

    Rows that our own commands wrote also have `unchecked`, which is their `label` as it stood, and
    those of `predict` have an `answer`.
    """
    kept = dict[tuple[str, str], Row]()
    repeats = []
    for line, row in _without_guesses(read_cells(table)).items():
        _check(table, line, row)
        key = row["path"], row.get("checksum", "")
        earlier = kept.setdefault(key, row)
        if earlier is row:
            continue
        repeats.append(row["path"])
        compared = ["split", "group"]
        if bool(row["label"]) == bool(earlier["label"]):
            compared.append("label" if row["label"] else "unchecked")
        elif row["label"]:
            kept[key] = row
        for name in compared:
            if folded(earlier.get(name, "")) != folded(row.get(name, "")):
                raise ValueError(
                    f"line {line} of {table} gives {row['path']} the "
                    f"{name.replace('unchecked', 'label')} {row[name]!r}, but an earlier line "
                    f"gives it {earlier[name]!r}"
                )
    if repeats:
        message = f"{table} repeats {len(repeats)} rows, which count once: {some(repeats)}"
        warn(message, DataWarning)
    return [kept[key] for key in sorted(kept)]


def answered_rows(table: Path, rows: list[Row]) -> list[Row]:
    """The rows that a person labelled. A blank label in our own tables means "cannot tell"."""
    answered = [row for row in rows if row["label"]]
    guessed = [row["path"] for row in rows if not row["label"] and row["unchecked"]]
    advice = "Once a person has checked one, write its class in a column called answer"
    if "answer" not in rows[0]:
        advice = "To use those that a person has checked, list them under path and label alone"
    if not answered:
        raise ValueError(f"the labels in {table} are blank or a model's guesses. {advice}")
    if guessed:
        warn(
            f"{len(guessed):,} rows of {table} hold only a model's guess, and are left out: "
            f"{some(guessed)}. {advice}",
            DataWarning,
        )
    return answered


def splits_of(table: Path, rows: list[Row]) -> np.ndarray:
    """`[row]`: `train`, `val` or `test`."""
    splits = []
    homes = dict[str, str]()
    for row in rows:
        split = split_called(row.get("split") or "train")
        if split is None:
            raise ValueError(
                f"{table} puts {row['path']} in the split {row['split']!r}; use train, val or test"
            )
        group = row.get("group")
        if group and homes.setdefault(group, split) != split:
            raise ValueError(f"{table} puts the group {group!r} in {homes[group]} and in {split}")
        splits.append(split)
    return np.array(splits)


def listed_images(
    table: Path,
    rows: list[Row],
    root: Path | None = None,
    remembered: Sequence[Path] = (),
    advice: str = "",
) -> Images:
    """The rows' images, with the table's columns. Their labels are not numbered yet.

    Args:
        table: Or the folder that holds the rows' tables. Paths start beside it, or at the images
            of the review whose job it lies in.
        root: Another folder where they may start, which is tried first.
        remembered: More of those, which count only for rows that have checksums.
        advice: What to do if images are not found.
    """
    roots = [table if table.is_dir() else table.parent]
    job_file = roots[0] / "job.json"
    if "unchecked" in rows[0] and opens_with(job_file, b'"bayes-avu '):
        roots.insert(0, roots[0] / json.loads(job_file.read_bytes())["images"])
    if root:
        roots.insert(0, root)
    files = find_files(rows, roots, table.stem, remembered)
    missing = [row["path"] for row, file in zip(rows, files, strict=True) if not file]
    if missing:
        if "unchecked" in rows[0] and "checksum" in rows[0]:
            advice = f". A file of the same name counts only if it has the row's checksum{advice}"
        raise ValueError(
            f"{table} lists {len(missing)} files that {roots[0]} lacks: {some(missing)}{advice}"
        )
    columns = {name: np.array([row.get(name, "") for row in rows], object) for name in rows[0]}
    paths = columns.pop("path")
    groups = columns.pop("group", None)
    if groups is not None:
        groups = np.where(groups == "", "/" + paths, groups)
    chances = None
    if "unchecked" in columns and "chance" in columns:
        chances = np.array(list(map(value_of, columns["chance"])), float)
    return Images(np.array(files, object), paths, None, groups, columns, chances=chances)
