"""Train a warm-up once, for all the runs that begin with it.

Until the AvUC term applies, a method with it and its rival without it take the very same steps. So
both go on from one checkpoint, and end with the weights that they would have reached alone.
"""

from pathlib import Path

import torch
from filelock import FileLock

from bayes_avu._support.seeding import derive_seed
from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe import (
    AvUCSettings,
    CalibrationSettings,
    EvaluationSettings,
    PredictionSettings,
    Recipe,
)
from bayes_avu.workflow.store.checkpoint import CHECKPOINT_FORMAT
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.job import train

WITHOUT_TERM = {"svi": "svi", "svi-avuc": "svi", "vanilla": "vanilla", "vanilla-avuc": "vanilla"}


def _shared_epochs(recipe: Recipe) -> int:
    # A threshold that is learned or refitted depends on the warm-up's batches.
    fixed = recipe.avuc.threshold is not None and not recipe.avuc.refit_epochs
    epochs = min(int(recipe.avuc.warmup_epochs or 0), recipe.training.epochs)
    return epochs if fixed and recipe.method in WITHOUT_TERM else 0


def _warmup_checkpoint(recipe: Recipe, epochs: int, store: Path, device: torch.device) -> Path:
    unused = {"avuc": AvUCSettings(), "prediction": PredictionSettings()}
    unused |= {"calibration": CalibrationSettings(), "evaluation": EvaluationSettings()}
    plain = recipe.model_copy(update=unused | {"method": WITHOUT_TERM[recipe.method]})
    name = f"{plain.method}-{derive_seed(plain.model_dump_json(), epochs):014x}"
    with FileLock(store / f"{name}.lock"):
        train(plain, store / name, device, pause_after=epochs)
    return RunFolder(store / name).checkpoint_file


def train_sharing_warmup(recipe: Recipe, out: Path, device: torch.device, store: Path) -> None:
    folder, epochs = RunFolder(out), _shared_epochs(recipe)
    if epochs and not folder.checkpoint_file.exists() and not folder.model_file.exists():
        shared = _warmup_checkpoint(recipe, epochs, store, device)
        tensors, progress = read_tensors(shared, *CHECKPOINT_FORMAT)
        if METHODS[recipe.method].avuc:
            progress["avuc_state"] |= {
                "threshold": recipe.avuc.threshold,
                "steps": progress["step"],
            }
        train(recipe, out, device, pause_after=0)
        write_tensors(folder.checkpoint_file, *CHECKPOINT_FORMAT, tensors, progress)
    train(recipe, out, device)
