"""The network that a recipe asks for, and its preprocessing."""

from dataclasses import replace
from typing import Any

import torch

from bayes_avu._support.seeding import seeded_globally
from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.models.builders import head_of
from bayes_avu.models.resolving import ResolvedBackbone, resolve_backbone
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe


def backbone_of(recipe: Recipe) -> ResolvedBackbone:
    model, data = recipe.model, recipe.data
    return resolve_backbone(
        model.name, size=data.size, channels=data.channels, pretrained=model.pretrained
    )


def preprocessing_of(recipe: Recipe) -> Preprocessing:
    given, preprocessing = recipe.data.value_range, backbone_of(recipe).preprocessing
    if recipe.data.whole_picture:
        preprocessing = preprocessing.whole()
    return replace(preprocessing, value_range=(given[0], given[1]) if given else None)


def new_model(
    recipe: ResolvedRecipe, class_names: list[str], dataset_size: int, device: torch.device
) -> Classifier:
    """On the CPU, in the layout that suits `device`. With one seed, all methods start alike."""
    method, backbone, frozen = METHODS[recipe.method], backbone_of(recipe), recipe.model.frozen
    dropout = recipe.model.dropout if method.network == "dropout" else 0.0
    options: dict[str, Any] = {"channels_last": device.type != "mps", "standardised": frozen}
    nets = []
    for member in range(recipe.model.ensemble_size if method.network == "ensemble" else 1):
        with seeded_globally(torch.device("cpu"), recipe.seed, member, "start"):
            nets.append(backbone.build(len(class_names), dropout=dropout, **options))
    if not method.bayesian:
        return Ensemble(nets, dropout=bool(dropout))
    settings = recipe.posterior.model_dump(exclude={"particles"})
    if frozen or not backbone.pretrained:
        settings |= {"moped_delta": None, "moped_select": None}
    if frozen:
        head_of(nets[0].requires_grad_(False)).requires_grad_()
    bnn = BayesianClassifier(nets[0], dataset_size=dataset_size, **settings)
    if frozen:
        bnn.frozen_batch_norms = batch_norm_layers(bnn.net)
    return bnn
