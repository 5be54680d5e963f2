"""New runs from finished ones, without training."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bayes_avu._support.ranks import rank
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.core.prediction import Prediction
from bayes_avu.inference.base import Classifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.storage import load
from bayes_avu.workflow.config.methods import METHODS, sharing_training_with
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.training import lifecycle

_AFTER_TRAINING = ("method", "prediction.", "calibration.")


def _check_reusable(recipe: Recipe, records: Sequence[RunRecord]) -> None:
    trained_as = {METHODS[record.recipe.method].trained_as for record in records}
    if len(records) > 1:
        if recipe.method != "ensemble" or trained_as != {"vanilla"}:
            raise ValueError(
                "several --from runs make an ensemble of vanilla runs, and nothing else"
            )
        if len({record.recipe.seed for record in records}) < len(records):
            raise ValueError("the members of an ensemble need different seeds")
    elif trained_as != {METHODS[recipe.method].trained_as}:
        raise ValueError(
            f"{recipe.method} cannot reuse a {records[0].recipe.method} run, which serves "
            f"{', '.join(sharing_training_with(records[0].recipe.method))}"
        )
    ignored = (
        lifecycle.HARMLESS_KEYS
        + _AFTER_TRAINING
        + ("seed", "model.ensemble_size") * (len(records) > 1)
    )
    for record in records:
        if differences := lifecycle.recipe_differences(record.recipe, recipe, ignored):
            raise ValueError(f"--from reuses finished training, but {differences}")
        if record.data_fingerprint != records[0].data_fingerprint:
            raise ValueError("the --from runs were trained on different images")


def _members(models: Iterable[Classifier]) -> Ensemble:
    return Ensemble(net for model in models if isinstance(model, Ensemble) for net in model.members)


def reuse(
    runs: Sequence[str | Path], overrides: dict, out: str | Path, device: torch.device
) -> RunRecord:
    """A new run from finished ones, without training: another calibration, or their ensemble."""
    folder, parents = RunFolder(out), [RunFolder(Path(run).resolve()) for run in runs]
    records = [parent.read_finished_record() for parent in parents]
    joined = {"method": "ensemble", "model.ensemble_size": len(runs)} if len(runs) > 1 else {}
    recipe = changed(records[0].recipe, joined | overrides)
    _check_reusable(recipe, records)
    reused = [str(parent.path) for parent in parents]
    with folder.locked():
        record = lifecycle.existing_record(folder, recipe, reused)
        if record is not None and record.fitted:
            return record
        record = replace(records[0], recipe=recipe, reused=reused, fitted={})
        record.history = [
            row | {"member": row["member"] + member}
            for member, parent in enumerate(records)
            for row in parent.history
        ]
        names = parents[0].read_splits()
        lifecycle.record_start(folder, record, names)
        if rank() == 0:
            models = [load(parent.model_file) for parent in parents]
            model = models[0] if len(models) == 1 else _members(models)
            model.class_names, model.preprocessing = record.class_names, record.preprocessing
            model.sampling = recipe.prediction.sampling()
            if recipe.prediction == records[0].recipe.prediction:
                stored = [parent.read_validation() for parent in parents]
                logits = Prediction(torch.cat([part.logits for part in stored]), stored[0].labels)
            else:
                _, source = lifecycle.open_data(recipe)
                sets = [source.select(names[split]) for split in ("calibration", "deferral")]
                logits = lifecycle.validation_logits(model.to(device), sets, recipe)
            lifecycle.finish(folder, record, model, logits)
        wait_for_all_ranks()
    return folder.read_record()
