"""Monte Carlo prediction, from data as people hold it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from bayes_avu.core import checks
from bayes_avu.core.checks import IGNORED, as_inputs, as_labels, fitted_to
from bayes_avu.core.choices import BatchNormMode
from bayes_avu.core.prediction import Prediction
from bayes_avu.networks.functional import Inputs, Keywords, layout_of, main_input
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.draws import Draws, Model, draws_of, novelty_of
from bayes_avu.prediction.latents import GivenSamples

Data = Tensor | np.ndarray | Iterable[Any]

_TENSOR_BATCH = 1024
# Of the first inputs, which a prediction keeps for ArviZ's `prior_predictive`: 1 MB.
_KEPT_INPUT_ELEMENTS = 2**18
_INPUT_KEYS = "x, image, images, img, pixel_values, input_ids, input, inputs, features"
_LABEL_KEYS = "y, label, labels, target, targets"


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, Dataset)


def _is_numbers(value: Any) -> bool:
    """Whether it is a plain list of numbers or names, at any depth."""
    while isinstance(value, list | tuple | range) and len(value):
        value = value[0]
    return isinstance(value, int | float | str | np.generic) or getattr(value, "ndim", 1) == 0


def _is_pair(data: Any) -> bool:
    """Whether it is `(x, y)`, and not two batches of inputs."""
    if not (isinstance(data, list | tuple) and len(data) == 2):
        return False
    x, y = data
    if not _is_array(x):
        rows = isinstance(x, list | tuple) and bool(x) and isinstance(x[0], list | tuple)
        return rows and _is_numbers(x) and (_is_array(y) or np.ndim(y) < np.ndim(x))
    if not _is_array(y):
        return y is None or _is_numbers(y)
    if len(x.shape) != len(y.shape) or x.shape[1:] != y.shape[1:]:
        return len(y.shape) < len(x.shape) or x.shape[0] == y.shape[0]
    # Tokens and their labels have one shape, as have two batches. A tuple of indices is a pair.
    whole = not as_inputs(y).is_floating_point()
    if whole and isinstance(data, list) and x.shape == y.shape:
        raise ValueError(
            "a list of two integer arrays of one shape could be inputs and labels, or two batches. "
            "Pass a tuple (x, y) for the first, and [(x1,), (x2,)] for the second"
        )
    return whole and x.shape == y.shape


def _from_mapping(batch: Mapping) -> tuple[Any, Any, dict[str, Tensor]]:
    """The inputs, the labels, and the other keys' numbers. Text, such as a path, is left out."""
    others = dict(batch)
    inputs, labels = (
        [others.pop(key) for key in keys.split(", ") if key in others]
        for keys in (_INPUT_KEYS, _LABEL_KEYS)
    )
    if len(inputs) != 1 or len(labels) > 1:
        raise ValueError(
            f"a batch must be x, (x, y), or a dict with one of the keys {_INPUT_KEYS} "
            f"and at most one of {_LABEL_KEYS}; this has {', '.join(map(str, batch))}"
        )
    keywords = {}
    for key, value in others.items():
        if isinstance(value, Tensor) or np.asarray(value).dtype.kind in "biuf":
            keywords[key] = as_inputs(value)
            if keywords[key].shape[:1] != (len(inputs[0]),):
                raise ValueError(f"the batch's {key!r} must have one row for each example")
    return inputs[0], labels[0] if labels else None, keywords


def _checked(batch: Any) -> tuple[Inputs, Tensor | None]:
    x, y, keywords = batch, None, dict[str, Tensor]()
    if isinstance(batch, Mapping):
        x, y, keywords = _from_mapping(batch)
    elif (
        isinstance(batch, list | tuple) and batch and (not _is_numbers(batch[0]) or _is_pair(batch))
    ):
        x, y = (*batch, None)[:2]
    x = as_inputs(x)
    checks.check_inputs(x)
    if y is not None:
        y = as_labels(y)
        if y.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"labels of shape {tuple(y.shape)} do not fit inputs of shape {tuple(x.shape)}. "
                "Each item of a list or a loader must be a batch, and not one example"
            )
    return Keywords(x, keywords) if keywords else x, y


def _each_batch(data: Data) -> Iterable[Any]:
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        data = DataLoader(data, 256)
    if isinstance(data, DataLoader):
        # It would take a seed from the global generator, even when it does not shuffle.
        loader = copy.copy(data)
        loader.generator = data.generator or torch.Generator()
        return loader
    if _is_array(data) or isinstance(data, Mapping) or _is_pair(data):
        return [data]
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise ValueError(
            f"the data must be inputs x, a pair (x, y), or batches of those; got a "
            f"{type(data).__name__}. For image files, use model.decide()"
        )
    return [as_inputs(data)] if isinstance(data, list | tuple) and _is_numbers(data) else data


def batches(data: Data) -> Iterator[tuple[Inputs, Tensor | None]]:
    """Checked `(x, y or None)` batches."""
    labelled = None
    for batch in _each_batch(data):
        x, y = _checked(batch)
        if labelled not in (None, y is not None):
            raise ValueError("some batches have labels and some have none")
        labelled = y is not None
        for start in range(0, len(x), _TENSOR_BATCH):
            part = slice(start, start + _TENSOR_BATCH)
            yield x[part], None if y is None else y[part]
    if labelled is None:
        raise ValueError("the data is empty: it gave no batches")


def logits_and_novelty(
    source: Draws, x: Inputs, draws: range, novelty: Novelty | None
) -> tuple[Tensor, Tensor | None]:
    """`[draw, example, ..., class]`, and `[example, layer]` if there is a novelty to score."""
    describer = None if novelty is None else Describer(novelty.taps)
    logits = source.logits(x, draws, describer)
    checks.check_logit_shape(logits)
    return logits, novelty.score(describer.descriptors()) if novelty and describer else None


@torch.no_grad()
def predict(
    model: Model,
    data: Data,
    *,
    num_samples: int | None = None,
    seed: int | None = None,
    guide: Callable[..., Any] | None = None,
    samples: GivenSamples | None = None,
    obs_site: str | None = None,
    batchnorm: BatchNormMode | None = None,
    max_memory_mb: int | None = None,
    fast: bool = True,
    antithetic: bool | None = None,
    novelty: Novelty | bool | None = None,
    views: Sequence[str] | None = None,
) -> Prediction:
    """Uncalibrated logits of each draw, for each example.

    Draw s has the same weights for every example and in every call with the same seed. The
    model's buffers and mode are left as they were, and no draw touches torch's global generator.
    Any number of threads may call it on one model.

    Arguments left at `None` come from `model.sampling`, which a model file stores. For a new model
    that means 32 draws, seed 0, `per_draw`, 2,048 MB and no antithetic pairs.

    Args:
        model: A `BayesianClassifier`; an ordinary network, a list of them or an `Ensemble`; or a
            Pyro model `model(x, y=None)`.
        data: `[example, ...]` inputs, a pair `(x, y)`, or an iterable of `x` or `(x, y)` batches.
            A batch may be a dict, with the inputs at a key such as `x`, `image`, `pixel_values` or
            `input_ids`, and any labels at one such as `label`. Its other keys go to the network as
            keyword arguments. With logits for each pixel or token, each of those becomes an
            example, and `groups` says which input it came from. Those labelled −100 are left out.
        num_samples: The number of draws. Ordinary networks give one each, whatever this says.
        seed: Picks the draws.
        guide: Any Pyro guide, for a Pyro model or in place of a `BayesianClassifier`'s own.
        samples: In place of a guide: an `MCMC` that has run, or a dict of `[draw, ...]` or
            `[chain, draw, ...]` tensors by site. All are used, unless `num_samples` thins them.
        obs_site: The label site of a Pyro model that has several categorical ones.
        batchnorm: `per_draw` estimates each draw's statistics from the reference inputs, in the
            layers that a draw can change; `shared` uses the running averages.
        max_memory_mb: The most to spend on draws and activations, beside the model, the data and
            the result. Draws that fit stay cached until the model changes or is dropped.
        fast: Use the fast paths where they reproduce the plain one.
        antithetic: Make a `BayesianClassifier`'s draws in pairs, symmetric about the mean. That
            steadies probabilities and entropy, and makes mutual information a little noisier.
        novelty: From `fit_novelty`, to get `prediction.novelty`. By default the model's own, if it
            has one. `False` leaves it out.
        views: What draws see in turn, after the image itself, such as `["flip"]`. An ordinary
            network runs once more, on the first. `()` turns a model's off.
    """
    rest = batches(data)
    first = next(rest)
    source = draws_of(
        model,
        num_samples=num_samples,
        seed=seed,
        guide=guide,
        samples=samples,
        inputs=first[0],
        obs_site=obs_site,
        batchnorm=batchnorm,
        max_memory_mb=max_memory_mb,
        fast=fast,
        antithetic=antithetic,
        views=views,
    )
    novelty = novelty_of(model, novelty, guide, samples)
    all_logits, labels, scores, input_numbers, kept_inputs = (list[Tensor]() for _ in range(5))
    room = max(1, _KEPT_INPUT_ELEMENTS // max(1, main_input(first[0])[0].numel()))
    seen = 0
    grouped = False
    for x, y in chain([first], rest):
        logits, by_layer = logits_and_novelty(source, x, range(source.num_draws), novelty)
        # Each pixel or token becomes an example. `rows` says which input it came from.
        each = logits.shape[2:-1].numel()
        grouped |= each > 1
        rows = torch.arange(len(x), device="cpu").repeat_interleave(each)
        examples = logits.flatten(1, -2)
        if y is not None:
            y = fitted_to(y, logits.shape[1:]).flatten().cpu()
            counted = y != IGNORED
            labels.append(y[counted])
            rows = rows[counted]
            examples = examples[:, counted]
        all_logits.append(examples)
        input_numbers.append(seen + rows)
        if by_layer is not None:
            scores.append(by_layer[rows])
        # Row i of what is kept must be all that example i came from.
        if examples.shape != logits.shape or layout_of(x) != layout_of(first[0]):
            room = 0
        if seen < room and isinstance(x, Tensor):
            kept_inputs.append(x[: room - seen].to("cpu", copy=True))
        seen += len(x)

    origin = source.origin
    if origin is not None and kept_inputs:
        origin = replace(origin, inputs=torch.cat(kept_inputs))
    logits = torch.cat(all_logits, 1)
    del all_logits
    return Prediction(
        logits,
        torch.cat(labels) if labels else None,
        layer_novelty=torch.cat(scores) if scores else None,
        groups=torch.cat(input_numbers) if grouped else None,
        origin=origin,
        views=len(source.views),
    )
