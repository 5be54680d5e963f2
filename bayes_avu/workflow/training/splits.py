"""A new run's splits, and the preprocessing that suits them."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.copies import copy_groups
from bayes_avu.data.images import Images, Source
from bayes_avu.data.splits import Splits, make_splits
from bayes_avu.errors import DataWarning
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.pipeline.features import readable_thumbnails
from bayes_avu.workflow.training.network import preprocessing_of

_IMAGES_FOR_STATISTICS = 1000


def _warn_of_copies(splits: Splits, picture: dict[str, int]) -> None:
    """Only splits that were given can part copies."""
    learned = {picture[name] for name in splits.train.names}
    if copies := [
        name for images in splits[1:] for name in images.names if picture[name] in learned
    ]:
        warnings.warn(
            f"{len(copies)} validation or test images are duplicates or near copies of training "
            f"images, such as {copies[0]}. They count in no bound and no score",
            DataWarning,
            stacklevel=3,
        )


def _standardised_for(images: Images, preprocessing: Preprocessing) -> Preprocessing:
    channels = preprocessing.channels
    unscaled = replace(preprocessing, mean=(0.0,) * channels, std=(1.0,) * channels)
    pixels = unscaled(images.sample(_IMAGES_FOR_STATISTICS).pixels(**unscaled.decoding))
    mean = tuple(round(value, 4) for value in pixels.mean((0, 2, 3)).tolist())
    std = tuple(round(max(value, 0.01), 4) for value in pixels.std((0, 2, 3)).tolist())
    return replace(preprocessing, mean=mean, std=std)


def first_splits(recipe: ResolvedRecipe, source: Source) -> tuple[Splits, Preprocessing]:
    """Read every image and split those that are readable, with near copies kept together.

    A frozen backbone sees each image once, so its pixels are not kept in memory.
    """
    preprocessing = preprocessing_of(recipe, source.class_names)
    data, given, thumbnails = recipe.data, {}, []
    for name, images in source.splits.items():
        if not recipe.model.frozen:
            decoding = preprocessing.decoding
            images = images.decoded(skip_unreadable=data.skip_unreadable, check=False, **decoding)
        given[name], small = readable_thumbnails(images, preprocessing, data.skip_unreadable)
        thumbnails.append(small)
    names, labels = (
        np.concatenate([getattr(i, c) for i in given.values()]) for c in ("names", "labels")
    )
    copies = copy_groups(torch.cat(thumbnails), labels=labels)
    splits = make_splits(
        given,
        validation=data.validation,
        test=data.test,
        cut_from=data.cut_from,
        train_limit=data.train_limit,
        seed=data.split_seed,
        cross_fitted=recipe.model.frozen,
        copies=copies,
    )
    _warn_of_copies(splits, dict(zip(names, copies, strict=True)))
    if recipe.model.has_weights:
        return splits, preprocessing
    return splits, _standardised_for(splits.train, preprocessing)
