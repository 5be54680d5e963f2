"""The picture that `bayes-avu monitor` writes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLUMNS = 8


def drift_figure(
    usual: np.ndarray,
    recent: np.ndarray,
    seen: int,
    alarmed_at: int | None,
    gate: float | None,
    strangest: Sequence[tuple[np.ndarray, float]],
) -> Figure:
    """The stream's novelty against the validation images', above its strangest images.

    Args:
        usual: `[image]` novelties of the validation images.
        recent: `[image]` novelties of the last of the `seen` inputs.
        strangest: uint8 `[side, side, channel]`, each with its novelty.
    """
    figure = Figure((10, 5.2 if strangest else 3.6), 110, layout="constrained")
    heights = [2.6, 1] if strangest else [1]
    grid = figure.add_gridspec(len(heights), _COLUMNS, height_ratios=heights)
    ax = figure.add_subplot(grid[0, :])
    low, high = np.quantile(usual, [0.05, 0.95])
    ax.axhspan(low, high, color="#88CCEE", alpha=0.4, linewidth=0, label="90% of validation images")
    places = np.arange(seen - len(recent), seen) + 1
    ax.plot(places, recent, ".", color="#332288", markersize=4, label="inputs")
    if gate is not None:
        ax.axhline(gate, color="black", linestyle="dashed", linewidth=1, label="gate")
    ax.set(xlabel="Images so far", ylabel="Novelty")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_title(f"Alarm after {alarmed_at:,} images" if alarmed_at else "No alarm", loc="left")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    for column, (pixels, novelty) in enumerate(strangest[:_COLUMNS]):
        cell = figure.add_subplot(grid[1, column], xticks=[], yticks=[])
        cell.imshow(pixels.squeeze(), cmap="gray", vmin=0, vmax=255)
        cell.set(xlabel=f"{novelty:.1f}", ylabel="" if column else "Strangest")
    return figure
