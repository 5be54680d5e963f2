"""The clean, shifted and foreign sets on which a run is evaluated."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from bayes_avu._support.runtime import in_workers
from bayes_avu.data.corruptions import corrupt
from bayes_avu.data.images import Images, Source
from bayes_avu.data.published import PublishedCorruptions
from bayes_avu.data.sources import open_foreign, open_labelled
from bayes_avu.errors import DataWarning
from bayes_avu.posthoc.policy import IMAGES_PER_BATCH
from bayes_avu.workflow.config.recipe import EvaluationSettings, ResolvedRecipe
from bayes_avu.workflow.pipeline.features import pixels_of, readable_thumbnails
from bayes_avu.workflow.store.cases import Learned
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.store.run_images import RunImages

Kind = Literal["clean", "shift", "ood"]


@dataclass(frozen=True)
class EvaluationSet:
    """One set. Its images are made or read only when `batches` is called.

    Attributes:
        level: 1 to 5 for a corruption, and otherwise 0.
        fingerprint: Of the images that it is made from.
        images: Gives those images.
        read: From some of them to uint8 `[image, channel, size, size]`.
        generated: Whether the corruption `name` is still to be applied.
    """

    kind: Kind
    name: str
    level: int
    size: int
    fingerprint: int
    images: Callable[[], Images]
    read: Callable[[Images], Tensor]
    generated: bool = False

    def batches(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor | None]]:
        corruption = (self.name, self.level) if self.generated else None
        make = partial(_batch, self.images(), self.read, corruption)
        return in_workers(make, list(enumerate(range(0, self.size, IMAGES_PER_BATCH))), device)


def _batch(
    images: Images, read: Callable, corruption: tuple[str, int] | None, index: int, start: int
) -> tuple[Tensor, Tensor | None]:
    batch = images[start : start + IMAGES_PER_BATCH]
    pixels = read(batch) if corruption is None else corrupt(read(batch), *corruption, seed=index)
    return pixels, None if batch.labels is None else torch.tensor(batch.labels)


def _corruptions(settings: EvaluationSettings) -> list[tuple[str, int]]:
    levels = sorted(set(settings.levels))
    return [(name, level) for name in dict.fromkeys(settings.corruptions) for level in levels]


def _published_sets(
    root: Path, settings: EvaluationSettings, images: RunImages, limit: int
) -> Iterator[EvaluationSet]:
    splits, shape = images.membership.names, images.record.preprocessing
    # The published sets are made from the held-out split, and so may be the validation data.
    held_out = splits["test"][0].partition("/")[0]
    fitted_on = [n for n in splits["calibration"] + splits["deferral"] if n.startswith(held_out)]
    published = PublishedCorruptions(root, images.record.class_names, fitted_on)
    read: Callable = partial(pixels_of, preprocessing=shape)
    if published.cropped:
        read = partial(Images.pixels, **replace(shape, crop_fraction=1.0).decoding)

    def sample(name: str, level: int) -> Images:
        return published.read(name, level).sample(limit)

    for name, level in _corruptions(settings):
        if name in published.names:
            own, again = sample(name, level), partial(sample, name, level)
            yield EvaluationSet("shift", name, level, len(own), own.fingerprint(), again, read)


def _short_names(sources: list[str]) -> dict[str, str]:
    names = {source: Path(source).name for source in sources}
    taken = list(names.values())
    return {source: name if taken.count(name) == 1 else source for source, name in names.items()}


def _unlearned(
    images: Images, source: Source, learned: Learned, record: RunRecord, name: str
) -> Images:
    """Those that the model has not learned from, nor from a near copy. `source` has their files."""
    checksums = source.select(images.names.tolist()).checksums()
    known = learned.knows(checksums, readable_thumbnails(images, record.preprocessing)[1]).numpy()
    if known.all():
        raise ValueError(
            f"the model has already learned from every image of {name}; score it on others"
        )
    if known.any():
        warnings.warn(
            f"the model has already learned from {known.sum():,} images of {name}, or from near "
            f"copies, such as {images.names[known][0]}. They are left out",
            DataWarning,
            stacklevel=2,
        )
    return images[~known] if known.any() else images


def evaluation_sets(
    folder: RunFolder, record: RunRecord, recipe: ResolvedRecipe
) -> tuple[Images, list[EvaluationSet]]:
    """The clean test images, and all the sets."""
    settings, data, own = recipe.evaluation, recipe.data, RunImages(folder, record, recipe.data)
    read = partial(pixels_of, preprocessing=record.preprocessing)

    def plain(kind: Kind, name: str, images: Images) -> EvaluationSet:
        return EvaluationSet(kind, name, 0, len(images), images.fingerprint(), lambda: images, read)

    def decoded(images: Images) -> Images:
        decoding = record.preprocessing.decoding
        return images.sample(settings.limit).decoded(
            skip_unreadable=data.skip_unreadable, **decoding
        )

    if not record.split_sizes["test"]:
        raise ValueError(
            f"{folder.path} keeps no test images; check its answers with monitor --reviewed"
        )
    learned = folder.read_learned(record)
    test = _unlearned(
        own.split("test", settings.limit), own.source, learned, record, "the test split"
    )
    sets = [plain("clean", "test", test)]
    for source, name in _short_names(settings.shifted).items():
        labelled = open_labelled(source, record.class_names, "test", data.download_folder)
        unlearned = _unlearned(decoded(labelled), Source({name: labelled}), learned, record, source)
        sets.append(plain("shift", name, unlearned))
    for source, name in _short_names(settings.ood).items():
        sets.append(plain("ood", name, decoded(open_foreign(source, data.download_folder))))

    limit = min(settings.shift_limit, settings.limit or settings.shift_limit)
    if settings.corrupted_data is not None:
        return test, [*sets, *_published_sets(Path(settings.corrupted_data), settings, own, limit)]
    originals = plain("shift", "", test.sample(limit))
    return test, sets + [
        replace(originals, name=name, level=level, generated=True)
        for name, level in _corruptions(settings)
    ]
