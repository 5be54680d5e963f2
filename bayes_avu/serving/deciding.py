"""From images to decisions. `model.decide` and the command line both come through here."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.decoding import Item, decode_many
from bayes_avu.data.folders import walk_images
from bayes_avu.data.images import as_tensor
from bayes_avu.inference.base import Classifier
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.prediction.adaptation import check_adaptable, predict_adapted
from bayes_avu.prediction.predictive import predict
from bayes_avu.prediction.sequential import predict_sequential
from bayes_avu.serving.decisions import CANDIDATE_SEPARATOR, Decisions

IMAGES_PER_BATCH = 256


def deciding_parts(model: Classifier) -> tuple[Preprocessing, DeferralRule]:
    if model.preprocessing is None:
        raise ValueError(
            "the model does not know how images become its inputs; set model.preprocessing to a "
            "Preprocessing, or call predict on tensors"
        )
    if model.deferral is None:
        raise ValueError("the model has no deferral rule; set model.deferral from fit_deferral")
    return model.preprocessing, model.deferral


def named_items(images: Any) -> Iterator[tuple[str, Item]]:
    if isinstance(images, str | os.PathLike) and (root := Path(images).expanduser()).is_dir():
        return ((path.relative_to(root).as_posix(), path) for path in walk_images(root))
    one_array = isinstance(images, np.ndarray | Tensor) and (
        images.ndim == 2 or (images.ndim == 3 and min(images.shape[0], images.shape[2]) <= 4)
    )
    if one_array or isinstance(images, str | bytes | os.PathLike | Image.Image):
        images = [images]
    if not isinstance(images, Iterable):
        raise ValueError(
            f"images are paths, PIL images or arrays, or a folder; got a {type(images).__name__}"
        )
    return ((os.fspath(i) if isinstance(i, str | os.PathLike) else "", i) for i in images)


def _even_batches(items: Iterator) -> Iterator[list]:
    """A short last batch joins the one before, so that none is too small to adapt to."""
    batch = list(islice(items, IMAGES_PER_BATCH))
    while len(following := list(islice(items, IMAGES_PER_BATCH))) > IMAGES_PER_BATCH // 4:
        yield batch
        batch = following
    if batch:
        yield batch + following


def _candidates(model: Classifier, probs: Tensor, names: np.ndarray) -> list[str]:
    if model.candidates is None:
        return [""] * len(probs)
    counts, orders = model.candidates.members(probs).sum(1), probs.argsort(1, True).numpy()
    return [CANDIDATE_SEPARATOR.join(names[o[:n]]) for o, n in zip(orders, counts, strict=True)]


def _decisions(
    model: Classifier, paths: Sequence[str], probs: Tensor, own: Outcomes, *others: Outcomes
) -> Decisions:
    """A case is accepted only if the rule also accepts it in each of the `others`."""
    _, rule = deciding_parts(model)
    names = np.array(model.class_names or list(map(str, range(own.num_classes))), object)
    accept = np.all([rule.accept(each).numpy() for each in (own, *others)], 0)
    unknown = np.full(len(own), np.nan)
    unfamiliar = own.novelty is not None and rule.stops(own.novelty).numpy()
    several_draws = own.num_draws > 1
    return Decisions(
        path=np.array(paths, object),
        label=names[own.predicted.numpy()],
        confidence=own.confidence.double().numpy(),
        entropy=own.entropy.double().numpy(),
        mutual_information=own.mutual_information.double().numpy() if several_draws else unknown,
        accept=accept,
        novelty=unknown if own.novelty is None else own.novelty.double().numpy(),
        reason=np.where(accept, "", np.where(unfamiliar, "unfamiliar", "unsure")).astype(object),
        candidates=np.array(_candidates(model, probs, names), object),
        probs=probs.numpy(),
    )


def _sequentially(model: Classifier, paths: Sequence[str], x: Tensor, options: dict) -> Decisions:
    answers = predict_sequential(
        model,
        x,
        threshold=deciding_parts(model)[1],
        calibration=model.calibration,
        max_samples=options["num_samples"] or model.sampling.num_samples,
        max_memory_mb=options["max_memory_mb"],
    )
    outcomes = Outcomes(
        int(answers.draws_used.max()),
        answers.probs.shape[1],
        answers.predicted,
        answers.confidence,
        answers.entropy,
        answers.mutual_information,
        novelty=answers.novelty,
    )
    decisions = _decisions(model, paths, answers.probs, outcomes)
    return replace(decisions, draws=answers.draws_used.numpy())


def decide_in_batches(
    model: Classifier,
    images: Any,
    *,
    sequential: bool = False,
    adapt: bool = False,
    skip_unreadable: bool = False,
    num_samples: int | None = None,
    max_memory_mb: int | None = None,
) -> Iterator[Decisions]:
    """As `Classifier.decide`, but with only one batch in memory at a time."""
    (preprocessing, _), position = deciding_parts(model), 0
    options: dict[str, Any] = {"num_samples": num_samples, "max_memory_mb": max_memory_mb}
    if adapt and sequential:
        raise ValueError("adapting needs every draw of a batch, so it cannot stop sequentially")
    if adapt:
        check_adaptable(model)
    for batch in _even_batches(named_items(images)):
        pixels, readable = decode_many(
            [item for _, item in batch],
            skip_unreadable=skip_unreadable,
            first_position=position,
            **preprocessing.decoding,
        )
        position += len(batch)
        if not readable:
            continue
        paths, x = [batch[index][0] for index in readable], preprocessing(as_tensor(pixels))
        if sequential:
            yield _sequentially(model, paths, x, options)
            continue
        views = predict_adapted(model, x, **options) if adapt else (predict(model, x, **options),)
        final = [
            own if model.calibration is None else model.calibration.apply(own) for own in views
        ]
        yield _decisions(model, paths, final[0].probs, *(own.outcomes for own in final))


def decide(model: Classifier, images: Any, **options: Any) -> Decisions:
    if parts := list(decide_in_batches(model, images, **options)):
        return Decisions.concatenate(parts)
    if isinstance(images, str | os.PathLike):
        raise ValueError(f"{images} holds no readable images")
    empty, classes = torch.empty(0, device="cpu"), len(model.class_names or "..")
    outcomes = Outcomes(2, classes, empty.long(), empty, empty, empty, novelty=empty)
    return _decisions(model, [], empty.reshape(0, classes), outcomes)
