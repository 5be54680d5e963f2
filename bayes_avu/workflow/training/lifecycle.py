"""Starting a run without overwriting another, and finishing it."""

import warnings
from dataclasses import replace

from bayes_avu._support.progress import progress_bar
from bayes_avu._support.ranks import rank
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.images import Images, Source
from bayes_avu.data.sources import open_source
from bayes_avu.errors import CalibrationWarning
from bayes_avu.inference.base import Classifier
from bayes_avu.storage import save
from bayes_avu.workflow.config.methods import METHODS, sharing_training_with
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.training import preparation
from bayes_avu.workflow.training.calibrating import fit_method

# Keys that begin so change neither the weights nor the calibration.
HARMLESS_KEYS = ("evaluation.", "prediction.max_memory_mb", "data.download_folder", "data.path")


def recipe_differences(old: Recipe, new: Recipe, ignored: tuple[str, ...]) -> str:
    before, after = old.settings(), new.settings()
    return "; ".join(
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in after.items()
        if value != before[key] and not key.startswith(ignored)
    )


def open_data(recipe: Recipe) -> tuple[Recipe, Source]:
    recipe = preparation.with_locations(recipe)
    assert recipe.data.path is not None
    source = open_source(recipe.data.path, recipe.data.download_folder)
    return preparation.resolved(recipe, source), source


def _check_free(folder: RunFolder) -> None:
    # The splits are written first, so they alone are what a killed start leaves.
    entries = folder.path.iterdir() if folder.path.exists() else []
    if any(not e.name.startswith(".") and e != folder.splits_file for e in entries):
        raise ValueError(f"{folder.path} holds other files; choose a new or empty folder for --out")


def existing_record(folder: RunFolder, recipe: Recipe, reused: list[str]) -> RunRecord | None:
    if not folder.record_file.exists():
        _check_free(folder)
        return None
    record = folder.read_record()
    differences = recipe_differences(record.recipe, recipe, HARMLESS_KEYS)
    if differences or record.reused != reused:
        raise ValueError(
            f"{folder.path} holds a run with another recipe: {differences or '--from differs'}. "
            "Choose another --out, or delete that folder"
        )
    return replace(record, recipe=recipe)


def record_start(
    folder: RunFolder, record: RunRecord, split_names: dict[str, list[str]] | None
) -> None:
    wait_for_all_ranks()
    if rank() == 0:
        if split_names is not None:
            folder.write_splits(split_names)
        folder.write_record(record)
    wait_for_all_ranks()


def validation_logits(model: Classifier, sets: list[Images], recipe: Recipe) -> Prediction:
    with progress_bar(f"Calibrating {recipe.method}", sum(map(len, sets)), "image") as bar:
        return preparation.predict_images(model, sets, recipe, bar.update)


def finish(folder: RunFolder, record: RunRecord, model: Classifier, logits: Prediction) -> None:
    """The record is written last: it is what marks a run as finished."""
    recipe, half = record.recipe, record.split_sizes["calibration"]
    record.fitted = {
        name: fit_method(logits[:half], logits[half:], METHODS[name].posthoc, recipe.calibration)
        for name in sharing_training_with(recipe.method)
    }
    own = record.fitted[recipe.method]
    folder.write_validation(logits)
    folder.write_history(record.history)
    save(folder.model_file, model, calibration=own.calibration, deferral=own.deferral)
    folder.write_record(record)
    folder.checkpoint_file.unlink(missing_ok=True)
    for note in own.notes:
        warnings.warn(f"{recipe.method}: {note}", CalibrationWarning, stacklevel=3)
