"""A run's model as an ONNX file: exact, or in 8 bits.

Rounding changes the activations, so the 8-bit graph's novelty and policy are fitted again.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from bayes_avu.serving.onnx_file import (
    CHECKED_IMAGES,
    export_onnx,
    graph_inputs,
    require_onnx,
    write_graph,
)
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.features import in_batches
from bayes_avu.workflow.pipeline.finalize import finalize
from bayes_avu.workflow.store.held_out import HeldOut
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.store.run_images import RunImages

_IMAGES_AT_ONCE, _RANGE_IMAGES = 64, 64


@dataclass(frozen=True, repr=False)
class Exported:
    """What one call of `export` wrote.

    Attributes:
        side: The graph's input is uint8 `[n, side, side, 3]`.
        gap: The largest difference from the model's probabilities, on `checked_on`. Not in 8 bits.
        accuracy: On held-out cases, in 8 bits and without. So too `accepted`.
    """

    path: Path
    side: int
    gap: float | None = None
    checked_on: str = ""
    accuracy: tuple[float, float] | None = None
    accepted: tuple[float, float] | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        if self.accuracy is None or self.accepted is None:
            found = (
                f"Its probabilities are within {self.gap:.1g} of the model's on {self.checked_on}."
            )
        else:
            found = (
                f"In 8 bits, {self.accuracy[0]:.1%} of held-out cases are right and "
                f"{self.accepted[0]:.0%} accepted; without, {self.accuracy[1]:.1%} and "
                f"{self.accepted[1]:.0%}."
            )
        size, shape = self.path.stat().st_size / 1e6, f"[n, {self.side}, {self.side}, 3]"
        return f"Wrote {self.path}, {size:,.1f} MB.\nIts input is uint8 {shape}.\n{found}"


class _Seen(NamedTuple):
    logits: Tensor
    labels: Tensor
    descriptors: list[Tensor]

    def answers(self, novelty: Novelty | None, views: int) -> Prediction:
        layers = novelty and novelty.score(self.descriptors)
        return Prediction(self.logits, self.labels, layer_novelty=layers, views=views)


@dataclass(frozen=True)
class _Graph:
    """An exported network, in the place of the model's own."""

    model: Classifier
    run: Callable[[Tensor], dict[str, Tensor]]

    def see(self, *sets: Images, perturbed: bool = False) -> _Seen:
        batches, parts = [b for images in sets for b in in_batches(images, _IMAGES_AT_ONCE)], []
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


def _by_split(graph: _Graph, images: RunImages, stored: HeldOut) -> HeldOut:
    """Gives the model its new novelty."""
    model, calibration, views = graph.model, images.split("calibration"), stored.answers.views
    if model.novelty is not None:
        train = graph.see(images.split("train", held_out.NOVELTY_IMAGES))
        model.novelty = Novelty.fit(model.novelty.taps, train.descriptors)
    answers = graph.see(calibration, images.split("deferral")).answers(model.novelty, views)
    if not METHODS[images.record.recipe.method].adaptive:
        return replace(stored, answers=answers)
    perturbed = graph.see(*held_out.perturbed_copies(calibration), perturbed=True)
    return replace(stored, answers=answers, perturbed=perturbed.answers(model.novelty, views))


def _by_folds(graph: _Graph, exact: _Graph, images: RunImages, stored: HeldOut) -> HeldOut:
    """The folds' heads are gone, so their logits move as rounding moves those of the final head."""
    model, train, recipe = graph.model, images.split("train"), images.record.recipe
    assert model.novelty is not None
    seen, blank = graph.see(train), Novelty(model.novelty.taps, ())
    if (cases := images.folder.read_cases(images.record)) is None:
        folds = torch.tensor(fold_numbers(train, recipe.data.folds, recipe.data.split_seed))
    else:
        folds = cases.fold
    model.novelty, (layers,) = held_out.cross_fit_novelty(
        blank, 0 * folds, folds, [seen.descriptors]
    )
    logits = stored.answers.logits + seen.logits - exact.see(train).logits
    answers = Prediction(logits, seen.labels, layer_novelty=layers, views=stored.answers.views)
    return replace(stored, answers=answers)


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
def _in_8_bits(folder: RunFolder, record: RunRecord, out: Path) -> Exported:
    # These need the onnx extra.
    from bayes_avu.serving.int8 import quantised
    from bayes_avu.serving.onnx_graph import add_decision, draws_graph, in_chunks, runner
    from bayes_avu.serving.onnx_parts import OneDraw

    _check_refittable(record)
    model, images = folder.load_model(record), RunImages(folder, record)
    ranges = graph_inputs(model, images.split("train", _RANGE_IMAGES).items)
    network = quantised(draws := draws_graph(OneDraw(model)), ranges)
    graph, stored = _Graph(model, runner(network)), folder.read_held_out()
    if record.cross_fitted:
        held = _by_folds(graph, _Graph(model, runner(in_chunks(draws))), images, stored)
    else:
        held = _by_split(graph, images, stored)
    finalize(rounded := replace(record), model, held)
    for note in rounded.own.notes:
        warnings.warn(note, CalibrationWarning, stacklevel=2)
    add_decision(network, model)
    write_graph(network, model, out)
    return Exported(
        out,
        record.preprocessing.decoded_size,
        accuracy=(metrics.accuracy(held.answers), metrics.accuracy(stored.answers)),
        accepted=(rounded.own.deferral.coverage, record.own.deferral.coverage),
    )


def _exact(folder: RunFolder, record: RunRecord, out: Path, images: Any) -> Exported:
    model, source = folder.load_model(record), "your images"
    if images is None:
        source = "sample images, since the run's own are not at hand"
        with suppress(ValueError, OSError):
            images = list(RunImages(folder, record).split("train", CHECKED_IMAGES).items)
            source = "the run's images"
    gap = export_onnx(model, out, images=images)
    return Exported(out, record.preprocessing.decoded_size, gap, source)


def export_run(run: Path, out: Path, images: Any = None, int8: bool = False) -> Exported:
    require_onnx()
    record = (folder := RunFolder(run)).read_finished_record()
    return _in_8_bits(folder, record, out) if int8 else _exact(folder, record, out, images)
