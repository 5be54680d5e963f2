"""From a source to decoded splits, and the preprocessing that suits them."""

import warnings
from collections import Counter
from dataclasses import replace

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Source
from bayes_avu.data.splits import Splits, make_splits
from bayes_avu.errors import DataWarning
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.training.network import preprocessing_of

_IMAGES_FOR_STATISTICS = 1000


def _warn_of_copies(splits: Splits) -> None:
    checksums = [images.checksums() for images in splits]
    homes = Counter(checksum for own in checksums for checksum in set(own))
    copies = [
        name
        for images, own in zip(splits[1:], checksums[1:], strict=True)
        for name, checksum in zip(images.names, own, strict=True)
        if homes[checksum] > 1
    ]
    if copies:
        warnings.warn(
            f"{len(copies)} validation or test images have a duplicate in another split, such as "
            f"{copies[0]}. That flatters the scores and voids the risk guarantee",
            DataWarning,
            stacklevel=3,
        )


def first_splits(recipe: ResolvedRecipe, source: Source) -> tuple[Splits, Preprocessing]:
    """Read every image and split those that are readable."""
    data = recipe.data
    preprocessing = preprocessing_of(recipe)
    splits = make_splits(
        {
            name: images.decoded(skip_unreadable=data.skip_unreadable, **preprocessing.decoding)
            for name, images in source.splits.items()
        },
        validation=data.validation,
        test=data.test,
        cut_from=data.cut_from,
        train_limit=data.train_limit,
        seed=data.split_seed,
        cross_fitted=recipe.model.frozen,
    )
    _warn_of_copies(splits)
    if recipe.model.has_weights:
        return splits, preprocessing
    unscaled = replace(preprocessing, mean=(0.0,) * data.channels, std=(1.0,) * data.channels)
    pixels = unscaled(splits.train.sample(_IMAGES_FOR_STATISTICS).pixels(**unscaled.decoding))
    mean = tuple(round(value, 4) for value in pixels.mean((0, 2, 3)).tolist())
    std = tuple(round(max(value, 0.01), 4) for value in pixels.std((0, 2, 3)).tolist())
    return splits, replace(preprocessing, mean=mean, std=std)
