"""The posterior and its prior in a model file. The means are the network's weights."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyro.distributions
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from bayes_avu._support.seeding import SeededLocally, checksum
from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.core.prediction import Samples
from bayes_avu.deploy.classifier import BayesianClassifier, BayesianModel, BayesianRegressor
from bayes_avu.inference.likelihood import CategoricalLikelihood, NormalLikelihood
from bayes_avu.inference.priors import Prior, scale_site
from bayes_avu.networks.batchnorm import DrawStatistics
from bayes_avu.prediction.snapshot import draw_statistics

_NO_PARAMETERS = ("validate_args", "cache_size")


def _library_class(name: str) -> type:
    for library in (pyro.distributions, pyro.distributions.transforms):
        kind = getattr(library, name, None)
        if isinstance(kind, type) and issubclass(kind, Distribution | Transform):
            return kind
    raise ValueError(f"this version of Pyro has no distribution called {name!r}; upgrade pyro-ppl")


def _arguments(value: Distribution | Transform) -> dict[str, Any]:
    """Of alternatives that default to `None`, such as `probs` and `logits`, it takes one."""
    parameters = inspect.signature(type(value)).parameters
    names = [name for name in parameters if name not in _NO_PARAMETERS]
    alternatives = [name for name in names if parameters[name].default is None]
    chosen = [name for name in alternatives if name in vars(value)][:1]
    return {
        name: getattr(value, "base_dist" if name == "base_distribution" else name)
        for name in names
        if name in chosen or name not in alternatives
    }


def _described(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = value
        return {"tensor": key}
    if isinstance(value, list | tuple):
        return [_described(item, tensors) for item in value]
    if isinstance(value, bool | int | float | str):
        return value
    if not type(value).__module__.startswith(("pyro.distributions.", "torch.distributions.")):
        raise TypeError(f"{type(value).__name__} is no class of Pyro's or torch's")
    arguments = {name: _described(item, tensors) for name, item in _arguments(value).items()}
    return {"class": type(value).__name__, "arguments": arguments}


def rebuilt(description: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(description, list):
        return [rebuilt(item, tensors) for item in description]
    if not isinstance(description, dict):
        return description
    if "tensor" in description:
        return tensors[description["tensor"]]
    arguments = {name: rebuilt(item, tensors) for name, item in description["arguments"].items()}
    return _library_class(description["class"])(**arguments)


def describe(distribution: Distribution, tensors: dict[str, Tensor]) -> dict | None:
    """JSON that `rebuilt` turns into the same density, or `None`. Its tensors join `tensors`."""
    with_arguments = dict(tensors)
    try:
        description = _described(distribution, with_arguments)
        with SeededLocally("priors"):
            points = distribution.sample((4,))
        original, again = (
            d.log_prob(points) for d in (distribution, rebuilt(description, with_arguments))
        )
        same = torch.allclose(original, again, rtol=1e-4, atol=1e-5)
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return None
    if same:
        tensors.update(with_arguments)
    return description if same else None


REFERENCE_FILE = "reference.safetensors"
REFERENCE_FORMAT = ("reference inputs", 1)
_SETTINGS = ("dataset_size", "moped_delta", "kl_weight", "noise", "beta")
_NORMAL_PARTS = ("prior_mean", "prior_raw_scale")


def _store_priors(stored: Stored, bnn: BayesianModel) -> None:
    for name in bnn.bayesian_names:
        for group, tensor in zip(_NORMAL_PARTS, bnn.prior.normal(name), strict=True):
            if tensor is not None:
                stored.put(group, {name: tensor})
    tensors: dict[str, Tensor] = {}
    of_scales = {name: describe(prior, tensors) for name, prior in bnn.prior.of_scales.items()}
    if None in of_scales.values():
        raise ValueError(
            "a prior_scale can be saved only if it is made of Pyro's or torch's own distributions"
        )
    stored.header["prior"] = {
        name: describe(prior, tensors) for name, prior in bnn.prior.of_weights.items()
    }
    stored.header["prior_scale"] = of_scales
    stored.put("prior_argument", tensors)


def _guide_parameters(bnn: BayesianModel) -> dict[str, Tensor]:
    """By their keys in the file."""
    keys = [f"raw_scale/{name}" for name in bnn.bayesian_names]
    keys += [f"prior_scale_posterior/{name}" for name in bnn.prior.of_scales]
    return dict(zip(keys, [*bnn.raw_scales, *bnn.mean_field.hyperparameters], strict=True))


def _sample_keys(bnn: BayesianModel) -> dict[str, str]:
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
    arguments = {"prior": prior}
    tensors = stored.under("prior_argument")
    for key, by_name in described.items():
        if by_name and arguments.get(key) is None:
            arguments[key] = {name: rebuilt(one, tensors) for name, one in by_name.items()}
    return arguments


def store_posterior(stored: Stored, bnn: BayesianModel) -> None:
    if type(bnn.likelihood) not in (CategoricalLikelihood, NormalLikelihood):
        raise ValueError("a model file cannot hold a likelihood of your own; keep its state_dict()")
    stored.header["task"] = vars(bnn.likelihood)
    settings = {name: getattr(bnn, name) for name in _SETTINGS}
    stored.header["posterior"] = settings | {
        "names": bnn.bayesian_names,
        "prior_scales": bnn.prior.scales,
    }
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
) -> BayesianModel:
    tensors, header = stored
    settings = header["posterior"]
    kind = BayesianRegressor if "heteroscedastic" in header["task"] else BayesianClassifier
    bnn = kind(
        net,
        dataset_size=settings["dataset_size"],
        select=set(settings["names"]).__contains__,
        **header["task"],
        **_given_priors(path, stored, prior),
    )
    for name in set(_SETTINGS) & set(settings):
        setattr(bnn, name, settings[name])
    bnn.prior.scales = settings["prior_scales"]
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


def store_reference(stored: Stored, bnn: BayesianModel, include_inputs: bool) -> None:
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


def restore_reference(path: Path, stored: Stored, bnn: BayesianModel) -> None:
    bnn.reference.inputs = stored.tensors.get("reference")
    bnn.reference.fixed = stored.header.get("reference_fixed", False)
    settings = stored.header.get("draw_statistics")
    if not settings:
        return
    bnn.reference.statistics = DrawStatistics(
        stored.under("draw_statistics"), frozen=bnn.frozen_batch_norms, **settings
    )
    if bnn.reference.inputs is None and path.name == "model.safetensors":
        # Only other draws need them, and `predict` says so if those are asked for.
        with suppress(OSError, ValueError):
            inputs = read_tensors(path.with_name(REFERENCE_FILE), REFERENCE_FORMAT).tensors
            if checksum(inputs.values()) == settings["reference_checksum"]:
                bnn.reference.fix(inputs["inputs"])


def write_reference_beside(path: Path, bnn: BayesianModel) -> None:
    """A run keeps these training images in its folder, and out of the file that is handed on."""
    if bnn.reference.inputs is not None:
        tensors = {"inputs": bnn.reference.inputs}
        write_tensors(path.with_name(REFERENCE_FILE), REFERENCE_FORMAT, tensors, {})
