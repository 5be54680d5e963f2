"""A run from its recipe to its saved, calibrated model."""

import math
import warnings
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from bayes_avu._support.ranks import rank, world_size
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.data.images import Images, Source
from bayes_avu.data.splits import Splits
from bayes_avu.errors import DataWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.prediction.batchnorm import reference_size
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.paths import meant_for
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.features import Backbone, readable_thumbnails
from bayes_avu.workflow.pipeline.finalize import finalize, write_run
from bayes_avu.workflow.pipeline.held_out import FEWEST_CASES, Evidence
from bayes_avu.workflow.store.cases import Learned
from bayes_avu.workflow.store.identity import Membership, digest
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.store.run_images import RunImages
from bayes_avu.workflow.training.batches import TrainingBatches
from bayes_avu.workflow.training.network import new_model
from bayes_avu.workflow.training.settings import open_data
from bayes_avu.workflow.training.splits import first_splits
from bayes_avu.workflow.training.trainer import CHECKPOINT_SECONDS, Trainer

# Above this many training images, a run knows only their exact copies.
_MOST_THUMBNAILS = 200_000


def _begin(recipe: ResolvedRecipe, source: Source) -> tuple[RunRecord, Splits, Membership]:
    splits, preprocessing = first_splits(recipe, source)
    if recipe.model.frozen and len(splits.train) < FEWEST_CASES:
        raise ValueError(
            f"cross-fitting needs at least {FEWEST_CASES} training images; "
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
    model = new_model(
        recipe,
        record.class_names,
        len(batches.images),
        device,
        (batches.images, record.preprocessing),
    )
    model.class_names, model.preprocessing = record.class_names, record.preprocessing
    model.sampling = recipe.sampling()
    if isinstance(model, BayesianClassifier) and not recipe.model.frozen:
        size = reference_size(record.preprocessing.channels * record.preprocessing.size**2)
        model.set_reference(batches.reference(size))
    return model


@torch.no_grad()
def typical_scale(model: Classifier) -> float | None:
    """The geometric mean of the posterior's scales, if there is a posterior."""
    if not isinstance(model, BayesianClassifier):
        return None
    scales = model.scales().values()
    total = sum(scale.cpu().double().log().sum().item() for scale in scales)
    return math.exp(total / sum(scale.numel() for scale in scales))


def _warn_of_weak_data(images: Images, record: RunRecord) -> None:
    if not record.recipe.model.has_weights:
        message = f"{record.recipe.model.name} is frozen with random weights; give --pretrained"
        warnings.warn(message, DataWarning, stacklevel=3)
    counts = torch.tensor(images.labels).bincount(minlength=len(record.class_names))
    if lone := [name for name, count in zip(record.class_names, counts, strict=True) if count < 2]:
        message = f"these classes have too few training images to check: {', '.join(lone)}"
        warnings.warn(message, DataWarning, stacklevel=3)


def _evidence(model: Classifier, splits: Splits, record: RunRecord, folder: RunFolder) -> Evidence:
    if record.recipe.model.frozen:
        assert isinstance(model, BayesianClassifier)
        _warn_of_weak_data(splits.train, record)
        evidence, record.history = held_out.by_folds(model, splits.train, record.recipe)
        return evidence
    thumbnails, checksums = None, folder.read_membership(record).checksums("train")
    if len(splits.train) <= _MOST_THUMBNAILS:
        thumbnails = readable_thumbnails(splits.train, record.preprocessing)[1]
    held_out.learn_familiar(model, splits.train)
    learned = Learned(checksums, thumbnails)
    return held_out.by_split(model, splits.calibration, splits.deferral, learned, record.recipe)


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
    known = folder.read_record().class_names if folder.record_file.exists() else ()
    recipe, source = open_data(meant_for(recipe, folder.path), known)
    with folder.locked():
        record, membership = folder.resumed_record(recipe, reused=[]), None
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
            folder.read_held_out()
            folder.read_learned(record)
            folder.begin(record, None)
            return record
        else:
            images = RunImages(folder, record, source=source)
            splits = Splits(
                *(images.split(n, decode=not recipe.model.frozen) for n in Splits._fields)
            )
        batches = TrainingBatches(splits.train, record.recipe, record.preprocessing, device)
        # Before anything is written: a wrong `pretrained` must not leave a run to delete.
        model = _start_model(record, batches, device)
        first_scale = typical_scale(model)
        record.trained_on = f"{world_size()} × {device.type}, {torch.get_num_threads()} threads"
        folder.begin(record, membership)
        if not recipe.model.frozen:
            timing = (checkpoint_seconds, pause_after)
            trainer = Trainer(model, record, batches, splits.calibration, folder, device, *timing)
            record.history = trainer.train()
        elif world_size() > 1:
            share = splits.train[rank() :: world_size()]
            Backbone(model.to(device)).fill(share, len(record.class_names))
            wait_for_all_ranks()
        if rank() == 0 and pause_after is None:
            evidence = _evidence(model.to(device), splits, record, folder)
            if first_scale is not None:
                record.scale_growth = (typical_scale(model) or 0) / first_scale
            finalize(record, model, evidence.held)
            write_run(folder, record, model, evidence)
            answered = (
                [splits.train] if recipe.model.frozen else [splits.calibration, splits.deferral]
            )
            names = np.concatenate([images.names for images in answered])
            held_out.warn_of_outliers(
                names, evidence.held.answers.novelty, record.own.deferral.novelty_limit
            )
        wait_for_all_ranks()
    return folder.read_record()
