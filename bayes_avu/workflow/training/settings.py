"""The settings that depend on the data and the model, filled in once."""

import warnings

from bayes_avu.core.choices import DEFAULT_MOPED_DELTA
from bayes_avu.data.images import Source
from bayes_avu.data.sources import open_source
from bayes_avu.errors import DataWarning
from bayes_avu.models.backbones import BACKBONES, usual_weights
from bayes_avu.workflow.config.paths import ready_to_train
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed, recipe_differences, stored_recipe
from bayes_avu.workflow.pipeline.finalize import class_indices
from bayes_avu.workflow.run import Run
from bayes_avu.workflow.training.network import backbone_of

LEARNING_RATE = {"scratch": 0.01, "pretrained": 0.00005}
# The low default rate protects pretrained features; the last layer must still be free to move.
PRETRAINED_HEAD_FACTOR = 400.0
# The scales' rate times the steps. Under Adam's one cycle they can then widen about e^1.5 times,
# however long the run: enough for the draws to differ, and too little to drown the features.
_SCALE_TRAVEL, _FASTEST_SCALE_RATE = 3.0, 0.03
_MOST_LOGITS = 2**25


def _pretrained_scale_rate(recipe: Recipe, images: int) -> float | None:
    if (
        recipe.prediction.batchnorm == "shared"
        or recipe.posterior.moped_delta > DEFAULT_MOPED_DELTA
    ):
        return None  # Such draws are noisy enough.
    training, used = recipe.training, min(images, recipe.data.train_limit or images)
    steps = max(1, training.epochs) * max(1, used // training.batch_size)
    return float(f"{min(_FASTEST_SCALE_RATE, _SCALE_TRAVEL / steps):.2g}")


def _fitting_draws(recipe: Recipe, source: Source) -> int:
    """Cross-fitting holds every draw's logits for every training image at once."""
    images, asked = sum(map(len, source.splits.values())), recipe.prediction.draws
    each = min(images, recipe.data.train_limit or images) * len(source.class_names)
    if (draws := min(asked, max(4, _MOST_LOGITS // max(each, 1) // 4 * 4))) < asked:
        warnings.warn(
            f"with {len(source.class_names):,} classes and {images:,} images, the logits of "
            f"{asked} draws would fill the memory, so the run makes {draws}",
            DataWarning,
            stacklevel=2,
        )
    return draws


def resolved(recipe: Recipe, source: Source) -> ResolvedRecipe:
    model, train = recipe.model, source.splits["train"]
    if model.frozen and not model.pretrained and model.name in BACKBONES:
        recipe = changed(recipe, {"model.pretrained": usual_weights(model.name)})
    usual, pretrained = backbone_of(recipe).preprocessing, recipe.model.has_weights
    size, channels = usual.size, usual.channels
    if not train.on_disk and not pretrained:
        side, channels = min(train.items.shape[1:3]), min(3, train.items.shape[3])
        size = max(8, side) if size == 32 and side <= 64 else size
    whole_network = pretrained and not model.frozen
    protected = whole_network and recipe.training.learning_rate is None
    defaults: dict[str, float | None] = {
        "data.size": size,
        "data.channels": channels,
        "training.learning_rate": LEARNING_RATE["pretrained" if whole_network else "scratch"],
        "training.head_factor": PRETRAINED_HEAD_FACTOR if protected else 1.0,
    }
    if protected:
        defaults["training.scale_learning_rate"] = _pretrained_scale_rate(recipe, len(train))
    given = recipe.settings()
    filled = changed(recipe, {key: given[key] or value for key, value in defaults.items()})
    if model.frozen:
        filled = changed(filled, {"prediction.draws": _fitting_draws(recipe, source)})
    return stored_recipe(filled.model_dump())


def open_data(recipe: Recipe, begun: Run | None = None) -> tuple[ResolvedRecipe, Source]:
    """A run that has `begun` keeps its order of classes, and what was filled in for it then."""
    recipe = ready_to_train(recipe)
    known = begun.class_names if begun else ()
    source = open_source(str(recipe.data.path), recipe.data.download_folder, known=known)
    class_indices(recipe.calibration.per_class, source.class_names)
    if begun and not recipe_differences(begun.recipe, recipe):
        return stored_recipe(recipe.model_dump()), source
    return resolved(recipe, source), source
