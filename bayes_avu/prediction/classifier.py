"""A model that can decide. `model.decide` and the command line both come through here."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.core.sampling import Sampling
from bayes_avu.data.decoding import Item, decode_many
from bayes_avu.data.folders import walk_images
from bayes_avu.data.images import as_tensor
from bayes_avu.data.names import expanded
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.posthoc.policy import IMAGES_PER_BATCH as IMAGES_PER_BATCH
from bayes_avu.posthoc.policy import Policy, Verdict, even_batches, find_drift
from bayes_avu.prediction.adaptation import predict_adapted
from bayes_avu.prediction.decisions import Decisions
from bayes_avu.prediction.draws import draws_of
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.prediction.predictive import predict
from bayes_avu.prediction.sequential import decide_sequentially


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that was fitted to one posterior after training. `Classifier` documents the fields."""

    policy: Policy = field(default_factory=Policy)
    novelty: Novelty | None = None
    validation: Outcomes | None = None
    class_moments: ClassMoments | None = None
    run_id: str | None = None


def _part_of(record: str, name: str) -> Any:
    """A field of a frozen record, as an attribute of the model. Setting it makes a new record."""

    def read(model: "Classifier") -> Any:
        return getattr(getattr(model, record), name)

    def write(model: "Classifier", value: Any) -> None:
        setattr(model, record, replace(getattr(model, record), **{name: value}))

    return property(read, write)


class Classifier(nn.Module):
    """A model, with what `save` stores beside its weights.

    Attributes:
        sampling: How its draws are made. These are the defaults of `predict`.
        class_names: One name for each logit.
        preprocessing: How images become its inputs.
        policy: How its logits become decisions. `predict` does not apply it.
        calibration: The policy's temperature. Setting it, or the next two, makes a new policy.
        deferral: The policy's deferral rule.
        candidates: The policy's candidate sets.
        novelty: What its familiar inputs look like. With it, `predict` gives each input's novelty.
        validation: Its answers on held-out inputs, without labels: a `DriftMonitor`'s reference.
        class_moments: What `decide(adapt=True)` needs.
        run_id: Names the run that made it, which refuses any other model as its own.
    """

    sampling: Sampling
    mean_network: Callable[..., nn.Module]
    class_names: list[str] | None = None
    preprocessing: Preprocessing | None = None
    fitted = Fitted()
    policy: Policy = _part_of("fitted", "policy")
    calibration: Calibration | None = _part_of("policy", "calibration")
    deferral: DeferralRule | None = _part_of("policy", "deferral")
    candidates: CandidateSets | None = _part_of("policy", "candidates")
    novelty: Novelty | None = _part_of("fitted", "novelty")
    validation: Outcomes | None = _part_of("fitted", "validation")
    class_moments: ClassMoments | None = _part_of("fitted", "class_moments")
    run_id: str | None = _part_of("fitted", "run_id")

    def decide(self, images: Any, *, drifted: bool | None = None, **options: Any) -> Decisions:
        """Label images, and say of each whether a person must see it, as `bayes-avu predict` does.

        Any number of threads may call it on one model.

        Args:
            images: Paths, PIL images or uint8 `[height, width, channel?]` arrays, of any size and
                in any mix; one of them alone; or a folder.
            drifted: Whether the rule's cautious thresholds apply. By default `find_drift` judges
                that. A call with a few images cannot tell, so pass a `DriftMonitor`'s `alarmed`.
            **options: `sequential=True` stops drawing once a decision is settled.
                `skip_unreadable=True` warns of a file that cannot be read, and leaves it out.
                `adapt=True` takes BatchNorm's statistics from these images.
                `num_samples` and `max_memory_mb` are as in `predict`.

        Raises:
            bayes_avu.errors.UnreadableImageError: It names the file.
        """
        if not isinstance(drifted, bool | np.bool_ | None):
            raise ValueError(f"drifted is True or False, such as monitor.alarmed; got {drifted!r}")
        parts = list(decide_in_batches(self, images, drifted=False, **options))
        if parts:
            return judge_drift(self, Decisions.concatenate(parts), drifted)
        if isinstance(images, str | os.PathLike):
            raise ValueError(f"{images} holds no readable images")
        logits = torch.empty(2, 0, len(self.class_names or ".."), device="cpu")
        verdict = Policy(deferral=self.deferral).decide(logits, layer_novelty=logits[0])
        return Decisions(verdict, [], self.class_names)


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
    return policy.decide(prediction.logits, prediction.novelty_by_layer, views=prediction.views)


def judge_drift(model: Classifier, decisions: Decisions, drifted: bool | None = None) -> Decisions:
    """All of one call's decisions, with the cautious thresholds where the images have drifted."""
    verdict = decisions.outcomes
    if drifted is None:
        rows = find_drift(model.validation, verdict)
    else:
        rows = torch.full_like(verdict.accept, bool(drifted))
    return Decisions(model.policy.with_drift(verdict, rows), decisions.path, model.class_names)


def decisions_from(
    model: Classifier, paths: Sequence[str], prediction: Prediction, drifted: bool | None = None
) -> Decisions:
    """The model's decisions on its own uncalibrated prediction."""
    return judge_drift(
        model, Decisions(_verdict(model.policy, prediction), paths, model.class_names), drifted
    )


def _adapted(model: Classifier, x: Tensor, options: dict) -> Verdict:
    """The figures are the truer prediction's. To be accepted, a case must pass in both."""
    predictions = predict_adapted(model, x, *_adapting_parts(model), **options)
    truer, stricter = (_verdict(model.policy, prediction) for prediction in predictions)
    truer = replace(truer, novelty=stricter.novelty, unfamiliar=stricter.unfamiliar)
    return replace(truer, accept=model.policy.rule.accept(truer) & stricter.accept)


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
        if sequential:
            # It stops by the usual threshold even after drift, or the batch would move the figures.
            verdict = decide_sequentially(
                draws_of(model, **options), x, model.policy, model.novelty
            )
        elif adapt:
            verdict = _adapted(model, x, options)
        else:
            verdict = _verdict(model.policy, predict(model, x, **options))
        yield judge_drift(model, Decisions(verdict, paths, model.class_names), drifted)
