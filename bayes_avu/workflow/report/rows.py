"""Each method's figures, for the report's tables and sentences."""

from dataclasses import dataclass
from typing import NamedTuple

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.workflow.report import bootstrap
from bayes_avu.workflow.report.bootstrap import Estimate
from bayes_avu.workflow.report.results import MethodResults


class Decisions(NamedTuple):
    """What a deferral rule does with a set. `risk` is `None` with no labels or nothing accepted."""

    deferred: float
    risk: float | None


def decisions(rule: DeferralRule, outcomes: Outcomes | None) -> Decisions | None:
    if outcomes is None:
        return None
    accepted, risk = rule.accept(outcomes), None
    if outcomes.labels is not None and accepted.any():
        risk = (~outcomes.correct[accepted]).double().mean().item()
    return Decisions(1 - accepted.double().mean().item(), risk)


@dataclass(eq=False)
class Row:
    results: MethodResults
    clean: dict[str, Estimate]
    shift: dict[str, Estimate]
    error_auroc: Estimate | None
    ood_auroc: Estimate | None
    decisions: dict[str, Decisions | None]

    @property
    def label(self) -> str:
        return self.results.label


def row_of(results: MethodResults) -> Row:
    clean, foreign = results.clean, results.all_foreign
    sets = {"clean": clean, "shift": results.all_shifted, "ood": foreign}
    return Row(
        results,
        bootstrap.score_estimates([clean]),
        bootstrap.score_estimates(list(results.shifted.values())) if results.shifted else {},
        bootstrap.error_auroc(clean),
        None if foreign is None else bootstrap.detection_auroc(clean, foreign),
        {kind: decisions(results.fitted.deferral, outcomes) for kind, outcomes in sets.items()},
    )
