"""The posterior in a model file: all but its means, which are the network's weights."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.prediction.batchnorm import DrawStatistics
from bayes_avu.prediction.posterior_draws import draw_statistics
from bayes_avu.prediction.snapshot import checksum

_SETTINGS = ("dataset_size", "prior_scale", "moped_delta", "kl_weight")


def _posterior_tensors(bnn: BayesianClassifier) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for index, name in enumerate(bnn.bayesian_names):
        tensors[f"raw_scale/{name}"] = bnn.raw_scales[index]
        if (prior_mean := getattr(bnn.prior_means, str(index))) is not None:
            tensors[f"prior_mean/{name}"] = prior_mean
        if (prior_raw_scale := getattr(bnn.prior_raw_scales, str(index))) is not None:
            tensors[f"prior_raw_scale/{name}"] = prior_raw_scale
    return tensors


def store_posterior(stored: Stored, bnn: BayesianClassifier) -> None:
    stored.tensors.update(_posterior_tensors(bnn))
    settings = {name: getattr(bnn, name) for name in _SETTINGS}
    stored.header["posterior"] = settings | {"names": bnn.bayesian_names}
    stored.header["frozen_batch_norms"] = list(bnn.frozen_batch_norms)
    stored.header["noise_names"] = bnn.noise_names


def restore_posterior(stored: Stored, net: nn.Module) -> BayesianClassifier:
    posterior = stored.header["posterior"]
    settings = {name: posterior[name] for name in _SETTINGS}
    bnn = BayesianClassifier(net, select=set(posterior["names"]).__contains__, **settings)
    for index, name in enumerate(bnn.bayesian_names):
        if f"prior_raw_scale/{name}" in stored.tensors:
            for part in (bnn.prior_means, bnn.prior_raw_scales):
                setattr(part, str(index), torch.empty_like(bnn.raw_scales[index]))
    bnn.frozen_batch_norms = stored.header.get("frozen_batch_norms", bnn.frozen_batch_norms)
    bnn.noise_names = stored.header.get("noise_names", {})
    for name, tensor in _posterior_tensors(bnn).items():
        tensor.detach().copy_(stored.tensors[name])
    return bnn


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
