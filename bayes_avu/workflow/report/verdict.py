"""The sentences that open the report, computed from the results."""

import torch

from bayes_avu.core.outcomes import require_labels
from bayes_avu.workflow.report import promise
from bayes_avu.workflow.report.results import MethodResults
from bayes_avu.workflow.report.rows import Row

# A low ECE can be bought with accuracy, so only methods this close to the best compete.
ACCURACY_MARGIN = 0.01


def _arena(rows: list[Row]) -> str:
    return "shift" if all(row.shift for row in rows) else "clean"


def _contenders(rows: list[Row]) -> list[Row]:
    best, arena = max(row.clean["accuracy"].value for row in rows), _arena(rows)
    near = [row for row in rows if row.clean["accuracy"].value >= best - ACCURACY_MARGIN - 1e-6]
    return sorted(near, key=lambda row: round(getattr(row, arena)["ece"].value, 6))


def recommended(rows: list[Row]) -> Row:
    return _contenders(rows)[0]


def promising(rows: list[Row]) -> MethodResults:
    """The method whose promise opens the report: a run's own, and of several runs the best."""
    return recommended([row for row in rows if row.results.in_use] or rows).results


def _choice(rows: list[Row]) -> str:
    (pick, *others), arena = _contenders(rows), _arena(rows)
    scores, where = getattr(pick, arena), "under shift" if arena == "shift" else "on clean data"
    figures = f"{scores['ece'].value:.1%} {where}, at {scores['accuracy'].value:.1%} accuracy"
    if len(rows) == 1:
        return f"{pick.label} has a calibration error (ECE) of {figures}."
    if not others:
        runner_up = sorted(row.clean["accuracy"].high for row in rows if row is not pick)[-1]
        if runner_up < pick.clean["accuracy"].low:
            lead = f"Use {pick.label} here: it is clearly the most accurate on clean data."
        else:
            lead = f"{pick.label} is the most accurate on clean data, but that is within the noise."
        return f"{lead} Its calibration error (ECE) is {figures}."
    second = getattr(others[0], arena)
    clear = second["ece"].low > scores["ece"].high
    lead = (
        f"Use {pick.label} here." if clear else "No method is clearly best: the intervals overlap."
    )
    return (
        f"{lead} Of the methods within a point of the best clean accuracy, {pick.label} has the "
        f"lowest calibration error (ECE): {figures}. Next is {others[0].label}, with "
        f"{second['ece'].value:.1%} at {second['accuracy'].value:.1%} accuracy."
    )


def _cost(pick: Row, rows: list[Row]) -> str:
    accuracy, ece = pick.clean["accuracy"].value, pick.clean["ece"].value
    text = (
        f"On {len(pick.results.clean):,} clean test examples {pick.label} is {accuracy:.1%} "
        f"accurate, with an ECE of {ece:.1%}."
    )
    best = max(rows, key=lambda row: row.clean["accuracy"].value)
    if (lost := best.clean["accuracy"].value - accuracy) >= 0.0005:
        text += f" That is {100 * lost:.1f} points of accuracy less than {best.label}."
    elif len(rows) > 1:
        text += " No method here is more accurate."
    best = min(rows, key=lambda row: row.clean["ece"].value)
    if ece - best.clean["ece"].value >= 0.0005:
        text += (
            f" The best calibrated there is {best.label}, with {best.clean['ece'].value:.1%} at "
            f"{best.clean['accuracy'].value:.1%} accuracy."
        )
    return text


def _same_test_data(one: Row, other: Row) -> bool:
    first, second = one.results, other.results
    return (
        torch.equal(require_labels(first.clean.labels), require_labels(second.clean.labels))
        and first.origin.class_names == second.origin.class_names
        and first.shifted.keys() == second.shifted.keys()
    )


def sentences(rows: list[Row]) -> list[str]:
    pick = recommended(rows)
    paragraphs = [*promise.sentences(promising(rows)), _choice(rows), _cost(pick, rows)]
    if not all(_same_test_data(rows[0], row) for row in rows):
        paragraphs.insert(0, "These runs were tested on different data, so compare them with care.")
    return paragraphs
