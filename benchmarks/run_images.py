"""A finished run's model and images, for the benchmarks that need a trained posterior."""

from pathlib import Path

import torch
from torch import Tensor

from bayes_avu import BayesianClassifier, load
from bayes_avu.data.corruptions import CORRUPTIONS, LEVELS, corrupt
from bayes_avu.data.sources import open_source
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.preparation import pixels_of


def model_and_images(
    run: Path, split: str, count: int
) -> tuple[BayesianClassifier, Tensor, Tensor]:
    """The model, and clean and shifted inputs. The shifted ones spread evenly over all 80 sets."""
    folder = RunFolder(run)
    model, data = load(folder.model_file), folder.read_finished_record().recipe.data
    images = open_source(data.path).select(folder.read_splits()[split]).sample(count)
    pixels = pixels_of(images, model.preprocessing)
    shifts = [(name, level) for name in CORRUPTIONS for level in LEVELS]
    shifted = [corrupt(pixels[i :: len(shifts)], *shift) for i, shift in enumerate(shifts)]
    return model, model.preprocessing(pixels), model.preprocessing(torch.cat(shifted))
