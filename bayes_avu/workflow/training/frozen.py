"""Training on a frozen backbone: one pass over the images, and then only the head."""

import warnings
from contextlib import suppress
from dataclasses import asdict

import torch
from torch import Tensor, nn

from bayes_avu._support.progress import progress_bar
from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.data.images import Images
from bayes_avu.data.splits import fold_numbers
from bayes_avu.errors import DataWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.models.builders import head_of
from bayes_avu.models.layers import StandardisedLinear
from bayes_avu.posthoc.novelty import Novelty, Tap
from bayes_avu.prediction.draws import mean_network
from bayes_avu.prediction.features import ClassMoments, Survey
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.store.identity import digest, weights_digest
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.training.calibrating import HeldOut
from bayes_avu.workflow.training.cross_fitting import Described, cross_fit, widened
from bayes_avu.workflow.training.head import HeadTraining, head_alone, head_inputs, put_head
from bayes_avu.workflow.training.passes import survey_images

FEATURES_FORMAT = ("features", 1)


def _restored(stored: Stored) -> Survey:
    taps = tuple(Tap(*tap) for tap in stored.header["taps"])
    descriptors = [stored.tensors[f"descriptors/{index}"] for index in range(len(taps))]
    moments = {name: stored.tensors[f"moments/{name}"] for name in stored.header["moments"]}
    features = stored.tensors["features"]
    return Survey(taps, descriptors, features, ClassMoments(moments) if moments else None)


def _cached_survey(net: nn.Module, images: Images, record: RunRecord, folder: RunFolder) -> Survey:
    key = digest([weights_digest(net), asdict(record.preprocessing), record.splits_digest])
    with suppress(OSError, ValueError):  # A damaged cache is made again.
        if (stored := read_tensors(folder.features_file, *FEATURES_FORMAT)).header["key"] == key:
            return _restored(stored)
    with progress_bar("Computing features", len(images), "image") as bar:
        classes = len(record.class_names)
        found = survey_images(net, images, record.preprocessing, bar.update, num_classes=classes)
    moments = found.moments.layers if found.moments else {}
    header = {"key": key, "taps": found.taps, "moments": list(moments)}
    stored = Stored({"features": found.features}, header)
    stored.put("descriptors", {str(i): points for i, points in enumerate(found.descriptors)})
    stored.put("moments", moments)
    write_tensors(folder.features_file, *FEATURES_FORMAT, *stored)
    return found


def _warn_of_weak_data(images: Images, record: RunRecord) -> None:
    if not record.recipe.model.has_weights:
        message = f"{record.recipe.model.name} is frozen with random weights; give --pretrained"
        warnings.warn(message, DataWarning, stacklevel=3)
    counts = torch.tensor(images.labels).bincount(minlength=len(record.class_names))
    if lone := [name for name, count in zip(record.class_names, counts, strict=True) if count < 2]:
        message = f"these classes have too few training images to check: {', '.join(lone)}"
        warnings.warn(message, DataWarning, stacklevel=3)


def train_on_features(
    model: BayesianClassifier, images: Images, record: RunRecord, folder: RunFolder
) -> HeldOut:
    """Give `model` its head and its novelty, and `record` its history."""
    recipe, net, labels = record.recipe, mean_network(model), torch.tensor(images.labels)
    _warn_of_weak_data(images, record)
    folds = torch.tensor(fold_numbers(images, recipe.data.folds, recipe.data.split_seed))
    surveys = [found := _cached_survey(net, images, record, folder)]
    if METHODS[recipe.method].adaptive:
        with progress_bar("Perturbing", len(images), "image") as bar:
            shape = record.preprocessing
            surveys.append(
                survey_images(net, images, shape, bar.update, taps=found.taps, perturbed=True)
            )
    layer = head_of(model.net)
    assert isinstance(layer, StandardisedLinear)
    layer.fit(found.features)  # It reads no label, so all folds share it.
    views = [
        Described(head_inputs(model, own.features)[None], own.descriptors, labels)
        for own in surveys
    ]
    rate = recipe.training.learning_rate
    training = HeadTraining(recipe, (rate, recipe.training.scale_learning_rate or rate))

    def learn(chosen: Tensor) -> tuple[BayesianClassifier, Novelty]:
        head = head_alone(model)
        record.history = training.fit(head, views[0].features[:, chosen], labels[chosen])
        return head, widened(Novelty(found.taps, ()), found.descriptors, chosen)

    head, model.novelty, (clean, *perturbed) = cross_fit(learn, folds, views, model.sampling)
    put_head(model, head)
    model.class_moments = found.moments
    return HeldOut(clean, clean, *perturbed[:1])  # type: ignore[arg-type]
