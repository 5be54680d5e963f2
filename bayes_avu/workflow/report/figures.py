"""The report's plots, as pictures to embed."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from bayes_avu import metrics
from bayes_avu.analysis import plots
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.workflow.evaluation.scoring import decisions
from bayes_avu.workflow.report.results import MethodResults

_DOTS_PER_INCH = 150
_FEWEST_ACCEPTED = 10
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
    if (own_legend := draw(ax=figure.subplots()).get_legend()) and not legend:
        own_legend.remove()
    content = io.BytesIO()
    figure.savefig(content, format="tiff")
    palette = Image.open(content).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    return Picture(caption, data_uri(palette), wide)


def _by_level(
    results: list[MethodResults], score: Callable[[MethodResults, Outcomes], float | None]
) -> dict[str, dict[int, list[float]]]:
    scores = {}
    for own in results:
        by_level = defaultdict(list)
        for (_, level), outcomes in {("", 0): own.clean, **own.shifted}.items():
            if (value := score(own, outcomes)) is not None:
                by_level[level].append(value)
        scores[own.label] = dict(by_level)
    return scores


def _accepted_risk(own: MethodResults, outcomes: Outcomes) -> float | None:
    if own.fitted.deferral.accept(outcomes).sum() < _FEWEST_ACCEPTED:
        return None
    return decisions(own.fitted.deferral, outcomes).risk


def _has_levels(results: list[MethodResults]) -> bool:
    return any(len(own.shifted) > 1 for own in results)


def _boxes(results: list[MethodResults], name: str, metric: Callable[[Outcomes], float]) -> Picture:
    scores = _by_level(results, lambda _, outcomes: metric(outcomes))
    return _picture(f"{name} by shift level", partial(plots.shift_boxes, scores, name=name), True)


def under_shift(results: list[MethodResults]) -> list[Picture]:
    named = {"ECE": metrics.ece, "UCE": metrics.uce, "Accuracy": metrics.accuracy}
    return [_boxes(results, *pair) for pair in named.items()] if _has_levels(results) else []


def _clean_and_shifted(results: list[MethodResults], draws: dict[str, Callable]) -> list[Picture]:
    sets = {
        "clean": {own.label: own.clean for own in results},
        "shifted": {own.label: own.all_shifted for own in results if own.all_shifted},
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
    risks = {label: own for label, own in _by_level(results, _accepted_risk).items() if own}

    def draw(ax: Axes) -> Axes:
        plots.shift_boxes(risks, name="Error rate among accepted", ax=ax)
        for promised in {own.fitted.deferral.max_risk or 0 for own in results} - {0}:
            ax.axhline(promised, color="black", linestyle="dashed", linewidth=1)
        return ax

    if risks and _has_levels(results):
        caption = (
            f"Errors let through, in sets with at least {_FEWEST_ACCEPTED} accepted cases. "
            "A dashed line marks a risk that was asked for"
        )
        pictures.append(_picture(caption, draw, wide=True))
    return pictures


def histograms(results: list[MethodResults]) -> list[Picture]:
    return [
        _picture(
            f"Entropy of {own.label}",
            partial(
                plots.uncertainty_histogram,
                own.clean,
                own.all_shifted,
                own.all_foreign,
                method=own.label,
            ),
            legend=True,
        )
        for own in results
    ]


def training(results: list[MethodResults]) -> list[Picture]:
    """Methods that share a run share its curves, drawn in the colour of the first."""
    histories = {own.origin: (own.label, own.origin.history) for own in reversed(results)}
    pictures = []
    for column, caption in _TRAINING_CAPTIONS.items():
        shown = {
            label: rows for label, rows in histories.values() if any(r.get(column) for r in rows)
        }
        if shown:
            draw = partial(plots.training_curves, shown, column=column)
            pictures.append(_picture(caption, draw))
    return pictures
