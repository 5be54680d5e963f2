"""The headline figures as plain-text tables."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

# Each column's heading, the kind of set that it averages over, and the figure.
_COLUMNS = (
    ("accuracy", "clean", "accuracy"),
    ("ECE", "clean", "ece"),
    ("UCE", "clean", "uce"),
    ("deferred", "clean", "deferred"),
    ("shift acc", "shift", "accuracy"),
    ("shift ECE", "shift", "ece"),
    ("shift UCE", "shift", "uce"),
    ("shift risk", "shift", "accepted_risk"),
    ("OOD AUROC", "ood", "entropy_auroc"),
)
_OWN_COLUMNS = {
    "accuracy": "accuracy",
    "ECE": "ece",
    "accepted": "accepted",
    "risk": "accepted_risk",
}
_RISK_NOTE = "Risk is the share of wrong answers among the accepted cases."

Sets = Sequence[Mapping[str, Any]]


def is_own_shift(entry: Mapping[str, Any]) -> bool:
    return entry["kind"] == "shift" and entry.get("level") == 0


def mean_score(sets: Sets, method: str, kind: str, metric: str) -> float | None:
    """Over the `sets` of an `evaluation.json` that are of this kind and define the figure.

    A user's own shifts are left out: each is shown alone.
    """
    chosen = [entry for entry in sets if entry["kind"] == kind and not is_own_shift(entry)]
    values = [entry["scores"][method].get(metric) for entry in chosen]
    defined = [value for value in values if value is not None]
    if defined and metric == "accepted_risk":  # Over all accepted cases, not over the sets.
        accepted = [(1 - e["scores"][method]["deferred"]) * e.get("examples", 1) for e in chosen]
        return fmean([value or 0 for value in values], accepted)
    return fmean(defined) if defined else None


def _table(headings: Sequence[str], rows: Sequence[tuple[str, list]]) -> str:
    """Shares as percentages."""
    cells = [(name, ["-" if v is None else f"{100 * v:.1f}" for v in row]) for name, row in rows]
    lines = [("%", list(headings)), *cells]
    width = max(14, *(len(name) for name, _ in lines))
    return "\n".join(name.ljust(width) + "".join(c.rjust(11) for c in row) for name, row in lines)


def summary_table(evaluations: Iterable[Sets]) -> str:
    rows = []
    shifts = dict[str, list]()
    for sets in evaluations:
        for method in sets[0]["scores"]:
            rows.append((method, [mean_score(sets, method, *column[1:]) for column in _COLUMNS]))
            for entry in filter(is_own_shift, sets):
                figures = [entry["scores"][method].get(name) for name in _OWN_COLUMNS.values()]
                shifts.setdefault(f"{entry['set']}, {entry['examples']:,} images", []).append(
                    (method, figures)
                )
    used = [i for i in range(len(_COLUMNS)) if any(values[i] is not None for _, values in rows)]
    shown = [(method, [values[i] for i in used]) for method, values in rows]
    tables = [_table([_COLUMNS[i][0] for i in used], shown)]
    tables += [
        f"{name}\n{_table(list(_OWN_COLUMNS), of_shift)}" for name, of_shift in shifts.items()
    ]
    return "\n\n".join(tables) + f"\n{_RISK_NOTE}" * bool(shifts)


def update_table(update: Mapping[str, Any]) -> str:
    """From one of a record's `updates`."""
    rows = [
        (
            f"{counts['examples']:,} {name}, {when}",
            [
                counts["right"] / counts["examples"],
                counts["accepted"] / counts["examples"],
                counts["errors"] / counts["accepted"] if counts["accepted"] else None,
            ],
        )
        for name, pair in update["scores"].items()
        for when, counts in pair.items()
    ]
    lines = [
        _table(["accuracy", "accepted", "risk"], rows),
        f"Each case was scored by a head that had not learned from it. {_RISK_NOTE}",
    ]
    if added := update.get("added_classes"):
        lines.append(f"Added the class{'es' if len(added) > 1 else ''} {', '.join(added)}.")
    if update.get("admitted"):
        lines.append(f"Images like the {update['admitted']:,} unfamiliar ones are now familiar.")
    elif update.get("unfamiliar", 0) > update["reviewed"] / 2:
        lines.append(
            f"Images like the {update['unfamiliar']:,} unfamiliar ones are still deferred: too few "
            "were answered, or the model errs too often on them. Review more, or give a "
            "--review-budget."
        )
    if update.get("at_random") == 0:
        lines.append(
            "The reviewed cases were not chosen at random, so they count in no bound. If they are "
            "all the images of some period, pass --all-reviewed."
        )
    return "\n".join(lines)
