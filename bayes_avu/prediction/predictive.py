"""Monte Carlo prediction."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from bayes_avu._support.seeding import keeping_global_generator
from bayes_avu.core.choices import BatchNormMode
from bayes_avu.core.prediction import Prediction
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.draws import Draws, Model, draws_of, novelty_of
from bayes_avu.prediction.inputs import Data, as_examples, batches
from bayes_avu.prediction.latents import GivenSamples
from bayes_avu.prediction.views import view_names

# Of the first inputs, which a prediction keeps for ArviZ's `prior_predictive`: 1 MB.
_KEPT_INPUT_ELEMENTS = 2**18


def logits_and_novelty(
    source: Draws, x: Tensor, draws: range, novelty: Novelty | None
) -> tuple[Tensor, Tensor | None]:
    """`[draw, example, ..., class]`, and `[example, layer]` if there is a novelty to score."""
    if novelty is None:
        return source.logits(x, draws), None
    describer = Describer(novelty.taps)
    return source.logits(x, draws, describer), novelty.score(describer.descriptors())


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
    model's buffers and mode, and the global random state, are left as they were. Any number of
    threads may call it on one model.

    Arguments left at `None` come from `model.sampling`, which a model file stores. For a new model
    that means 32 draws, seed 0, `per_draw`, 2,048 MB and no antithetic pairs.

    Args:
        model: A `BayesianClassifier`; an ordinary network, a list of them or an `Ensemble`; or a
            Pyro model `model(x, y=None)`.
        data: `[example, ...]` inputs, a pair `(x, y)`, or an iterable of `x` or `(x, y)` batches.
            With labels for each pixel or token, each of those becomes an example. Those labelled
            −100 are left out.
        num_samples: The number of draws. Ordinary networks give one each, whatever this says.
        seed: Picks the draws.
        guide: Any Pyro guide, for a Pyro model or in place of a `BayesianClassifier`'s own.
        samples: In place of a guide: an `MCMC` that has run, or a dict of `[draw, ...]` or
            `[chain, draw, ...]` tensors by site. All are used, unless `num_samples` thins them.
        obs_site: The label site of a Pyro model that has several categorical ones.
        batchnorm: `per_draw` estimates each draw's statistics from the reference inputs;
            `shared` uses the running averages.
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
    parts, kept, seen = [], list[Tensor](), 0
    with keeping_global_generator():
        first = next(rest := batches(data))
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
        room = max(1, _KEPT_INPUT_ELEMENTS // max(1, first[0][0].numel()))
        for x, y in chain([first], rest):
            logits, scores = logits_and_novelty(source, x, range(source.num_draws), novelty)
            parts.append(as_examples(logits, y, scores))
            # Row i of what is kept must be example i.
            if parts[-1][0].shape != logits.shape or x.shape[1:] != first[0].shape[1:]:
                room = 0
            if seen < room:
                kept.append(x[: room - seen].to("cpu", copy=True))
            seen += len(x)
    joined, labels, scores = (
        None if column[0] is None else torch.cat(column, axis)
        for column, axis in zip(zip(*parts, strict=True), (1, 0, 0), strict=True)
    )
    del parts
    origin = source.origin
    if origin is not None and kept:
        origin = replace(origin, inputs=torch.cat(kept))
    count = len(view_names(source))
    return Prediction(joined, labels, layer_novelty=scores, origin=origin, views=count)
