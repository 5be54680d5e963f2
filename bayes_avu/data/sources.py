"""From what a user types after `--data` or `--ood` to images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from sklearn.datasets import load_digits
from torch import Tensor
from torchvision import datasets

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.arrays import read_arrays, read_unlabelled_arrays
from bayes_avu.data.folders import (
    read_folder,
    read_labelled_folder,
    read_unlabelled_folder,
    split_folders,
)
from bayes_avu.data.images import Images, Source
from bayes_avu.data.listed_files import Row
from bayes_avu.data.names import (
    DOWNLOAD_FOLDER,
    NAMED_SOURCES,
    TORCHVISION_SOURCES,
    locate,
    split_called,
)
from bayes_avu.data.tables import answered_rows, listed_images, read_rows, splits_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls")
# What Roboflow and Hugging Face call the table in each split's folder.
_SPLIT_TABLES = ("_classes.csv", "metadata.csv")
SAMPLE_FILE = Path(__file__).parent / "sample" / "fashion-mnist.npz"


def _download(name: str, split: str, folder: str) -> tuple[Images, list[str]]:
    which = {"split": split} if name == "svhn" else {"train": split == "train"}
    root = Path(folder).expanduser()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"):  # Under torchrun, every process comes here at once.
            dataset = getattr(datasets, TORCHVISION_SOURCES[name])(root, download=True, **which)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot download {name} to {root}: {error}") from error
    pixels = dataset.data if isinstance(dataset.data, np.ndarray) else dataset.data.numpy()
    if name == "svhn":
        pixels, labels, names = pixels.transpose(0, 2, 3, 1), dataset.labels, list("0123456789")
    else:
        labels, names = np.array(list(map(int, dataset.targets))), dataset.classes
    pixels = pixels.reshape(*pixels.shape[:3], -1)
    return Images.from_pixels(split, pixels, labels), names


def _digits() -> Source:
    digits = load_digits()
    pixels = (digits.images[..., None] * (255 / 16)).round().astype(np.uint8)
    return Source({"train": Images.from_pixels("train", pixels, digits.target)}, list("0123456789"))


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
        return _digits()
    path = SAMPLE_FILE if data == "fashion-mnist-sample" else Path(data)
    if rows := _table_rows(path):
        splits = splits_of(path, rows)
        return Source.of(listed_images(path, rows), splits, known, path)
    return read_folder(path, known) if path.is_dir() else read_arrays(path)


def _of_split(rows: list[Row], split: str | None) -> list[Row]:
    return [row for row in rows if split and split_called(row.get("split", "")) == split]


def open_foreign(data: str, download_folder: str = DOWNLOAD_FOLDER) -> Images:
    """The test images of any source, or all of them if it has no test split, without labels."""
    data = locate(data)
    if data in TORCHVISION_SOURCES:
        images, _ = _download(data, "test", download_folder)
    elif data in NAMED_SOURCES:
        _, images = open_source(data).splits.popitem()
    elif is_table(table := Path(data)):
        rows = read_rows(table)
        images = listed_images(table, _of_split(rows, "test") or _of_split(rows, "val") or rows)
    else:
        path = Path(data)
        return read_unlabelled_folder(path) if path.is_dir() else read_unlabelled_arrays(path)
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
            preprocessing.crop(images.pixels(**preprocessing.decoding)),
            torch.tensor(images.labels),
            source.class_names,
            images.names.tolist(),
        )
        for split, images in source.splits.items()
    }
