"""The post-hoc calibrations of the CIFAR-10 study, and the figures of one row."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch

from bayes_avu import (
    Calibration,
    DeferralRule,
    Prediction,
    fit_avuts,
    fit_deferral,
    fit_temperature,
    metrics,
)
from bayes_avu.errors import DeferralWarning
from study.answers import CLEAN, Answers, Place
from study.protocol import MAX_RISK, Row

RELABELLINGS = 20
SCORES = {name: getattr(metrics, name) for name in ("accuracy", "ece", "uce", "nll")}

# Under the names of `Method.posthoc`. The last is the adaptive temperature without the AvUC term.
# Each is fitted on a prediction for clean images, and one for perturbed copies of them.
CALIBRATIONS: dict[str | None, Callable[[Prediction, Prediction], Any]] = {
    None: lambda *_: Calibration(1.0, 0.0),
    "nll": lambda clean, _: fit_temperature(clean),
    "avuts": lambda clean, _: fit_avuts(clean),
    "adaptive": lambda clean, perturbed: fit_avuts(clean, shifted=perturbed),
    "adaptive-nll": lambda clean, perturbed: fit_temperature(clean, shifted=perturbed),
}


def ece_if_calibrated(outcomes: Any) -> float:
    """The ECE that chance alone gives: each answer is made right as often as it claims to be."""
    chance = torch.rand(RELABELLINGS, len(outcomes), generator=torch.Generator().manual_seed(0))
    relabelled = outcomes.predicted.where(chance < outcomes.confidence, -1)
    return fmean(metrics.ece(replace(outcomes, labels=labels)) for labels in relabelled)


def best_coverage(outcomes: Any) -> float:
    """The most that any threshold accepts within the risk. It measures ranking, and is no rule."""
    curve = metrics.risk_coverage(outcomes)
    return (curve.coverage * (curve.risk <= MAX_RISK)).max().item()


def rule_for(held_out: Any, **options: Any) -> DeferralRule:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeferralWarning)  # Its row shows that it accepts nothing.
        return fit_deferral(held_out, max_risk=MAX_RISK, **options)


def effect(accepted: torch.Tensor, outcomes: Any, prefix: str) -> Row:
    risk = (~outcomes.correct[accepted]).double().mean().item() if accepted.any() else None
    return {f"{prefix}accepted": accepted.double().mean().item(), f"{prefix}risk": risk}


def rounded(row: Row) -> Row:
    return {name: round(v, 5) if isinstance(v, float) else v for name, v in row.items()}


@dataclass
class Calibrated:
    """One method's final answers on the clean and the shifted sets."""

    sets: Mapping[Place, Prediction]

    @classmethod
    def of(cls, answers: Answers, calibration: Any) -> "Calibrated":
        raw = {CLEAN: answers.clean} | answers.shifted
        return cls({place: calibration.apply(found) for place, found in raw.items()})

    @property
    def clean(self) -> Prediction:
        return self.sets[CLEAN]

    @property
    def shifted(self) -> dict[Place, Prediction]:
        return {place: found for place, found in self.sets.items() if place != CLEAN}

    def figures(self) -> Row:
        """Shift figures are means over the sets; the coverage pools the sets."""
        clean, sets = self.clean.outcomes, [found.outcomes for found in self.shifted.values()]
        pooled = clean.concatenate(sets)
        return {
            **{name: score(clean) for name, score in SCORES.items()},
            **{f"shift_{name}": fmean(map(score, sets)) for name, score in SCORES.items()},
            "error_auroc": fmean(map(metrics.error_auroc, sets)),
            "clean_error_auroc": metrics.error_auroc(clean),
            "confidence": clean.confidence.mean().item(),
            "chance_shift_ece": fmean(map(ece_if_calibrated, sets)),
            "shift_avu_area": fmean(map(metrics.avu_area, sets)),
            "shift_coverage": best_coverage(pooled),
        }


def posterior_figures(answers: Answers) -> Row:
    validation = answers.validation.outcomes
    information = validation.mutual_information.mean().item() if validation.num_draws > 1 else None
    return {"mutual_information": information, "scale_growth": answers.run.scale_growth}
