"""A model's temperature, rule and candidate classes, and the one function that decides by them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from bayes_avu.core.choices import check_share
from bayes_avu.core.outcomes import Outcomes, reduce_draws, require_labels
from bayes_avu.core.prediction import Prediction, Scored
from bayes_avu.core.uncertainty import log_probabilities
from bayes_avu.errors import CalibrationWarning, warn
from bayes_avu.posthoc.bounds import DEFER_ALL
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.drift import DriftMonitor
from bayes_avu.posthoc.temperature import AdaptiveCalibration, Calibration


@dataclass(frozen=True)
class CandidateSets:
    """A class is a candidate if its probability is at least `least_probability`.

    Attributes:
        coverage: The right class is among the candidates at least this often, on average over the
            fitting data and new cases like it.
        examples: The size of the fitting data.
    """

    least_probability: float
    coverage: float
    examples: int

    def members(self, prediction: Prediction | Tensor) -> Tensor:
        """`[example, class]` booleans, from a calibrated prediction or its `probs`.

        The most probable class is always in, so that no list is empty.
        """
        probs = prediction.probs if isinstance(prediction, Prediction) else prediction
        classes = torch.arange(probs.shape[-1], device=probs.device)
        return (probs >= self.least_probability) | (classes == probs.argmax(-1, keepdim=True))


def fit_sets(prediction: Prediction, coverage: float = 0.95) -> CandidateSets:
    """Split conformal prediction, with the score of Sadinle, Lei and Wasserman (2019).

    With `groups`, each group has the weight of one example, shared among its own. A new group is
    exchangeable with those, so the coverage holds for a random example of it. Where sizes differ,
    the lists must also cover that share with all examples weighted alike, as in `fit_deferral`.

    Args:
        prediction: Labelled, held-out data, calibrated as it will be in use.
        coverage: How often the right class must be a candidate. That is over all cases: among the
            deferred ones alone, it is less often.
    """
    check_share("coverage", coverage)
    prediction = prediction.flattened()
    labels = require_labels(prediction.labels)
    scores, order = prediction.probs.gather(1, labels[:, None])[:, 0].sort()
    sizes = prediction.outcomes.group_sizes()[order]
    least = 1.0
    for weights in (1 / sizes, torch.ones_like(sizes) / sizes.mean()):
        # The new case's group counts as a miss, since its scores may all be the lowest.
        misses = 1 + weights.cumsum(0) - weights
        allowed = scores[misses <= (weights.sum() + 1) * (1 - coverage) + 1e-9]
        least = min(least, allowed[-1].item() if len(allowed) else 0.0)
    if not len(allowed):
        warn(
            f"a coverage of {coverage:.1%} needs {math.ceil(coverage / (1 - coverage) - 1e-9)} "
            f"examples or groups, and there are {weights.sum():.0f}, so every class is a candidate",
            CalibrationWarning,
        )
    return CandidateSets(least, coverage, len(prediction))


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
    if reference is None or reference.outcomes.novelty is None or outcomes.novelty is None:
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

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Policy":
        calibration, rule, sets = map(content.get, ("calibration", "deferral", "candidates"))
        kind = AdaptiveCalibration if calibration and "slopes" in calibration else Calibration
        return cls(
            calibration and kind(**calibration),
            rule and DeferralRule(**rule),
            sets and CandidateSets(**sets),
        )
