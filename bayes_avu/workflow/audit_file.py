"""The audit of another framework's predictions, as a command."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bayes_avu.errors import CalibrationWarning
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.evaluation.summary import summary_table
from bayes_avu.workflow.report.audit import audit
from bayes_avu.workflow.report.page import Report, write_report
from bayes_avu.workflow.store.record import Fitted


@dataclass(frozen=True, repr=False)
class Audit:
    """What one call of `audit` found.

    Attributes:
        methods: The `.calibration` and `.deferral` that each method fitted.
        sets: Each set's `scores` by method, as in `Run.sets`.
    """

    methods: dict[str, Fitted]
    sets: list[dict[str, Any]]
    report: Report

    def __repr__(self) -> str:
        lines = [summary_table([self.sets]), ""]
        for name, fitted in self.methods.items():
            rule = fitted.deferral
            accepts = f"{rule.uncertainty} ≤ {rule.threshold:.6g}" if rule.coverage else "nothing"
            lines.append(f"{name}: temperature {fitted.calibration.describe(4)}; accept {accepts}")
        return "\n".join([*lines, "", str(self.report)])


def audit_file(file: Path, settings: CalibrationSettings, page: Path) -> Audit:
    results, sets = audit(file, settings)
    for result in results:
        for note in result.fitted.notes:
            warnings.warn(f"{result.label}: {note}", CalibrationWarning, stacklevel=3)
    return Audit(
        {result.label: result.fitted for result in results}, sets, write_report(results, page)
    )
