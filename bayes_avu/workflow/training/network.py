"""The network that a recipe asks for, and the settings that depend on it and on the data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn

from bayes_avu._support.seeding import seeded_globally
from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.choices import DEFAULT_MOPED_DELTA
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Images, Source
from bayes_avu.data.sources import open_source
from bayes_avu.deploy.classifier import BayesianClassifier, Classifier, Ensemble
from bayes_avu.errors import DataWarning, warn
from bayes_avu.models.architecture import head_of, select_outputs
from bayes_avu.models.backbones import BACKBONES, usual_weights
from bayes_avu.models.pretrained import ResolvedBackbone, resolve_backbone
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.paths import ready_to_train
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed, recipe_differences, stored_recipe
from bayes_avu.workflow.pipeline.finalize import bounded_classes
from bayes_avu.workflow.run import Run

_CPU = torch.device("cpu")
_IMAGES_PER_CLASS = 20
_MOST_IMAGES = 2000
_IMAGES_AT_ONCE = 32
# A class leaves its place in an order only for more images than this, so not by chance.
_IMAGES_TO_MOVE = 2.5


def backbone_of(recipe: Recipe) -> ResolvedBackbone:
    model = recipe.model
    data = recipe.data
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
    outputs = _outputs_by_name(backbone.labels, class_names)
    if outputs is None:
        return backbone.classifier(len(class_names), **options)
    net = backbone.classifier(len(backbone.labels), **options)
    if net is not None:
        select_outputs(net, outputs)
    return net


def preprocessing_of(recipe: Recipe, class_names: Sequence[str] = ()) -> Preprocessing:
    """A trained last layer that is kept goes on seeing what it saw in its own library."""
    backbone = backbone_of(recipe)
    value_range: Any = recipe.data.value_range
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
    for batch in sample.batches(_IMAGES_AT_ONCE):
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

    listed = list(range(len(class_names)))
    by_number = sorted(class_names, key=as_numbers)
    likely = max(listed, [by_number.index(name) for name in class_names], key=accuracy)
    scores = counts + _IMAGES_TO_MOVE * np.eye(len(counts))[likely]
    outputs = linear_sum_assignment(scores, maximize=True)[1].tolist()
    if accuracy(outputs) < (1 + 1 / len(outputs)) / 2:  # Nearer to chance than to perfect
        if fixed:
            warn(
                f"the pretrained last layer gets {accuracy(listed):.0%} of the training images "
                "right. It may be for other classes, or have them in another order. Train it with "
                "--epochs above 0",
                DataWarning,
            )
        return listed
    if outputs != listed:
        moved = next(index for index in listed if outputs[index] != index)
        warn(
            "the pretrained last layer has its classes in another order, as the training images "
            f"show: {class_names[moved]!r} is its output {outputs[moved]}. Its outputs are matched "
            f"to the classes, and {accuracy(outputs):.0%} are right, not {accuracy(listed):.0%}",
            DataWarning,
        )
    return outputs


def _new_networks(
    recipe: ResolvedRecipe,
    backbone: ResolvedBackbone,
    class_names: list[str],
    device: torch.device,
    training: tuple[Images, Preprocessing] | None,
) -> list[nn.Module]:
    kind = METHODS[recipe.method].network
    frozen = recipe.model.frozen
    dropout = recipe.model.dropout if kind == "dropout" else 0.0
    options: dict[str, Any] = {"channels_last": device.type != "mps", "dropout": dropout}
    nets = []
    kept = None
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
        warn(
            f"{recipe.model.name} gets a new last layer for these {len(class_names)} classes, "
            "and with no epochs it stays random. Train it with --epochs above 0",
            DataWarning,
        )
    elif frozen and named and len(backbone.labels) == len(class_names):
        warn(
            f"{recipe.model.name} has a last layer for these classes, and a frozen backbone gets "
            "a new one. To keep it, train with no recipe, --method temp-scaling and --epochs 0",
            DataWarning,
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
    method = METHODS[recipe.method]
    backbone = backbone_of(recipe)
    frozen = recipe.model.frozen
    nets = _new_networks(recipe, backbone, class_names, device, training)
    if not method.bayesian:
        return Ensemble(nets, dropout=method.network == "dropout")
    settings = recipe.posterior.model_dump(exclude={"particles"})
    if frozen or not backbone.pretrained:
        settings |= {"moped_delta": None, "moped_select": None}
    if frozen and not recipe.model.has_weights:
        warn(f"{recipe.model.name} is frozen with random weights; give --pretrained", DataWarning)
    if frozen:
        head_of(nets[0].requires_grad_(False)).requires_grad_()
    bnn = BayesianClassifier(nets[0], dataset_size=dataset_size, **settings)
    if frozen:
        bnn.frozen_batch_norms = batch_norm_layers(bnn.net)
    return bnn


LEARNING_RATE = {"scratch": 0.01, "pretrained": 0.00005}
# The low default rate protects pretrained features; the last layer must still be free to move.
PRETRAINED_HEAD_FACTOR = 400.0
# The scales' rate times the steps. Under Adam's one cycle they can then widen about e^1.5 times,
# however long the run: enough for the draws to differ, and too little to drown the features.
_SCALE_TRAVEL = 3.0
_FASTEST_SCALE_RATE = 0.03
_MOST_LOGITS = 2**25


def _pretrained_scale_rate(recipe: Recipe, images: int) -> float | None:
    if (
        recipe.prediction.batchnorm == "shared"
        or recipe.posterior.moped_delta > DEFAULT_MOPED_DELTA
    ):
        return None  # Such draws are noisy enough.
    training = recipe.training
    used = min(images, recipe.data.train_limit or images)
    steps = max(1, training.epochs) * max(1, used // training.batch_size)
    return float(f"{min(_FASTEST_SCALE_RATE, _SCALE_TRAVEL / steps):.2g}")


def _fitting_draws(recipe: Recipe, source: Source) -> int:
    """Cross-fitting holds every draw's logits for every training image at once."""
    images = sum(map(len, source.splits.values()))
    asked = recipe.prediction.draws
    each = min(images, recipe.data.train_limit or images) * len(source.class_names)
    draws = min(asked, max(4, _MOST_LOGITS // max(each, 1) // 4 * 4))
    if draws < asked:
        warn(
            f"with {len(source.class_names):,} classes and {images:,} images, the logits of "
            f"{asked} draws would fill the memory, so the run makes {draws}",
            DataWarning,
        )
    return draws


def resolved(recipe: Recipe, source: Source) -> ResolvedRecipe:
    model = recipe.model
    train = source.splits["train"]
    if model.frozen and not model.pretrained and model.name in BACKBONES:
        recipe = changed(recipe, {"model.pretrained": usual_weights(model.name)})
    usual = backbone_of(recipe).preprocessing
    pretrained = recipe.model.has_weights
    size = usual.size
    channels = usual.channels
    if not train.on_disk and not pretrained:
        side = min(train.items.shape[1:3])
        channels = min(3, train.items.shape[3])
        size = max(8, side) if size == 32 and side <= 64 else size
    whole_network = pretrained and not model.frozen
    protected = whole_network and recipe.training.learning_rate is None
    defaults: dict[str, float | None] = {
        "data.size": size,
        "data.channels": channels,
        "training.learning_rate": LEARNING_RATE["pretrained" if whole_network else "scratch"],
        "training.head_factor": PRETRAINED_HEAD_FACTOR if protected else 1.0,
    }
    if model.frozen:  # Its features have a length of 1, however many they are.
        defaults |= {"posterior.prior_scale": 1.0, "posterior.init_scale": 0.01}
    if protected:
        defaults["training.scale_learning_rate"] = _pretrained_scale_rate(recipe, len(train))
    asked = recipe.settings()
    filled = changed(recipe, {key: asked[key] or value for key, value in defaults.items()})
    if model.frozen:
        filled = changed(filled, {"prediction.draws": _fitting_draws(recipe, source)})
    return stored_recipe(filled.model_dump())


def open_data(recipe: Recipe, begun: Run | None = None) -> tuple[ResolvedRecipe, Source]:
    """A run that has `begun` keeps its order of classes, and what was filled in for it then."""
    recipe = ready_to_train(recipe)
    known = begun.class_names if begun else ()
    source = open_source(str(recipe.data.path), recipe.data.download_folder, known=known)
    bounded_classes(recipe.calibration, source.class_names)
    if begun and not recipe_differences(begun.recipe, recipe):
        return stored_recipe(recipe.model_dump()), source
    return resolved(recipe, source), source
