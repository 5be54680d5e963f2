"""Images in folders, one folder a class."""

import functools
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from bayes_avu.data.images import Images, Source
from bayes_avu.data.names import IMAGE_SUFFIXES, SPLIT_NAMES
from bayes_avu.errors import SkippedImageWarning

_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def _normal(name: str) -> str:
    """macOS spells é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _visible(folder: Path) -> list[Path]:
    entries = (
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_NAMES
    )
    return sorted(entries, key=lambda entry: (_normal(entry.name).lower(), entry.name))


def walk_images(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The image files below `folder`, in order of name, without hidden and system files."""
    if (real := folder.resolve()) in _above:
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from walk_images(entry, (*_above, real))
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            yield entry


def _listed(root: Path, paths: list[Path], labels: list[int] | None) -> Images:
    names = [_normal("/".join(path.parts[len(root.parts) :])) for path in paths]
    return Images(
        np.array(paths, object),
        np.array(names, object),
        None if labels is None else np.array(labels),
    )


def _own_images(folder: Path, homes: dict[Path, str]) -> list[Path]:
    """A class folder's images, without those that a link borrows from another class."""
    name, real, own, borrowed = _normal(folder.name), folder.resolve(), list[Path](), list[Path]()
    real_folder = functools.cache(Path.resolve)
    for path in walk_images(folder, tuple(real.parents)):
        parent = path.resolve().parent if path.is_symlink() else real_folder(path.parent)
        above = (parent,) if parent == real else (parent, *parent.parents)
        home = next((homes[place] for place in above if place in homes), name)
        (own if home == name else borrowed).append(path)
    if borrowed:
        warnings.warn(
            f"{len(borrowed)} images are links into another class and are left out, such as "
            f"{borrowed[0]}",
            SkippedImageWarning,
            stacklevel=2,
        )
    return own


def _by_class(folder: Path, beside: Iterable[Path] = ()) -> dict[str, list[Path]]:
    """`beside` are the other splits' folders."""
    entries = [entry for split in (folder, *beside) for entry in _visible(split) if entry.is_dir()]
    # Where a class folder is a link to another, the real one keeps the images.
    entries.sort(key=Path.is_symlink, reverse=True)
    homes = {entry.resolve(): _normal(entry.name) for entry in entries}
    classes: dict[str, list[Path]] = {}
    loose = []
    for entry in _visible(folder):
        if entry.is_dir():
            if paths := _own_images(entry, homes):
                classes.setdefault(_normal(entry.name), []).extend(paths)
        elif entry.suffix.lower() in IMAGE_SUFFIXES:
            loose.append(entry)
    if loose:
        warnings.warn(
            f"{len(loose)} images lie in no class folder and are left out, such as {loose[0]}",
            SkippedImageWarning,
            stacklevel=2,
        )
    return classes


def _split_folders(root: Path) -> dict[str, Path]:
    folders = {entry.name.lower(): entry for entry in _visible(root) if entry.is_dir()}
    return {
        split: folders[name]
        for split, names in SPLIT_NAMES.items()
        for name in reversed(names)
        if name in folders
    }


def read_classes(root: Path, folder: Path, class_names: list[str]) -> Images:
    """The class folders of `folder`, numbered by `class_names` and named from `root`."""
    return _numbered(root, folder, _by_class(folder), class_names)


def _numbered(
    root: Path, folder: Path, classes: dict[str, list[Path]], class_names: list[str]
) -> Images:
    if unknown := sorted(classes.keys() - set(class_names)):
        raise ValueError(f"{folder} has classes that the training data lacks: {', '.join(unknown)}")
    present = [(label, classes[name]) for label, name in enumerate(class_names) if name in classes]
    paths = [path for _, members in present for path in members]
    return _listed(root, paths, [label for label, members in present for _ in members])


def read_folder(root: Path) -> Source:
    """`train/`, with optional `val/` and `test/`; or one flat set of class folders."""
    folders = _split_folders(root)
    if "train" not in folders:
        folders = {"train": root}
    found = {split: _by_class(folder, folders.values()) for split, folder in folders.items()}
    class_names = sorted(found["train"])
    if len(class_names) < 2:
        raise ValueError(
            f"{folders['train']} needs a folder of images for each of at least two classes; "
            f"found {', '.join(class_names) or 'none'}"
        )
    splits = {
        split: _numbered(root, folders[split], classes, class_names)
        for split, classes in found.items()
        if classes
    }
    return Source(splits, class_names)


def read_unlabelled_folder(root: Path) -> Images:
    """Every image below `root`, or below its `test/` if it has one."""
    folder = _split_folders(root).get("test", root)
    if not (paths := list(walk_images(folder))):
        raise ValueError(f"{folder} holds no images")
    return _listed(root, paths, None)


def read_labelled_folder(root: Path, class_names: list[str], split: str | None) -> Images:
    """Class folders for a trained model: `root`'s own, or those of its `split` if it has splits."""
    folders = _split_folders(root) if not set(class_names) & set(SPLIT_NAMES) else {}
    chosen = [folders[split]] if split in folders else list(folders.values()) or [root]
    classes: dict[str, list[Path]] = {}
    for folder in chosen:
        for name, paths in _by_class(folder, chosen).items():
            classes.setdefault(name, []).extend(paths)
    if not classes:
        raise ValueError(f"{root} needs a folder of images for each class, and has none")
    return _numbered(root, root, classes, class_names)
