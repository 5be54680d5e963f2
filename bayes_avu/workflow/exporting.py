"""A run's model as an ONNX file, checked on the run's own images."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_avu.serving.exporting import CHECKED_IMAGES, export_onnx, require_onnx
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.store.run_images import RunImages


def export_run(run: Path, out: Path, images: Any = None) -> str:
    """Returns what to tell the user."""
    require_onnx()
    folder = RunFolder(run)
    model = folder.load_model(record := folder.read_finished_record())
    source = "your images"
    if images is None:
        source = "sample images, since the run's own are not at hand"
        with suppress(ValueError, OSError):
            images = list(RunImages(folder, record).split("train", CHECKED_IMAGES).items)
            source = "the run's images"
    gap, side = export_onnx(model, out, images=images), record.preprocessing.decoded_size
    return (
        f"Wrote {out}, {out.stat().st_size / 1e6:,.1f} MB.\n"
        f"Its input is uint8 [n, {side}, {side}, 3].\n"
        f"Its probabilities are within {gap:.1g} of the model's on {source}."
    )
