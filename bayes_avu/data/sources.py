"""From what a user types after `--data` or `--ood` to images."""

import os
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
from bayes_avu.data.folders import read_folder, read_labelled_folder, read_unlabelled_folder
from bayes_avu.data.images import Images, Source
from bayes_avu.data.names import DOWNLOAD_FOLDER, NAMED_SOURCES, TORCHVISION_SOURCES, locate
from bayes_avu.data.tables import listed_images, read_rows, read_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls")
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


def open_source(data: str, download_folder: str = DOWNLOAD_FOLDER) -> Source:
    """Labelled images from a folder, a table, an `.npz` file or a data set's name."""
    data = locate(data)
    if data in TORCHVISION_SOURCES:
        train, class_names = _download(data, "train", download_folder)
        test, _ = _download(data, "test", download_folder)
        return Source({"train": train, "test": test}, class_names)
    if data == "digits":
        return _digits()
    path = SAMPLE_FILE if data == "fashion-mnist-sample" else Path(data)
    if is_table(path):
        return read_table(path)
    return read_folder(path) if path.is_dir() else read_arrays(path)


def open_foreign(data: str, download_folder: str = DOWNLOAD_FOLDER) -> Images:
    """The test images of any source, or all of them if it has no test split, without labels."""
    data = locate(data)
    if data in TORCHVISION_SOURCES:
        images, _ = _download(data, "test", download_folder)
    elif data in NAMED_SOURCES or is_table(Path(data)):
        _, images = open_source(data).splits.popitem()
    else:
        path = Path(data)
        return read_unlabelled_folder(path) if path.is_dir() else read_unlabelled_arrays(path)
    return Images(images.items, images.names)


def open_labelled(
    data: str, class_names: list[str], split: str | None, download_folder: str = DOWNLOAD_FOLDER
) -> Images:
    """Images for a trained model, numbered by its classes: `split`, or all if it has none."""
    path = Path(data := locate(data))
    if path.is_dir():
        return read_labelled_folder(path, class_names, split)
    if is_table(path):
        rows = read_rows(path)
        rows = [row for row in rows if row.get("split", "").lower() == split] or rows
        return listed_images(path, rows, path.parent, class_names)
    source = open_source(data, download_folder)
    images = source.splits.get(split or "") or Images.concatenate(list(source.splits.values()))
    return images.renumbered(source.class_names, class_names)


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
