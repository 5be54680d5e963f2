"""All that is fitted after training, and the one function that makes a decision from it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_avu.core.outcomes import min_entropy
from bayes_avu.core.prediction import Scored
from bayes_avu.core.uncertainty import entropy_of, log_probabilities
from bayes_avu.core.views import pool_views
from bayes_avu.posthoc.calibration import Calibration, calibration_from
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.drift import DriftMonitor

IMAGES_PER_BATCH = 256


def even_batches(cases: Iterator) -> Iterator[list]:
    """A short last batch joins the one before, so that none is too small to judge or adapt to."""
    batch = list(islice(cases, IMAGES_PER_BATCH))
    while len(following := list(islice(cases, IMAGES_PER_BATCH))) > IMAGES_PER_BATCH // 4:
        yield batch
        batch = following
    if batch:
        yield batch + following


def find_drift(reference: Scored | None, prediction: Scored) -> Tensor:
    """`[example]` booleans: which cases have drifted, as `decide` judges it.

    Some have if, and only if, a new `DriftMonitor` alarms on all the cases together. They are then
    the runs of about 256 that alarm alone, or else all. Without novelty, nothing has drifted.

    Args:
        reference: As for a `DriftMonitor`, such as a model's `validation`.
    """
    outcomes = prediction.outcomes
    drifted = torch.zeros_like(outcomes.predicted, dtype=torch.bool)
    if reference is None or reference.novelty is None or outcomes.novelty is None:
        return drifted
    if not DriftMonitor(reference).update(outcomes):
        return drifted
    for batch in even_batches(iter(range(len(outcomes)))):
        drifted[batch] = DriftMonitor(reference).update(outcomes[batch])
    return drifted if drifted.any() else ~drifted


class Verdict(NamedTuple):
    """`[example]` tensors, but for the `[example, class]` ones `probs` and `candidates`.

    `novelty` and `unfamiliar` are `None` without novelty, and `candidates` without candidate sets.
    `deferred_for_drift` marks the cases that only the cautious threshold defers. It is `None` if
    nothing was said about drift.
    """

    probs: Tensor
    accept: Tensor
    label: Tensor
    confidence: Tensor
    entropy: Tensor
    mutual_information: Tensor
    novelty: Tensor | None
    unfamiliar: Tensor | None
    candidates: Tensor | None
    deferred_for_drift: Tensor | None = None

    def uncertainty(self, name: str) -> Tensor:
        return min_entropy(self.confidence) if name == "min_entropy" else getattr(self, name)


@dataclass(frozen=True)
class Policy:
    """How a model's logits become decisions.

    Attributes:
        calibration: Its temperature.
        deferral: Its rule, with the gate, for calibrated predictions.
        candidates: Its conformal candidate sets, for calibrated predictions.
    """

    calibration: Calibration | None = None
    deferral: DeferralRule | None = None
    candidates: CandidateSets | None = None

    @property
    def rule(self) -> DeferralRule:
        """`deferral`, which deciding cannot do without."""
        if self.deferral is None:
            raise ValueError("the model has no deferral rule; set model.deferral from fit_deferral")
        return self.deferral

    def log_probs(self, logits: Tensor, layer_novelty: Tensor | None = None) -> Tensor:
        """Each draw's calibrated log probabilities. Shapes are as in `decide`."""
        if self.calibration is not None:
            logits = logits / self.calibration.temperatures(layer_novelty)
        return log_probabilities(logits)

    def decide(
        self,
        logits: Tensor,
        layer_novelty: Tensor | None = None,
        *,
        views: int = 1,
        drifted: Tensor | None = None,
    ) -> Verdict:
        """`decide`, sequential stopping and the ONNX graph all call this, so it must be traceable.

        Args:
            logits: Uncalibrated `[draw, example, class]`.
            layer_novelty: `[example, layer]`.
            views: Draw d saw view `d % views`.
            drifted: As in `with_drift`.
        """
        log_probs = self.log_probs(logits, layer_novelty)
        log_mean, by_view = pool_views(log_probs, views)
        probs, label, entropy = log_mean.exp(), log_mean.argmax(-1), entropy_of(log_mean)
        information = (entropy_of(by_view).mean(0) - entropy_of(log_probs).mean(0)).clamp_min(0)
        novelty = unfamiliar = None
        familiar = torch.ones_like(label, dtype=torch.bool)
        if layer_novelty is not None:
            novelty = layer_novelty.mean(1)
            unfamiliar = self.rule.stops(novelty)
            familiar = ~unfamiliar
        candidates = None if self.candidates is None else self.candidates.members(probs)
        figures = (probs.amax(-1).clamp_max(1), entropy, information)
        verdict = Verdict(probs, familiar, label, *figures, novelty, unfamiliar, candidates)
        sure = self.rule.is_sure(verdict.uncertainty(self.rule.uncertainty), label)
        verdict = verdict._replace(accept=torch.logical_and(sure, familiar))
        return verdict if drifted is None else self.with_drift(verdict, drifted)

    def with_drift(self, verdict: Verdict, drifted: Tensor) -> Verdict:
        """The last step of `decide`, for callers who judge drift from the verdict's novelty.

        Args:
            drifted: One boolean, or `[example]`: where the cautious thresholds apply.
        """
        sure = self.rule.cautious.is_sure(verdict.uncertainty(self.rule.uncertainty), verdict.label)
        deferred = torch.logical_and(verdict.accept, torch.logical_and(drifted, ~sure))
        accept = torch.logical_and(verdict.accept, ~deferred)
        return verdict._replace(accept=accept, deferred_for_drift=deferred)

    def to_dict(self) -> dict[str, Any]:
        """As files store it."""
        return asdict(self)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Policy":
        calibration, rule, sets = map(content.get, ("calibration", "deferral", "candidates"))
        return cls(
            calibration_from(calibration) if calibration else None,
            DeferralRule(**rule) if rule else None,
            CandidateSets(**sets) if sets else None,
        )
