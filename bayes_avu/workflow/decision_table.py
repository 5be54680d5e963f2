"""`predict`'s CSV file, with a column for a person's answer, and what comes back from review."""

import filecmp
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from bayes_avu._support.files import (
    as_text,
    free_name,
    read_json,
    replacing,
    write_json,
    write_rows,
)
from bayes_avu._support.runtime import autocast, progress_bar
from bayes_avu.data.folders import walk_images
from bayes_avu.data.images import Images
from bayes_avu.data.listed_files import Row
from bayes_avu.data.names import file_checksum
from bayes_avu.data.sources import is_table, open_labelled
from bayes_avu.data.tables import answered_rows, listed_images, read_rows
from bayes_avu.deploy.classifier import BayesianClassifier, Classifier
from bayes_avu.deploy.decisions import Decisions, decide_in_batches, judge_drift, verdict_on
from bayes_avu.errors import DataWarning, UnreadableImageError, warn
from bayes_avu.posthoc.policy import even_batches
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.pipeline.features import Backbone, has_frozen_backbone
from bayes_avu.workflow.pipeline.head import answers_from
from bayes_avu.workflow.run import Run

PREDICTED_FORMAT = ("predicted folders", 1)
_REMEMBERED = 100


@dataclass(frozen=True, repr=False)
class Predicted:
    """What one call of `predict` did.

    Attributes:
        path: The CSV file.
        deferred: How many of the `images` a person must see.
        drifted: How many lay in a batch that has drifted from the validation data.
        risk_bound: The most errors among the accepted cases, or `None` if no bound applies.
        statement: The same in words, with its conditions.
        backup: Where the file that was at `path` is kept, if someone may have edited it.
    """

    path: Path
    images: int
    deferred: int
    drifted: int
    risk_bound: float | None
    statement: str
    backup: Path | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        lines = [
            f"Wrote {self.path}: {self.images:,} images, {self.deferred:,} deferred",
            self.statement,
        ]
        if self.backup is not None:
            lines.append(
                f"The earlier {self.path.name} may hold corrections, and is kept as {self.backup}"
            )
        return "\n".join(lines)


def image_files(images: Path) -> list[Path]:
    files = list(walk_images(images)) if images.is_dir() else [images]
    if not files:
        raise ValueError(f"{images} holds no readable images")
    return files


def decide_files(
    model: Classifier, files: Sequence[Path], skip_unreadable: bool = False, **options: Any
) -> Iterator[Decisions]:
    """As `decide_in_batches`, with a frozen backbone's features from the store."""
    needs_pixels = options.get("sequential") or options.get("adapt") or model.sampling.views
    if needs_pixels or not has_frozen_backbone(model):
        yield from decide_in_batches(model, files, skip_unreadable=skip_unreadable, **options)
        return
    assert isinstance(model, BayesianClassifier)
    backbone = Backbone(model)
    for batch in even_batches(iter(files)):
        try:
            read, features, _ = backbone.features(
                Images.from_files(batch), skip_unreadable, bar=False
            )
        except UnreadableImageError:
            if skip_unreadable:
                continue
            raise
        names = list(map(str, read.items))
        answers = answers_from(model, features)
        yield Decisions(verdict_on(model.policy, answers), names, model.class_names)


def _remembered(run: Run) -> dict[str, list[str]]:
    content: dict[str, Any] = {"folders": [], "tables": []}
    with suppress(OSError, ValueError):
        content |= read_json(run.path / "predicted.json", PREDICTED_FORMAT)
    return content


def inherit_predicted(run: Run, parent: Run) -> None:
    """So that an updated run knows the tables that its parent wrote, and their images."""
    write_json(run.path / "predicted.json", PREDICTED_FORMAT, _remembered(parent))


def _remember(run: Run, **latest: str) -> None:
    known = _remembered(run)
    content = {n: list(dict.fromkeys([new, *known[n]]))[:_REMEMBERED] for n, new in latest.items()}
    with suppress(OSError):  # A run may be read-only; `--images` then names the folder.
        write_json(run.path / "predicted.json", PREDICTED_FORMAT, content)


def _backed_up(table: Path, new: Path, run: Run) -> Path | None:
    """Only a file that is still as this run wrote it may be replaced without a copy."""
    if not table.is_file() or not table.stat().st_size or filecmp.cmp(table, new, shallow=False):
        return None
    if file_checksum(table) in _remembered(run)["tables"]:
        return None
    return Path(shutil.copy2(table, free_name(table, ".")))


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6f}"
    return as_text(str(value))


def table_row(row: dict[str, Any], path: str, checksum: str) -> dict[str, str]:
    """As the CSV file has it. `guess` repeats the label, so that an edit shows."""
    row = row | {"path": path, "checksum": checksum, "guess": row["label"], "answer": ""}
    return {name: _cell(value) for name, value in row.items()}


def write_decisions(
    run_folder: str | Path,
    images: Path,
    out: Path,
    device: torch.device,
    *,
    overrides: dict,
    precision: str,
    bom: bool,
    **options: Any,
) -> Predicted:
    """Write a row for each image below `images`. `options` are the switches of `decide`."""
    run = Run.finished(run_folder)
    changed(run.recipe, overrides)  # Refuses values out of range.
    model = run.load_model().to(device)
    draws, memory = map(overrides.get, ("prediction.draws", "prediction.max_memory_mb"))
    model.sampling = model.sampling.but(num_samples=draws, max_memory_mb=memory)
    files = image_files(images)
    root = images if images.is_dir() else images.parent
    parts = []
    checksums: list[str] = []
    with progress_bar("Predicting", len(files), "image") as bar, autocast(device, precision):
        for part in decide_files(model, files, **options):
            parts.append(part)
            checksums += [file_checksum(Path(path)) for path in part.path]
            bar.update(len(part))
    if not parts:
        raise ValueError(f"{images} holds no readable images")
    # Over all the images together, as `monitor` judges it.
    decisions = judge_drift(model, Decisions.concatenate(parts))
    rows = (
        table_row(row, Path(row["path"]).relative_to(root).as_posix(), checksum)
        for row, checksum in zip(decisions, checksums, strict=True)
    )
    with replacing(out) as scratch:
        columns = [*decisions.columns, "checksum", "guess", "answer"]
        write_rows(scratch, rows, columns, bom)
        backup = _backed_up(out, scratch, run)
        # Of what was written, and not of `out`, which a person may save again at any moment.
        checksum = file_checksum(scratch) if scratch.is_file() else ""
    _remember(run, folders=str(root.resolve()), tables=checksum)

    bound = run.risk_bound
    statement = run.describe_bound()
    drifted = int(decisions.drifted.sum())
    gate = run.own.deferral.novelty_limit or math.inf
    spared = (decisions.accept & (decisions.novelty > gate)).sum()
    if drifted:
        bound = None
        statement = "No bound on the errors applies to images that have drifted."
    elif bound is not None and (draws or options.get("sequential") or precision != "fp32"):
        statement += " Its rule was fitted on other draws than these, so the bound is approximate."
    if spared and not drifted:
        statement += (
            f" No bound covers the {spared:,} that are unfamiliar, but sure enough to pass."
        )
    return Predicted(
        out, len(decisions), int((~decisions.accept).sum()), drifted, bound, statement, backup
    )


class Reviewed(NamedTuple):
    """Labelled images, whose `class_names` start with the model's.

    Attributes:
        chosen: `[image]`: how each came before the person: `random`, `deferred` or `hand`.
        confirmed: `[image]`: whether a person demonstrably gave its label. False only for a table
            that is said to be all reviewed, but shows no sign of it.
    """

    images: Images
    chosen: np.ndarray
    confirmed: np.ndarray


def _checked_rows(table: Path, rows: list[Row], all_reviewed: bool) -> list[Row]:
    """Those of `predict`'s rows that a person has checked, with the right class as `label`."""
    shows_review = any(row["label"] for row in rows)
    unseen = f"no row of {table} shows an answer or a changed label from a review"
    if all_reviewed:
        if not shows_review:
            warn(f"{unseen}. Its rows count in no bound", DataWarning)
        for row in rows:
            row["label"] = row["label"] or row["unchecked"]
            # Of what `serve` keeps, only its sample was chosen at random.
            row["chance"] = "1" if shows_review and row.get("sampled", "1") == "1" else "0"
    elif "guess" not in rows[0]:
        # Its edited labels look like guesses, so the person must hear that those are left out.
        return answered_rows(table, rows)
    checked = [row for row in rows if row["label"]]
    if not checked:
        raise ValueError(f"{unseen}. Write each checked image's class in the column answer")
    return checked


def read_reviewed(
    data: Path,
    run: Run,
    model: Classifier,
    root: Path | None,
    all_reviewed: bool,
    advice: str,
) -> Reviewed:
    """
    Args:
        root: Where a table's paths may start.
        all_reviewed: A person checked every image of some folder or period, or a random choice.
            What a review wrote keeps the chances that it states.
        advice: What to do if a table's images are not found.
    """
    class_names = model.class_names or []
    if is_table(data):
        rows = read_rows(data)
        predicted = "answer" in rows[0]
        rows = _checked_rows(data, rows, all_reviewed) if predicted else answered_rows(data, rows)
        folders = list(map(Path, _remembered(run)["folders"]))
        listed = listed_images(data, rows, root, folders, f". {advice}")
        images = listed.labelled(listed.columns["label"], class_names, data, new=True)
    else:
        images = open_labelled(str(data), class_names, None, new_classes=True)
    at_random = np.full(len(images), all_reviewed) if images.chances is None else images.chances > 0
    deferred = np.char.lower(np.array(images.columns.get("decision", ""), str)) == "defer"
    chosen = np.where(at_random, "random", np.where(deferred, "deferred", "hand"))
    return Reviewed(images, chosen, at_random | (not (all_reviewed and "answer" in images.columns)))
