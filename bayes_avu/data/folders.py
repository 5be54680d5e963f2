"""Images in folders, one folder a class."""

import functools
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bayes_avu.data.class_names import classes_of, folded, match_class, numbered
from bayes_avu.data.image_files import looks_like_image
from bayes_avu.data.images import Images, Source
from bayes_avu.data.names import IMAGE_SUFFIXES, SPLIT_NAMES, is_hidden, some, split_called
from bayes_avu.errors import DataWarning, SkippedImageWarning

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

Entry = os.DirEntry[str]
Labelled = list[tuple[Path, str]]


def _normal(name: str) -> str:
    """macOS spells é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: Path, wanted: Callable[[Entry], bool] | None = None) -> list[Entry]:
    entries = filter(wanted, os.scandir(folder))
    return sorted(entries, key=lambda entry: (_normal(entry.name).lower(), entry.name))


def _is_folder(entry: Entry) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # A link may loop.


def _subfolders(folder: Path) -> list[Path]:
    return [Path(e) for e in _entries(folder, _is_folder) if not is_hidden(e.name)]


def _is_image(file: Path, left_out: list[Path]) -> bool:
    """By its extension or its content. A file that may hold an unread picture joins `left_out`."""
    suffix, hidden = file.suffix.lower(), is_hidden(file.name)
    if suffix in IMAGE_SUFFIXES and not hidden:
        return True
    if suffix in _NO_PICTURES or not file.is_file():
        return False
    readable = suffix not in _CAMERA_RAW and looks_like_image(file)
    if readable == hidden:
        left_out.append(file)
    return readable and not hidden


def _walk(folder: Path, left_out: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return
    for entry in _entries(folder):
        if not _is_folder(entry):
            if _is_image(file := folder / entry.name, left_out):
                yield file
        elif not is_hidden(entry.name):
            yield from _walk(folder / entry.name, left_out, (*above, real))


def _warn_left_out(files: Sequence[Path], what: str) -> None:
    if files:
        message = f"{len(files):,} {what} and are left out: {some(list(map(str, files)))}"
        warnings.warn(message, SkippedImageWarning, stacklevel=3)


def _warn_unread(files: Sequence[Path]) -> None:
    kinds = Counter(file.suffix.lower() or "without extension" for file in files)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    _warn_left_out(files, f"files ({counts}) are hidden or in no format that can be read,")


def walk_images(folder: Path) -> Iterator[Path]:
    """The image files below `folder`, in order of name. At the end, it warns of those left out."""
    left_out = list[Path]()
    yield from _walk(folder, left_out)
    _warn_unread(left_out)


def _holds_images(folder: Path) -> bool:
    with os.scandir(folder) as entries:  # Nearly always, the first entry settles it.
        if any(_is_image(Path(entry), []) for entry in entries if not _is_folder(entry)):
            return True
    return any(_walk(folder, [], (folder.parent.resolve(),)))


def _image_folders(folder: Path) -> list[Path]:
    return list(filter(_holds_images, _subfolders(folder)))


def _loose_images(folder: Path, left_out: list[Path]) -> list[Path]:
    files = (Path(entry) for entry in _entries(folder) if not _is_folder(entry))
    return [file for file in files if _is_image(file, left_out)]


def _listed(root: Path, paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    names = [_normal("/".join(path.parts[len(root.parts) :])) for path in paths]
    return np.array(paths, object), np.array(names, object)


def _labelled(folders: Sequence[Path], beside: Iterable[Path] = ()) -> Labelled:
    """The images of the class folders in `folders`. `beside` are the other splits' folders."""
    entries = [entry for split in (*folders, *beside) for entry in _subfolders(split)]
    # Where a class folder is a link to another, the real one keeps the images.
    entries.sort(key=Path.is_symlink, reverse=True)
    homes = {entry.resolve(): _normal(entry.name) for entry in entries}
    real_folder = functools.cache(Path.resolve)
    found, borrowed, unread = Labelled(), list[Path](), list[Path]()
    for entry in (entry for folder in folders for entry in _subfolders(folder)):
        name, real = _normal(entry.name), entry.resolve()
        for path in _walk(entry, unread, tuple(real.parents)):
            parent = path.resolve().parent if path.is_symlink() else real_folder(path.parent)
            above = (parent,) if parent == real else (parent, *parent.parents)
            if next((homes[place] for place in above if place in homes), name) == name:
                found.append((path, name))
            else:
                borrowed.append(path)
    loose = [path for folder in folders for path in _loose_images(folder, unread)]
    _warn_left_out(borrowed, "images are links into another class")
    _warn_left_out(loose, "images lie in no class folder")
    _warn_unread(unread)
    return found


def _numbered(
    root: Path, where: Path, found: Labelled, class_names: list[str], new_classes: bool = False
) -> Images:
    labels, class_names = numbered([name for _, name in found], class_names, where, new_classes)
    paths, names = _listed(root, [path for path, _ in found])
    images = Images(paths, names, np.array(labels), class_names=class_names)
    return images[np.argsort(labels, kind="stable")]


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
    folders, found = _image_folders(root), {}
    for split in SPLIT_NAMES:
        plain = [folder for folder in folders if split_called(folder.name) == split]
        if named := plain or [folder for folder in folders if _split_in(folder.name) == split]:
            found[split] = named
    return found


def _warn_outside(root: Path, used: Sequence[Path]) -> None:
    others = (folder for folder in _subfolders(root) if folder not in used)
    outside = [path for folder in others for path in _walk(folder, [], (root.resolve(),))]
    _warn_left_out(_loose_images(root, []) + outside, "images lie in no split's folder")


def _needs_classes(folder: Path, found: Sequence[str], root: Path) -> ValueError:
    tables = sorted(str(table) for place in {root, folder} for table in place.glob("*.[ct]sv"))
    hint = f". If a table has the labels, give that: {some(tables)}" if tables else ""
    return ValueError(
        f"{folder} needs a folder of images for each of at least two classes; "
        f"found {some(found) or 'none'}{hint}"
    )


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
            raise _needs_classes(splits["train"][0], [], root)
        raise ValueError(f"{root} has the splits {' and '.join(splits)}, but none called train")
    return {}


def _by_inner_split(root: Path, found: Labelled) -> dict[str, Labelled]:
    """`<class>/<split>/…` is split so. Other folders that classes share may be the real classes."""
    parts = [path.parts[len(root.parts) :] for path, _ in found]
    inner = [part[1] if len(part) > 2 else "" for part in parts]
    splits = list(map(split_called, inner))
    if all(splits) and "train" in splits:
        pairs = list(zip(found, splits, strict=True))
        return {s: [image for image, split in pairs if split == s] for s in SPLIT_NAMES}
    nested = {part[:2] for part in parts if len(part) > 2}
    owners = Counter(folded(name) for _, name in nested)
    shared = sorted(name for name, count in owners.items() if count > 1)
    tops = sorted({part[0] for part in parts})
    if len(shared) > 1 or any(_split_in(top) for top, _ in nested):
        warnings.warn(
            f"the classes are taken to be {some(tops)}, though they hold folders such as "
            f"{some(shared or sorted(owners))}. If those are the classes, call the "
            "splits above them train, val and test",
            DataWarning,
            stacklevel=2,
        )
    return {"train": found}


def read_folder(root: Path, known: Sequence[str] = ()) -> Source:
    """Class folders: in `root`, or in a folder for each split.

    Args:
        known: A run's classes, which keep their names and stay apart however alike they are.
    """
    top = _unwrapped(root)
    if splits := _layout(top):
        train = [_unwrapped(folder) for folder in splits.pop("train")]
        names = [sub.name for folder in train for sub in _subfolders(folder)]
        splits = {"train": train} | {s: [_unwrapped(f, names) for f in splits[s]] for s in splits}
        every = [folder for folders in splits.values() for folder in folders]
        found = {split: _labelled(folders, every) for split, folders in splits.items()}
    else:
        found = _by_inner_split(top, _labelled([top]))
    where = {split: splits.get(split, [top])[0] for split in found}
    classes = classes_of((name for _, name in found["train"]), known, where["train"])
    if len(class_names := sorted(set(classes.values()))) < 2:
        raise _needs_classes(where["train"], class_names, top)
    found = {s: [(path, classes.get(name, name)) for path, name in found[s]] for s in found}
    return Source(
        {s: _numbered(root, where[s], found[s], class_names) for s in found if found[s]},
        class_names,
    )


def read_classes(root: Path, folder: Path, class_names: list[str]) -> Images:
    """The class folders of `folder`, numbered by `class_names` and named from `root`."""
    return _numbered(root, folder, _labelled([folder]), class_names)


def read_unlabelled_folder(root: Path) -> Images:
    """Every image below `root`, or below its `test/` if it has one."""
    folder = next((sub for sub in _subfolders(root) if split_called(sub.name) == "test"), root)
    if not (paths := list(walk_images(folder))):
        raise ValueError(f"{folder} holds no images")
    return Images(*_listed(root, paths))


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
    if not (found := _labelled(_holders(root, class_names, split))):
        raise ValueError(f"{root} needs a folder of images for each class, and has none")
    return _numbered(root, root, found, class_names, new_classes)
