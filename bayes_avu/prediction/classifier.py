"""A model that can decide. `model.decide` and the command line both come through here."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bayes_avu.core.outcomes import Outcomes, check_score
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.decoding import Item, decode_many
from bayes_avu.data.folders import walk_images
from bayes_avu.data.images import as_tensor
from bayes_avu.data.names import expanded
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.policy import IMAGES_PER_BATCH as IMAGES_PER_BATCH
from bayes_avu.posthoc.policy import Policy, Verdict, even_batches, find_drift
from bayes_avu.prediction.adaptation import predict_adapted
from bayes_avu.prediction.decisions import Decisions
from bayes_avu.prediction.draws import Drawable, draws_of
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.prediction.predictive import predict
from bayes_avu.prediction.sequential import settle
from bayes_avu.prediction.views import view_names


class Classifier(Drawable):
    """A model, with what `save` stores beside its weights.

    Attributes:
        sampling: How its draws are made. These are the defaults of `predict`.
        policy: How its logits become decisions. `predict` does not apply it.
        novelty: What its familiar inputs look like. With it, `predict` gives each input's novelty.
        validation: Its answers on held-out inputs, without labels: a `DriftMonitor`'s reference.
        class_moments: What `decide(adapt=True)` needs.
        class_names: One name for each logit.
        preprocessing: How images become its inputs.
        run_id: Names the run that made it, which refuses any other model as its own.
    """

    policy: Policy = Policy()
    validation: Outcomes | None = None
    class_moments: ClassMoments | None = None
    class_names: list[str] | None = None
    preprocessing: Preprocessing | None = None
    run_id: str | None = None

    @property
    def calibration(self) -> Calibration | None:
        """The policy's temperature. Setting it, or the next two, makes a new policy."""
        return self.policy.calibration

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        self.policy = replace(self.policy, calibration=calibration)

    @property
    def deferral(self) -> DeferralRule | None:
        """The policy's deferral rule."""
        return self.policy.deferral

    @deferral.setter
    def deferral(self, deferral: DeferralRule | None) -> None:
        self.policy = replace(self.policy, deferral=deferral)

    @property
    def candidates(self) -> CandidateSets | None:
        """The policy's candidate sets."""
        return self.policy.candidates

    @candidates.setter
    def candidates(self, candidates: CandidateSets | None) -> None:
        self.policy = replace(self.policy, candidates=candidates)

    def decide(self, images: Any, **options: Any) -> Decisions:
        """Label images, and say of each whether a person must see it, as `bayes-avu predict` does.

        Any number of threads may call it on one model.

        Args:
            images: Paths, PIL images or uint8 `[height, width, channel?]` arrays, of any size and
                in any mix; one of them alone; or a folder.
            **options: `sequential=True` stops drawing once a decision is settled.
                `skip_unreadable=True` warns of a file that cannot be read, and leaves it out.
                `adapt=True` takes BatchNorm's statistics from these images.
                `drifted` says whether the rule's cautious thresholds apply. By default they do for
                each batch of about 256 images that has drifted. A call with a few images cannot
                tell, so pass a `DriftMonitor`'s `alarmed`.
                `num_samples` and `max_memory_mb` are as in `predict`.

        Raises:
            bayes_avu.errors.UnreadableImageError: It names the file.
        """
        if parts := list(decide_in_batches(self, images, **options)):
            return Decisions.concatenate(parts)
        if isinstance(images, str | os.PathLike):
            raise ValueError(f"{images} holds no readable images")
        logits = torch.empty(1, 0, len(self.class_names or ".."), device="cpu")
        verdict = Policy(deferral=self.deferral).decide(logits)
        return Decisions.from_verdict(verdict, [], self.class_names, 1)


def deciding_parts(model: Classifier) -> tuple[Preprocessing, DeferralRule]:
    if model.preprocessing is None:
        raise ValueError(
            "the model does not know how images become its inputs; set model.preprocessing to a "
            "Preprocessing, or call predict on tensors"
        )
    return model.preprocessing, model.policy.rule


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
    if one_array or isinstance(images, str | bytes | os.PathLike | Image.Image):
        images = [images]
    if not isinstance(images, Iterable):
        raise ValueError(
            f"images are paths, PIL images or arrays, or a folder; got a {type(images).__name__}"
        )
    return ((os.fspath(i) if isinstance(i, str | os.PathLike) else "", i) for i in images)


def _verdict(policy: Policy, prediction: Prediction) -> Verdict:
    check_score(policy.rule.uncertainty, prediction.num_draws // prediction.views)
    if prediction.novelty is None:
        policy.rule.unfamiliar(prediction)  # It warns if that leaves a gate open.
    return policy.decide(prediction.logits, prediction.novelty_by_layer, views=prediction.views)


def _decisions(
    model: Classifier, paths: Sequence[str], verdict: Verdict, num_draws: int, drifted: bool | None
) -> Decisions:
    """`num_draws` counts those of each view."""
    if drifted is None:
        figures = (verdict.confidence, verdict.entropy, verdict.mutual_information)
        classes = verdict.probs.shape[1]
        outcomes = Outcomes(num_draws, classes, verdict.label, *figures, novelty=verdict.novelty)
        rows = find_drift(model.validation, outcomes)
    elif isinstance(drifted, bool | np.bool_):
        rows = torch.full_like(verdict.accept, bool(drifted))
    else:
        raise ValueError(f"drifted is True or False, such as monitor.alarmed; got {drifted!r}")
    verdict = model.policy.with_drift(verdict, rows)
    decisions = Decisions.from_verdict(verdict, paths, model.class_names, num_draws)
    return replace(decisions, drifted=rows.numpy())


def decisions_from(
    model: Classifier, paths: Sequence[str], prediction: Prediction, drifted: bool | None = None
) -> Decisions:
    """The model's decisions on its own uncalibrated prediction. `drifted` is as in `decide`."""
    verdict = _verdict(model.policy, prediction)
    return _decisions(model, paths, verdict, prediction.outcomes.num_draws, drifted)


def _adapted(
    model: Classifier, paths: Sequence[str], x: Tensor, drifted: bool | None, options: dict
) -> Decisions:
    """The figures are the truer prediction's. To be accepted, a case must pass in both."""
    predictions = predict_adapted(model, x, *_adapting_parts(model), **options)
    truer, stricter = (_verdict(model.policy, prediction) for prediction in predictions)
    sure = model.policy.rule.is_sure(truer.uncertainty(model.policy.rule.uncertainty), truer.label)
    verdict = truer._replace(
        accept=sure & stricter.accept, novelty=stricter.novelty, unfamiliar=stricter.unfamiliar
    )
    return _decisions(model, paths, verdict, predictions[0].outcomes.num_draws, drifted)


@torch.no_grad()
def _sequential(
    model: Classifier, paths: Sequence[str], x: Tensor, drifted: bool | None, options: dict
) -> Decisions:
    """It stops by the usual threshold even after drift, or the batch would change the figures."""
    source = draws_of(model, **options)
    verdict, used = settle(source, x, model.policy, model.novelty)
    num_draws = source.num_draws // len(view_names(source))
    return replace(_decisions(model, paths, verdict, num_draws, drifted), draws=used.numpy())


def decide_in_batches(
    model: Classifier,
    images: Any,
    *,
    sequential: bool = False,
    adapt: bool = False,
    drifted: bool | None = None,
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
        paths, x = [batch[index][0] for index in readable], preprocessing(as_tensor(pixels))
        if sequential or adapt:
            yield (_sequential if sequential else _adapted)(model, paths, x, drifted, options)
        else:
            yield decisions_from(model, paths, predict(model, x, **options), drifted)
