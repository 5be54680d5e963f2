"""The README's picture: what a rule lets through as the images get worse."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator, PercentFormatter

from study.protocol import MAX_RISK, Row

LEVELS = range(6)
# Each line's rows, the prefix of its rule's columns, and its colour.
LINES = {
    "A plain network, with a temperature": ("temp-scaling", "ungated_", "#555555"),
    "bayes-avu's default method": ("svi-adaptive", "", "#EE7733"),
    "Its best recipe, with AugMix and --adapt": ("augmix+adaptive+adapt", "", "#0077BB"),
}


def pooled(sets: list[Row], method: str, prefix: str, level: int) -> tuple[float, float]:
    """Over the corruptions and the seeds: the errors among the accepted, and the share accepted."""
    wanted = ("pretrained", method, str(level))
    rows = [row for row in sets if (row["track"], row["method"], row["level"]) == wanted]
    accepted, risk = (
        np.array([float(row[prefix + name] or 0) for row in rows]) for name in ("accepted", "risk")
    )
    return np.average(risk, weights=accepted), accepted.mean()


def promise_figure(sets: list[Row]) -> Figure:
    figure = Figure((8.5, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for label, (method, prefix, colour) in LINES.items():
        risk, accepted = zip(*(pooled(sets, method, prefix, own) for own in LEVELS), strict=True)
        left.plot(LEVELS, risk, "o-", color=colour, label=label)
        right.plot(LEVELS, accepted, "o-", color=colour)
    left.axhline(MAX_RISK, color="#CC3311", linestyle="dashed", linewidth=1)
    left.text(5, 1.15 * MAX_RISK, f"The promise: {MAX_RISK:.0%}", ha="right", color="#CC3311")
    left.yaxis.set_major_locator(MultipleLocator(0.05))
    for ax, title in ((left, "Errors among the accepted images"), (right, "Images accepted")):
        ax.set(title=title, xlabel="Strength of the corruption", ylim=(0, None))
        ax.set_xticks(LEVELS, ["none", *map(str, LEVELS[1:])])
        ax.yaxis.set_major_formatter(PercentFormatter(1, 0))
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(LINES), frameon=False, fontsize=9)
    return figure
