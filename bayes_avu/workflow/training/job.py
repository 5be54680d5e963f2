"""A run from its recipe to its saved, calibrated model."""

from pathlib import Path

import torch

from bayes_avu._support.ranks import rank, world_size
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.data.splits import Splits
from bayes_avu.inference.base import Classifier
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.reference import reference_size
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.training import lifecycle, preparation
from bayes_avu.workflow.training.batching import TrainingBatches
from bayes_avu.workflow.training.objectives import new_model
from bayes_avu.workflow.training.trainer import CHECKPOINT_SECONDS, Trainer


def _start_model(record: RunRecord, batches: TrainingBatches) -> Classifier:
    model = new_model(record.recipe, len(record.class_names), len(batches.images))
    model.class_names, model.preprocessing = record.class_names, record.preprocessing
    model.sampling = record.recipe.prediction.sampling()
    if isinstance(model, BayesianClassifier):
        size = reference_size(record.preprocessing.channels * record.preprocessing.size**2)
        model.set_reference(batches.reference(size))
    return model


def train(
    recipe: Recipe,
    out: str | Path,
    device: torch.device,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    pause_after: int | None = None,
) -> RunRecord:
    """Train and calibrate in `out`, from where an earlier call with this recipe stopped.

    `pause_after` that many epochs leaves the run unfinished, with its checkpoint.
    """
    folder = RunFolder(out)
    recipe, source = lifecycle.open_data(recipe)
    with folder.locked():
        record, names = lifecycle.existing_record(folder, recipe, reused=[]), None
        if record is None:
            splits, preprocessing = preparation.first_splits(recipe, source)
            names = {name: images.names.tolist() for name, images in splits._asdict().items()}
            sizes = {name: len(members) for name, members in names.items()}
            record = RunRecord(
                recipe, source.class_names, preprocessing, source.fingerprint(), sizes
            )
        elif record.data_fingerprint != source.fingerprint():
            raise ValueError(
                f"the images in {recipe.data.path} are not those that the run in {folder.path} "
                "began with. Choose another --out, or delete that folder"
            )
        elif record.fitted:
            lifecycle.record_start(folder, record, None)
            return record
        else:
            splits = Splits(
                **{
                    name: preparation.recorded_split(source, members, record.preprocessing)
                    for name, members in folder.read_splits().items()
                }
            )
        batches = TrainingBatches(splits.train, recipe, record.preprocessing)
        # Before anything is written: a wrong `pretrained` must not leave a run to delete.
        model = _start_model(record, batches)
        record.trained_on = f"{world_size()} × {device.type}, {torch.get_num_threads()} threads"
        lifecycle.record_start(folder, record, names)
        record.history = Trainer(
            model,
            recipe,
            batches,
            splits.calibration,
            folder,
            device,
            checkpoint_seconds,
            pause_after,
        ).train()
        if rank() == 0 and pause_after is None:
            logits = lifecycle.validation_logits(
                model, [splits.calibration, splits.deferral], recipe
            )
            lifecycle.finish(folder, record, model, logits)
        wait_for_all_ranks()
    return folder.read_record()
