"""The headline figures as a plain-text table."""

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
    ("OOD AUROC", "ood", "entropy_auroc"),
)

Sets = Sequence[Mapping[str, Any]]


def mean_score(sets: Sets, method: str, kind: str, metric: str) -> float | None:
    """Over the `sets` of an `evaluation.json` that are of this kind and define the figure."""
    values = [entry["scores"][method].get(metric) for entry in sets if entry["kind"] == kind]
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def summary_table(evaluations: Iterable[Sets]) -> str:
    rows = [
        (method, [mean_score(sets, method, kind, metric) for _, kind, metric in _COLUMNS])
        for sets in evaluations
        for method in sets[0]["scores"]
    ]
    used = [i for i in range(len(_COLUMNS)) if any(values[i] is not None for _, values in rows)]
    lines = ["%".ljust(14) + "".join(_COLUMNS[i][0].rjust(11) for i in used)]
    for method, values in rows:
        cells = ("-" if (value := values[i]) is None else f"{100 * value:.1f}" for i in used)
        lines.append(method.ljust(14) + "".join(cell.rjust(11) for cell in cells))
    return "\n".join(lines)
