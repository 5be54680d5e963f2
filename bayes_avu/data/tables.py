"""Labelled images from the rows of a table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayes_avu.data.class_names import classes_of, numbered
from bayes_avu.data.images import Images, Source
from bayes_avu.data.listed_files import find_files
from bayes_avu.data.names import SPLIT_NAMES, some, split_called
from bayes_avu.data.rows import Row, is_predicted, read_rows

__all__ = ["Row", "listed_images", "missing_files", "read_rows", "source_of"]


def missing_files(rows: Sequence[Row], root: Path) -> list[str]:
    """A file with another checksum than its row's counts as missing."""
    return [row["path"] for row, file in zip(rows, find_files(rows, root), strict=True) if not file]


def listed_images(
    table: Path, rows: Sequence[Row], root: Path, class_names: list[str], new_classes: bool = False
) -> Images:
    """The rows' images, by their `label`. Relative paths start at `root`, or in a folder below.

    Args:
        new_classes: Number unknown classes after `class_names`, and do not refuse them.
    """
    if blank := [row["path"] for row in rows if not row["label"]]:
        raise ValueError(f"{table} has no label for {some(blank)}")
    files = find_files(rows, root, table.stem)
    if missing := [row for row, file in zip(rows, files, strict=True) if not file]:
        names = [row["path"] for row in missing]
        message = f"{table} lists {len(names)} files that {root} lacks: {some(names)}"
        if is_predicted(missing[0]) and missing[0].get("checksum"):
            message += ". A file of the same name counts only if it has the row's checksum"
        raise ValueError(message)
    columns = {name: np.array([row.get(name, "") for row in rows], object) for name in rows[0]}
    paths, groups = columns.pop("path"), columns.pop("group", None)
    labels, class_names = numbered(columns.pop("label").tolist(), class_names, table, new_classes)
    groups = None if groups is None else np.where(groups == "", "/" + paths, groups)
    return Images(np.array(files, object), paths, np.array(labels), groups, columns, class_names)


def _splits(table: Path, rows: list[Row]) -> list[str]:
    splits, homes = [], dict[str, str]()
    for row in rows:
        if (split := split_called(row.get("split") or "train")) is None:
            raise ValueError(
                f"{table} puts {row['path']} in the split {row['split']!r}; use train, val or test"
            )
        if (group := row.get("group")) and homes.setdefault(group, split) != split:
            raise ValueError(f"{table} puts the group {group!r} in {homes[group]} and in {split}")
        splits.append(split)
    return splits


def source_of(table: Path, rows: list[Row], root: Path, known: Sequence[str] = ()) -> Source:
    """From the columns `path` and `label`, and optionally `split` and `group`."""
    splits = np.array(_splits(table, rows))
    labels = (row["label"] for row, split in zip(rows, splits, strict=True) if split == "train")
    classes = classes_of(labels, known, table)
    if len(class_names := sorted(set(classes.values()))) < 2:
        found = some(class_names) or "none"
        raise ValueError(f"{table} needs training images of at least two classes; found {found}")
    rows = [row | {"label": classes.get(row["label"], row["label"])} for row in rows]
    images = listed_images(table, rows, root, class_names)
    return Source({s: images[splits == s] for s in SPLIT_NAMES if s in splits}, class_names)
