"""A run's model as an ONNX file, checked on the run's own images."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bayes_avu import metrics
from bayes_avu._support.progress import progress_bar
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.images import Images
from bayes_avu.errors import CalibrationWarning
from bayes_avu.inference.base import Classifier
from bayes_avu.serving import exporting
from bayes_avu.serving.onnx_parts import OneDraw
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.store.run_images import RunImages
from bayes_avu.workflow.training.calibrating import HeldOut, fit_method
from bayes_avu.workflow.training.passes import in_batches

if TYPE_CHECKING:
    import onnx

_IMAGES_AT_ONCE = 32


def _answers(network: "onnx.ModelProto", model: Classifier, images: Images) -> Prediction:
    from bayes_avu.serving.onnx_graph import run_graph

    def batches() -> Iterator[Tensor]:
        with progress_bar("Calibrating", len(images), "image") as bar:
            for batch in in_batches(images, _IMAGES_AT_ONCE):
                yield exporting.graph_inputs(model, batch.items)
                bar.update(len(batch))

    parts = [
        Prediction(own["logits"], layer_novelty=own.get("layer_novelty"))
        for own in run_graph(network, batches())
    ]
    return Prediction.concatenate(parts).with_labels(torch.tensor(images.labels))


def _moved(
    held_out: Prediction, exact: Prediction, rounded: Prediction, spread: Tensor
) -> Prediction:
    """Cross-fitted answers, moved by what rounding does to the same images in the final model."""
    # Rounding adds to a squared distance, and novelty is that distance's scaled logarithm.
    own, before, after = (
        (torch.as_tensor(part.layer_novelty) * spread).exp() for part in (held_out, exact, rounded)
    )
    layers = (own + after - before).maximum(own / 2).log() / spread
    logits = held_out.logits + rounded.logits - exact.logits
    return Prediction(logits, held_out.labels, layer_novelty=layers)


def _export_int8(folder: RunFolder, record: RunRecord, model: Classifier, out: Path) -> str:
    from bayes_avu.serving.onnx_graph import network_graph
    from bayes_avu.serving.quantising import quantised

    if record.updates:
        raise ValueError(
            "--int8 refits the rule, and an updated run does not keep its reviewed images"
        )
    images, stored = RunImages(folder, record), folder.read_validation()
    network = quantised(exact := network_graph(OneDraw(model)))
    if record.cross_fitted:
        assert model.novelty is not None
        train, spread = images.split("train"), model.novelty.domains[0].spread
        before, after = (_answers(own, model, train) for own in (exact, network))
        first = second = _moved(stored, before, after, spread)
    else:
        first, second = (
            _answers(network, model, images.split(n)) for n in ("calibration", "deferral")
        )
    held = HeldOut(first, second, earlier=record.own.calibration)
    posthoc = METHODS[record.recipe.method].posthoc
    fitted = fit_method(held, posthoc, record.recipe.calibration, record.class_names)
    for note in fitted.notes:
        warnings.warn(note, CalibrationWarning, stacklevel=2)
    model.calibration, model.deferral, model.candidates = (
        fitted.calibration,
        fitted.deferral,
        fitted.candidates,
    )
    exporting.write_graph(exporting.with_decision(network, model), model, out)
    return (
        f"In 8 bits, {metrics.accuracy(held.whole):.1%} of held-out cases are right and "
        f"{fitted.deferral.coverage:.0%} accepted; without, {metrics.accuracy(stored):.1%} and "
        f"{record.own.deferral.coverage:.0%}."
    )


@torch.no_grad()
def export_run(run: Path, out: Path, images: Any = None, int8: bool = False) -> str:
    """Returns what to tell the user."""
    exporting.require_onnx()
    folder = RunFolder(run)
    model, source = folder.load_model(record := folder.read_finished_record()), "your images"
    if int8:
        found = _export_int8(folder, record, model, out)
    else:
        if images is None:
            source = "sample images, since the run's own are not at hand"
            with suppress(ValueError, OSError):
                images = RunImages(folder, record).split("train", exporting.CHECKED_IMAGES).items
                source = "the run's images"
        gap = exporting.export_onnx(model, out, images=images)
        found = f"Its probabilities are within {gap:.1g} of the model's on {source}."
    side, size = record.preprocessing.decoded_size, out.stat().st_size / 1e6
    return f"Wrote {out}, {size:,.1f} MB. Its input is uint8 [n, {side}, {side}, 3].\n{found}"
