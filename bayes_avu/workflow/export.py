"""A run's model as an ONNX file: exact, or in 8 bits.

Rounding changes the activations, so the 8-bit graph's novelty and policy are fitted again.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu import metrics
from bayes_avu._support.runtime import progress_bar
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.corruptions import perturb
from bayes_avu.data.images import Images
from bayes_avu.data.splits import fold_numbers
from bayes_avu.deploy import onnx_file
from bayes_avu.errors import CalibrationWarning, warn
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.refit import Draft, refit
from bayes_avu.workflow.run import Run

_IMAGES_AT_ONCE = 64
_RANGE_IMAGES = 64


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
            quality = (
                f"Its probabilities are within {self.gap:.1g} of the model's on {self.checked_on}."
            )
        else:
            quality = (
                f"In 8 bits, {self.accuracy[0]:.1%} of held-out cases are right and "
                f"{self.accepted[0]:.0%} accepted; without, {self.accuracy[1]:.1%} and "
                f"{self.accepted[1]:.0%}."
            )
        size = self.path.stat().st_size / 1e6
        shape = f"[n, {self.side}, {self.side}, 3]"
        return f"Wrote {self.path}, {size:,.1f} MB.\nIts input is uint8 {shape}.\n{quality}"


def _outputs(
    graph: Callable, draft: Draft, sets: list[Images], perturbed: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """An exported network's `[draw, example, class]` logits, and its descriptors if it has any."""
    batches = [batch for images in sets for batch in images.batches(_IMAGES_AT_ONCE)]
    parts = []
    with progress_bar("Refitting", sum(map(len, sets)), "image") as bar:
        for index, batch in enumerate(batches):
            pixels = onnx_file.graph_inputs(draft.model, batch.items)
            if perturbed:
                channels = pixels.movedim(-1, 1)[:, : draft.run.preprocessing.channels]
                pixels = perturb(channels, seed=index).movedim(1, -1).expand_as(pixels)
            parts.append(graph(pixels))
            bar.update(len(batch))
    logits = torch.cat([part["logits"] for part in parts], 1)
    if draft.model.novelty is None:
        return logits, []
    descriptors = torch.cat([part["descriptors"] for part in parts])
    return logits, list(descriptors.split(draft.model.novelty.sizes, 1))


def _by_split(graph: Callable, draft: Draft) -> tuple[Tensor, Tensor | None]:
    """The held-out logits and `layer_novelty`. The draft gets its novelty and perturbed answers."""
    model = draft.model
    run = draft.run
    calibration = run.split("calibration")
    if model.novelty is not None:
        _, descriptors = _outputs(graph, draft, [run.split("train", held_out.NOVELTY_IMAGES)])
        model.novelty = Novelty.fit(model.novelty.watched, descriptors)
    if model.novelty is not None and METHODS[run.recipe.method].adaptive:
        copies = held_out.perturbed_copies(calibration)
        logits, descriptors = _outputs(graph, draft, copies, perturbed=True)
        perturbed = Prediction(
            logits,
            np.tile(np.asarray(calibration.labels), len(copies)),
            layer_novelty=model.novelty.score(descriptors),
            views=draft.held.answers.views,
        )
        draft.held = replace(draft.held, perturbed=perturbed)
    logits, descriptors = _outputs(graph, draft, [calibration, run.split("deferral")])
    return logits, model.novelty and model.novelty.score(descriptors)


def _by_folds(graph: Callable, exact: Callable, draft: Draft) -> tuple[Tensor, Tensor | None]:
    """The folds' heads are gone, so their logits move as rounding moves those of the final head."""
    train = draft.run.split("train")
    settings = draft.run.recipe.data
    if draft.cases is None:
        folds = torch.tensor(fold_numbers(train, settings.folds, settings.split_seed))
    else:
        folds = draft.cases.fold
    logits, descriptors = _outputs(graph, draft, [train])
    blank = Novelty(draft.model.novelty.watched, ())
    draft.model.novelty, (layers,) = held_out.cross_fit_novelty(
        blank, 0 * folds, folds, [descriptors]
    )
    return draft.held.answers.logits + logits - _outputs(exact, draft, [train])[0], layers


@torch.no_grad()
def _in_8_bits(run: Run, out: Path) -> Exported:
    from bayes_avu.deploy import onnx_graph

    if run.updates:
        raise ValueError(
            "--int8 refits the rule on the run's images, and an updated run does not keep its "
            "reviewed ones. Export it without, or train again on the old and new images together"
        )
    if run.cross_fitted and METHODS[run.recipe.method].adaptive:
        raise ValueError(
            "--int8 cannot refit an adaptive temperature on a frozen backbone. Export it without, "
            "or first change the method: bayes-avu train --from RUN --method svi-ts --out RUN2"
        )
    draft = Draft.read(run)
    model = draft.model
    before = draft.held.answers
    draws = onnx_graph.draws_graph(onnx_graph.OneDraw(model))
    ranges = onnx_file.graph_inputs(model, run.split("train", _RANGE_IMAGES).items)
    network = onnx_graph.quantised(draws, ranges)
    graph = onnx_graph.runner(network)
    if run.cross_fitted:
        logits, layers = _by_folds(graph, onnx_graph.runner(onnx_graph.in_chunks(draws)), draft)
    else:
        logits, layers = _by_split(graph, draft)
    after = replace(before, logits=logits, layer_novelty=layers, novelty=None)
    draft.held = replace(draft.held, answers=after)
    refit(draft)
    for note in draft.run.own.notes:
        warn(note, CalibrationWarning)
    onnx_graph.add_decision(network, model)
    onnx_file.write_graph(network, model, out)
    return Exported(
        out,
        run.preprocessing.decoded_size,
        accuracy=(metrics.accuracy(after), metrics.accuracy(before)),
        accepted=(model.deferral.coverage, run.own.deferral.coverage),
    )


def export_run(run_path: Path, out: Path, images: Any, int8: bool) -> Exported:
    onnx_file.require_onnx()
    run = Run.finished(run_path)
    if int8:
        return _in_8_bits(run, out)
    source = "your images"
    if images is None:
        source = "sample images, since the run's own are not at hand"
        with suppress(ValueError, OSError):
            images = list(run.split("train", onnx_file.CHECKED_IMAGES).items)
            source = "the run's images"
    gap = onnx_file.export_onnx(run.load_model(), out, images=images)
    return Exported(out, run.preprocessing.decoded_size, gap, source)
