"""Predictions and the draws behind them, as ArviZ's own container."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from bayes_avu._support.seeding import derive_seed, seeded_generator
from bayes_avu.core.checks import as_inputs
from bayes_avu.core.choices import check_count
from bayes_avu.core.prediction import DrawOrigin, Maps, Prediction, Samples
from bayes_avu.core.regression import RegressionPrediction
from bayes_avu.core.uncertainty import log_probabilities
from bayes_avu.errors import warn
from bayes_avu.inference.network import BayesianNetwork
from bayes_avu.inference.priors import Selection, scale_site, select_names
from bayes_avu.prediction.latents import draw_latents
from bayes_avu.prediction.predictive import predict

DEFAULT_MAX_WEIGHTS = 10_000

Variables = dict[str, tuple[list[str], Tensor]]
# The values of the latent sites in the draw with this number.
Latents = Callable[[int], Mapping[str, Tensor]]


def _dataset(
    variables: Variables, coordinates: dict[str, Any], chains: int, attributes: dict[str, Any]
) -> xr.Dataset:
    """Each axis gets explicit coordinates, and draws get the chains that ArviZ expects."""
    arrays = {}
    for name, (dims, values) in variables.items():
        if dims[0] == "draw":
            dims = ["chain", *dims]
            values = values.unflatten(0, (chains, -1))
        axes = {
            d: coordinates.get(d, np.arange(n)) for d, n in zip(dims, values.shape, strict=True)
        }
        values = values.float() if values.dtype == torch.bfloat16 else values
        arrays[name] = xr.DataArray(values.numpy().copy(), axes, dims)
    return xr.Dataset(arrays, attrs=dict(attributes))


def _last_layer(bnn: BayesianNetwork) -> list[str]:
    layer = bnn.bayesian_names[-1].rpartition(".")[0]
    return [name for name in bnn.bayesian_names if name.rpartition(".")[0] == layer]


def _allowances(sizes: dict[str, int], total: int) -> dict[str, int]:
    """Equal shares of `total`; what a small tensor does not need goes to the larger ones."""
    check_count("max_weights", total)
    if total < len(sizes):
        raise ValueError(f"max_weights={total} is less than the {len(sizes)} selected tensors")
    allowed: dict[str, int] = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        allowed[name] = min(sizes[name], total // (len(sizes) - len(allowed)))
        total -= allowed[name]
    return allowed


@dataclass
class _Layout:
    """The axes of each exported latent, and the elements that are kept of a large one."""

    dims: dict[str, list[str]] = field(default_factory=dict)
    kept: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, shapes: dict[str, torch.Size], by_class: list[str], most: int) -> "_Layout":
        layout = cls()
        allowed = _allowances({n: s.numel() for n, s in shapes.items()}, most)
        for name, shape in shapes.items():
            layout.dims[name] = [f"{name}_dim_{axis}" for axis in range(len(shape))]
            count = allowed[name]
            if count < shape.numel():
                layout.kept[name] = torch.arange(count, device="cpu") * shape.numel() // count
                layout.dims[name] = [f"{name}_flat_index"]
            elif name in by_class:
                layout.dims[name][0] = "class"
        return layout

    def variables(self, latents: Latents, count: int) -> Variables:
        columns: dict[str, list[Tensor]] = {name: [] for name in self.dims}
        for values in map(latents, range(count)):
            for name, column in columns.items():
                value = values[name].cpu()
                column.append(value.flatten()[self.kept[name]] if name in self.kept else value)
        return {n: (["draw", *self.dims[n]], torch.stack(column)) for n, column in columns.items()}


def _origin_without_prediction(bnn: BayesianNetwork, count: int) -> DrawOrigin:
    bnn.warn_if_only_another_guide_was_trained()
    samples = bnn.samples
    sampling = bnn.sampling
    if samples is not None:
        samples = samples.thinned(count)
    return DrawOrigin(sampling.seed, bnn.checksum(), sampling.antithetic, samples, bnn.beta)


def _recorded_names(samples: Samples, names: list[str]) -> list[str]:
    if too_large := [name for name in names if name in samples.left_out]:
        warn(
            f"the draws of {', '.join(too_large)} were too large to keep, and are left out; "
            "predict with fewer draws to see them"
        )
    return [name for name in names if name not in too_large]


def _classifier_latents(
    bnn: BayesianNetwork, origin: DrawOrigin | None, select: Selection | None
) -> tuple[dict[str, torch.Size], Latents]:
    """The chosen weights and the scales of their priors."""
    names = _last_layer(bnn) if select is None else select_names(bnn.bayesian_names, select)
    every_shape = bnn.latent_shapes()
    sites = names + [scale_site(name) for name in names if scale_site(name) in every_shape]
    if origin is not None and (samples := origin.samples) is not None:
        shapes = {site: every_shape[site] for site in _recorded_names(samples, sites)}
        drawn = {name: values.shape[1:] for name, values in samples.tensors.items()}
        if any(drawn.get(site) != shape for site, shape in shapes.items()):
            raise ValueError("this prediction's draws do not fit bnn; pass the one that made it")
        return shapes, samples.at
    if origin is None or origin.posterior_checksum != bnn.checksum():
        raise ValueError(
            "this prediction does not come from bnn as it is now, so its weight draws cannot be "
            "made again. Predict again, with the same guide= or samples= if it had one"
        )
    draw = partial(bnn.draw, seed=origin.seed, antithetic=origin.antithetic, sites=names)
    return {site: every_shape[site] for site in sites}, draw


def _recorded_latents(
    samples: Samples, select: Selection | None
) -> tuple[dict[str, torch.Size], Latents]:
    names = [*samples.tensors, *samples.left_out]
    names = _recorded_names(samples, names if select is None else select_names(names, select))
    return {name: samples.tensors[name].shape[1:] for name in names}, samples.at


def _label_axes(prediction: Any) -> list[str]:
    extra = len(prediction.shape) - 1
    if extra == 1 and isinstance(prediction, RegressionPrediction):
        return ["example", "target_index"]
    if extra == 1:
        return [
            "example",
            "label_index" if getattr(prediction, "multi_label", False) else "position",
        ]
    return ["example", *["depth", "height", "width"][3 - extra :]]


def _predictive(prediction: Any, generator: torch.Generator) -> Variables:
    each = ["draw", *_label_axes(prediction)]
    if isinstance(prediction, RegressionPrediction):
        sampled = torch.normal(prediction.means, prediction.noises, generator=generator)
        return {"target": (each, sampled), "mean": (each, prediction.means)}
    probs = log_probabilities(prediction.logits).exp()
    sampled = probs.flatten(0, -2).multinomial(1, generator=generator)
    return {"label": (each, sampled.view(probs.shape[:-1])), "probs": ([*each, "class"], probs)}


def _prediction_groups(prediction: Any, seed: int) -> dict[str, Variables]:
    axes = _label_axes(prediction)
    is_regression = isinstance(prediction, RegressionPrediction)
    if is_regression:
        figures = ["mean", "std", "epistemic_std", "aleatoric_std"]
    else:
        figures = ["predicted", "confidence", "entropy", "expected_entropy"]
        figures += ["mutual_information"] * (prediction.of_every_label.num_draws > 1)
    groups = {"uncertainty": {name: (axes, getattr(prediction, name)) for name in figures}}
    name, observed = (
        ("target", prediction.targets) if is_regression else ("label", prediction.labels)
    )
    if observed is not None:
        groups["observed_data"] = {name: (axes, observed)}
    if isinstance(prediction, Maps):
        return groups
    groups["posterior_predictive"] = _predictive(prediction, seeded_generator(seed, "labels"))
    if observed is not None:
        groups["log_likelihood"] = {name: (["draw", *axes], prediction.log_likelihoods())}
    return groups


def _no_guide(x: Any, y: Any = None) -> None:
    """Against it, a model samples every latent from its prior."""


def _from_prior(
    bnn: BayesianNetwork | None, origin: DrawOrigin, inputs: Tensor, count: int
) -> Prediction | None:
    options: dict[str, Any] = {"num_samples": count, "seed": derive_seed(origin.seed), "views": ()}
    try:
        if bnn is None:
            assert origin.model is not None
            return predict(
                origin.model, inputs, guide=_no_guide, obs_site=origin.obs_site, **options
            )
        # The running statistics are far from those of a draw from the prior.
        options["batchnorm"] = "shared" if bnn.reference.inputs is None else "per_draw"
        return predict(bnn, inputs, guide=bnn.sample_prior, **options)
    except (KeyError, NotImplementedError, ValueError) as error:
        # Such as logits that overflow, an improper prior, or a parameter that was since cleared.
        warn(
            f"predicting from the prior failed ({error!r}), so prior_predictive is left out. "
            "Pass prior_predictive=False to skip it"
        )
        return None


def _prior_latents(
    bnn: BayesianNetwork | None, origin: DrawOrigin, prior: Prediction | None, names: list[str]
) -> Latents | None:
    samples = None if prior is None or prior.origin is None else prior.origin.samples
    if samples is not None and set(names) <= set(samples.tensors):
        return samples.at
    if bnn is None:
        return None
    return partial(draw_latents, bnn.sample_prior, derive_seed(origin.seed))


def _class_coordinates(names: Sequence[str] | None, classes: int | None) -> dict[str, Any]:
    if names is None:
        return {}
    if len(set(names)) != len(names) or classes not in (None, len(names)):
        raise ValueError(f"class_names must be {classes or 'all'} different names")
    return {"class": [str(name) for name in names]}


@torch.no_grad()
def to_arviz(
    prediction: Any = None,
    *,
    bnn: BayesianNetwork | None = None,
    select: Selection | None = None,
    max_weights: int = DEFAULT_MAX_WEIGHTS,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    num_samples: int | None = None,
    prior_predictive: Any = True,
) -> Any:
    """An `InferenceData` with ArviZ 0.23, and an `xarray.DataTree` with 1.x.

    A prediction gives `posterior_predictive` (`label`, `probs`) and `uncertainty`; with labels,
    `observed_data` and `log_likelihood`; and from an `MCMC`, its chains and `sample_stats`. With
    `bnn`, or from a Pyro model of your own, there are `posterior`, `prior` and `prior_predictive`.
    The attributes `kl_weight`, `beta` and `temperature` are NaN where they are unknown.

    Args:
        prediction: From `predict`, calibrated or not. `posterior` holds the very draws behind it.
        bnn: The classifier that made it.
        select: The weights or latents to export, as in `BayesianClassifier`. By default `bnn`'s
            last layer, or else all.
        max_weights: The most weights for each draw. A tensor beyond its share is thinned to evenly
            spaced elements, on an axis `<name>_flat_index`.
        class_names: The coordinates of the `class` axis. By default `bnn.class_names`.
        seed: Picks the sampled labels.
        num_samples: Without a prediction, the number of `bnn`'s draws. By default its own.
        prior_predictive: The `[example, ...]` inputs to predict from the prior. `True` takes the
            prediction's first ones, up to 1 MB; `False` leaves the group out.
    """
    import arviz  # It takes seconds, and nothing else needs it.

    if prediction is not None:
        if num_samples not in (None, prediction.num_draws):
            raise ValueError("a prediction has its draws already; give num_samples to predict")
        origin = prediction.origin
        count = prediction.num_draws
        classes = getattr(prediction, "num_classes", None)
        groups = _prediction_groups(prediction, seed)
    elif bnn is not None:
        count = bnn.sampling.but(num_samples=num_samples).num_samples
        classes = None
        groups = {}
        origin = _origin_without_prediction(bnn, count)
    else:
        raise ValueError("to_arviz needs a prediction, or bnn=")
    names = getattr(bnn, "class_names", None) if class_names is None else class_names
    coordinates = _class_coordinates(names, classes)
    samples = None if origin is None else origin.samples
    count = count if samples is None else samples.count

    shapes: dict[str, torch.Size] = {}
    by_class: list[str] = []
    if bnn is not None:
        shapes, posterior = _classifier_latents(bnn, origin, select)
        classes = classes or (None if names is None else len(names))
        by_class = [n for n in _last_layer(bnn) if n in shapes and shapes[n][:1] == (classes,)]
    elif samples is not None:
        shapes, posterior = _recorded_latents(samples, select)
    if origin is not None and shapes:
        layout = _Layout.of(shapes, by_class, max_weights)
        coordinates |= {f"{name}_flat_index": kept.numpy() for name, kept in layout.kept.items()}
        groups["posterior"] = layout.variables(posterior, count)
        inputs = origin.inputs if prior_predictive is True else prior_predictive
        prior = None
        if inputs is not None and inputs is not False and (bnn or origin.model) is not None:
            prior = _from_prior(bnn, origin, as_inputs(inputs), count)
        if prior is not None and not isinstance(prior, Maps):
            generator = seeded_generator(seed, "prior labels")
            groups["prior_predictive"] = _predictive(prior, generator)
        latents = _prior_latents(bnn, origin, prior, list(shapes))
        if latents is not None:
            groups["prior"] = layout.variables(latents, count)
    if samples is not None and samples.stats:
        groups["sample_stats"] = {name: (["draw"], s) for name, s in samples.stats.items()}

    attributes = {
        "inference_library": "bayes_avu",
        "kl_weight": math.nan if bnn is None else bnn.kl_weight,
        "beta": math.nan if origin is None or origin.beta is None else float(origin.beta),
        "temperature": math.nan if prediction is None else float(prediction.temperature),
    }
    chains = 1 if samples is None else samples.chains or 1
    datasets = {
        name: _dataset(variables, coordinates, 1 if "prior" in name else chains, attributes)
        for name, variables in groups.items()
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(attrs=attributes, **datasets)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attributes)} | datasets)
