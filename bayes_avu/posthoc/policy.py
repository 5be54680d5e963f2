"""All that is fitted after training, and the one function that makes a decision from it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from bayes_avu.core.outcomes import Outcomes, reduce_draws
from bayes_avu.core.prediction import Scored
from bayes_avu.core.uncertainty import log_probabilities
from bayes_avu.posthoc.bounds import DEFER_ALL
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Verdict(Outcomes):
    """Calibrated outcomes, with the decision on each. Metrics and a `DriftMonitor` can read it.

    It has `predicted`, `confidence`, `entropy`, `mutual_information` and `novelty`, and:

    Attributes:
        probs: `[example, class]`.
        accept: `[example]` booleans: whether the machine may decide.
        uncertified: Those of a predicted class that the rule always defers.
        unfamiliar: Those that the gate stops. `None` without novelty.
        deferred_for_drift: Those that only the cautious threshold defers. `None` if nothing was
            said about drift.
        candidates: `[example, class]` booleans. `None` without candidate sets.
        draws_used: `[example]`, after sequential stopping.
    """

    probs: Tensor
    accept: Tensor
    uncertified: Tensor
    unfamiliar: Tensor | None
    candidates: Tensor | None
    deferred_for_drift: Tensor | None = None
    draws_used: Tensor | None = None

    def _replace(self, **changes: Any) -> "Verdict":
        return replace(self, **changes)

    @property
    def label(self) -> Tensor:
        """`predicted`, by the name that it has in tables and in the ONNX graph."""
        return self.predicted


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
        """Calibrate, reduce as `Prediction.outcomes` does, and apply the rule.

        A model's `decide`, sequential stopping and the ONNX graph all call this.

        Args:
            logits: Uncalibrated `[draw, example, class]`.
            layer_novelty: `[example, layer]`.
            views: Draw d saw view `d % views`.
            drifted: As in `with_drift`.
        """
        probs, outcomes = reduce_draws(self.log_probs(logits, layer_novelty), views)
        if layer_novelty is not None:
            outcomes = replace(outcomes, novelty=layer_novelty.mean(1))
        verdict = Verdict(
            **vars(outcomes),
            probs=probs,
            accept=self.rule.accept(outcomes),
            uncertified=self.rule.thresholds_for(outcomes.predicted) == DEFER_ALL,
            unfamiliar=None if layer_novelty is None else self.rule.unfamiliar(outcomes),
            candidates=None if self.candidates is None else self.candidates.members(probs),
        )
        return verdict if drifted is None else self.with_drift(verdict, drifted)

    def with_drift(self, verdict: Verdict, drifted: Tensor) -> Verdict:
        """The last step of `decide`, for callers who judge drift from the verdict's novelty.

        Args:
            drifted: One boolean, or `[example]`: where the cautious thresholds apply.
        """
        accept = verdict.accept & self.rule.accept(verdict, drifted)
        return replace(
            verdict,
            accept=accept,
            deferred_for_drift=verdict.accept & ~accept,
            drifted=drifted.expand_as(accept),
        )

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
