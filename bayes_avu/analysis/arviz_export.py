"""Predictions and the weight draws behind them, as ArviZ's own container."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from bayes_avu._support.seeding import derive_seed, seeded_generator
from bayes_avu.core.checks import check_count
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.uncertainty import log_probabilities
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.selection import Selection, select_names
from bayes_avu.inference.weights import seeded_draw
from bayes_avu.prediction.snapshot import posterior_checksum

DEFAULT_MAX_WEIGHTS = 10_000

Variables = dict[str, tuple[list[str], Tensor]]


def _dataset(variables: Variables, coordinates: dict[str, Any]) -> xr.Dataset:
    """Each axis gets explicit coordinates, and draws get the one chain that ArviZ expects."""
    arrays = {}
    for name, (dims, values) in variables.items():
        if dims[0] == "draw":
            dims, values = ["chain", *dims], values[None]
        axes = {
            d: coordinates.get(d, np.arange(n)) for d, n in zip(dims, values.shape, strict=True)
        }
        arrays[name] = xr.DataArray(values.numpy().copy(), axes, dims)
    return xr.Dataset(arrays, attrs={"inference_library": "bayes_avu"})


def _last_layer(bnn: BayesianClassifier) -> list[str]:
    layer = bnn.bayesian_names[-1].rpartition(".")[0]
    return [name for name in bnn.bayesian_names if name.rpartition(".")[0] == layer]


def _allowances(sizes: dict[str, int], total: int) -> dict[str, int]:
    """Equal shares of `total`; what a small tensor does not need goes to the larger ones."""
    if total < len(sizes):
        raise ValueError(f"max_weights={total} is less than the {len(sizes)} selected tensors")
    allowed: dict[str, int] = {}
    for name in sorted(sizes, key=sizes.__getitem__):
        allowed[name] = min(sizes[name], total // (len(sizes) - len(allowed)))
        total -= allowed[name]
    return allowed


def _weight_groups(
    prediction: Prediction,
    bnn: BayesianClassifier,
    select: Selection | None,
    max_weights: int,
    coordinates: dict[str, Any],
) -> dict[str, Variables]:
    origin = prediction.origin
    if origin is None or origin.posterior_checksum != posterior_checksum(bnn):
        raise ValueError(
            "this prediction does not come from bnn as it is now, so its weight draws cannot be "
            "made again; call predict(bnn, ...) first"
        )
    check_count("max_weights", max_weights)
    names = _last_layer(bnn) if select is None else select_names(bnn.bayesian_names, select)
    posteriors, priors = bnn.posteriors(), bnn.priors()
    allowed = _allowances({name: posteriors[name].mean.numel() for name in names}, max_weights)
    sources: dict[str, tuple[dict, int]] = {
        "posterior": (posteriors, origin.seed),
        "prior": (priors, derive_seed(origin.seed)),
    }
    groups: dict[str, Variables] = {"posterior": {}, "prior": {}}
    for name in names:
        shape = posteriors[name].event_shape
        kept = torch.arange(allowed[name]) * shape.numel() // allowed[name]
        if thinned := len(kept) < shape.numel():
            dims, coordinates[f"{name}_flat_index"] = [f"{name}_flat_index"], kept.numpy()
        else:
            dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
            if name in _last_layer(bnn) and shape[:1] == (prediction.num_classes,):
                dims[0] = "class"
        for group, (distributions, seed) in sources.items():
            normal = distributions[name].base_dist
            draws = (
                seeded_draw(name, normal.loc, normal.scale, seed, draw, origin.antithetic).cpu()
                for draw in range(prediction.num_draws)
            )
            values = torch.stack([draw.flatten()[kept] if thinned else draw for draw in draws])
            groups[group][name] = (["draw", *dims], values)
    return groups


def _prediction_groups(prediction: Prediction, seed: int) -> dict[str, Variables]:
    log_probs, each = log_probabilities(prediction.logits), ["draw", "example"]
    probs = log_probs.exp()
    sampled = probs.flatten(0, 1).multinomial(1, generator=seeded_generator(seed, "labels"))
    figures = ["predicted", "confidence", "entropy", "expected_entropy"]
    figures += ["mutual_information"] * (prediction.outcomes.num_draws > 1)
    groups: dict[str, Variables] = {
        "posterior_predictive": {
            "label": (each, sampled.view(probs.shape[:2])),
            "probs": ([*each, "class"], probs),
        },
        "uncertainty": {name: (["example"], getattr(prediction, name)) for name in figures},
    }
    if (labels := prediction.labels) is not None:
        groups["observed_data"] = {"label": (["example"], labels)}
        groups["log_likelihood"] = {
            "label": (each, log_probs[:, torch.arange(len(labels)), labels])
        }
    return groups


@torch.no_grad()
def to_arviz(
    prediction: Prediction,
    *,
    bnn: BayesianClassifier | None = None,
    select: Selection | None = None,
    max_weights: int = DEFAULT_MAX_WEIGHTS,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
) -> Any:
    """An `InferenceData` with ArviZ 0.23, and an `xarray.DataTree` with 1.x.

    The groups are `posterior_predictive` (`label`, `probs`) and `uncertainty`; with labels,
    `observed_data` and `log_likelihood`; and with `bnn`, `posterior` and `prior`.

    Args:
        prediction: From `predict`, calibrated or not.
        bnn: The model that made it. `posterior` then holds the very weights behind each draw.
        select: The weights to export, as in `BayesianClassifier`. By default the last layer.
        max_weights: The most weights for each draw. A tensor beyond its share is thinned to evenly
            spaced elements, on an axis `<name>_flat_index`.
        class_names: The coordinates of the `class` axis. By default `bnn.class_names`.
        seed: Picks the sampled labels.
    """
    import arviz  # It takes seconds, and nothing else needs it.

    names = getattr(bnn, "class_names", None) if class_names is None else class_names
    coordinates: dict[str, Any] = {}
    if names is not None:
        if len(names) != prediction.num_classes or len(set(names)) < len(names):
            raise ValueError(f"class_names must be {prediction.num_classes} different names")
        coordinates["class"] = [str(name) for name in names]
    groups = _prediction_groups(prediction, seed)
    if bnn is not None:
        groups |= _weight_groups(prediction, bnn, select, max_weights, coordinates)
    datasets = {name: _dataset(variables, coordinates) for name, variables in groups.items()}
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xr.DataTree.from_dict(datasets)
