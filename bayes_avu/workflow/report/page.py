"""Putting the report together."""

import html
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from bayes_avu._support.files import write_bytes
from bayes_avu.analysis.plots import line_styles
from bayes_avu.core.outcomes import require_labels
from bayes_avu.workflow.report import figures, verdict
from bayes_avu.workflow.report.estimates import RESAMPLES, row_of
from bayes_avu.workflow.report.results import MethodResults
from bayes_avu.workflow.store.gallery import least_certain, most_confident_mistakes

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


def _example(results: MethodResults, index: int) -> dict[str, Any]:
    outcomes, class_names = results.clean, results.origin.class_names
    name, pixels = results.origin.thumbnails[index]
    uri = None
    if pixels is not None:
        uri = figures.data_uri(Image.fromarray(pixels.permute(1, 2, 0).squeeze(-1).numpy()))
    return {
        "name": name,
        "uri": uri,
        "predicted": class_names[outcomes.predicted[index]],
        "label": class_names[require_labels(outcomes.labels)[index]],
        "confidence": outcomes.confidence[index].item(),
    }


def _galleries(results: list[MethodResults], pick: MethodResults) -> dict[str, dict[str, list]]:
    """For the recommended method, then for one method of each of the first other runs."""
    chosen = {pick.origin: pick}
    for method in results:
        chosen.setdefault(method.origin, method)
    picks = {"Most confident mistakes": most_confident_mistakes, "Least certain": least_certain}
    return {
        method.label: {
            heading: [_example(method, index) for index in choose(method.clean)]
            for heading, choose in picks.items()
        }
        for method in list(chosen.values())[:_MOST_GALLERIES]
    }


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


def write_report(results: list[MethodResults], out: Path) -> Report:
    rows = [row_of(method) for method in results]
    pick, sentences = verdict.recommended(rows), verdict.sentences(rows)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = (
        figures.under_shift,
        figures.calibration,
        figures.deferral,
        figures.thresholds,
        figures.histograms,
        figures.training,
    )
    page = environment.get_template("report.html").render(
        sentences=sentences,
        rows=rows,
        notes=_notes(results),
        pick=pick,
        featured=(featured := verdict.featured(rows)),
        accuracy=next(row.clean["accuracy"] for row in rows if row.results is featured),
        bound_in_words=verdict.on_bound(featured),
        overview=figures.overview(featured),
        checks=verdict.checks(featured),
        classes=verdict.class_rows(featured),
        styles=line_styles(method.label for method in results),
        pictures={section.__name__: section(results) for section in sections},
        galleries=_galleries(results, pick.results),
        origins=list(dict.fromkeys(method.origin for method in results)),
        resamples=RESAMPLES,
    )
    write_bytes(out, page.encode(errors="backslashreplace"), share=True)
    return Report(out, list(sentences.values()))
