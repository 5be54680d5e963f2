"""The network that a recipe asks for, its preprocessing, and which output means which class."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

from bayes_avu._support.seeding import seeded_globally
from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Images
from bayes_avu.errors import DataWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.models.architecture import head_of, select_outputs
from bayes_avu.models.pretrained import ResolvedBackbone, resolve_backbone
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe

_CPU = torch.device("cpu")
_IMAGES_PER_CLASS, _MOST_IMAGES, _IMAGES_AT_ONCE = 20, 2000, 32
# A class leaves its place in an order only for more images than this, so not by chance.
_IMAGES_TO_MOVE = 2.5


def backbone_of(recipe: Recipe) -> ResolvedBackbone:
    model, data = recipe.model, recipe.data
    return resolve_backbone(
        model.name, size=data.size, channels=data.channels, pretrained=model.pretrained
    )


def _outputs_by_name(labels: Sequence[str], class_names: Sequence[str]) -> list[int] | None:
    """Each class's output, if the checkpoint's labels name them all."""
    for spelt in (str, lambda name: re.sub(r"[\s_-]+", " ", name).strip().casefold()):
        known = list(map(spelt, labels))
        outputs = [known.index(name) for name in map(spelt, class_names) if known.count(name) == 1]
        if len(set(outputs)) == len(class_names):
            return outputs
    return None


def _trained_network(
    backbone: ResolvedBackbone, class_names: Sequence[str], **options: Any
) -> nn.Module | None:
    """With the checkpoint's last layer, if that names these classes or has as many outputs."""
    if (outputs := _outputs_by_name(backbone.labels, class_names)) is None:
        return backbone.classifier(len(class_names), **options)
    if (net := backbone.classifier(len(backbone.labels), **options)) is not None:
        select_outputs(net, outputs)
    return net


def preprocessing_of(recipe: Recipe, class_names: Sequence[str] = ()) -> Preprocessing:
    """A trained last layer that is kept goes on seeing what it saw in its own library."""
    backbone, given = backbone_of(recipe), recipe.data.value_range
    value_range = (given[0], given[1]) if given else None
    preprocessing = replace(backbone.preprocessing, value_range=value_range)
    if class_names and not recipe.model.frozen:
        with seeded_globally(_CPU, recipe.seed, "start"):
            if _trained_network(backbone, class_names) is not None:
                return preprocessing
    return preprocessing.whole() if recipe.data.whole_picture else preprocessing


@torch.no_grad()
def _confusion(
    net: nn.Module, images: Images, preprocessing: Preprocessing, device: torch.device
) -> np.ndarray:
    """`[class, output]` counts of the network's answers on a sample of `images`."""
    counts = np.zeros((head_of(net).out_features,) * 2)
    sample = images.sample(min(_IMAGES_PER_CLASS * len(counts), _MOST_IMAGES))
    net.to(device).eval()
    for start in range(0, len(sample), _IMAGES_AT_ONCE):
        batch = sample[start : start + _IMAGES_AT_ONCE]
        logits = net(preprocessing(batch.pixels(**preprocessing.decoding).to(device)))
        pairs = np.asarray(batch.labels) * len(counts) + logits.argmax(1).cpu().numpy()
        counts += np.bincount(pairs, minlength=counts.size).reshape(counts.shape)
    net.cpu().train()
    return counts


def _outputs_by_answers(counts: np.ndarray, class_names: Sequence[str], fixed: bool) -> list[int]:
    """Each class's output, in a last layer that does not name them.

    Programs number classes as text sorts (10 before 2), as numbers do, or as someone listed them.

    Args:
        fixed: No training follows that could mend a wrong order.
    """

    def as_numbers(name: str) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]

    def accuracy(outputs: Sequence[int]) -> float:
        return counts[listed, outputs].sum() / counts.sum()

    listed, by_number = list(range(len(class_names))), sorted(class_names, key=as_numbers)
    likely = max(listed, [by_number.index(name) for name in class_names], key=accuracy)
    scores = counts + _IMAGES_TO_MOVE * np.eye(len(counts))[likely]
    outputs = linear_sum_assignment(scores, maximize=True)[1].tolist()
    if accuracy(outputs) < (1 + 1 / len(outputs)) / 2:  # Nearer to chance than to perfect
        if fixed:
            _warn(
                f"the pretrained last layer gets {accuracy(listed):.0%} of the training images "
                "right. It may be for other classes, or have them in another order. Train it with "
                "--epochs above 0"
            )
        return listed
    if outputs != listed:
        moved = next(index for index in listed if outputs[index] != index)
        _warn(
            "the pretrained last layer has its classes in another order, as the training images "
            f"show: {class_names[moved]!r} is its output {outputs[moved]}. Its outputs are matched "
            f"to the classes, and {accuracy(outputs):.0%} are right, not {accuracy(listed):.0%}"
        )
    return outputs


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=3)


def _new_networks(
    recipe: ResolvedRecipe,
    backbone: ResolvedBackbone,
    class_names: list[str],
    device: torch.device,
    training: tuple[Images, Preprocessing] | None,
) -> list[nn.Module]:
    kind, frozen = METHODS[recipe.method].network, recipe.model.frozen
    dropout = recipe.model.dropout if kind == "dropout" else 0.0
    options: dict[str, Any] = {"channels_last": device.type != "mps", "dropout": dropout}
    nets, kept = [], None
    for member in range(recipe.model.ensemble_size if kind == "ensemble" else 1):
        with seeded_globally(_CPU, recipe.seed, member, "start"):
            kept = None if frozen else _trained_network(backbone, class_names, **options)
            nets.append(kept or backbone.build(len(class_names), standardised=frozen, **options))
    named = _outputs_by_name(backbone.labels, class_names) is not None
    untrained = recipe.training.epochs == 0
    if kept is not None and not named and training is not None:
        counts = _confusion(kept, *training, device)
        outputs = _outputs_by_answers(counts, class_names, untrained)
        for net in nets:
            select_outputs(net, outputs)
    elif kept is None and backbone.pretrained and untrained:
        _warn(
            f"{recipe.model.name} gets a new last layer for these {len(class_names)} classes, "
            "and with no epochs it stays random. Train it with --epochs above 0"
        )
    elif frozen and named and len(backbone.labels) == len(class_names):
        _warn(
            f"{recipe.model.name} has a last layer for these classes, and a frozen backbone gets "
            "a new one. To keep it, train with no recipe, --method temp-scaling and --epochs 0"
        )
    return nets


def new_model(
    recipe: ResolvedRecipe,
    class_names: list[str],
    dataset_size: int,
    device: torch.device,
    training: tuple[Images, Preprocessing] | None = None,
) -> Classifier:
    """On the CPU, in the layout that suits `device`. With one seed, all methods start alike.

    Args:
        training: The training images, which show what a pretrained last layer's outputs mean.
    """
    method, backbone, frozen = METHODS[recipe.method], backbone_of(recipe), recipe.model.frozen
    nets = _new_networks(recipe, backbone, class_names, device, training)
    if not method.bayesian:
        return Ensemble(nets, dropout=method.network == "dropout")
    settings = recipe.posterior.model_dump(exclude={"particles"})
    if frozen or not backbone.pretrained:
        settings |= {"moped_delta": None, "moped_select": None}
    if frozen:
        head_of(nets[0].requires_grad_(False)).requires_grad_()
    bnn = BayesianClassifier(nets[0], dataset_size=dataset_size, **settings)
    if frozen:
        bnn.frozen_batch_norms = batch_norm_layers(bnn.net)
    return bnn
