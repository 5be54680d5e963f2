"""Several methods on one recipe: the paper's protocol in one call."""

from collections.abc import Sequence
from pathlib import Path

import torch

from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.evaluation.job import evaluate
from bayes_avu.workflow.training.job import train


def compare(recipe: Recipe, methods: Sequence[str], out: Path, device: torch.device) -> list[Path]:
    """Train and evaluate each method in a folder of `out`. Returns those folders.

    Methods that differ only by a temperature share one run, named for the first of them.
    """
    recipes: dict[str, Recipe] = {}
    for method in methods:
        checked = changed(recipe, {"method": method})
        recipes.setdefault(METHODS[method].trained_as, checked)
    for own in recipes.values():
        train(own, out / own.method, device)
        evaluate(out / own.method, device)
    return [out / own.method for own in recipes.values()]
