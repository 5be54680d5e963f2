"""From features to answers on images that the model did not learn from: by a split, or by folds."""

import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.progress import progress_bar
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.copies import copy_groups
from bayes_avu.data.images import Images
from bayes_avu.data.splits import fold_numbers, joined_groups
from bayes_avu.errors import DataWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.models.architecture import head_of
from bayes_avu.posthoc.deferral import OUTLIER_NOVELTY
from bayes_avu.posthoc.novelty import FEWEST_EXAMPLES, Novelty
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.pipeline import head as heads
from bayes_avu.workflow.pipeline.features import (
    Backbone,
    count_views,
    predict_images,
    readable_thumbnails,
)
from bayes_avu.workflow.store.cases import NO_FOLD, Cases, Features, Learned
from bayes_avu.workflow.store.held_out import HeldOut

FEWEST_CASES = 2 * FEWEST_EXAMPLES
NOVELTY_IMAGES = 3000
_PERTURBED_IMAGES, _MOST_PERTURBED_COPIES = 4000, 8
_MOST_KEPT_BYTES = 2**29
# In units of novelty. A sound image may pass the gate's limit, but not by this much.
_FAR_BEYOND_GATE = 3.0


class Evidence(NamedTuple):
    """What `finalize` fits on, and what the run keeps for later updates."""

    held: HeldOut
    learned: Learned | None = None
    cases: Cases | None = None


def first_of_each(groups: np.ndarray) -> Tensor:
    """`[example]` booleans."""
    first = torch.zeros(len(groups), dtype=torch.bool)
    first[np.unique(groups, return_index=True)[1]] = True
    return first


def learn_familiar(model: Classifier, train: Images) -> None:
    """Fit the model's novelty, and the moments that adapting needs."""
    if len(images := train.sample(NOVELTY_IMAGES)) >= FEWEST_EXAMPLES:
        backbone, classes = Backbone(model), len(model.class_names or ())
        _, features, model.class_moments = backbone.features(images, num_classes=classes)
        model.novelty = Novelty.fit(backbone.extractor.taps, features.descriptors)


def perturbed_copies(calibration: Images) -> list[Images]:
    """The images for an adaptive temperature to perturb, each time in another way."""
    return [calibration] * min(
        _MOST_PERTURBED_COPIES, math.ceil(_PERTURBED_IMAGES / len(calibration))
    )


def _keeps_features(model: Classifier, images: int) -> bool:
    """Only a Bayesian head can be updated, and the features of every draw must not be too many."""
    if not isinstance(model, BayesianClassifier) or model.novelty is None:
        return False
    floats = model.sampling.num_samples * head_of(model.net).in_features + sum(model.novelty.sizes)
    return heads.has_bayesian_head(model) and 4 * floats * images <= _MOST_KEPT_BYTES


def by_split(
    model: Classifier,
    calibration: Images,
    deferral: Images,
    learned: Learned,
    recipe: ResolvedRecipe,
) -> Evidence:
    """The trained model's answers on its validation images."""
    assert model.preprocessing is not None
    images, cases = Images.concatenate([calibration, deferral]), None
    calibrates = torch.arange(len(images)) < len(calibration)
    if keeps := _keeps_features(model, len(images)):
        assert isinstance(model, BayesianClassifier)
        backbone = Backbone(model)
        features = backbone.in_each_draw(images, backbone.features(images)[1])
        answers, thumbnails = (
            heads.answers_from(model, features, images.labels),
            features.thumbnails,
        )
    else:
        with progress_bar("Calibrating", len(images), "image") as bar:
            answers = predict_images(model, [images], recipe, bar.update)
        thumbnails = readable_thumbnails(images, model.preprocessing)[1]
    counts_once = first_of_each(copy_groups(thumbnails, labels=images.labels))
    certifies = ~calibrates & counts_once & ~learned.knows([""] * len(images), thumbnails)
    if keeps:
        roles = {"learns": False, "calibrates": calibrates, "certifies": certifies, "domain": 0}
        cases = replace(Cases.of(features, images.labels, images.groups, **roles), fixed_domains=1)
    perturbed = None
    if METHODS[recipe.method].adaptive:
        copies = perturbed_copies(calibration)
        with progress_bar("Perturbing", sum(map(len, copies)), "image") as bar:
            perturbed = predict_images(model, copies, recipe, bar.update, perturbed=True)
    return Evidence(HeldOut(answers, calibrates, certifies, perturbed=perturbed), learned, cases)


def copies_among(cases: Cases) -> np.ndarray:
    """`[example]` numbers, which near copies share."""
    features = cases.features
    return copy_groups(features.thumbnails, features.head_inputs[0], cases.labels)


def in_folds(cases: Cases, copies: np.ndarray, recipe: ResolvedRecipe) -> Cases:
    """Groups keep the fold that they have, so that an update changes only what it must."""
    names, data, folds = cases.features.checksums, recipe.data, cases.fold.numpy()
    groups = joined_groups(
        np.where(cases.groups == "", np.char.add("/", names), cases.groups), copies
    )
    by_group = np.full(groups.max() + 1, NO_FOLD)
    np.maximum.at(by_group, groups, folds)
    folds = by_group[groups]
    waiting = (folds == NO_FOLD) & np.isin(groups, groups[cases.learns.numpy()])
    if len(set(groups[waiting])) == 1 and not waiting.all():
        folds[waiting] = 0
    elif waiting.any():
        images = Images(names, names, cases.labels.numpy(), groups)
        folds[waiting] = fold_numbers(images[waiting], data.folds, data.split_seed)
    return replace(cases, fold=torch.from_numpy(folds))


def _rounds(folds: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Whom each round may learn from, and whom it answers. The last learns from all."""
    rounds = [(folds != fold, folds == fold) for fold in folds.unique() if fold != NO_FOLD]
    return [*rounds, (torch.ones_like(folds, dtype=torch.bool), folds == NO_FOLD)]


def cross_fit_head(
    model: BayesianClassifier,
    cases: Cases,
    recipe: ResolvedRecipe,
    sets: list[Features],
) -> tuple[list[Tensor], list[dict[str, Any]]]:
    """Train the model's head on all cases that it may learn from.

    Args:
        sets: The cases' features, and perhaps those of perturbed copies.

    Returns:
        Each set's held-out `[draw, example, class]` logits, and the last fit's history.
    """
    heads.fit_standardisation(model, cases.features.head_inputs[0])  # It reads no label.
    inputs = [heads.standardised(model, features.head_inputs) for features in sets]
    shape = (model.sampling.num_samples, len(cases), head_of(model.net).out_features)
    logits, rounds = [torch.empty(shape) for _ in sets], _rounds(cases.fold)
    with progress_bar("Training the head", len(rounds), "fit") as bar:
        for allowed, answered in rounds:
            head, taught = heads.untrained_head(model, recipe), allowed & cases.learns
            history = []
            if taught.any():
                history = heads.fit_head(head, inputs[0][:, taught], cases.labels[taught], recipe)
            for found, x in zip(logits, inputs, strict=True):
                found[:, answered] = heads.head_logits(model, head, x[:, answered])
            bar.update()
    heads.put_head(model, head)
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
    layers = [torch.empty(len(domain), len(fixed.taps)) for _ in sets]
    for allowed, answered in _rounds(folds):
        novelty = fixed
        for number in range(len(fixed.domains), int(domain.max()) + 1):
            members = (domain == number) & allowed
            chosen = (members if members.sum() >= FEWEST_EXAMPLES else domain == number).nonzero()[
                :, 0
            ]
            chosen = chosen[
                torch.linspace(0, len(chosen) - 1, min(len(chosen), NOVELTY_IMAGES)).long()
            ]
            novelty = novelty.widened([points[chosen] for points in sets[0]])
        for found, descriptors in zip(layers, sets, strict=True):
            found[answered] = novelty.score([points[answered] for points in descriptors])
    return novelty, layers


def by_folds(
    model: BayesianClassifier, images: Images, recipe: ResolvedRecipe
) -> tuple[Evidence, list[dict[str, Any]]]:
    """Give a frozen backbone its head and its novelty. Also returns the head's history."""
    backbone = Backbone(model)
    _, features, model.class_moments = backbone.features(
        images, num_classes=len(model.class_names or ())
    )
    sets = [features := backbone.in_each_draw(images, features)]
    if METHODS[recipe.method].adaptive:
        sets.append(backbone.perturbed(images, features))
    roles = {"learns": True, "calibrates": True, "certifies": True, "domain": 0}
    cases = Cases.of(features, images.labels, images.groups, **roles)
    copies = copies_among(cases)
    cases = in_folds(replace(cases, certifies=first_of_each(copies)), copies, recipe)
    logits, history = cross_fit_head(model, cases, recipe, sets)
    blank, descriptors = Novelty(backbone.extractor.taps, ()), [own.descriptors for own in sets]
    model.novelty, layers = cross_fit_novelty(blank, cases.domain, cases.fold, descriptors)
    answers = [
        Prediction(found, cases.labels, layer_novelty=novelty, views=count_views(model))
        for found, novelty in zip(logits, layers, strict=True)
    ]
    perturbed = answers[1] if len(answers) > 1 else None
    held = HeldOut(answers[0], cases.calibrates, cases.certifies, perturbed=perturbed)
    return Evidence(held, Learned().plus(features.checksums, features.thumbnails), cases), history


def warn_of_outliers(names: np.ndarray, novelty: Tensor | None, limit: float | None) -> None:
    """Name the labelled images that are most likely junk, from their held-out novelty."""
    if novelty is None or limit is None:
        return
    order = novelty.argsort(descending=True)
    if strange := names[
        order[novelty[order] > max(limit, OUTLIER_NOVELTY) + _FAR_BEYOND_GATE].numpy()
    ].tolist():
        warnings.warn(
            f"some labelled images ({len(strange)}) look like none of the others, and do not set "
            f"the gate. Check that they belong: {', '.join(strange[:5])}",
            DataWarning,
            stacklevel=2,
        )
