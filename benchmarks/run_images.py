"""A finished run's model and images, for the benchmarks that need a trained posterior."""

from pathlib import Path

import torch
from torch import Tensor

from bayes_avu import BayesianClassifier, runs
from bayes_avu.data.corruptions import corrupt
from bayes_avu.data.names import CORRUPTIONS, LEVELS


def model_and_images(
    run: Path, split: str, count: int
) -> tuple[BayesianClassifier, Tensor, Tensor]:
    """The model, and clean and shifted inputs. The shifted ones spread evenly over all 80 sets."""
    model, (pixels, _) = runs.open(run).model, runs.open(run).images(split, count)
    shifts = [(name, level) for name in CORRUPTIONS for level in LEVELS]
    shifted = [corrupt(pixels[i :: len(shifts)], *shift) for i, shift in enumerate(shifts)]
    return model, model.preprocessing(pixels), model.preprocessing(torch.cat(shifted))
