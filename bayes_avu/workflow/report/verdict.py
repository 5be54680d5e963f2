"""The sentences that open the report, computed from the results."""

import torch

from bayes_avu.core.outcomes import require_labels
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


def _choice(rows: list[Row]) -> str:
    (pick, *others), arena = _contenders(rows), _arena(rows)
    scores, where = getattr(pick, arena), "under shift" if arena == "shift" else "on clean data"
    figures = f"{scores['ece'].value:.1%} {where}, at {scores['accuracy'].value:.1%} accuracy"
    if len(rows) == 1:
        return f"{pick.label} has a calibration error (ECE) of {figures}."
    if not others:
        return (
            f"Use {pick.label} here: no other method comes within a point of its clean accuracy. "
            f"Its calibration error (ECE) is {figures}."
        )
    second = getattr(others[0], arena)
    close = " The intervals overlap, so either will do." * (second["ece"].low <= scores["ece"].high)
    return (
        f"Use {pick.label} here. Of the methods within a point of the best clean accuracy, it has "
        f"the lowest calibration error (ECE): {figures}. Next is {others[0].label}, with "
        f"{second['ece'].value:.1%} at {second['accuracy'].value:.1%} accuracy.{close}"
    )


def _cost(pick: Row, rows: list[Row]) -> str:
    accuracy, ece = pick.clean["accuracy"].value, pick.clean["ece"].value
    text = f"On clean data it is {accuracy:.1%} accurate, with an ECE of {ece:.1%}."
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


def _deferral(pick: Row) -> list[str]:
    rule = pick.results.fitted.deferral
    clean, shift, foreign = (pick.decisions[kind] for kind in ("clean", "shift", "ood"))
    if rule.max_risk is not None and rule.risk_bound is None:
        return [
            f"Its rule defers every case: {rule.examples:,} validation examples could not certify "
            f"a risk of {rule.max_risk:.1%}. Use more of them, a higher risk, or a review budget."
        ]
    assert clean is not None
    text = f"Its rule defers {clean.deferred:.1%} of clean cases to a person"
    text += "." if clean.risk is None else f", and is wrong on {clean.risk:.1%} of the rest."
    text += (
        f" The guarantee is at most {rule.max_risk or rule.risk_bound:.1%} wrong, with "
        f"{rule.confidence:.0%} confidence, on data like the validation data."
    )
    after = []
    if shift is not None and shift.risk is not None:
        after.append(
            f"The guarantee does not cover shift: there the rule defers {shift.deferred:.1%} and "
            f"is wrong on {shift.risk:.1%} of the rest."
        )
    if foreign is not None:
        after.append(f"It defers {foreign.deferred:.1%} of foreign inputs.")
    return [text, " ".join(after)] if after else [text]


def _same_test_data(one: Row, other: Row) -> bool:
    first, second = one.results, other.results
    return (
        torch.equal(require_labels(first.clean.labels), require_labels(second.clean.labels))
        and first.origin.class_names == second.origin.class_names
        and first.shifted.keys() == second.shifted.keys()
    )


def sentences(rows: list[Row]) -> list[str]:
    pick = recommended(rows)
    paragraphs = [_choice(rows), _cost(pick, rows), *_deferral(pick)]
    if not all(_same_test_data(rows[0], row) for row in rows):
        paragraphs.insert(0, "These runs were tested on different data, so compare them with care.")
    return paragraphs
