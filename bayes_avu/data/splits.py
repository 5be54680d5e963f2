"""Seeded, stratified splits and folds. A group stays together, as do copies of one picture."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bayes_avu._support.seeding import derive_seed
from bayes_avu.data.images import Images

# A temperature is one number, while a risk bound tightens with every image.
_ENOUGH_TO_CALIBRATE = 250


class Splits(NamedTuple):
    """The validation data is divided: a deferral rule's bound needs data that fitted nothing."""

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
    held = np.zeros_like(wanted)
    parts = np.empty(len(counts), int)
    for turn, group in enumerate(order):
        fullness = ((held + counts[group] / 2) / wanted) @ counts[group]
        fullness += 1e-6 * held.sum(1) / shares
        empty = held.sum(1) == 0
        if empty.sum() >= len(order) - turn:
            fullness[~empty] = np.inf
        parts[group] = fullness.argmin()
        held[parts[group]] += counts[group]
    return parts[members]


def joined_groups(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """`[image]` numbers, shared by all images that either `[image]` grouping links."""
    first, second = (np.unique(numbers, return_inverse=True)[1] for numbers in (groups, copies))
    links = coo_array((np.ones(len(first)), (first, len(first) + second)), (2 * len(first),) * 2)
    return np.unique(connected_components(links, directed=False)[1][first], return_inverse=True)[1]


def fold_numbers(images: Images, folds: int, seed: int) -> np.ndarray:
    """`[image]`. Without groups, equal images count as a group."""
    assert images.labels is not None
    groups = np.array(images.checksums()) if images.groups is None else images.groups
    count = len(set(groups))
    if count < 2:
        raise ValueError(
            "cross-fitting needs at least 2 groups of images, and these are all of one group or "
            "copies of one picture; add others"
        )
    shares = np.full(min(folds, count), 1 / min(folds, count))
    return _deal(images.labels, groups, shares, derive_seed(seed, "folds"))


def _sample(labels: np.ndarray, copies: np.ndarray, count: int, seed: int) -> np.ndarray:
    """`[image]` bool: about `count` images, as whole sets of copies."""
    _, firsts, members, sizes = np.unique(copies, True, True, True)
    random = np.random.default_rng(seed)
    # Each class is spread evenly, in random order, over [0, 1); the cut takes the lowest.
    position = (sizes > count).astype(float)
    for label in np.unique(labels[firsts]):
        pictures = random.permutation(members[np.sort(firsts[labels[firsts] == label])])
        position[pictures] += (np.arange(len(pictures)) + random.random()) / len(pictures)
        position[pictures[-1]] += 1
    order = position.argsort()
    taken = np.abs(sizes[order].cumsum() - count).argmin() + 1
    return np.isin(members, order[: min(max(taken, min(count, 2)), len(order) - 1)])


def cut(
    images: Images, count: int, seed: int, purpose: str, copies: np.ndarray | None = None
) -> tuple[Images, Images]:
    """`count` images with each class in proportion, and the rest, which keeps every class.

    Groups and `[image]` `copies` stay whole, so with those the count is only approached.
    """
    assert images.labels is not None
    groups = np.arange(len(images)) if copies is None else copies
    if images.groups is not None:
        groups = joined_groups(images.groups, groups)
    if len(np.unique(groups)) < 2:
        raise ValueError(
            f"there are too few groups to set one aside for {purpose}, where copies of one picture "
            "are one group; add more"
        )
    if images.groups is None:
        taken = _sample(images.labels, groups, count, derive_seed(seed, purpose))
    else:
        shares = np.array([len(images) - count, count]) / len(images)
        taken = _deal(images.labels, groups, shares, derive_seed(seed, purpose)) == 1
    return images[taken], images[~taken]


def make_splits(
    splits: dict[str, Images],
    *,
    validation: float,
    test: float,
    cut_from: str = "train",
    train_limit: int | None = None,
    seed: int,
    cross_fitted: bool = False,
    copies: np.ndarray | None = None,
) -> Splits:
    """Cut whichever of `val` and `test` is missing, as those shares of the split `cut_from`.

    Args:
        cross_fitted: Keep no validation images apart. Those that are given join the training ones.
        copies: `[image]` from `copy_groups`, for the images of `splits`, one split after another.
            No cut parts them. Copies that were given in different splits stay there.
    """
    names = [name for images in splits.values() for name in images.names]
    picture = dict(zip(names, range(len(names)) if copies is None else copies, strict=True))

    def divide(images: Images, count: int, purpose: str) -> tuple[Images, Images]:
        numbers = None if copies is None else np.array([picture[name] for name in images.names])
        return cut(images, count, seed, purpose, numbers)

    parts = dict(splits)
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
        parts[name], parts[cut_from] = divide(parts[cut_from], count, name)
    if cross_fitted and "val" in parts:
        parts["train"] = Images.concatenate([parts["train"], parts["val"]])
    if train_limit is not None and train_limit < len(parts["train"]):
        parts["train"], _ = divide(parts["train"], train_limit, "limit")
    if cross_fitted:
        return Splits(parts["train"], parts["train"][:0], parts["train"][:0], parts["test"])
    if len(parts["val"]) < 2 or len(parts["train"]) < 2:
        raise ValueError("the training and validation data need at least 2 images each")
    total = len(parts["val"])
    count = min(total // 2, max(_ENOUGH_TO_CALIBRATE, total // 4))
    calibration, deferral = divide(parts["val"], count, "calibration")
    return Splits(parts["train"], calibration, deferral, parts["test"])
