"""The report's plots, as pictures to embed."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from bayes_avu import metrics
from bayes_avu.analysis import plots
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.workflow.evaluation.scoring import decisions
from bayes_avu.workflow.report.results import MethodResults
from bayes_avu.workflow.report.verdict import check

_DOTS_PER_INCH = 150
_FEWEST_ACCEPTED = 10
_SET_COLOURS = ("#332288", "#EE7733", "#44AA99", "#AA4499", "#999933")
_MOST_NATURAL_SHIFTS = len(_SET_COLOURS) - 2
_MEASURES: tuple = ("avu", "p_accurate_given_certain", "p_uncertain_given_inaccurate")
_TRAINING_CAPTIONS = {
    "nll": "Likelihood term",
    "kl": "KL term",
    "avuc": "AvUC term",
    "threshold": "Its threshold",
    "val_accuracy": "Accuracy",
    "val_ece": "Calibration",
}


class Picture(NamedTuple):
    caption: str
    uri: str
    wide: bool = False


def data_uri(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def _picture(
    caption: str, draw: Callable[..., Axes], wide: bool = False, legend: bool = False
) -> Picture:
    """The page shows one legend for the methods, so plots go without their own."""
    figure = Figure((10.5, 3) if wide else (3.6, 3), _DOTS_PER_INCH, layout="constrained")
    if (drawn := draw(ax=figure.subplots()).get_legend()) and not legend:
        drawn.remove()
    content = io.BytesIO()
    figure.savefig(content, format="tiff")
    palette = Image.open(content).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    return Picture(caption, data_uri(palette), wide)


def overview(results: MethodResults) -> Picture:
    """Risk against coverage on each kind of set, with where the rule stands on it."""
    sets = {"clean": [results.clean]}
    natural = list(results.natural_shifts.items())[:_MOST_NATURAL_SHIFTS]
    sets |= {f"shifted: {name}": [outcomes] for name, outcomes in natural}
    if results.shifted:
        sets["corrupted"] = list(results.shifted.values())

    def draw(ax: Axes) -> Axes:
        curves = {name: Outcomes.concatenate(versions) for name, versions in sets.items()}
        plots.risk_coverage(curves, uncertainty=results.fitted.deferral.uncertainty, ax=ax)
        for line, colour, (name, versions) in zip(
            ax.lines[:], _SET_COLOURS, sets.items(), strict=False
        ):
            line.set(color=colour, linewidth=2)
            found = check(name, results, *versions)
            if found.risk and found.accepted >= _FEWEST_ACCEPTED:
                share, (risk, low, high) = found.accepted / found.examples, found.risk
                ax.errorbar(
                    share, risk, [[risk - low], [high - risk]], fmt="o", color=colour, clip_on=False
                )
        if bound := results.risk_bound:
            ax.axhline(bound, color="black", linestyle="dashed", linewidth=1, label="risk bound")
        ax.set(xlabel="Share accepted, surest first", ylabel="Wrong among accepted")
        ax.set_ylim(0, min(1, 1.1 * max(ax.dataLim.y1, bound or 0, 0.01)))
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        for text in ax.legend(
            frameon=False, loc="upper left", bbox_to_anchor=(1.02, 1)
        ).get_texts():
            text.set_parse_math(False)
        return ax

    caption = "The more it accepts, the more errors pass. A dot is its rule, with a 95% interval"
    return _picture(caption, draw, wide=True, legend=True)


def _by_level(
    results: list[MethodResults], score: Callable[[MethodResults, Outcomes], float | None]
) -> dict[str, dict[int, list[float]]]:
    scores = {}
    for method in results:
        by_level = defaultdict(list)
        for (_, level), outcomes in {("", 0): method.clean, **method.shifted}.items():
            if (value := score(method, outcomes)) is not None:
                by_level[level].append(value)
        scores[method.label] = dict(by_level)
    return scores


def _accepted_risk(method: MethodResults, outcomes: Outcomes) -> float | None:
    if method.fitted.deferral.accept(outcomes).sum() < _FEWEST_ACCEPTED:
        return None
    return decisions(method.fitted.deferral, outcomes).risk


def _has_levels(results: list[MethodResults]) -> bool:
    return any(len(method.shifted) > 1 for method in results)


def _boxes(results: list[MethodResults], name: str, metric: Callable[[Outcomes], float]) -> Picture:
    scores = _by_level(results, lambda _, outcomes: metric(outcomes))
    return _picture(f"{name} by shift level", partial(plots.shift_boxes, scores, name=name), True)


def under_shift(results: list[MethodResults]) -> list[Picture]:
    named = {"ECE": metrics.ece, "UCE": metrics.uce, "Accuracy": metrics.accuracy}
    return [_boxes(results, *pair) for pair in named.items()] if _has_levels(results) else []


def _clean_and_shifted(results: list[MethodResults], draws: dict[str, Callable]) -> list[Picture]:
    sets = {
        "clean": {method.label: method.clean for method in results},
        "shifted": {method.label: method.all_shifted for method in results if method.all_shifted},
    }
    return [
        _picture(f"{caption}, {kind} data", partial(draw, predictions))
        for kind, predictions in sets.items()
        for caption, draw in draws.items()
        if predictions
    ]


def calibration(results: list[MethodResults]) -> list[Picture]:
    draws: dict[str, Callable] = {
        "Reliability of confidence": plots.reliability,
        "Reliability of uncertainty": plots.uncertainty_reliability,
        "Accuracy above a confidence": plots.accuracy_vs_confidence,
    }
    return _clean_and_shifted(results, draws)


def thresholds(results: list[MethodResults]) -> list[Picture]:
    captions = ("AvU", "Accurate when certain", "Uncertain when wrong")
    draws = [partial(plots.avu_vs_threshold, measure=measure) for measure in _MEASURES]
    return _clean_and_shifted(results, dict(zip(captions, draws, strict=True)))


def deferral(results: list[MethodResults]) -> list[Picture]:
    pictures = _clean_and_shifted(results, {"Risk against coverage": plots.risk_coverage})
    risks = {label: found for label, found in _by_level(results, _accepted_risk).items() if found}

    def draw(ax: Axes) -> Axes:
        plots.shift_boxes(risks, name="Error rate among accepted", ax=ax)
        for bound in {method.risk_bound or 0 for method in results} - {0}:
            ax.axhline(bound, color="black", linestyle="dashed", linewidth=1)
        return ax

    if risks and _has_levels(results):
        caption = (
            f"Errors let through, in sets with at least {_FEWEST_ACCEPTED} accepted cases. "
            "A dashed line marks a risk bound"
        )
        pictures.append(_picture(caption, draw, wide=True))
    return pictures


def histograms(results: list[MethodResults]) -> list[Picture]:
    return [
        _picture(
            f"Entropy of {method.label}",
            partial(
                plots.uncertainty_histogram,
                method.clean,
                method.all_shifted,
                method.all_ood,
                method=method.label,
            ),
            legend=True,
        )
        for method in results
    ]


def training(results: list[MethodResults]) -> list[Picture]:
    """Methods that share a run share its curves, drawn in the colour of the first."""
    histories = {
        method.origin: (method.label, method.origin.history) for method in reversed(results)
    }
    pictures = []
    for column, caption in _TRAINING_CAPTIONS.items():
        shown = {
            label: rows for label, rows in histories.values() if any(r.get(column) for r in rows)
        }
        if shown:
            draw = partial(plots.training_curves, shown, column=column)
            pictures.append(_picture(caption, draw))
    return pictures
