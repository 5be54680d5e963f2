"""The study's picture: what a rule lets through as the images get worse."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

from study.other_shifts import OTHER_SHIFTS
from study.protocol import MAX_RISK, Row

LEVELS = range(6)
# Each line's method and colour. Both have the same views and the same kind of rule.
LINES = {
    "A plain network with one temperature": ("temp-scaling", "#555555"),
    "bayes-avu's default method": ("svi-adaptive", "#EE7733"),
}


def pooled(sets: list[Row], method: str, level: int) -> tuple[float, float]:
    """Over the corruptions and the seeds: the errors among the accepted, and the share accepted."""
    rows = [row for row in sets if (row["method"], row["level"]) == (method, str(level))]
    rows = [row for row in rows if row["corruption"] not in OTHER_SHIFTS]
    accepted, risk = (
        np.array([float(row[name] or 0) for row in rows]) for name in ("accepted", "risk")
    )
    return np.average(risk, weights=accepted), accepted.mean()


def risk_figure(sets: list[Row]) -> Figure:
    figure = Figure((8.5, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for label, (method, colour) in LINES.items():
        risk, accepted = zip(*(pooled(sets, method, at) for at in LEVELS), strict=True)
        left.plot(LEVELS, risk, "o-", color=colour, label=label)
        right.plot(LEVELS, accepted, "o-", color=colour)
    left.axhline(MAX_RISK, color="#CC3311", linestyle="dashed", linewidth=1)
    left.text(5, 0.5 * MAX_RISK, f"Asked for: {MAX_RISK:.0%}", ha="right", color="#CC3311")
    left.yaxis.set_major_locator(MultipleLocator(0.05))
    for ax, title in ((left, "Errors among the accepted images"), (right, "Images accepted")):
        ax.set(title=title, xlabel="Strength of the corruption", ylim=(0, None))
        ax.set_xticks(LEVELS, ["none", *map(str, LEVELS[1:])])
        ax.yaxis.set_major_formatter(PercentFormatter(1, 0))
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(LINES), frameon=False, fontsize=9)
    return figure
