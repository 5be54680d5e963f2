"""Plots. All but `segmentation` draw on `ax`, or on new axes, and return the axes.

`predictions` is one `Prediction`, or a mapping from a method's name to its prediction. A method
has the same colour in every plot.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from bayes_avu import metrics
from bayes_avu.core.checks import IGNORED
from bayes_avu.core.choices import DeferralScore, Uncertainty, check_choice
from bayes_avu.core.outcomes import require_labels
from bayes_avu.core.prediction import LabelFigures, Scored

Predictions = Scored | Mapping[str, Scored]

_MOST_POINTS = 200
# A rate from fewer examples than this is mostly noise.
_FEWEST_EXAMPLES = 5
_AXIS_NAMES = {
    "entropy": "Predictive entropy (nats)",
    "mutual_information": "Mutual information (nats)",
    "avu": "AvU",
    "p_accurate_given_certain": "p(accurate | certain)",
    "p_uncertain_given_inaccurate": "p(uncertain | inaccurate)",
    "nll": "Training NLL",
    "kl": "Weighted KL for each example",
    "avuc": "β × AvUC",
    "threshold": "AvUC threshold (nats)",
    "val_accuracy": "Validation accuracy",
    "val_ece": "Validation ECE",
}
# Paul Tol's colour-blind-safe "muted" and "vibrant" schemes.
_COLOURS = {
    "vanilla": "#555555",
    "temp-scaling": "#DDCC77",
    "ensemble": "#117733",
    "dropout": "#44AA99",
    "svi": "#332288",
    "svi-ts": "#88CCEE",
    "svi-avuts": "#AA4499",
    "svi-avuc": "#CC6677",
    "vanilla-avuc": "#882255",
    "vanilla-avuts": "#999933",
    "svi-adaptive": "#EE7733",
    "vanilla-adaptive": "#0077BB",
}
_COLOURS |= {"uncalibrated": _COLOURS["vanilla"], "avuts": _COLOURS["svi-avuts"]}
_DASHES = ("solid", "dashed", "dotted", "dashdot")


def line_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A label's first word names its method. Runs of one method differ in their dashes.

    Other labels take the colours that are left, in order.
    """
    methods = {label: label.partition(" ")[0].lower() for label in labels}
    taken = {_COLOURS.get(method) for method in methods.values()}
    spare = sorted(dict.fromkeys(_COLOURS.values()), key=taken.__contains__)
    styles = {}
    uses = Counter[str]()
    for label, method in methods.items():
        if method not in _COLOURS:
            spare.append(spare.pop(0))
        colour = _COLOURS.get(method, spare[-1])
        styles[label] = {"color": colour, "linestyle": _DASHES[uses[colour] % len(_DASHES)]}
        uses[colour] += 1
    return styles


def _axes(ax: Axes | None, x_name: str, y_name: str) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # Importing it picks a window system.

        _, ax = plt.subplots(layout="constrained")
    ax.set(xlabel=x_name, ylabel=y_name, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="0.92")
    return ax


def _legend(ax: Axes, handles: Mapping[str, Any]) -> Axes:
    if any(handles):
        legend = ax.legend(handles.values(), handles.keys(), frameon=False, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
    return ax


def _by_method(sources: Any, method: str = "") -> Mapping[str, Any]:
    return sources if isinstance(sources, Mapping) else {method: sources}


def _lines(ax: Axes, sources: Any, points: Callable[[Any], tuple[Any, Any]], **style: Any) -> Axes:
    sources = _by_method(sources)
    handles = {}
    for label, method_style in line_styles(sources).items():
        x, y = (np.array(torch.as_tensor(values).numpy()) for values in points(sources[label]))
        shown = np.unique(np.linspace(0, len(x) - 1, min(len(x), _MOST_POINTS)).astype(int))
        (handles[label],) = ax.plot(x[shown], y[shown], label=label, **method_style, **style)
    return _legend(ax, handles)


def _as_share(ax: Axes) -> Axes:
    """Keep the y axis within [0, 1]. Lines on its edges are still drawn whole."""
    low, high = ax.get_ylim()
    ax.set_ylim(max(low, 0), min(high, 1))
    for line in ax.lines:
        line.set(clip_on=False, in_layout=False)
    return ax


def _diagram(ax: Axes, predictions: Predictions, binned: Callable, bins: int) -> Axes:
    def points(prediction: Scored) -> tuple[Any, Any]:
        claimed, observed, share = binned(prediction, bins)
        enough = share >= min(share.max(), (_FEWEST_EXAMPLES - 0.5) / len(prediction.outcomes))
        return claimed[enough], observed[enough]

    ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    return _as_share(_lines(ax, predictions, points, marker="."))


def reliability(predictions: Predictions, *, bins: int = 15, ax: Axes | None = None) -> Axes:
    """Accuracy against confidence, in bins of at least 5. Below the diagonal is overconfident."""
    return _diagram(_axes(ax, "Confidence", "Accuracy"), predictions, metrics.reliability, bins)


def uncertainty_reliability(
    predictions: Predictions, *, bins: int = 15, ax: Axes | None = None
) -> Axes:
    """Error rate against entropy / ln K, in bins of at least 5. Above the diagonal is too sure."""
    ax = _axes(ax, "Entropy / ln K", "Error rate")
    return _diagram(ax, predictions, metrics.uncertainty_reliability, bins)


def avu_vs_threshold(
    predictions: Predictions,
    *,
    measure: Literal["avu", "p_accurate_given_certain", "p_uncertain_given_inaccurate"] = "avu",
    uncertainty: Uncertainty = "entropy",
    ax: Axes | None = None,
) -> Axes:
    """AvU, or one of its two conditional rates, against the uncertainty threshold."""
    check_choice("measure", measure, metrics.AvUCurve._fields[1:])

    def points(prediction: Scored) -> tuple[Any, Any]:
        ordered = prediction.outcomes.uncertainty(uncertainty).sort().values
        least = ordered[min(len(ordered), 4 * _FEWEST_EXAMPLES) - 1]
        thresholds = torch.linspace(least, ordered[-1], 60)
        curve = metrics.avu_curve(prediction, thresholds, uncertainty=uncertainty)
        return curve.thresholds, getattr(curve, measure)

    x_name = f"Threshold on {uncertainty.replace('_', ' ')} (nats)"
    return _as_share(_lines(_axes(ax, x_name, _AXIS_NAMES[measure]), predictions, points))


def accuracy_vs_confidence(predictions: Predictions, *, ax: Axes | None = None) -> Axes:
    """The accuracy of the examples whose confidence is at least τ, against τ."""

    def points(prediction: Scored) -> tuple[Any, Any]:
        outcomes = prediction.outcomes
        cuts = torch.linspace(0, 0.99, 34)
        kept = outcomes.confidence >= cuts[:, None]
        enough = kept.sum(1) >= min(_FEWEST_EXAMPLES, len(outcomes))
        return cuts[enough], ((kept & outcomes.correct).sum(1) / kept.sum(1))[enough]

    ax = _axes(ax, "Confidence τ", "Accuracy at confidence ≥ τ")
    ax.set_xlim(0, 1)
    return _as_share(_lines(ax, predictions, points))


def risk_coverage(
    predictions: Predictions, *, uncertainty: DeferralScore = "entropy", ax: Axes | None = None
) -> Axes:
    """The error rate among the most certain cases, against the share of cases kept."""

    def points(prediction: Scored) -> tuple[Any, Any]:
        _, coverage, risk = metrics.risk_coverage(prediction, uncertainty=uncertainty)
        enough = coverage >= min(0.5, 4 * _FEWEST_EXAMPLES / len(prediction.outcomes))
        return coverage[enough], risk[enough]

    ax = _axes(ax, "Coverage: share accepted", "Risk: error rate among accepted")
    ax.set_xlim(0, 1)
    return _as_share(_lines(ax, predictions, points))


def shift_boxes(
    scores: Mapping[str, Mapping[int, Sequence[float]]],
    *,
    name: str = "ECE",
    ax: Axes | None = None,
) -> Axes:
    """Quartiles and range over corruptions, for each shift level and method.

    Args:
        scores: `scores[method][level]` holds a figure for each corruption. Level 0 is clean data.
        name: The figure's name, such as ECE or UCE.
    """
    ax = _axes(ax, "Shift level", name)
    width = 0.84 / len(scores)
    handles = {}
    for index, (label, style) in enumerate(line_styles(scores).items()):
        colour = style["color"]
        by_level = scores[label]
        positions = [level - 0.42 + (index + 0.5) * width for level in by_level]
        ax.boxplot(
            [list(values) for values in by_level.values()],
            positions=positions,
            widths=0.8 * width,
            whis=(0, 100),
            patch_artist=True,
            manage_ticks=False,
            showcaps=False,
            boxprops={"facecolor": colour, "edgecolor": colour, "linewidth": 1.5},
            whiskerprops={"color": colour, "linestyle": style["linestyle"]},
            medianprops={"color": "white", "solid_capstyle": "butt"},
        )
        for position, values in zip(positions, by_level.values(), strict=True):
            if min(values) == max(values):
                ax.plot(position, values[0], "o", color=colour, markersize=5, zorder=3)
        handles[label] = Patch(color=colour)
    levels = sorted({level for by_level in scores.values() for level in by_level})
    ax.set_xticks(levels, [str(level or "clean") for level in levels])
    ax.set(xlim=(levels[0] - 0.5, levels[-1] + 0.5), ylim=(0, None))
    ax.xaxis.grid(False)
    shares = all(max(each) <= 1 for by_level in scores.values() for each in by_level.values())
    return _legend(_as_share(ax) if shares else ax, handles)


def uncertainty_histogram(
    clean: Predictions,
    shifted: Predictions | None = None,
    foreign: Predictions | None = None,
    *,
    uncertainty: Uncertainty = "entropy",
    method: str = "",
    ax: Axes | None = None,
) -> Axes:
    """The uncertainty on clean, shifted and out-of-distribution data, in each method's colour.

    `method` names the method of a prediction that is in no mapping.
    """
    values = {
        (label, kind): prediction.outcomes.uncertainty(uncertainty).numpy()
        for kind, source in (("clean", clean), ("shifted", shifted), ("OOD", foreign))
        if source
        for label, prediction in _by_method(source, method).items()
    }
    edges = np.linspace(0, max(1e-6, *map(np.max, values.values())), 26)
    styles = line_styles(label for label, _ in values)
    looks: dict[str, dict[str, Any]] = {
        "clean": {"fill": True, "alpha": 0.4},
        "shifted": {"linewidth": 1.8},
        "OOD": {"linewidth": 1.5, "linestyle": "dotted"},
    }
    ax = _axes(ax, _AXIS_NAMES[uncertainty], "Share of examples")
    handles = {}
    for (label, kind), each in values.items():
        name = f"{label}, {kind}" if isinstance(clean, Mapping) else kind
        shares = np.histogram(each, edges)[0] / len(each)
        handles[name] = ax.stairs(shares, edges, color=styles[label]["color"], **looks[kind])
    return _legend(ax, handles)


def training_curves(
    histories: Mapping[str, Sequence[Mapping[str, Any]]],
    *,
    column: str = "val_accuracy",
    ax: Axes | None = None,
) -> Axes:
    """One column of each method's `history.csv` rows against the epoch, averaged over members."""

    def points(rows: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
        by_epoch = defaultdict(list)
        for row in rows:
            check_choice("column", column, row)
            if row[column] not in (None, ""):
                by_epoch[int(row["epoch"])].append(float(row[column]))
        return list(by_epoch), [np.mean(values) for values in by_epoch.values()]

    ax = _axes(ax, "Epoch", _AXIS_NAMES.get(column, column))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _lines(ax, histories, points, marker=".")
    if column in ("val_accuracy", "val_ece", "val_uce"):
        return _as_share(ax)
    ax.set_ylim(max(0, ax.get_ylim()[0]))
    return ax


def segmentation(prediction: LabelFigures, images: Tensor, *, count: int = 4) -> Figure:
    """A row for each of the first images: it, its mask, the answer, the errors and the entropy.

    Args:
        images: `[image, channel, height, width]`, as the network saw them or on any other scale.
    """
    import matplotlib.pyplot as plt

    labels = require_labels(prediction.labels)[:count]
    predicted = prediction.predicted[:count]
    pictures = images[:count].detach().cpu().float().movedim(1, -1)
    pictures = pictures if pictures.shape[-1] == 3 else pictures[..., 0]
    classes = prediction.outcomes.num_classes
    by_class = {"cmap": "viridis", "vmin": 0, "vmax": classes - 1, "interpolation": "nearest"}
    columns: dict[str, tuple[Any, dict]] = {
        "Image": (
            (pictures - pictures.min()) / (pictures.max() - pictures.min()),
            {"cmap": "gray"},
        ),
        "Mask": (np.ma.masked_equal(labels.numpy(), IGNORED), by_class),
        "Predicted": (predicted, by_class),
        "Errors": ((predicted != labels) & (labels != IGNORED), {"cmap": "Reds", "vmax": 1.2}),
        "Entropy": (
            prediction.entropy[:count],
            {"cmap": "magma", "vmin": 0, "vmax": math.log(classes)},
        ),
    }
    height = 0.4 + 2 * len(labels) * labels.shape[1] / labels.shape[2]
    figure, axes = plt.subplots(
        len(labels), len(columns), figsize=(10.6, height), squeeze=False, layout="constrained"
    )
    for column, (title, (maps, style)) in zip(axes.T, columns.items(), strict=True):
        column[0].set_title(title)
        for ax, one in zip(column, maps, strict=True):
            shown = ax.imshow(np.asanyarray(one), **style)
            ax.set(xticks=[], yticks=[])
    figure.colorbar(shown, ax=axes[:, -1], label="nats", aspect=40)
    return figure
