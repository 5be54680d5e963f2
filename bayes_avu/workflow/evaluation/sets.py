"""The clean, shifted and foreign sets on which a run is evaluated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.corruptions import corrupt
from bayes_avu.data.images import Images
from bayes_avu.data.published import PublishedCorruptions
from bayes_avu.data.sources import open_foreign, open_source
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.training.preparation import in_batches, pixels_of

Kind = Literal["clean", "shift", "ood"]
Batches = Iterator[tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class EvaluationSet:
    """One set. Its images are made or read only when `batches` is called.

    Attributes:
        level: 1 to 5 for a corruption, and otherwise 0.
        fingerprint: Of the images that it is made from.
        batches: Gives uint8 `[image, channel, size, size]` and the labels.
    """

    kind: Kind
    name: str
    level: int
    size: int
    fingerprint: int
    batches: Callable[[], Batches]


def _batches(
    images: Images, read: Callable[[Images], Tensor], name: str | None = None, level: int = 0
) -> Batches:
    for index, batch in enumerate(in_batches(images)):
        pixels = read(batch) if name is None else corrupt(read(batch), name, level, seed=index)
        yield pixels, None if batch.labels is None else torch.tensor(batch.labels)


def _published_sets(
    recipe: Recipe, record: RunRecord, splits: dict[str, list[str]], limit: int
) -> Iterator[EvaluationSet]:
    settings, preprocessing = recipe.evaluation, record.preprocessing
    assert settings.corrupted_data is not None
    # The published sets are made from the held-out split, and so may be the validation data.
    held_out = splits["test"][0].partition("/")[0]
    fitted_on = [n for n in splits["calibration"] + splits["deferral"] if n.startswith(held_out)]
    published = PublishedCorruptions(Path(settings.corrupted_data), record.class_names, fitted_on)
    # They are cropped already.
    read = partial(Images.pixels, channels=preprocessing.channels, side=preprocessing.size)

    def batches(name: str, level: int) -> Batches:
        return _batches(published.read(name, level).sample(limit), read)

    for name in (name for name in dict.fromkeys(settings.corruptions) if name in published.names):
        for level in sorted(set(settings.levels)):
            images = published.read(name, level).sample(limit)
            size, fingerprint = len(images), images.fingerprint()
            yield EvaluationSet(
                "shift", name, level, size, fingerprint, partial(batches, name, level)
            )


def _decoded(images: Images, preprocessing: Preprocessing, recipe: Recipe) -> Images:
    channels, side = preprocessing.channels, preprocessing.decoded_size
    return images.decoded(channels, side, recipe.data.skip_unreadable)


def evaluation_sets(
    folder: RunFolder, record: RunRecord, recipe: Recipe
) -> tuple[Images, list[EvaluationSet]]:
    """The clean test images, and all the sets."""
    settings, preprocessing, splits = recipe.evaluation, record.preprocessing, folder.read_splits()
    assert recipe.data.path is not None
    source = open_source(recipe.data.path, recipe.data.download_folder)
    test = _decoded(source.select(splits["test"]).sample(settings.limit), preprocessing, recipe)
    read = partial(pixels_of, preprocessing=preprocessing)

    def plain(kind: Kind, name: str, images: Images) -> EvaluationSet:
        batches = partial(_batches, images, read)
        return EvaluationSet(kind, name, 0, len(images), images.fingerprint(), batches)

    sets = [plain("clean", "test", test)]
    foreign = list(dict.fromkeys(settings.ood))
    short_names = [Path(data).name for data in foreign]
    for data, name in zip(foreign, short_names, strict=True):
        images = open_foreign(data, recipe.data.download_folder).sample(settings.limit)
        name = name if short_names.count(name) == 1 else data
        sets.append(plain("ood", name, _decoded(images, preprocessing, recipe)))

    limit = min(settings.shift_limit, settings.limit or settings.shift_limit)
    if settings.corrupted_data is not None:
        return test, [*sets, *_published_sets(recipe, record, splits, limit)]
    originals = test.sample(limit)
    size, fingerprint = len(originals), originals.fingerprint()
    for name in dict.fromkeys(settings.corruptions):
        for level in sorted(set(settings.levels)):
            batches = partial(_batches, originals, read, name, level)
            sets.append(EvaluationSet("shift", name, level, size, fingerprint, batches))
    return test, sets
