"""From a recipe to decoded splits, and from images to a model's answers."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Images, Source
from bayes_avu.data.names import locate
from bayes_avu.data.splits import Splits, make_splits
from bayes_avu.inference.base import Classifier
from bayes_avu.models.backbones import find_backbone
from bayes_avu.prediction.predictive import predict
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import changed

LEARNING_RATE = {"scratch": 0.01, "pretrained": 0.00005}
# The low default rate protects pretrained features; the last layer must still be free to move.
PRETRAINED_HEAD_FACTOR = 400.0
IMAGES_PER_BATCH = 256

_IMAGENET_CROP = 0.875
_IMAGES_FOR_STATISTICS = 1000


def with_locations(recipe: Recipe) -> Recipe:
    """The recipe with absolute paths, so that the run can be used from any folder."""
    if recipe.data.path is None:
        raise ValueError("say where the images are, with --data or the recipe's data.path")
    located: dict[str, object] = {"data.path": locate(recipe.data.path)}
    located["evaluation.ood"] = [locate(source) for source in recipe.evaluation.ood]
    for key in ("model.pretrained", "evaluation.corrupted_data"):
        if (given := recipe.settings()[key]) and (path := Path(given).expanduser()).exists():
            located[key] = str(path.resolve())
    return changed(recipe, located)


def resolved(recipe: Recipe, source: Source) -> Recipe:
    """The recipe with the defaults that depend on the data and the model filled in."""
    train = source.splits["train"]
    size, channels = find_backbone(recipe.model.name).size, 3
    if not train.on_disk and not recipe.model.pretrained:
        side, channels = min(train.items.shape[1:3]), min(3, train.items.shape[3])
        size = max(8, side) if size == 32 and side <= 64 else size
    rate = LEARNING_RATE["pretrained" if recipe.model.pretrained else "scratch"]
    defaults = {"data.size": size, "data.channels": channels, "training.learning_rate": rate}
    protected = recipe.model.pretrained and recipe.training.learning_rate is None
    defaults["training.head_factor"] = PRETRAINED_HEAD_FACTOR if protected else 1.0
    given = recipe.settings()
    return changed(recipe, {key: given[key] or value for key, value in defaults.items()})


def _geometry(recipe: Recipe) -> Preprocessing:
    size, channels = recipe.data.size, recipe.data.channels
    assert size is not None
    assert channels is not None
    crop = _IMAGENET_CROP if size > 64 else 1.0
    return Preprocessing(size, (0.0,) * channels, (1.0,) * channels, crop)


def first_splits(recipe: Recipe, source: Source) -> tuple[Splits, Preprocessing]:
    """Read every image and split those that are readable."""
    unscaled, data = _geometry(recipe), recipe.data
    channels, side = unscaled.channels, unscaled.decoded_size
    splits = make_splits(
        {
            name: images.decoded(channels, side, data.skip_unreadable)
            for name, images in source.splits.items()
        },
        validation=data.validation,
        test=data.test,
        cut_from=data.cut_from,
        train_limit=data.train_limit,
        seed=data.split_seed,
    )
    if recipe.model.pretrained:
        backbone = find_backbone(recipe.model.name)
        mean, std = (
            values if channels == 3 else (sum(values) / 3,)
            for values in (backbone.mean, backbone.std)
        )
    else:
        pixels = unscaled(splits.train.sample(_IMAGES_FOR_STATISTICS).pixels(channels, side))
        mean = tuple(round(value, 4) for value in pixels.mean((0, 2, 3)).tolist())
        std = tuple(round(max(value, 0.01), 4) for value in pixels.std((0, 2, 3)).tolist())
    return splits, Preprocessing(unscaled.size, mean, std, unscaled.crop_fraction)


def recorded_split(source: Source, names: list[str], preprocessing: Preprocessing) -> Images:
    channels, side = preprocessing.channels, preprocessing.decoded_size
    return source.select(names).decoded(channels, side, check=False)


def pixels_of(images: Images, preprocessing: Preprocessing) -> Tensor:
    """uint8 `[image, channel, size, size]`: what the network sees, before standardising."""
    return preprocessing.crop(images.pixels(preprocessing.channels, preprocessing.decoded_size))


def in_batches(images: Images) -> Iterator[Images]:
    for start in range(0, len(images), IMAGES_PER_BATCH):
        yield images[start : start + IMAGES_PER_BATCH]


def predict_pixels(model: Classifier, pixels: Tensor, recipe: Recipe) -> Prediction:
    """Uncalibrated logits for uint8 images, with the recipe's draws."""
    assert model.preprocessing is not None
    return predict(
        model,
        model.preprocessing(pixels),
        num_samples=recipe.prediction.draws,
        **recipe.prediction.options(),
    )


def predict_images(
    model: Classifier,
    sets: list[Images],
    recipe: Recipe,
    on_batch: Callable[[int], object] = lambda _: None,
) -> Prediction:
    """One prediction for several labelled sets in turn."""
    assert model.preprocessing is not None
    parts = []
    for batch in (batch for images in sets for batch in in_batches(images)):
        parts.append(predict_pixels(model, pixels_of(batch, model.preprocessing), recipe))
        on_batch(len(batch))
    labels = torch.cat([torch.tensor(images.labels) for images in sets])
    return Prediction(torch.cat([part.logits for part in parts], 1), labels, origin=parts[0].origin)
