"""The posterior in a model file: all but its means, which are the network's weights."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.core.samples import Samples
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.priors import Prior, scale_site, without_event_axes
from bayes_avu.prediction.batchnorm import DrawStatistics
from bayes_avu.prediction.posterior_draws import draw_statistics
from bayes_avu.prediction.snapshot import checksum
from bayes_avu.storage.distributions import describe, rebuilt

_SETTINGS = ("dataset_size", "prior_scale", "moped_delta", "kl_weight", "noise", "beta")
_PRIOR_BUFFERS = {"prior_mean": "prior_means", "prior_raw_scale": "prior_raw_scales"}


def _store_priors(stored: Stored, bnn: BayesianClassifier) -> None:
    given, tensors = bnn.given_priors, dict[str, Tensor]()
    of_weights = given.of_weights
    if getattr(bnn.priors, "__func__", None) is BayesianClassifier.priors:
        for group, attribute in _PRIOR_BUFFERS.items():
            buffers = getattr(bnn, attribute).named_buffers(remove_duplicate=False)
            stored.put(group, {bnn.bayesian_names[int(index)]: t for index, t in buffers})
    elif given.of_scales:
        raise ValueError("a hierarchical prior cannot be saved once priors() is overridden")
    else:
        of_weights = {name: without_event_axes(prior) for name, prior in bnn.priors().items()}
    of_scales = {name: describe(prior, tensors) for name, prior in given.of_scales.items()}
    if None in of_scales.values():
        raise ValueError(
            "a prior_scale can be saved only if it is made of Pyro's or torch's own distributions"
        )
    stored.header["prior"] = {name: describe(prior, tensors) for name, prior in of_weights.items()}
    stored.header["prior_scale"] = of_scales
    stored.put("prior_argument", tensors)
    stored.put("prior_scale_posterior", dict(zip(given.of_scales, given.posteriors, strict=True)))


def _given_priors(path: Path, stored: Stored, prior: Prior | None) -> dict[str, Any]:
    """The arguments `prior` and `prior_scale`, where the file has distributions for them."""
    described = {key: stored.header.get(key) or {} for key in ("prior", "prior_scale")}
    if (None in described["prior"].values()) != (prior is not None):
        raise ValueError(
            f"{path} has a prior of your own making; call load(path, prior=that_prior)"
            if prior is None
            else f"{path} holds its prior already; leave prior= out"
        )
    arguments, tensors = {"prior": prior}, stored.under("prior_argument")
    for key, by_name in described.items():
        if by_name and arguments.get(key) is None:
            arguments[key] = {name: rebuilt(one, tensors) for name, one in by_name.items()}
    return arguments


def _store_samples(stored: Stored, bnn: BayesianClassifier, samples: Samples) -> None:
    stored.put("sample", {name: samples.tensors[name] for name in bnn.bayesian_names})
    scaled = bnn.given_priors.of_scales
    stored.put("prior_scale_sample", {name: samples.tensors[scale_site(name)] for name in scaled})
    stored.put("sample_stat", samples.stats)
    stored.header["samples"] = {"count": samples.count, "chains": samples.chains}


def _stored_samples(stored: Stored, names: Sequence[str]) -> Samples | None:
    if not (settings := stored.header.get("samples")):
        return None
    scales = stored.under("prior_scale_sample")
    tensors = {scale_site(name): scales[name] for name in names if name in scales}
    tensors |= {name: stored.tensors[f"sample/{name}"] for name in names}
    return Samples(tensors, stats=stored.under("sample_stat"), **settings)


def store_posterior(stored: Stored, bnn: BayesianClassifier) -> None:
    stored.put("raw_scale", dict(zip(bnn.bayesian_names, bnn.raw_scales, strict=True)))
    settings = {name: getattr(bnn, name) for name in _SETTINGS}
    stored.header["posterior"] = settings | {"names": bnn.bayesian_names}
    stored.header["frozen_batch_norms"] = list(bnn.frozen_batch_norms)
    stored.header["noise_names"] = bnn.noise_names
    _store_priors(stored, bnn)
    if bnn.samples is not None:
        _store_samples(stored, bnn, bnn.samples)


def restore_posterior(
    path: Path, stored: Stored, net: nn.Module, prior: Prior | None
) -> BayesianClassifier:
    settings = stored.header["posterior"]
    bnn = BayesianClassifier(
        net,
        dataset_size=settings["dataset_size"],
        select=set(settings["names"]).__contains__,
        **_given_priors(path, stored, prior),
    )
    for name in set(_SETTINGS) & set(settings):
        setattr(bnn, name, settings[name])
    bnn.frozen_batch_norms = stored.header.get("frozen_batch_norms", bnn.frozen_batch_norms)
    bnn.noise_names = stored.header.get("noise_names", {})
    for index, (name, raw) in enumerate(zip(bnn.bayesian_names, bnn.raw_scales, strict=True)):
        raw.detach().copy_(stored.tensors[f"raw_scale/{name}"])
        for group, attribute in _PRIOR_BUFFERS.items():
            if (tensor := stored.tensors.get(f"{group}/{name}")) is not None:
                setattr(getattr(bnn, attribute), str(index), torch.empty_like(raw).copy_(tensor))
    for name, held in zip(bnn.given_priors.of_scales, bnn.given_priors.posteriors, strict=True):
        held.detach().copy_(stored.tensors[f"prior_scale_posterior/{name}"])
    bnn.samples = _stored_samples(stored, bnn.bayesian_names)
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
