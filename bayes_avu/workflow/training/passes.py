"""Passes of a model over sets of images."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Images, Source
from bayes_avu.data.perturbation import perturb
from bayes_avu.posthoc.novelty import Tap
from bayes_avu.prediction.classifier import IMAGES_PER_BATCH, Classifier
from bayes_avu.prediction.features import Survey, survey
from bayes_avu.prediction.predictive import predict
from bayes_avu.workflow.config.recipe import Recipe

OnBatch = Callable[[int], object]
# Small enough for a progress bar to move under a large backbone.
_SURVEYED_AT_ONCE = 64


def recorded_split(source: Source, names: list[str], preprocessing: Preprocessing) -> Images:
    return source.select(names).decoded(check=False, **preprocessing.decoding)


def pixels_of(images: Images, preprocessing: Preprocessing) -> Tensor:
    """uint8 `[image, channel, size, size]`: what the network sees, before standardising."""
    return preprocessing.crop(images.pixels(**preprocessing.decoding))


def in_batches(images: Images, size: int = IMAGES_PER_BATCH) -> Iterator[Images]:
    for start in range(0, len(images), size):
        yield images[start : start + size]


def predict_pixels(model: Classifier, pixels: Tensor, recipe: Recipe, **options: Any) -> Prediction:
    """Uncalibrated logits for uint8 images, with the recipe's draws."""
    assert model.preprocessing is not None
    settings = {"num_samples": recipe.prediction.draws, **recipe.prediction.options(), **options}
    return predict(model, model.preprocessing(pixels), **settings)


def _labelled_pixels(
    images: Images, preprocessing: Preprocessing, size: int, on_batch: OnBatch, copy: int | None
) -> Iterator[tuple[Tensor, Tensor]]:
    for index, batch in enumerate(in_batches(images, size)):
        pixels = pixels_of(batch, preprocessing)
        if copy is not None:
            pixels = perturb(pixels, seed=copy * len(images) + index)
        yield pixels, torch.tensor(batch.labels)
        on_batch(len(batch))


def predict_images(
    model: Classifier,
    sets: list[Images],
    recipe: Recipe,
    on_batch: OnBatch = lambda _: None,
    perturbed: bool = False,
    **options: Any,
) -> Prediction:
    """One prediction for several labelled sets in turn. Each set is `perturbed` in its own way."""
    assert model.preprocessing is not None
    parts = [
        predict_pixels(model, pixels, recipe, **options).with_labels(labels)
        for place, images in enumerate(sets)
        for pixels, labels in _labelled_pixels(
            images, model.preprocessing, IMAGES_PER_BATCH, on_batch, place if perturbed else None
        )
    ]
    return Prediction.concatenate(parts)


def survey_images(
    net: nn.Module,
    images: Images,
    preprocessing: Preprocessing,
    on_batch: OnBatch,
    *,
    taps: tuple[Tap, ...] | None = None,
    num_classes: int = 0,
    perturbed: bool = False,
) -> Survey:
    """One pass of a private network from `bayes_avu.models`."""
    copy = 0 if perturbed else None
    pixels = _labelled_pixels(images, preprocessing, _SURVEYED_AT_ONCE, on_batch, copy)
    batches = ((preprocessing(own), labels) for own, labels in pixels)
    return survey(net, head_name(net), batches, taps, num_classes)


def head_name(net: nn.Module) -> str:
    return vars(net)["architecture"].head
