"""Several methods on one recipe: the paper's protocol in one call."""

from collections.abc import Sequence
from pathlib import Path

import torch

from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import recipes_to_compare
from bayes_avu.workflow.evaluation.job import evaluate
from bayes_avu.workflow.training.job import train


def compare(recipe: Recipe, methods: Sequence[str], out: Path, device: torch.device) -> list[Path]:
    """Train and evaluate each method in a folder of `out`. Returns those folders."""
    recipes = recipes_to_compare(recipe, methods)
    for own in recipes:
        train(own, out / own.method, device)
        evaluate(out / own.method, device)
    return [out / own.method for own in recipes]
