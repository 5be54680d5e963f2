"""The report's page: its plots, as pictures to embed, and the template that holds all."""

import base64
import html
import io
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image
from torch import Tensor

from bayes_avu import metrics, plots
from bayes_avu._support.files import write_bytes
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.workflow.report import results, verdict
from bayes_avu.workflow.report.results import MethodResults
from bayes_avu.workflow.store.outcomes import gallery

_DOTS_PER_INCH = 150
_FEWEST_ACCEPTED = 10
_SET_COLOURS = ("#332288", "#EE7733", "#44AA99", "#AA4499", "#999933")
_BOUND_LINE: dict = {"color": "black", "linestyle": "dashed", "linewidth": 1}
_MOST_NATURAL_SHIFTS = len(_SET_COLOURS) - 2
_CALIBRATION_PLOTS: dict[str, Callable] = {
    "Reliability of confidence": plots.reliability,
    "Reliability of uncertainty": plots.uncertainty_reliability,
    "Accuracy above a confidence": plots.accuracy_vs_confidence,
}
_THRESHOLD_PLOTS: dict[str, Callable] = {
    "AvU": plots.avu_vs_threshold,
    "Accurate when certain": partial(plots.avu_vs_threshold, measure="p_accurate_given_certain"),
    "Uncertain when wrong": partial(plots.avu_vs_threshold, measure="p_uncertain_given_inaccurate"),
}
_TRAINING_CAPTIONS = {
    "nll": "Likelihood term",
    "kl": "KL term",
    "avuc": "AvUC term",
    "threshold": "Its threshold",
    "val_accuracy": "Accuracy",
    "val_ece": "Calibration",
}
# Lossless pictures of 20 examples for every one of many methods would make the page too large.
_MOST_GALLERIES = 4
_FLOORED = (
    "AvUTS stopped at the likelihood's temperature, below which it does not go. It equals "
    "temperature scaling here, and hides that method's curves."
)


@dataclass(frozen=True, repr=False)
class Report(os.PathLike):
    """A written page, and its conclusions. A notebook shows the page itself."""

    path: Path
    sentences: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return "\n".join(self.sentences) + f"\n\nWrote {self.path}"

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text(encoding="utf-8"))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'


class _Picture(NamedTuple):
    caption: str
    uri: str
    wide: bool = False


def _data_uri(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def _picture(
    caption: str, draw: Callable[..., Axes], wide: bool = False, legend: bool = False
) -> _Picture:
    """The page shows one legend for the methods, so plots go without their own."""
    figure = Figure((10.5, 3) if wide else (3.6, 3), _DOTS_PER_INCH, layout="constrained")
    drawn = draw(ax=figure.subplots()).get_legend()
    if drawn and not legend:
        drawn.remove()
    content = io.BytesIO()
    figure.savefig(content, format="tiff")
    palette = Image.open(content).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    return _Picture(caption, _data_uri(palette), wide)


def _overview(results: MethodResults) -> _Picture:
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
            check = results.check(name, *versions)
            if check.risk and check.accepted >= _FEWEST_ACCEPTED:
                share = check.accepted / len(check.outcomes)
                risk, low, high = check.risk
                ax.errorbar(
                    share, risk, [[risk - low], [high - risk]], fmt="o", color=colour, clip_on=False
                )
        if bound := results.risk_bound:
            ax.axhline(bound, label="risk bound", **_BOUND_LINE)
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
    methods: list[MethodResults], caption: str, name: str, score: Callable, bounds: bool = False
) -> list[_Picture]:
    """Boxes of `score(method, outcomes)` at each level of shift, if there is anything to show."""
    if all(len(method.shifted) <= 1 for method in methods):
        return []
    scores: dict[str, dict[int, list[float]]] = defaultdict(dict)
    for method in methods:
        for (_, level), outcomes in {("", 0): method.clean, **method.shifted}.items():
            value = score(method, outcomes)
            if value is not None:
                scores[method.label].setdefault(level, []).append(value)

    def draw(ax: Axes) -> Axes:
        plots.shift_boxes(scores, name=name, ax=ax)
        for bound in {method.risk_bound for method in methods if bounds and method.risk_bound}:
            ax.axhline(bound, **_BOUND_LINE)
        return ax

    return [_picture(caption, draw, wide=True)] if scores else []


def _accepted_risk(method: MethodResults, outcomes: Outcomes) -> float | None:
    check = method.check("", outcomes)
    return check.risk.value if check.accepted >= _FEWEST_ACCEPTED and check.risk else None


def _clean_and_shifted(methods: list[MethodResults], draws: dict[str, Callable]) -> list[_Picture]:
    sets = {
        "clean": {method.label: method.clean for method in methods},
        "shifted": {method.label: method.all_shifted for method in methods if method.shifted},
    }
    return [
        _picture(f"{caption}, {kind} data", partial(draw, predictions))
        for kind, predictions in sets.items()
        for caption, draw in draws.items()
        if predictions
    ]


def _pictures(methods: list[MethodResults]) -> dict[str, list[_Picture]]:
    """By section of the page."""
    pictures: dict[str, list[_Picture]] = defaultdict(list)
    for name in ("ECE", "UCE", "Accuracy"):
        metric = getattr(metrics, name.lower())
        pictures["under_shift"] += _by_level(
            methods, f"{name} by shift level", name, lambda _, outcomes, of=metric: of(outcomes)
        )
    pictures["calibration"] = _clean_and_shifted(methods, _CALIBRATION_PLOTS)
    pictures["thresholds"] = _clean_and_shifted(methods, _THRESHOLD_PLOTS)
    pictures["deferral"] = _clean_and_shifted(
        methods, {"Risk against coverage": plots.risk_coverage}
    )
    caption = (
        f"Errors let through, in sets with at least {_FEWEST_ACCEPTED} accepted cases. "
        "A dashed line marks a risk bound"
    )
    pictures["deferral"] += _by_level(
        methods, caption, "Error rate among accepted", _accepted_risk, bounds=True
    )
    for method in methods:
        sets = method.clean, method.all_shifted, method.all_ood
        draw = partial(plots.uncertainty_histogram, *sets, method=method.label)
        pictures["histograms"].append(_picture(f"Entropy of {method.label}", draw, legend=True))
    # Methods that share a run share its curves, drawn in the colour of the first.
    labels = {method.origin: method.label for method in reversed(methods)}
    for column, caption in _TRAINING_CAPTIONS.items():
        curves = {
            label: origin.history
            for origin, label in labels.items()
            if any(row.get(column) for row in origin.history)
        }
        if curves:
            draw = partial(plots.training_curves, curves, column=column)
            pictures["training"].append(_picture(caption, draw))
    return pictures


def _thumbnail(pixels: Tensor) -> str:
    return _data_uri(Image.fromarray(pixels.permute(1, 2, 0).squeeze(-1).numpy()))


def _notes(results: list[MethodResults]) -> dict[str, list[str]]:
    """Each note once, with the methods that it concerns."""
    notes: dict[str, list[str]] = {}
    for method in results:
        said = list(method.fitted.notes)
        if (
            "avuts" in method.label.partition(" ")[0]
            and method.fitted.calibration.objective == "nll"
        ):
            said.append(_FLOORED)
        for note in said:
            notes.setdefault(note, []).append(method.label)
    return notes


def write_report(methods: list[MethodResults], out: Path) -> Report:
    pick = verdict.contenders(methods)[0]
    featured = verdict.featured(methods)
    sentences = verdict.sentences(methods)
    # Examples are shown for the recommended method, then for one method of each other run.
    illustrated = {pick.origin: pick}
    for method in methods:
        illustrated.setdefault(method.origin, method)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html").render(
        rows=methods,
        pick=pick,
        featured=featured,
        sentences=sentences,
        notes=_notes(methods),
        bound_in_words=verdict.on_bound(featured),
        checks=verdict.checks(featured),
        classes=verdict.class_rows(featured),
        styles=plots.line_styles(method.label for method in methods),
        overview=_overview(featured),
        pictures=_pictures(methods),
        illustrated=list(illustrated.values())[:_MOST_GALLERIES],
        gallery=gallery,
        thumbnail=_thumbnail,
        metrics=metrics,
        error_auroc=results.error_auroc,
        detection_auroc=results.detection_auroc,
        resamples=results.RESAMPLES,
    )
    write_bytes(out, page.encode(errors="backslashreplace"))
    return Report(out, list(sentences.values()))
