"""Seeded, stratified splits."""

from typing import NamedTuple

import numpy as np

from bayes_avu._support.seeding import derive_seed
from bayes_avu.data.images import Images


class Splits(NamedTuple):
    """The validation data is halved: a deferral rule's guarantee needs data that fitted nothing."""

    train: Images
    calibration: Images
    deferral: Images
    test: Images


def cut(images: Images, count: int, seed: int, purpose: str) -> tuple[Images, Images]:
    """`count` images with each class in proportion, and the rest, which keeps every class."""
    assert images.labels is not None
    random = np.random.default_rng(derive_seed(seed, purpose))
    # Each class is spread evenly, in random order, over [0, 1); the cut takes the lowest.
    position = np.empty(len(images))
    for label in np.unique(images.labels):
        members = random.permutation(np.flatnonzero(images.labels == label))
        position[members] = (np.arange(len(members)) + random.random()) / len(members)
        position[members[-1]] += 1
    order = position.argsort()
    return images[np.sort(order[:count])], images[np.sort(order[count:])]


def make_splits(
    given: dict[str, Images],
    *,
    validation: float,
    test: float,
    cut_from: str = "train",
    train_limit: int | None = None,
    seed: int = 0,
) -> Splits:
    """Cut whichever of `val` and `test` is missing, as those shares of the split `cut_from`."""
    parts = dict(given)
    missing = {n: share for n, share in (("test", test), ("val", validation)) if n not in parts}
    if cut_from not in parts:
        raise ValueError(f"data.cut_from is {cut_from!r}, but the data has no such split")
    total = len(parts[cut_from])
    for name, share in missing.items():
        count = max(2, round(share * total))
        if count > len(parts[cut_from]) - 2:
            raise ValueError(
                f"the {total} images of the {cut_from} split are too few to give {count} to {name}"
            )
        parts[name], parts[cut_from] = cut(parts[cut_from], count, seed, name)
    if train_limit is not None and train_limit < len(parts["train"]):
        parts["train"], _ = cut(parts["train"], train_limit, seed, "limit")
    if len(parts["val"]) < 2 or len(parts["train"]) < 2:
        raise ValueError("the training and validation data need at least 2 images each")
    calibration, deferral = cut(parts["val"], len(parts["val"]) // 2, seed, "calibration")
    return Splits(parts["train"], calibration, deferral, parts["test"])
