"""The posterior in a model file: all but its means, which are the network's weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import checksum
from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.core.samples import Samples
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.likelihood import CategoricalLikelihood
from bayes_avu.inference.priors import Prior, scale_site, without_event_axes
from bayes_avu.networks.batchnorm import DrawStatistics
from bayes_avu.prediction.snapshot import draw_statistics
from bayes_avu.storage.distributions import describe, rebuilt

REFERENCE_FILE = "reference.safetensors"
REFERENCE_FORMAT = ("reference inputs", 1)
_SETTINGS = ("dataset_size", "moped_delta", "kl_weight", "noise", "beta")
_NORMAL_PARTS = ("prior_mean", "prior_raw_scale")


def _store_priors(stored: Stored, bnn: BayesianClassifier) -> None:
    of_weights = bnn.prior.of_weights
    if getattr(bnn.priors, "__func__", None) is BayesianClassifier.priors:
        for name in bnn.bayesian_names:
            for group, tensor in zip(_NORMAL_PARTS, bnn.prior.normal(name), strict=True):
                if tensor is not None:
                    stored.put(group, {name: tensor})
    elif bnn.prior.of_scales:
        raise ValueError("a hierarchical prior cannot be saved once priors() is overridden")
    else:
        of_weights = {name: without_event_axes(prior) for name, prior in bnn.priors().items()}
    tensors: dict[str, Tensor] = {}
    of_scales = {name: describe(prior, tensors) for name, prior in bnn.prior.of_scales.items()}
    if None in of_scales.values():
        raise ValueError(
            "a prior_scale can be saved only if it is made of Pyro's or torch's own distributions"
        )
    stored.header["prior"] = {name: describe(prior, tensors) for name, prior in of_weights.items()}
    stored.header["prior_scale"] = of_scales
    stored.put("prior_argument", tensors)


def _guide_parameters(bnn: BayesianClassifier) -> dict[str, Tensor]:
    """By their keys in the file."""
    keys = [f"raw_scale/{name}" for name in bnn.bayesian_names]
    keys += [f"prior_scale_posterior/{name}" for name in bnn.prior.of_scales]
    return dict(zip(keys, [*bnn.raw_scales, *bnn.mean_field.hyperparameters], strict=True))


def _sample_keys(bnn: BayesianClassifier) -> dict[str, str]:
    """The key in the file of each latent site's samples."""
    keys = {scale_site(name): f"prior_scale_sample/{name}" for name in bnn.prior.of_scales}
    return keys | {name: f"sample/{name}" for name in bnn.bayesian_names}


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


def store_posterior(stored: Stored, bnn: BayesianClassifier) -> None:
    if type(bnn.likelihood) is not CategoricalLikelihood:
        raise ValueError("a model file cannot hold a likelihood of your own; keep its state_dict()")
    settings = {name: getattr(bnn, name) for name in (*_SETTINGS, "prior_scale")}
    stored.header["posterior"] = settings | {"names": bnn.bayesian_names}
    stored.header["frozen_batch_norms"] = list(bnn.frozen_batch_norms)
    stored.header["noise_names"] = bnn.noise_names
    stored.tensors.update(_guide_parameters(bnn))
    _store_priors(stored, bnn)
    if bnn.samples is not None:
        for site, key in _sample_keys(bnn).items():
            stored.tensors[key] = bnn.samples.tensors[site]
        stored.put("sample_stat", bnn.samples.stats)
        stored.header["samples"] = {"count": bnn.samples.count, "chains": bnn.samples.chains}


def restore_posterior(
    path: Path, stored: Stored, net: nn.Module, prior: Prior | None
) -> BayesianClassifier:
    header, tensors = stored.header, stored.tensors
    settings = header["posterior"]
    bnn = BayesianClassifier(
        net,
        dataset_size=settings["dataset_size"],
        select=set(settings["names"]).__contains__,
        **_given_priors(path, stored, prior),
    )
    for name in set(_SETTINGS) & set(settings):
        setattr(bnn, name, settings[name])
    bnn.prior.scale = settings["prior_scale"]
    bnn.frozen_batch_norms = header.get("frozen_batch_norms", bnn.frozen_batch_norms)
    bnn.noise_names = header.get("noise_names", {})
    for key, parameter in _guide_parameters(bnn).items():
        parameter.detach().copy_(tensors[key])
    for name, like in bnn.means().items():
        parts = (tensors.get(f"{group}/{name}") for group in _NORMAL_PARTS)
        mean, raw = (None if part is None else torch.empty_like(like).copy_(part) for part in parts)
        bnn.prior.set_normal(name, mean, raw)
    if header.get("samples"):
        values = {site: tensors[key] for site, key in _sample_keys(bnn).items()}
        bnn.samples = Samples(values, stats=stored.under("sample_stat"), **header["samples"])
    return bnn


def store_reference(stored: Stored, bnn: BayesianClassifier, include_inputs: bool) -> None:
    if bnn.sampling.batchnorm != "per_draw":
        return
    statistics = draw_statistics(bnn)
    if statistics is not None:
        settings = dict(vars(statistics))
        del settings["frozen"]  # The posterior's own record has them.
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
    bnn.reference.statistics = DrawStatistics(
        stored.under("draw_statistics"), frozen=bnn.frozen_batch_norms, **settings
    )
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
