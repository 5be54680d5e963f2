"""From images to decisions. `model.decide` and the command line both come through here."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.decoding import Item, decode_many
from bayes_avu.data.folders import walk_images
from bayes_avu.data.images import as_tensor
from bayes_avu.data.names import expanded
from bayes_avu.deploy.adaptation import predict_adapted
from bayes_avu.deploy.classifier import Classifier
from bayes_avu.posthoc.policy import Policy, Verdict, even_batches, find_drift
from bayes_avu.prediction.draws import draws_of
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.prediction.predictive import predict
from bayes_avu.prediction.sequential import decide_sequentially

COLUMNS = (
    "path",
    "label",
    "confidence",
    "entropy",
    "mutual_information",
    "decision",
    "draws",
    "novelty",
    "reason",
    "candidates",
)
_SHOWN_ROWS = 20


class Decisions(Sequence):
    """A sequence with one dict for each image, so `pandas.DataFrame(answers)` works.

    Each column is also an attribute: an `[image]` NumPy array.

    Attributes:
        path: As it was given, or from the folder that was given. Empty for an image in memory.
        label: The most probable class's name.
        confidence: Its calibrated probability.
        entropy: In nats.
        mutual_information: In nats. NaN for a model that makes one draw.
        accept: True where the machine may decide. `decision` says the same in words.
        novelty: How unlike the training images it is. NaN for a model without novelty.
        reason: Why it is deferred: `unfamiliar`; `uncertified` if no threshold could be certified
            for its class; `unsure`; or `drifted` if only the cautious threshold defers it. Empty if
            it is accepted.
        candidates: The classes to consider, most probable first, joined by `|`. Empty for a model
            without candidate sets.
        probs: `[image, class]`.
        draws: How many draws each image took, with `sequential=True`.
        drifted: True where it has drifted, or the caller said so. It is no column.
        outcomes: The same answers as tensors, which is how a `DriftMonitor` reads them.
    """

    def __init__(
        self, verdict: Verdict, paths: Iterable[str], class_names: Sequence[str] | None
    ) -> None:
        self.outcomes = verdict
        self.class_names = class_names or [str(label) for label in range(verdict.num_classes)]
        names = np.array(self.class_names, object)
        unknown = np.full(len(verdict), np.nan)
        self.path = np.fromiter(paths, object)
        self.label = names[verdict.predicted.numpy()]
        self.probs = verdict.probs.numpy()
        self.confidence = verdict.confidence.double().numpy()
        self.entropy = verdict.entropy.double().numpy()
        information = verdict.mutual_information.double().numpy()
        self.mutual_information = information if verdict.num_draws > 1 else unknown
        self.novelty = unknown if verdict.novelty is None else verdict.novelty.double().numpy()
        self.draws = None if verdict.draws_used is None else verdict.draws_used.numpy()
        self.accept = verdict.accept.numpy()
        self.decision = np.where(self.accept, "accept", "defer").astype(object)
        self.drifted = (
            np.zeros_like(self.accept) if verdict.drifted is None else verdict.drifted.numpy()
        )

        self.reason = np.where(self.accept, "", "unsure").astype(object)
        causes = {
            "uncertified": verdict.uncertified,
            "unfamiliar": verdict.unfamiliar,
            "drifted": verdict.deferred_for_drift,
        }
        for cause, cases in causes.items():
            if cases is not None:
                self.reason[cases.numpy() & ~self.accept] = cause

        self.candidates = np.full(len(verdict), "", object)
        if verdict.candidates is not None:
            ranked = names[verdict.probs.argsort(1, descending=True).numpy()]
            for row, count in enumerate(verdict.candidates.sum(1)):
                self.candidates[row] = "|".join(ranked[row, :count])

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in COLUMNS if getattr(self, name) is not None)

    @classmethod
    def concatenate(cls, parts: Sequence["Decisions"]) -> "Decisions":
        verdict = Verdict.concatenate([part.outcomes for part in parts])
        return cls(verdict, np.concatenate([part.path for part in parts]), parts[0].class_names)

    def to_dict(self) -> dict[str, list]:
        """The columns as plain lists."""
        return {name: getattr(self, name).tolist() for name in self.columns}

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, index: Any) -> Any:
        """One image's row; or, for a slice, a mask or indices, those images' `Decisions`."""
        if isinstance(index, int | np.integer):
            return {name: getattr(self, name).item(index) for name in self.columns}
        rows = np.arange(len(self))[index].tolist()
        return Decisions(self.outcomes[rows], self.path[rows], self.class_names)

    def __repr__(self) -> str:
        return f"Decisions({len(self):,} images, {int(self.accept.sum()):,} accepted)"

    def _repr_html_(self) -> str:
        from pandas import DataFrame  # Only a notebook needs it.

        return f"<p>{self!r}</p>{DataFrame(self[:_SHOWN_ROWS]).round(3).to_html(index=False)}"


def preprocessing_for(model: Classifier) -> Preprocessing:
    if model.preprocessing is None:
        raise ValueError(
            "the model does not know how images become its inputs; set model.preprocessing to a "
            "Preprocessing, or call predict on tensors"
        )
    _ = model.policy.rule  # Without one, this fails before any work.
    return model.preprocessing


def _adapting_parts(model: Classifier) -> tuple[ClassMoments, Outcomes]:
    if len(getattr(model, "members", ())) > 1:
        raise ValueError("adapting works on one network, and this model is an ensemble")
    if model.validation is None or model.novelty is None:
        raise ValueError(
            "adapting needs what a run records about its training images, and this model lacks "
            "it. For an older run, make a new one with: bayes-avu train --from RUN "
            "--set calibration.gate=0.01 --out RUN2"
        )
    if model.class_moments is None:
        raise ValueError(
            "adapting changes BatchNorm's statistics, and this network has no BatchNorm layers, "
            "or too many classes to store their statistics"
        )
    return model.class_moments, model.validation


def named_items(images: Any) -> Iterator[tuple[str, Item]]:
    if isinstance(images, str | os.PathLike) and (root := expanded(images)).is_dir():
        return ((path.relative_to(root).as_posix(), path) for path in walk_images(root))
    one_array = isinstance(images, np.ndarray | Tensor) and (
        images.ndim == 2 or (images.ndim == 3 and min(images.shape[0], images.shape[2]) <= 4)
    )
    if one_array or isinstance(images, str | bytes | bytearray | os.PathLike | Image.Image):
        images = [images]
    if not isinstance(images, Iterable):
        raise ValueError(
            f"images are paths, PIL images or arrays, or a folder; got a {type(images).__name__}"
        )
    return ((os.fspath(i) if isinstance(i, str | os.PathLike) else "", i) for i in images)


def verdict_on(policy: Policy, prediction: Prediction) -> Verdict:
    return policy.decide(prediction.logits, prediction.novelty_by_layer, views=prediction.views)


def judge_drift(model: Classifier, decisions: Decisions, drifted: bool | None = None) -> Decisions:
    """All of one call's decisions, with the cautious thresholds where the images have drifted."""
    verdict = decisions.outcomes
    if drifted is None:
        rows = find_drift(model.validation, verdict)
    else:
        rows = torch.full_like(verdict.accept, bool(drifted))
    return Decisions(model.policy.with_drift(verdict, rows), decisions.path, model.class_names)


def _adapted(model: Classifier, x: Tensor, options: dict) -> Verdict:
    """The figures are the truer prediction's. To be accepted, a case must pass in both."""
    predictions = predict_adapted(model, x, *_adapting_parts(model), **options)
    truer, stricter = (verdict_on(model.policy, prediction) for prediction in predictions)
    truer = replace(truer, novelty=stricter.novelty, unfamiliar=stricter.unfamiliar)
    return replace(truer, accept=model.policy.rule.accept(truer) & stricter.accept)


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
    """As `Classifier.decide`, a batch at a time, and before drift is judged."""
    preprocessing = preprocessing_for(model)
    position = 0
    options: dict[str, Any] = {"num_samples": num_samples, "max_memory_mb": max_memory_mb}
    if adapt and sequential:
        raise ValueError("adapting needs every draw of a batch, so it cannot stop sequentially")
    if adapt:
        _adapting_parts(model)
    for batch in even_batches(named_items(images)):
        pixels, readable = decode_many(
            [item for _, item in batch],
            skip_unreadable=skip_unreadable,
            first_position=position,
            **preprocessing.decoding,
        )
        position += len(batch)
        if not readable:
            continue
        paths = [batch[index][0] for index in readable]
        x = preprocessing(as_tensor(pixels))
        if sequential:
            # It stops by the usual threshold even after drift, or the batch would move the figures.
            verdict = decide_sequentially(
                draws_of(model, **options), x, model.policy, model.novelty
            )
        elif adapt:
            verdict = _adapted(model, x, options)
        else:
            verdict = verdict_on(model.policy, predict(model, x, **options))
        yield Decisions(verdict, paths, model.class_names)


def decide(model: Classifier, images: Any, drifted: bool | None, **options: Any) -> Decisions:
    """`Classifier.decide`."""
    if not isinstance(drifted, bool | np.bool_ | None):
        raise ValueError(f"drifted is True or False, such as monitor.alarmed; got {drifted!r}")
    parts = list(decide_in_batches(model, images, **options))
    if parts:
        return judge_drift(model, Decisions.concatenate(parts), drifted)
    if isinstance(images, str | os.PathLike):
        raise ValueError(f"{images} holds no readable images")
    logits = torch.empty(2, 0, len(model.class_names or ".."), device="cpu")
    verdict = Policy(deferral=model.deferral).decide(logits, layer_novelty=logits[0])
    return Decisions(verdict, [], model.class_names)
