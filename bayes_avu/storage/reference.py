"""Each draw's BatchNorm statistics in a model file, and the inputs that they come from."""

from contextlib import suppress
from pathlib import Path

from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.reference import DrawStatistics
from bayes_avu.prediction.posterior_sampler import draw_statistics
from bayes_avu.prediction.snapshot import checksum

REFERENCE_FILE = "reference.safetensors"
REFERENCE_FORMAT = ("reference inputs", 1)


def store_reference(stored: Stored, bnn: BayesianClassifier, include_inputs: bool) -> None:
    if bnn.sampling.batchnorm != "per_draw":
        return
    if (statistics := draw_statistics(bnn)) is not None:
        settings = dict(vars(statistics))
        stored.put("draw_statistics", settings.pop("tensors"))
        stored.header["draw_statistics"] = settings
    if include_inputs and bnn.reference.inputs is not None:
        stored.tensors["reference"] = bnn.reference.inputs
        stored.header["reference_fixed"] = bnn.reference.fixed


def restore_reference(path: Path, stored: Stored, bnn: BayesianClassifier) -> None:
    bnn.reference.inputs = stored.tensors.get("reference")
    bnn.reference.fixed = stored.header.get("reference_fixed", False)
    if not (settings := stored.header.get("draw_statistics")):
        return
    bnn.reference.statistics = DrawStatistics(stored.under("draw_statistics"), **settings)
    if bnn.reference.inputs is None and path.name == "model.safetensors":
        # Only other draws need them, and `predict` says so if those are asked for.
        with suppress(OSError, ValueError):
            inputs = read_tensors(path.with_name(REFERENCE_FILE), *REFERENCE_FORMAT).tensors
            if checksum(inputs.values()) == settings["reference_checksum"]:
                bnn.reference.fix(inputs["inputs"])


def write_reference_beside(path: Path, bnn: BayesianClassifier) -> None:
    """A run keeps these training images in its folder, and out of the file that is handed on."""
    if bnn.reference.inputs is not None:
        tensors = {"inputs": bnn.reference.inputs}
        write_tensors(path.with_name(REFERENCE_FILE), *REFERENCE_FORMAT, tensors, {})
