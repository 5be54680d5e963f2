"""A run's model as an ONNX file, checked on the run's own images."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_avu.serving.onnx_file import CHECKED_IMAGES, export_onnx, require_onnx
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.store.run_images import RunImages


def _export_exact(folder: RunFolder, record: RunRecord, out: Path, images: Any) -> str:
    model, source = folder.load_model(record), "your images"
    if images is None:
        source = "sample images, since the run's own are not at hand"
        with suppress(ValueError, OSError):
            images = list(RunImages(folder, record).split("train", CHECKED_IMAGES).items)
            source = "the run's images"
    gap = export_onnx(model, out, images=images)
    return f"Its probabilities are within {gap:.1g} of the model's on {source}."


def export_run(run: Path, out: Path, images: Any = None, int8: bool = False) -> str:
    """Returns what to tell the user."""
    require_onnx()
    folder = RunFolder(run)
    record = folder.read_finished_record()
    if int8:
        from bayes_avu.workflow.eight_bit import export_in_8_bits  # It needs the onnx extra.

        found = export_in_8_bits(folder, record, out)
    else:
        found = _export_exact(folder, record, out, images)
    side, size = record.preprocessing.decoded_size, out.stat().st_size / 1e6
    return f"Wrote {out}, {size:,.1f} MB.\nIts input is uint8 [n, {side}, {side}, 3].\n{found}"
