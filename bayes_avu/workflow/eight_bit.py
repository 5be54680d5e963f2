"""Exporting in 8 bits. Rounding changes the activations, so all that follows them is refitted."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_avu import metrics
from bayes_avu._support.progress import progress_bar
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.images import Images
from bayes_avu.data.perturbation import perturb
from bayes_avu.data.splits import fold_numbers
from bayes_avu.errors import CalibrationWarning
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.serving.int8 import quantised
from bayes_avu.serving.onnx_file import graph_inputs, write_graph
from bayes_avu.serving.onnx_graph import add_decision, draws_graph, in_chunks, runner
from bayes_avu.serving.onnx_parts import OneDraw
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.store.run_images import RunImages
from bayes_avu.workflow.training import finishing
from bayes_avu.workflow.training.calibrating import HeldOut, fit_method
from bayes_avu.workflow.training.cross_fitting import widened
from bayes_avu.workflow.training.passes import in_batches

_IMAGES_AT_ONCE, _RANGE_IMAGES = 64, 64


class _Seen(NamedTuple):
    logits: Tensor
    labels: Tensor
    descriptors: list[Tensor]

    def answers(self, novelty: Novelty | None) -> Prediction:
        layers = novelty and novelty.score(self.descriptors)
        return Prediction(self.logits, self.labels, layer_novelty=layers)


@dataclass(frozen=True)
class _Graph:
    model: Classifier
    run: Callable[[Tensor], dict[str, Tensor]]

    def see(self, *sets: Images, perturbed: bool = False) -> _Seen:
        batches, parts = [own for images in sets for own in in_batches(images, _IMAGES_AT_ONCE)], []
        with progress_bar("Refitting", sum(map(len, sets)), "image") as bar:
            for index, batch in enumerate(batches):
                pixels = graph_inputs(self.model, batch.items)
                if perturbed:
                    grey = 3 // self.model.preprocessing.channels  # type: ignore[union-attr]
                    shaken = perturb(pixels.movedim(-1, 1)[:, ::grey], seed=index)
                    pixels = shaken.movedim(1, -1).expand_as(pixels)
                parts.append(self.run(pixels) | {"labels": torch.tensor(batch.labels)})
                bar.update(len(batch))
        whole = {n: torch.cat([part[n] for part in parts], int(n == "logits")) for n in parts[0]}
        novelty = self.model.novelty
        descriptors = list(whole["descriptors"].split(novelty.sizes, 1)) if novelty else []
        return _Seen(whole["logits"], whole["labels"], descriptors)


def _held_apart(graph: _Graph, images: RunImages) -> HeldOut:
    """Gives the model its new novelty."""
    model, calibration = graph.model, images.split("calibration")
    if model.novelty is not None:
        train = graph.see(images.split("train", finishing.NOVELTY_IMAGES))
        model.novelty = Novelty.fit(model.novelty.taps, train.descriptors)
    seen = [graph.see(calibration), graph.see(images.split("deferral"))]
    if METHODS[images.record.recipe.method].adaptive:
        seen.append(graph.see(*finishing.perturbed_copies(calibration), perturbed=True))
    first, second, *perturbed = (own.answers(model.novelty) for own in seen)
    return HeldOut(first, second, next(iter(perturbed), None))


def _cross_fitted(graph: _Graph, exact: _Graph, images: RunImages, stored: Prediction) -> HeldOut:
    """The folds' heads are gone, so their logits move as rounding moves those of the final head."""
    model, train, data = graph.model, images.split("train"), images.record.recipe.data
    assert model.novelty is not None
    seen, blank = graph.see(train), Novelty(model.novelty.taps, ())
    folds = torch.tensor(fold_numbers(train, data.folds, data.split_seed))
    layers = torch.empty(len(train), len(blank.taps), device="cpu")
    for fold in folds.unique():
        own = [points[folds == fold] for points in seen.descriptors]
        layers[folds == fold] = widened(blank, seen.descriptors, folds != fold).score(own)
    logits = stored.logits + seen.logits - exact.see(train).logits
    model.novelty = widened(blank, seen.descriptors, folds >= 0)
    answers = Prediction(logits, seen.labels, layer_novelty=layers)
    return HeldOut(answers, answers)


def _check_refittable(record: RunRecord) -> None:
    if record.updates:
        raise ValueError(
            "--int8 refits the rule on the run's images, and an updated run does not keep its "
            "reviewed ones. Export it without, or train again on the old and new images together"
        )
    if record.cross_fitted and METHODS[record.recipe.method].adaptive:
        raise ValueError(
            "--int8 cannot refit an adaptive temperature on a frozen backbone. Export it without, "
            "or first change the method: bayes-avu train --from RUN --method svi-ts --out RUN2"
        )


@torch.no_grad()
def export_in_8_bits(folder: RunFolder, record: RunRecord, out: Path) -> str:
    """Returns a sentence on what rounding cost."""
    _check_refittable(record)
    model, images = folder.load_model(record), RunImages(folder, record)
    ranges = graph_inputs(model, images.split("train", _RANGE_IMAGES).items)
    network = quantised(draws := draws_graph(OneDraw(model)), ranges)
    graph, stored = _Graph(model, runner(network)), folder.read_validation()
    if record.cross_fitted:
        held = _cross_fitted(graph, _Graph(model, runner(in_chunks(draws))), images, stored)
    else:
        held = _held_apart(graph, images)
    posthoc = METHODS[record.recipe.method].posthoc
    fit = fit_method(held, posthoc, record.recipe.calibration, record.class_names)
    for note in fit.notes:
        warnings.warn(note, CalibrationWarning, stacklevel=2)
    model.calibration, model.deferral, model.candidates = (
        fit.calibration,
        fit.deferral,
        fit.candidates,
    )
    add_decision(network, model)
    write_graph(network, model, out)
    return (
        f"In 8 bits, {metrics.accuracy(held.whole):.1%} of held-out cases are right and "
        f"{fit.deferral.coverage:.0%} accepted; without, {metrics.accuracy(stored):.1%} and "
        f"{record.own.deferral.coverage:.0%}."
    )
