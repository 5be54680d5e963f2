"""Seeded, stratified splits and folds. Images of one group stay together."""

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


def _deal(labels: np.ndarray, groups: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """`[image]` part numbers. Each group, largest first, goes where its classes lack most."""
    _, members = np.unique(groups, return_inverse=True)
    counts = np.zeros((members.max() + 1, labels.max() + 1))
    np.add.at(counts, (members, labels), 1)
    order = np.random.default_rng(seed).permutation(len(counts))
    order = order[np.argsort(-counts[order].sum(1), kind="stable")]
    wanted = shares[:, None] * counts.sum(0).clip(1)
    held, parts = np.zeros_like(wanted), np.empty(len(counts), int)
    for turn, group in enumerate(order):
        fullness = ((held + counts[group] / 2) / wanted) @ counts[group]
        fullness += 1e-6 * held.sum(1) / shares
        if (empty := held.sum(1) == 0).sum() >= len(order) - turn:
            fullness[~empty] = np.inf
        parts[group] = fullness.argmin()
        held[parts[group]] += counts[group]
    return parts[members]


def fold_numbers(images: Images, folds: int, seed: int) -> np.ndarray:
    """`[image]`. Without groups, copies of one image count as a group."""
    assert images.labels is not None
    groups = np.array(images.checksums()) if images.groups is None else images.groups
    if (count := len(set(groups))) < 2:
        raise ValueError("cross-fitting needs at least 2 groups of images; these are all of one")
    shares = np.full(min(folds, count), 1 / min(folds, count))
    return _deal(images.labels, groups, shares, derive_seed(seed, "folds"))


def cut(images: Images, count: int, seed: int, purpose: str) -> tuple[Images, Images]:
    """`count` images with each class in proportion, and the rest, which keeps every class."""
    assert images.labels is not None
    if images.groups is not None:
        if len(set(images.groups)) < 2:
            raise ValueError(f"there are too few groups to set one aside for {purpose}; add more")
        shares = np.array([len(images) - count, count]) / len(images)
        taken = _deal(images.labels, images.groups, shares, derive_seed(seed, purpose)) == 1
        return images[taken], images[~taken]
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
    cross_fitted: bool = False,
) -> Splits:
    """Cut whichever of `val` and `test` is missing, as those shares of the split `cut_from`.

    Args:
        cross_fitted: Keep no validation images apart. Those that are given join the training ones.
    """
    parts = dict(given)
    missing = {n: share for n, share in (("test", test), ("val", validation)) if n not in parts}
    if cross_fitted:
        missing.pop("val", None)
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
    if cross_fitted and "val" in parts:
        parts["train"] = Images.concatenate([parts["train"], parts["val"]])
    if train_limit is not None and train_limit < len(parts["train"]):
        parts["train"], _ = cut(parts["train"], train_limit, seed, "limit")
    if cross_fitted:
        return Splits(parts["train"], parts["train"][:0], parts["train"][:0], parts["test"])
    if len(parts["val"]) < 2 or len(parts["train"]) < 2:
        raise ValueError("the training and validation data need at least 2 images each")
    calibration, deferral = cut(parts["val"], len(parts["val"]) // 2, seed, "calibration")
    return Splits(parts["train"], calibration, deferral, parts["test"])
