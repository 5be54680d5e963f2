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
CALIBRATIONS: dict[str | None, Callable[[Answers], Any]] = {
    None: lambda _: Calibration(1.0, 0.0),
    "nll": lambda own: fit_temperature(own.halves[0]),
    "avuts": lambda own: fit_avuts(own.halves[0]),
    "adaptive": lambda own: fit_avuts(own.halves[0], shifted=own.perturbed),
    "adaptive-nll": lambda own: fit_temperature(own.halves[0], shifted=own.perturbed),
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


def rule_for(held_out: Prediction, **options: Any) -> DeferralRule:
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
    """One method's final answers on the clean and the shifted sets.

    Attributes:
        accepted: By the prefix of a rule's columns, the cases of each set that it accepts.
    """

    sets: Mapping[Place, Prediction]
    accepted: Mapping[str, Mapping[Place, torch.Tensor]]

    @classmethod
    def of(cls, answers: Answers, calibration: Any) -> "Calibrated":
        held_out, raw = (
            calibration.apply(answers.halves[1]),
            {CLEAN: answers.clean} | answers.shifted,
        )
        sets = {place: calibration.apply(own) for place, own in raw.items()}
        rules = {"": rule_for(held_out), "ungated_": rule_for(held_out, gate=0)}
        return cls(sets, {n: {p: rule.accept(sets[p]) for p in sets} for n, rule in rules.items()})

    @property
    def clean(self) -> Prediction:
        return self.sets[CLEAN]

    @property
    def shifted(self) -> dict[Place, Prediction]:
        return {place: own for place, own in self.sets.items() if place != CLEAN}

    def effects(self, clean: Any, pooled: Any) -> Row:
        row: Row = {}
        for prefix, accepted in self.accepted.items():
            row |= effect(accepted[CLEAN], clean, prefix)
            row |= effect(torch.cat([accepted[p] for p in self.shifted]), pooled, f"{prefix}shift_")
        return row

    def figures(self) -> Row:
        """Shift figures are means over the sets; those of a rule or of coverage pool the sets."""
        clean, sets = self.clean.outcomes, [own.outcomes for own in self.shifted.values()]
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
            **self.effects(clean, pooled),
        }

    def by_set(self) -> list[Row]:
        rows = []
        for (name, level), own in self.sets.items():
            row = {"corruption": name, "level": level}
            row |= {figure: SCORES[figure](own) for figure in ("accuracy", "ece", "uce")}
            for prefix, accepted in self.accepted.items():
                row |= effect(accepted[name, level], own.outcomes, prefix)
            rows.append(row)
        return rows


def posterior_figures(answers: Answers) -> Row:
    validation = answers.run.validation
    information = validation.mutual_information.mean().item() if validation.num_draws > 1 else None
    return {"mutual_information": information, "scale_growth": answers.run.scale_growth}
