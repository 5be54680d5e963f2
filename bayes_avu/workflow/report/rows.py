"""Each method's figures, for the report's tables and sentences."""

from dataclasses import dataclass

from bayes_avu.workflow.evaluation.scoring import RuleEffect, decisions
from bayes_avu.workflow.report import bootstrap
from bayes_avu.workflow.report.bootstrap import Estimate
from bayes_avu.workflow.report.results import MethodResults


@dataclass(eq=False)
class Row:
    results: MethodResults
    clean: dict[str, Estimate]
    shift: dict[str, Estimate]
    error_auroc: Estimate | None
    ood_auroc: Estimate | None
    decisions: dict[str, RuleEffect | None]

    @property
    def label(self) -> str:
        return self.results.label


def row_of(results: MethodResults) -> Row:
    clean, foreign = results.clean, results.all_foreign
    sets = {"clean": clean, "shift": results.all_shifted, "ood": foreign}
    rule = results.fitted.deferral
    return Row(
        results,
        bootstrap.score_estimates([clean]),
        bootstrap.score_estimates(list(results.shifted.values())) if results.shifted else {},
        bootstrap.error_auroc(clean),
        None if foreign is None else bootstrap.detection_auroc(clean, foreign),
        {kind: None if own is None else decisions(rule, own) for kind, own in sets.items()},
    )
