"""Images in folders, one folder a class."""

import functools
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from bayes_avu.data.image_files import looks_like_image
from bayes_avu.data.images import Images, Source
from bayes_avu.data.names import (
    IMAGE_SUFFIXES,
    SPLIT_NAMES,
    existing,
    folded,
    is_hidden,
    is_output,
    match_class,
    opens_with,
    some,
    split_called,
)
from bayes_avu.data.tables import read_rows
from bayes_avu.errors import DataWarning, SkippedImageWarning, warn

# In each class folder that a review fills, the images that only the model has labelled lie here.
GUESSES_FOLDER = "model-guesses"
# Notes, tables and sidecars hold no picture, so nothing is lost with them.
_NO_PICTURES = frozenset(
    {".txt", ".md", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".xml", ".xmp", ".aae", ".yaml"}
    | {".yml", ".toml", ".ini", ".db", ".log", ".html", ".py", ".ipynb", ".safetensors", ".onnx"}
    | {".sqlite"}
)
# These open as TIFF files, but give a thumbnail or the sensor's mosaic.
_CAMERA_RAW = frozenset({".dng", ".nef", ".nrw", ".cr2", ".arw", ".sr2", ".pef", ".srw", ".3fr"})
_SPLIT_WORDS = {
    "train": re.compile(r"train(ing|val)?(set|data|images)?"),
    "val": re.compile(r"(val|valid|validation|validate|dev)(set|data|images)?"),
    "test": re.compile(r"(test|testing|eval|evaluation|holdout)(set|data|images)?"),
}


def _normal(name: str) -> str:
    """macOS spells é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _place_in_order(entry: Path | os.DirEntry[str]) -> tuple[str, str]:
    return _normal(entry.name).lower(), entry.name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link may loop.


def _may_hold_photos(folder: Path) -> bool:
    return not (is_hidden(folder.name) or is_output(folder))


def _subfolders(folder: Path) -> list[Path]:
    folders = (Path(entry) for entry in os.scandir(folder) if _is_folder(entry))
    return sorted(filter(_may_hold_photos, folders), key=_place_in_order)


def _is_image(file: Path, left_out: list[Path]) -> bool:
    """By its extension or its content. A file that may hold an unread picture joins `left_out`."""
    suffix = file.suffix.lower()
    hidden = is_hidden(file.name)
    if suffix in IMAGE_SUFFIXES and not hidden:
        return True
    if suffix in _NO_PICTURES or not file.is_file():
        return False
    readable = suffix not in _CAMERA_RAW and looks_like_image(file)
    if readable == hidden:
        left_out.append(file)
    return readable and not hidden


def _walk(folder: Path, left_out: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        return
    for entry in sorted(os.scandir(folder), key=_place_in_order):
        path = folder / entry.name
        if not _is_folder(entry):
            if _is_image(path, left_out):
                yield path
        elif _may_hold_photos(path):
            yield from _walk(path, left_out, (*above, real))


def _warn_left_out(files: Sequence[Path], what: str) -> None:
    if files:
        message = f"{len(files):,} {what} and are left out: {some(list(map(str, files)))}"
        warn(message, SkippedImageWarning)


def _warn_unread(files: Sequence[Path]) -> None:
    kinds = Counter(file.suffix.lower() or "without extension" for file in files)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    _warn_left_out(files, f"files ({counts}) are hidden or in no format that can be read,")


def walk_images(folder: Path, warn: bool = True) -> Iterator[Path]:
    """The image files below `folder`, in order of name. Runs, jobs and system folders hold none.

    Args:
        warn: At the end, name the files that may hold pictures and are left out.
    """
    left_out = list[Path]()
    yield from _walk(folder, left_out)
    if warn:
        _warn_unread(left_out)


def _holds_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:  # Nearly always, the first entry settles it.
        if any(_is_image(Path(entry), []) for entry in entries if not _is_folder(entry)):
            return True
    return any(_walk(folder, [], (folder.parent.resolve(),)))


def _image_folders(folder: Path) -> list[Path]:
    return list(filter(_holds_images, _subfolders(folder)))


def _loose_images(folder: Path, left_out: list[Path]) -> list[Path]:
    files = (Path(entry) for entry in os.scandir(folder) if not _is_folder(entry))
    return [file for file in sorted(files) if _is_image(file, left_out)]


def _listed(root: Path, paths: Sequence[Path]) -> Images:
    names = [_normal("/".join(path.parts[len(root.parts) :])) for path in paths]
    return Images(np.array(paths, object), np.array(names, object))


def _review_marks(folder: Path) -> tuple[set[str], bool]:
    """What a review has left in a folder of class folders.

    Returns:
        The guesses that lie outside any `GUESSES_FOLDER`, as paths from their class folders; and
        whether the other images are the hard cases that the review picked for the person.
    """
    table = folder.parent / "labels.csv"
    if any(folder.glob(f"*/{GUESSES_FOLDER}")):
        return set(), True
    if folder.name != "classes" or not (is_output(folder.parent) or opens_with(table, b"source")):
        return set(), False
    rows = read_rows(existing(table))
    guesses = {_normal(row["path"]) for row in rows if not row["label"] and row["unchecked"]}
    with suppress(OSError, ValueError, KeyError):
        statement = json.loads(table.with_name("statement.json").read_bytes())
        return guesses, bool(guesses or statement["by_model"] or not statement["done"])
    return guesses, "unchecked" in rows[0]


def _labelled(root: Path, splits: dict[str, list[Path]]) -> Images:
    """The images that a person has sorted, named from `root`, with the columns `label` and `split`.

    Args:
        splits: The folders that hold each split's class folders.
    """
    holders = {folder: split for split, folders in splits.items() for folder in folders}
    entries = [entry for folder in holders for entry in _subfolders(folder)]
    # Where a class folder is a link to another, the real one keeps the images.
    homes = {
        e.resolve(): _normal(e.name) for e in sorted(entries, key=Path.is_symlink, reverse=True)
    }
    marks = {folder: _review_marks(folder) for folder in holders}
    real_folder = functools.cache(Path.resolve)
    rows = []
    borrowed = []
    guessed = []
    unread = list[Path]()
    for entry in entries:
        name = _normal(entry.name)
        real = entry.resolve()
        guesses, picked = marks[entry.parent]
        for path in _walk(entry, unread, tuple(real.parents)):
            parent = path.resolve().parent if path.is_symlink() else real_folder(path.parent)
            above = (parent,) if parent == real else (parent, *parent.parents)
            if next((homes[place] for place in above if place in homes), name) != name:
                borrowed.append(path)
            elif GUESSES_FOLDER in path.parts or (
                guesses and _normal(path.relative_to(entry).as_posix()) in guesses
            ):
                guessed.append(path)
            else:
                rows.append((path, name, holders[entry.parent], not picked))
    loose = [path for folder in holders for path in _loose_images(folder, unread)]
    _warn_left_out(borrowed, "images are links into another class")
    _warn_left_out(guessed, "images have only a model's guess for a label")
    _warn_left_out(loose, "images lie in no class folder")
    _warn_unread(unread)
    paths, labels, names_of_splits, ordinary = np.array(rows, object).reshape(-1, 4).T
    return replace(
        _listed(root, paths),
        columns={"label": labels, "split": names_of_splits},
        chances=None if ordinary.all() else ordinary.astype(float),
    )


def _by_class(images: Images) -> Images:
    return images[np.argsort(np.asarray(images.labels), kind="stable")]


def _split_in(name: str) -> str | None:
    """The split that a word of the name speaks of, as in `seg_train` and `TestData`."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((s for s, form in _SPLIT_WORDS.items() if any(map(form.fullmatch, words))), None)


def _is_class(folder: Path, class_names: Sequence[str]) -> bool:
    return match_class(folder.name, class_names) is not None


def _unwrapped(folder: Path, class_names: Sequence[str] = ()) -> Path:
    """Unpacking an archive often leaves a folder that holds nothing but another."""
    while len(inner := _image_folders(folder)) == 1 and not _is_class(inner[0], class_names):
        wraps = inner[0].name == folder.name or _image_folders(inner[0])
        if not wraps or inner[0].is_symlink() or _loose_images(folder, []):
            break
        folder = inner[0]
    return folder


def split_folders(root: Path) -> dict[str, list[Path]]:
    """The folders that are named as splits. A plain `train` wins over `train_old`."""
    folders = _image_folders(root)
    by_split = {}
    for split in SPLIT_NAMES:
        plain = [folder for folder in folders if split_called(folder.name) == split]
        if named := plain or [folder for folder in folders if _split_in(folder.name) == split]:
            by_split[split] = named
    return by_split


def _warn_outside(root: Path, used: Sequence[Path]) -> None:
    others = (folder for folder in _subfolders(root) if folder not in used)
    outside = [path for folder in others for path in _walk(folder, [], (root.resolve(),))]
    _warn_left_out(_loose_images(root, []) + outside, "images lie in no split's folder")


def _advice(*folders: Path) -> str:
    tables = sorted({str(table) for folder in folders for table in folder.glob("*.[ct]sv")})
    hint = f", or give the table that has the labels: {some(tables)}" if tables else ""
    return f". Put each class's images in a folder of their own{hint}"


def _layout(root: Path) -> dict[str, list[Path]]:
    """The folders that hold each split's class folders, or nothing if `root` holds the classes.

    A name is not enough, since `train` and `test tube` are classes too.
    """
    splits = split_folders(root)
    named = [folder for folders in splits.values() for folder in folders]
    plain = {split_called(folder.name) for folder in named} - {None}
    nested = {s for s, folders in splits.items() if any(map(_image_folders, folders))}
    if "train" in nested and ("train" in plain or len(splits) > 1):
        _warn_outside(root, named)
        return splits
    if len(plain) > 1 or (len(splits) > 1 and len(named) == len(_image_folders(root))):
        if "train" in splits:
            train = splits["train"][0]
            raise ValueError(
                f"{train} needs a folder of images for each class{_advice(root, train)}"
            )
        raise ValueError(f"{root} has the splits {' and '.join(splits)}, but none called train")
    return {}


def _inner_splits(root: Path, listed: Images) -> np.ndarray:
    """`<class>/<split>/…` is split so. Other folders that classes share may be the real classes."""
    parts = [path.parts[len(root.parts) :] for path in listed.items]
    inner = [part[1] if len(part) > 2 else "" for part in parts]
    splits = list(map(split_called, inner))
    if all(splits) and "train" in splits:
        return np.array(splits)
    nested = {part[:2] for part in parts if len(part) > 2}
    owners = Counter(folded(name) for _, name in nested)
    shared = sorted(name for name, count in owners.items() if count > 1)
    tops = sorted({part[0] for part in parts})
    if len(shared) > 1 or any(_split_in(top) for top, _ in nested):
        warn(
            f"the classes are taken to be {some(tops)}, though they hold folders such as "
            f"{some(shared or sorted(owners))}. If those are the classes, call the "
            "splits above them train, val and test",
            DataWarning,
        )
    return listed.columns["split"]


def read_folder(root: Path, known: Sequence[str]) -> Source:
    """Class folders: in `root`, or in a folder for each split.

    Args:
        known: A run's classes, which keep their names and stay apart however alike they are.
    """
    top = _unwrapped(root)
    splits = _layout(top)
    train = [_unwrapped(folder) for folder in splits.pop("train")] if splits else [top]
    names = [sub.name for folder in train for sub in _subfolders(folder)]
    others = {split: [_unwrapped(folder, names) for folder in splits[split]] for split in splits}
    listed = _labelled(root, {"train": train} | others)
    parts = _inner_splits(top, listed) if train == [top] else listed.columns["split"]
    source = Source.of(listed, parts, known, train[0], _advice(top, train[0]))
    return replace(source, splits={s: _by_class(images) for s, images in source.splits.items()})


def read_unlabelled_folder(root: Path) -> Images:
    """Every image below `root`, or below its `test/` if it has one."""
    folder = next((sub for sub in _subfolders(root) if split_called(sub.name) == "test"), root)
    paths = list(walk_images(folder))
    if not paths:
        raise ValueError(f"{folder} holds no images")
    return _listed(root, paths)


def _holders(root: Path, class_names: list[str], split: str | None) -> list[Path]:
    """The folders that hold the class folders: `root`, its splits, or batches such as `week1`."""
    inner = {sub: _unwrapped(sub, class_names) for sub in _image_folders(root)}
    holding = [
        sub
        for sub, folder in inner.items()
        if any(_is_class(below, class_names) for below in _image_folders(folder))
        or (split_called(sub.name) and _image_folders(folder) and not _is_class(sub, class_names))
    ]
    if any(_is_class(s, class_names) and not (s in holding and _split_in(s.name)) for s in inner):
        return [root]
    if not holding:
        wrapper = len(inner) == 1 and split_folders(only := next(iter(inner)))
        return _holders(only, class_names, split) if wrapper else [root]
    splits = split_folders(root)
    if chosen := [sub for sub in splits.get(split or "", ()) if sub in holding]:
        return [inner[sub] for sub in chosen]
    _warn_outside(root, holding)
    return [inner[sub] for sub in holding]


def read_labelled_folder(
    root: Path, class_names: list[str], split: str | None, new_classes: bool = False
) -> Images:
    """Class folders for a trained model: those of `split` if there is one, and otherwise all.

    Args:
        new_classes: Number unknown classes after `class_names`, and do not refuse them.
    """
    listed = _labelled(root, {"all": _holders(root, class_names, split)})
    if not len(listed):
        raise ValueError(f"{root} needs a folder of images for each class, and has none")
    return _by_class(listed.labelled(listed.columns["label"], class_names, root, new_classes))
