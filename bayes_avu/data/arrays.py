"""Images in `.npz` files, under MedMNIST's or Keras's key names."""

from pathlib import Path

import numpy as np

from bayes_avu._support.tensor_files import describe, read_npz
from bayes_avu.data.depth import is_flat, warn_if_flat
from bayes_avu.data.images import Images, Source

_SPLITS = ("train", "val", "test")
_KEY_PATTERNS = (("{}_images", "{}_labels"), ("x_{}", "y_{}"), ("X_{}", "y_{}"))
_UNSPLIT_KEYS = (("images", "labels"), ("x", "y"), ("X", "y"))
_CHECKED_FOR_FLATNESS = 100


def _keys(arrays: dict[str, np.ndarray], path: Path) -> dict[str, tuple[str, str]]:
    keys = {
        split: (images.format(split), labels.format(split))
        for split in _SPLITS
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
    full_scale = {"f": 1, "b": 1}.get(
        images.dtype.kind, 65535 if images.dtype == np.uint16 else 255
    )
    if images.dtype.kind not in "biuf" or not 0 <= images.min() <= images.max() <= full_scale:
        raise ValueError(
            f"{where} must be uint8, uint16, or floats from 0 to 1 with no NaN; its {images.dtype} "
            "values are not. Scale it first"
        )
    pixels = (images * np.float32(255 / full_scale)).round().astype(np.uint8)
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


def read_arrays(path: Path) -> Source:
    """An optional `class_names` array names the labels 0, 1, 2, …"""
    arrays = read_npz(path)
    keys = _keys(arrays, path)
    if "train" not in keys or any(labels not in arrays for _, labels in keys.values()):
        raise ValueError(f"{path} lacks training images or labels. It holds {describe(arrays)}")
    pixels, values = {}, {}
    for split, (images, labels) in keys.items():
        pixels[split] = _pixels(arrays[images], f"{images} in {path}")
        values[split] = _label_values(arrays[labels], len(pixels[split]), f"{labels} in {path}")

    named = arrays.get("class_names")
    classes = np.unique(values["train"]) if named is None else np.arange(len(named))
    if len(classes) < 2:
        raise ValueError(f"{path} needs at least two classes")
    for split, labels_of_split in values.items():
        if len(unknown := np.setdiff1d(labels_of_split, classes)):
            raise ValueError(f"{keys[split][1]} in {path} has unknown classes: {unknown.tolist()}")
    splits = {
        split: Images.from_pixels(split, pixels[split], np.searchsorted(classes, values[split]))
        for split in keys
    }
    return Source(splits, (classes if named is None else named).astype(str).tolist())


def read_unlabelled_arrays(path: Path) -> Images:
    """The test images, or else the last split that there is."""
    arrays = read_npz(path)
    split, (key, _) = _keys(arrays, path).popitem()
    return Images.from_pixels(split, _pixels(arrays[key], f"{key} in {path}"), None)
