"""From what a user types after `--data` or `--ood` to images."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import datasets

from bayes_avu._support.files import locked
from bayes_avu._support.tensor_files import describe, read_npz
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.folders import (
    read_folder,
    read_labelled_folder,
    read_unlabelled_folder,
    split_folders,
)
from bayes_avu.data.image_files import array_to_bytes, is_flat, warn_if_flat
from bayes_avu.data.images import Images, Source
from bayes_avu.data.listed_files import Row
from bayes_avu.data.names import (
    CORRUPTIONS,
    DOWNLOAD_FOLDER,
    LEVELS,
    NAMED_SOURCES,
    SPLIT_NAMES,
    TORCHVISION_SOURCES,
    locate,
    split_called,
)
from bayes_avu.data.tables import answered_rows, listed_images, read_rows, splits_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls")
# What Roboflow and Hugging Face call the table in each split's folder.
_SPLIT_TABLES = ("_classes.csv", "metadata.csv")
SAMPLE_FILE = Path(__file__).parent / "sample" / "fashion-mnist.npz"
# The keys of an `.npz` file, as MedMNIST and Keras name them.
_KEY_PATTERNS = (("{}_images", "{}_labels"), ("x_{}", "y_{}"), ("X_{}", "y_{}"))
_UNSPLIT_KEYS = (("images", "labels"), ("x", "y"), ("X", "y"))
_CHECKED_FOR_FLATNESS = 100


def _keys(arrays: dict[str, np.ndarray], path: Path) -> dict[str, tuple[str, str]]:
    keys = {
        split: (images.format(split), labels.format(split))
        for split in SPLIT_NAMES
        for images, labels in _KEY_PATTERNS
        if images.format(split) in arrays
    }
    unsplit = [pair for pair in _UNSPLIT_KEYS if pair[0] in arrays]
    if not (keys or unsplit):
        raise ValueError(
            f"{path} needs train_images and train_labels, x_train and y_train, or images and "
            f"labels. It holds {describe(arrays)}"
        )
    return keys or {"train": unsplit[0]}


def _pixels(images: np.ndarray, where: str) -> np.ndarray:
    """`[image, height, width, channel]` uint8."""
    given_shape = list(images.shape)
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] > 4:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3, 4) or images.size == 0:
        raise ValueError(
            f"{where} must be [image, height, width] or [image, height, width, 1, 3 or 4 channels],"
            f" and not empty; it is {given_shape}"
        )
    if images.dtype == np.uint8:
        return images
    try:
        pixels = array_to_bytes(images, None)
    except ValueError as error:
        raise ValueError(
            f"{where} must be uint8, uint16, or floats from 0 to 1 with no NaN; its {images.dtype} "
            "values are not. Scale it first"
        ) from error
    sample = pixels[:: max(1, len(pixels) // _CHECKED_FOR_FLATNESS)]
    advice = f"Scale {where} to uint8, since data.value_range applies only to image files"
    warn_if_flat(list(map(is_flat, sample)), advice)
    return pixels


def _label_values(labels: np.ndarray, count: int, where: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise ValueError(
            f"{where} must hold one class for each of {count} images; it is {list(labels.shape)}"
        )
    if labels.dtype.kind == "f" and not (labels == labels.round()).all():
        raise ValueError(f"{where} must hold whole numbers or names")
    return labels.astype(str if labels.dtype.kind in "SU" else np.int64)


def _read_arrays(path: Path) -> Source:
    """An optional `class_names` array names the labels 0, 1, 2, …"""
    arrays = read_npz(path)
    keys = _keys(arrays, path)
    if "train" not in keys or any(labels not in arrays for _, labels in keys.values()):
        raise ValueError(f"{path} lacks training images or labels. It holds {describe(arrays)}")
    pixels = {}
    values = {}
    for split, (images, labels) in keys.items():
        pixels[split] = _pixels(arrays[images], f"{images} in {path}")
        values[split] = _label_values(arrays[labels], len(pixels[split]), f"{labels} in {path}")

    named = arrays.get("class_names")
    classes = np.unique(values["train"]) if named is None else np.arange(len(named))
    if len(classes) < 2:
        raise ValueError(f"{path} needs at least two classes")
    for split, labels_of_split in values.items():
        unknown = np.setdiff1d(labels_of_split, classes)
        if len(unknown):
            raise ValueError(f"{keys[split][1]} in {path} has unknown classes: {unknown.tolist()}")
    splits = {
        split: Images.from_pixels(split, pixels[split], np.searchsorted(classes, values[split]))
        for split in keys
    }
    return Source(splits, (classes if named is None else named).astype(str).tolist())


def _download(name: str, split: str, folder: str) -> tuple[Images, list[str]]:
    which = {"split": split} if name == "svhn" else {"train": split == "train"}
    root = Path(folder).expanduser()
    try:
        with locked(root, wait=True):  # Under torchrun, every process comes here at once.
            dataset = getattr(datasets, TORCHVISION_SOURCES[name])(root, download=True, **which)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot download {name} to {root}: {error}") from error
    pixels = dataset.data if isinstance(dataset.data, np.ndarray) else dataset.data.numpy()
    if name == "svhn":
        pixels = pixels.transpose(0, 2, 3, 1)
        labels = dataset.labels
        names = list("0123456789")
    else:
        labels = np.array(list(map(int, dataset.targets)))
        names = dataset.classes
    pixels = pixels.reshape(*pixels.shape[:3], -1)
    return Images.from_pixels(split, pixels, labels), names


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def _table_rows(path: Path) -> list[Row]:
    """The labelled rows of a table, or of the tables that stand in for a folder's class folders."""
    if not path.is_dir():
        return answered_rows(path, read_rows(path)) if is_table(path) else []
    rows = []
    for split, folders in (split_folders(path) or {"train": [path]}).items():
        for folder in folders:
            table = next(filter(Path.is_file, (folder / name for name in _SPLIT_TABLES)), None)
            if table and not any(folder.glob("[!.]*/")):
                start = folder.relative_to(path)
                rows += [
                    {"split": split} | row | {"path": (start / row["path"]).as_posix()}
                    for row in _table_rows(table)
                ]
    return rows


def open_source(
    data: str, download_folder: str = DOWNLOAD_FOLDER, known: Sequence[str] = ()
) -> Source:
    """Labelled images from a folder, a table, an `.npz` file or a data set's name.

    Args:
        known: A run's classes, which keep their names and stay apart however alike they are.
    """
    data = locate(data)
    if data in TORCHVISION_SOURCES:
        train, class_names = _download(data, "train", download_folder)
        test, _ = _download(data, "test", download_folder)
        return Source({"train": train, "test": test}, class_names)
    if data == "digits":
        from sklearn.datasets import load_digits  # Slow to import, and few runs need it.

        digits = load_digits()
        pixels = (digits.images[..., None] * (255 / 16)).round().astype(np.uint8)
        return Source(
            {"train": Images.from_pixels("train", pixels, digits.target)}, list("0123456789")
        )
    path = SAMPLE_FILE if data == "fashion-mnist-sample" else Path(data)
    if rows := _table_rows(path):
        splits = splits_of(path, rows)
        return Source.of(listed_images(path, rows), splits, known, path)
    return read_folder(path, known) if path.is_dir() else _read_arrays(path)


def _of_split(rows: list[Row], split: str | None) -> list[Row]:
    return [row for row in rows if split and split_called(row.get("split", "")) == split]


def open_foreign(data: str, download_folder: str = DOWNLOAD_FOLDER) -> Images:
    """The test images of any source, or all of them if it has no test split, without labels."""
    data = locate(data)
    path = Path(data)
    if data in TORCHVISION_SOURCES:
        images, _ = _download(data, "test", download_folder)
    elif data in NAMED_SOURCES:
        _, images = open_source(data).splits.popitem()
    elif path.is_dir():
        return read_unlabelled_folder(path)
    elif is_table(path):
        rows = read_rows(path)
        images = listed_images(path, _of_split(rows, "test") or _of_split(rows, "val") or rows)
    else:
        arrays = read_npz(path)
        split, (key, _) = _keys(arrays, path).popitem()  # The last split that there is.
        return Images.from_pixels(split, _pixels(arrays[key], f"{key} in {path}"), None)
    return Images(images.items, images.names)


def open_labelled(
    data: str,
    class_names: list[str],
    split: str | None,
    download_folder: str = DOWNLOAD_FOLDER,
    new_classes: bool = False,
) -> Images:
    """Images for a trained model, numbered by its classes: `split`, or all if it has none.

    Args:
        new_classes: Do not refuse unknown classes. They follow the others in the result's
            `class_names`.
    """
    path = Path(data := locate(data))
    if rows := _table_rows(path):
        listed = listed_images(path, _of_split(rows, split) or rows)
        return listed.labelled(listed.columns["label"], class_names, path, new_classes)
    if path.is_dir():
        return read_labelled_folder(path, class_names, split, new_classes)
    source = open_source(data, download_folder)
    images = source.splits.get(split or "") or Images.concatenate(list(source.splits.values()))
    return images.renumbered(source.class_names, class_names, new_classes)


class LabelledImages(NamedTuple):
    """
    Attributes:
        pixels: uint8 `[image, channel, size, size]`.
        labels: `[image]` indices into `class_names`.
        names: What the source calls each image.
    """

    pixels: Tensor
    labels: Tensor
    class_names: list[str]
    names: list[str]


def read_images(data: str | os.PathLike, preprocessing: Preprocessing) -> dict[str, LabelledImages]:
    """Read a source into memory, resized and cropped but not yet standardised.

    Args:
        data: Whatever `--data` takes.
        preprocessing: Calling it on `pixels` gives the network's inputs.

    Returns:
        `train`, and `val` and `test` if the source has them. Data without splits is all `train`.
    """
    source = open_source(os.fspath(data))
    return {
        split: LabelledImages(
            images.cropped(preprocessing),
            torch.tensor(images.labels),
            source.class_names,
            images.names.tolist(),
        )
        for split, images in source.splits.items()
    }


def _array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers ({error})") from error


def _class_and_stem(name: str) -> tuple[str, str]:
    return PurePosixPath(name).parent.name, PurePosixPath(name).stem


class PublishedCorruptions:
    """`<name>.npy` files with `labels.npy`, or `<name>/<level>/<class>/<image>` folders.

    Args:
        fitted_on: Names of validation images cut from the same originals, which are left out.
    """

    def __init__(self, root: Path, class_names: list[str], fitted_on: Collection[str] = ()) -> None:
        self.root = root
        self.class_names = class_names
        self._as_arrays = (root / "labels.npy").is_file()
        self.cropped = not self._as_arrays  # ImageNet-C holds central crops.
        suffix = ".npy" if self._as_arrays else ""
        self.names = [name for name in CORRUPTIONS if (root / f"{name}{suffix}").exists()]
        if not self.names:
            raise ValueError(
                f"{root} has neither CIFAR-10-C's layout (labels.npy, fog.npy, …) nor "
                "ImageNet-C's (fog/1/<class>/<image>, …)"
            )
        if self._as_arrays and any(PurePosixPath(name).suffix for name in fitted_on):
            raise ValueError(
                f"the run's validation files are among the images of {root}, and cannot be told "
                "from the rest there; train with --data cifar10, or use generated corruptions"
            )
        self._excluded = set(map(_class_and_stem, fitted_on))

    def read(self, name: str, level: int) -> Images:
        if self._as_arrays:
            images = self._read_array(name, level)
        else:
            images = read_labelled_folder(self.root / name / str(level), self.class_names, None)
        kept = [i for i, n in enumerate(images.names) if _class_and_stem(n) not in self._excluded]
        if not kept:
            raise ValueError(f"{self.root} has no test images for {name} at level {level}")
        return images[kept]

    def _read_array(self, name: str, level: int) -> Images:
        pixels = _array(self.root / f"{name}.npy")
        labels = _array(self.root / "labels.npy")
        count, remainder = divmod(len(pixels), len(LEVELS))
        if pixels.ndim != 4 or pixels.dtype != np.uint8 or remainder or len(labels) != len(pixels):
            raise ValueError(
                f"{name}.npy must be uint8 [5 × images, height, width, channel], with a label for "
                f"each; it is {pixels.dtype}{list(pixels.shape)}, with {len(labels)} labels"
            )
        classes = int(labels.max()) + 1
        if classes != len(self.class_names):
            raise ValueError(
                f"{self.root} has labels for {classes} classes, and the run has "
                f"{len(self.class_names)}"
            )
        part = slice((level - 1) * count, level * count)
        return Images.from_pixels("test", pixels[part], labels[part].astype(np.int64))
