"""Answers on images that the model did not learn from, by a split or by folds, and which count."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.runtime import progress_bar
from bayes_avu._support.seeding import derive_seed
from bayes_avu.data.images import Images
from bayes_avu.data.splits import fold_numbers, joined_groups
from bayes_avu.deploy.classifier import BayesianClassifier
from bayes_avu.posthoc.novelty import FEWEST_EXAMPLES, Novelty
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.pipeline.head import Head
from bayes_avu.workflow.store.cases import NO_FOLD, Cases, Features

FEWEST_CASES = 2 * FEWEST_EXAMPLES
NOVELTY_IMAGES = 3000
_PERTURBED_IMAGES = 4000
_MOST_PERTURBED_COPIES = 8


def first_of_each(groups: np.ndarray) -> Tensor:
    """`[example]` booleans."""
    first = torch.zeros(len(groups), dtype=torch.bool)
    first[np.unique(groups, return_index=True)[1]] = True
    return first


def random_sample(images: Images, drawn_with: Iterable[Images]) -> Tensor:
    """`[image]` booleans: a sample in which each image of the population had the same chance.

    Likelier images are thinned to the least chance. That must be the least of the whole draw: in a
    part of it, the hard cases that were sure to be picked may be all that is left.

    Args:
        drawn_with: All images that were picked together with these, and these too.
    """
    if images.chances is None:
        return torch.ones(len(images), dtype=torch.bool)
    chances = np.concatenate([part.chances for part in drawn_with if part.chances is not None])
    least = chances[chances > 0].min(initial=1)
    coins = np.array([derive_seed("thinning", checksum) for checksum in images.checksums()]) / 2**56
    return torch.from_numpy((images.chances > 0) & (coins * images.chances < least))


def group_numbers(groups: np.ndarray, checksums: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """`[example]` numbers, shared by near copies and by the images of one of the user's groups.

    Args:
        groups: Strings, which are empty for an image in no group.
    """
    return joined_groups(np.where(groups == "", np.char.add("/", checksums), groups), copies)


def perturbed_copies(calibration: Images) -> list[Images]:
    """The images for an adaptive temperature to perturb, each time in another way."""
    copies = math.ceil(_PERTURBED_IMAGES / len(calibration))
    return [calibration] * min(_MOST_PERTURBED_COPIES, copies)


def in_folds(cases: Cases, groups: np.ndarray, recipe: ResolvedRecipe) -> Cases:
    """Groups keep the fold that they have, so that an update changes only what it must."""
    fold_of_group = np.full(groups.max() + 1, NO_FOLD)
    np.maximum.at(fold_of_group, groups, cases.fold.numpy())
    folds = fold_of_group[groups]
    waiting = (folds == NO_FOLD) & np.isin(groups, groups[cases.learns.numpy()])
    if len(set(groups[waiting])) == 1 and not waiting.all():
        folds[waiting] = 0
    elif waiting.any():
        images = Images(groups, groups, cases.labels.numpy(), groups)
        folds[waiting] = fold_numbers(images[waiting], recipe.data.folds, recipe.data.split_seed)
    return replace(cases, fold=torch.from_numpy(folds))


def _rounds(folds: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Whom each round may learn from, and whom it answers. The last learns from all."""
    rounds = [(folds != fold, folds == fold) for fold in folds.unique() if fold != NO_FOLD]
    return [*rounds, (torch.ones_like(folds, dtype=torch.bool), folds == NO_FOLD)]


def cross_fit_head(
    model: BayesianClassifier,
    head: Head,
    cases: Cases,
    recipe: ResolvedRecipe,
    sets: list[Features],
) -> tuple[list[Tensor], list[dict[str, Any]]]:
    """Train `head` anew on the cases that it may learn from, and give it to the model.

    Args:
        sets: The cases' features, and perhaps those of perturbed copies.

    Returns:
        Each set's held-out `[draw, example, class]` logits, and the last fit's history.
    """
    head.fit_axes(cases.features.head_inputs[0])  # It reads no label.
    head.reset(recipe.posterior.init_scale)
    inputs = [head.standardise(features.head_inputs) for features in sets]
    shape = (model.sampling.num_samples, len(cases), head.layer.out_features)
    logits = [torch.empty(shape) for _ in sets]
    rounds = _rounds(cases.fold)
    with progress_bar("Training the head", len(rounds), "fit") as bar:
        for allowed, answered in rounds:
            trained = copy.deepcopy(head)
            taught = allowed & cases.learns
            history = []
            if taught.any():
                history = trained.fit(inputs[0][:, taught], cases.labels[taught], recipe)
            for held_out, x in zip(logits, inputs, strict=True):
                held_out[:, answered] = trained.logits(x[:, answered], model.sampling)
            bar.update()
    trained.put_into(model)
    model.dataset_size = int(cases.learns.sum())
    return logits, history


def cross_fit_novelty(
    fixed: Novelty, domain: Tensor, folds: Tensor, sets: list[list[Tensor]]
) -> tuple[Novelty, list[Tensor]]:
    """`fixed` with each later domain added, and each set's held-out `[example, layer]` novelty.

    Args:
        domain: `[example]` numbers, as in `Cases`.
        sets: The cases' descriptors, and perhaps those of perturbed copies.
    """
    layers = [torch.empty(len(domain), len(fixed.watched)) for _ in sets]
    for allowed, answered in _rounds(folds):
        novelty = fixed
        for number in range(len(fixed.domains), int(domain.max()) + 1):
            members = domain == number
            if (members & allowed).sum() >= FEWEST_EXAMPLES:
                members &= allowed
            rows = members.nonzero()[:, 0]
            rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), NOVELTY_IMAGES)).long()]
            novelty = novelty.widened([points[rows] for points in sets[0]])
        for held_out, descriptors in zip(layers, sets, strict=True):
            held_out[answered] = novelty.score([points[answered] for points in descriptors])
    return novelty, layers
