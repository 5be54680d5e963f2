"""Monte Carlo prediction, from data as people hold it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core import checks
from bayes_avu.core.checks import IGNORED, as_inputs
from bayes_avu.core.choices import BatchNormMode
from bayes_avu.core.outcomes import Outcomes, reduce_draws
from bayes_avu.core.prediction import Maps, Prediction
from bayes_avu.core.regression import RegressionPrediction
from bayes_avu.core.uncertainty import entropy_of, log_probabilities
from bayes_avu.inference.likelihood import CategoricalLikelihood, NormalLikelihood
from bayes_avu.networks.functional import Inputs, Keywords, checked_inputs, layout_of, main_input
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.posthoc.temperature import Calibration
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.draws import Draws, Model, draws_of, novelty_of
from bayes_avu.prediction.latents import GivenSamples

Data = Tensor | np.ndarray | Iterable[Any]

_TENSOR_BATCH = 1024
# Of the first inputs, which a prediction keeps for ArviZ's `prior_predictive`: 1 MB.
_KEPT_INPUT_ELEMENTS = 2**18
_LABEL_KEYS = ["y", "label", "labels", "target", "targets"]
# With several labels for each example: the most logits to keep, the size of the sample that is
# kept of more, and how many are made at a time.
_MOST_LOGITS = 2**27
_SAMPLED_LOGITS = 2**24
_LOGITS_AT_ONCE = 2**22


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, Dataset)


def _is_numbers(value: Any) -> bool:
    """Whether it is a plain list of numbers or names, at any depth."""
    while isinstance(value, list | tuple | range) and len(value):
        value = value[0]
    return isinstance(value, int | float | str | np.generic) or getattr(value, "ndim", 1) == 0


def _is_pair(data: Any, takes_floats: bool = False) -> bool:
    """Whether it is `(x, y)`, and not two batches of inputs. Some tasks' labels are floats."""
    if not (isinstance(data, list | tuple) and len(data) == 2):
        return False
    x, y = data
    if isinstance(x, Mapping):
        return not isinstance(y, Mapping)
    if not _is_array(x):
        rows = isinstance(x, list | tuple) and bool(x) and isinstance(x[0], list | tuple)
        return rows and _is_numbers(x) and (_is_array(y) or np.ndim(y) < np.ndim(x))
    if not _is_array(y):
        return y is None or _is_numbers(y)
    if len(x.shape) != len(y.shape) or x.shape[1:] != y.shape[1:]:
        return len(y.shape) < len(x.shape) or x.shape[0] == y.shape[0]
    # Tokens and their labels have one shape, as have two batches. A tuple of indices is a pair.
    whole = not as_inputs(y).is_floating_point() or (takes_floats and isinstance(data, tuple))
    if whole and isinstance(data, list) and x.shape == y.shape:
        raise ValueError(
            "a list of two integer arrays of one shape could be inputs and labels, or two batches. "
            "Pass a tuple (x, y) for the first, and [(x1,), (x2,)] for the second"
        )
    return whole and x.shape == y.shape


def _from_mapping(batch: Mapping) -> tuple[dict, Any]:
    """The inputs, and any labels."""
    inputs = dict(batch)
    labels = [inputs.pop(key) for key in _LABEL_KEYS if key in inputs]
    if not inputs or len(labels) > 1:
        raise ValueError(
            "a batch must be x, (x, y), or a dict of inputs with at most one of the keys "
            f"{', '.join(_LABEL_KEYS)}; this has {', '.join(map(str, batch))}"
        )
    return inputs, labels[0] if labels else None


def _checked(batch: Any) -> tuple[Inputs, Tensor | None]:
    x = batch
    y = None
    if isinstance(batch, Mapping):
        x, y = _from_mapping(batch)
    elif (
        isinstance(batch, list | tuple) and batch and (not _is_numbers(batch[0]) or _is_pair(batch))
    ):
        x, y = (*batch, None)[:2]
    x = checked_inputs(x)
    if isinstance(x, Keywords) and len(x.tensors) == 1 and isinstance(batch, Mapping):
        x = main_input(x)
    if y is not None:
        y = checks.as_targets(y)
        if y.shape[:1] != (len(x),):
            raise ValueError(
                f"labels of shape {tuple(y.shape)} do not fit inputs of shape "
                f"{tuple(main_input(x).shape)}. "
                "Each item of a list or a loader must be a batch, and not one example"
            )
    return x, y


def _each_batch(data: Data, takes_floats: bool) -> Iterable[Any]:
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        data = DataLoader(data, 256)
    if isinstance(data, DataLoader):
        # It would take a seed from the global generator, even when it does not shuffle.
        loader = copy.copy(data)
        loader.generator = data.generator or torch.Generator()
        return loader
    if _is_array(data) or isinstance(data, Mapping) or _is_pair(data, takes_floats):
        return [data]
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise ValueError(
            f"the data must be inputs x, a pair (x, y), or batches of those; got a "
            f"{type(data).__name__}. For image files, use model.decide()"
        )
    return [as_inputs(data)] if isinstance(data, list | tuple) and _is_numbers(data) else data


def batches(data: Data, takes_floats: bool = False) -> Iterator[tuple[Inputs, Tensor | None]]:
    """Checked `(x, y or None)` batches."""
    labelled = None
    for batch in _each_batch(data, takes_floats):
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
    describer = None if novelty is None else Describer(novelty.watched)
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
    calibration: Calibration | None = None,
    **task: Any,
) -> Any:
    """The answer of each draw, for each example.

    Draw s has the same weights for every example and in every call with the same seed. The
    model's buffers and mode are left as they were, and no draw touches torch's global generator.
    Any number of threads may call it on one model.

    Arguments left at `None` come from `model.sampling`, which a model file stores. For a new model
    that means 32 draws, seed 0, `per_draw`, 2,048 MB and no antithetic pairs.

    Args:
        model: A `BayesianClassifier` or `BayesianRegressor`; an ordinary network, a list of them or
            an `Ensemble`; or a Pyro model `model(x, y=None)`.
        data: `[example, ...]` inputs, a pair `(x, y)`, or an iterable of `x` or `(x, y)` batches.
            A dict as `x` is keyword arguments. A whole batch may be a dict too, with its labels
            at a key such as `label`.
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
        calibration: Applied to the result. Without one it is uncalibrated, also for a loaded model.
        **task: For ordinary networks: `class_axis`, `ignore_index` and `multi_label`, as in
            `BayesianClassifier`.

    Returns:
        A `Prediction`; `Maps`, if an example has several labels and their logits would take over
        512 MB; or a `RegressionPrediction`.
    """
    likelihood = getattr(getattr(model, "__self__", model), "likelihood", None)
    is_plain = likelihood == CategoricalLikelihood() or likelihood is guide is samples is None
    rest = batches(data, takes_floats=bool(task) or not is_plain)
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
    if task:
        source.likelihood = CategoricalLikelihood(**task)
    each_batch: Iterable = chain([first], rest)
    shape = source.logit_shape(first[0])
    if len(shape) > 1 and isinstance(source.likelihood, CategoricalLikelihood):
        if source.likelihood.class_axis == -1:
            checks.warn_if_classes_come_first(shape, main_input(first[0]).shape[1:])
        each_batch = list(each_batch)
        total = source.num_draws * shape.numel() * sum(len(x) for x, _ in each_batch)
        if total > _MOST_LOGITS and len({layout_of(x) for x, _ in each_batch}) == 1:
            return _maps(source, each_batch, shape, _SAMPLED_LOGITS / total, calibration)
    prediction = _every_draw(source, each_batch, novelty_of(model, novelty, guide, samples))
    return prediction if calibration is None else calibration.apply(prediction)


def _every_draw(source: Draws, each_batch: Iterable, novelty: Novelty | None) -> Any:
    all_logits, targets, scores, kept_inputs = (list[Tensor]() for _ in range(4))
    layouts = set()
    seen = 0
    for x, y in each_batch:
        logits, by_layer = logits_and_novelty(source, x, range(source.num_draws), novelty)
        all_logits.append(logits)
        if y is not None:
            targets.append(source.likelihood.targets(y, logits.shape[1:])[0].cpu())
        if by_layer is not None:
            scores.append(by_layer)
        layouts.add(layout_of(x))
        room = max(1, _KEPT_INPUT_ELEMENTS // max(1, main_input(x)[0].numel()))
        if seen < room and isinstance(x, Tensor) and len(layouts) == 1:
            kept_inputs.append(x[: room - seen].to("cpu", copy=True))
        seen += len(x)
    origin = source.origin
    if origin is not None and kept_inputs:
        origin = replace(origin, inputs=torch.cat(kept_inputs))

    if len({logits.shape[2:] for logits in all_logits}) > 1:
        return _of_many_sizes(all_logits, targets)
    logits = torch.cat(all_logits, 1)
    del all_logits
    labels = torch.cat(targets) if targets else None
    if isinstance(source.likelihood, NormalLikelihood):
        checks.check_logit_values(logits)
        if labels is not None:  # As they came, so that subtracting them does not broadcast.
            labels = labels.view(-1, *y.shape[1:])
            logits = logits.view(len(logits), *labels.shape, 2)
        return RegressionPrediction(logits[..., 0], logits[..., 1], labels, origin=origin)
    missing = labels is not None and labels.ndim == 1 and IGNORED in labels
    prediction = Prediction(
        logits,
        None if missing else labels,
        layer_novelty=torch.cat(scores) if scores else None,
        origin=origin,
        views=len(source.views),
        multi_label=getattr(source.likelihood, "multi_label", False),
    )
    if missing and labels is not None:
        return prediction[labels != IGNORED].with_labels(labels[labels != IGNORED])
    return prediction


def _of_many_sizes(all_logits: list[Tensor], targets: list[Tensor]) -> Prediction:
    """Texts of several lengths have no common shape, so each label becomes an example."""
    parts = []
    seen = 0
    for logits, labels in zip_longest(all_logits, targets):
        groups = seen + torch.arange(logits.shape[1], device="cpu")
        parts.append(Prediction(logits, labels, groups=groups).flattened())
        seen += len(groups)
    return Prediction.concatenate(parts)


def _maps(
    source: Draws, each_batch: list, shape: torch.Size, rate: float, calibration: Calibration | None
) -> Maps:
    """Sum the draws as they come, and keep the logits of the share `rate` of the labels."""
    temperature = 1 if calibration is None else calibration.temperatures(None)
    size = max(1, _LOGITS_AT_ONCE // shape.numel())
    labels_each = shape[:-1].numel()
    count = sum(len(x) for x, _ in each_batch)
    generator = seeded_generator("maps")
    columns: dict[str, Tensor] = {}
    samples = []
    start = 0
    for x, y in each_batch:
        for first in range(0, len(x), size):
            part = x[first : first + size]
            places = start + torch.arange(len(part) * labels_each, device="cpu")
            chosen = torch.rand(len(places), generator=generator, device="cpu") < rate
            labels = None
            if y is not None:
                wanted = torch.Size([len(part), *shape])
                labels = (
                    source.likelihood.targets(y[first : first + size], wanted)[0].cpu().flatten()
                )
                chosen &= labels != IGNORED
            probs = torch.zeros(len(places), shape[-1], device="cpu")
            noise = torch.zeros(len(places), device="cpu")
            # Made whole at the start: many small tensors would pin down the freed large ones.
            kept = probs.new_empty(source.num_draws, int(chosen.sum()), shape[-1])
            for draw in range(source.num_draws):
                logits = source.logits(part, range(draw, draw + 1)).reshape(probs.shape)
                checks.check_logit_values(logits)
                kept[draw] = logits[chosen]
                log_probs = log_probabilities(logits / temperature)
                probs += log_probs.exp()
                noise += entropy_of(log_probs)
            _, outcomes = reduce_draws(log_probabilities(probs.log())[None], 1, labels)
            information = (outcomes.entropy - noise / source.num_draws).clamp_min(0)
            for name, figure in replace(outcomes, mutual_information=information).tensors().items():
                if name not in columns:
                    dtype = torch.float32 if figure.is_floating_point() else torch.int32
                    columns[name] = figure.new_empty(count * labels_each, dtype=dtype)
                columns[name][start : start + len(places)] = figure
            if chosen.any():
                known = None if labels is None else labels[chosen]
                samples.append(Prediction(kept, known, groups=places[chosen] // labels_each))
            start += len(places)
    sample = replace(Prediction.concatenate(samples), origin=source.origin)
    figures = Outcomes(source.num_draws, shape[-1], **columns)
    sample = sample if calibration is None else calibration.apply(sample)
    return Maps(figures, torch.Size([count, *shape[:-1]]), sample)
