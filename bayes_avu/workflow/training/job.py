"""A run from its recipe to its saved, calibrated model."""

from dataclasses import asdict
from pathlib import Path

import torch

from bayes_avu._support.ranks import rank, world_size
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.data.images import Source
from bayes_avu.data.splits import Splits
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.prediction.batchnorm import reference_size
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.paths import meant_for
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe
from bayes_avu.workflow.store.identity import Membership, digest
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.store.run_images import RunImages
from bayes_avu.workflow.training import finishing, lifecycle
from bayes_avu.workflow.training.batching import TrainingBatches
from bayes_avu.workflow.training.cross_fitting import FEWEST_IMAGES
from bayes_avu.workflow.training.frozen import train_on_features
from bayes_avu.workflow.training.network import new_model
from bayes_avu.workflow.training.preparation import first_splits
from bayes_avu.workflow.training.resolving import open_data
from bayes_avu.workflow.training.spread import scale_growth, typical_scale
from bayes_avu.workflow.training.trainer import CHECKPOINT_SECONDS, Trainer


def _begin(recipe: ResolvedRecipe, source: Source) -> tuple[RunRecord, Splits, Membership]:
    splits, preprocessing = first_splits(recipe, source)
    if recipe.model.frozen and len(splits.train) < FEWEST_IMAGES:
        raise ValueError(
            f"cross-fitting needs at least {FEWEST_IMAGES} training images; "
            f"there are {len(splits.train)}"
        )
    membership = Membership.of(source, splits._asdict())
    sizes = {name: len(members) for name, members in membership.names.items()}
    record = RunRecord(recipe, source.class_names, preprocessing, source.fingerprint(), sizes)
    method = METHODS[recipe.method]
    shaping = recipe.model_dump(include={"seed", "model", "posterior", "augmentation", "training"})
    record.splits_digest = membership.digest
    record.origin = digest([shaping, method.network, membership.digest, asdict(preprocessing)])
    record.term = digest(recipe.avuc.model_dump()) if method.avuc else None
    return record, splits, membership


def _start_model(record: RunRecord, batches: TrainingBatches, device: torch.device) -> Classifier:
    recipe = record.recipe
    model = new_model(recipe, record.class_names, len(batches.images), device)
    model.class_names, model.preprocessing = record.class_names, record.preprocessing
    model.sampling = recipe.prediction.sampling()
    if isinstance(model, BayesianClassifier) and not recipe.model.frozen:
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
    recipe, source = open_data(meant_for(recipe, folder.path))
    with folder.locked():
        record, membership = lifecycle.existing_record(folder, recipe, reused=[]), None
        if record is None:
            record, splits, membership = _begin(recipe, source)
        elif record.data_fingerprint != source.fingerprint():
            raise ValueError(
                f"the images in {recipe.data.path} are not those that the run in {folder.path} "
                "began with. Choose another --out, or delete that folder"
            )
        elif record.fitted:
            folder.load_model(record)
            folder.read_membership(record)
            folder.read_validation()
            lifecycle.record_start(folder, record, None)
            return record
        else:
            splits = Splits(*map(RunImages(folder, record, source=source).split, Splits._fields))
        batches = TrainingBatches(splits.train, record.recipe, record.preprocessing, device)
        # Before anything is written: a wrong `pretrained` must not leave a run to delete.
        model = _start_model(record, batches, device)
        first_scale = typical_scale(model)
        record.trained_on = f"{world_size()} × {device.type}, {torch.get_num_threads()} threads"
        lifecycle.record_start(folder, record, membership)
        if not recipe.model.frozen:
            timing = (checkpoint_seconds, pause_after)
            trainer = Trainer(model, record, batches, splits.calibration, folder, device, *timing)
            record.history = trainer.train()
        if rank() == 0 and pause_after is None:
            if recipe.model.frozen:
                assert isinstance(model, BayesianClassifier)
                held = train_on_features(model.to(device), splits.train, record, folder)
            else:
                finishing.learn_familiar(model, splits.train, record)
                held = finishing.answer_held_out(model, splits.calibration, splits.deferral, record)
            record.scale_growth = scale_growth(model, first_scale)
            finishing.calibrate(record, model, held)
            finishing.store(folder, record, model, held)
        wait_for_all_ranks()
    return folder.read_record()
