"""What came back from review: class folders, a table, or `predict`'s CSV with answers."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayes_avu.data.class_names import match_class
from bayes_avu.data.images import Images
from bayes_avu.data.listed_files import find_files
from bayes_avu.data.rows import Row, answered_rows, is_predicted, read_rows
from bayes_avu.data.sources import is_table, open_labelled
from bayes_avu.data.tables import listed_images
from bayes_avu.errors import DataWarning
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.prediction.decisions import Decisions
from bayes_avu.workflow.decision_table import decide_files, predicted_folders
from bayes_avu.workflow.store.answers import Chosen
from bayes_avu.workflow.store.run_folder import RunFolder

# A figure this close to the model's own is the one that it wrote, as a spreadsheet may round it.
_SAME_CONFIDENCE, _SAME_NOVELTY = 0.02, 0.1
_NOVELTIES_COMPARED = 8


class Reviewed(NamedTuple):
    """Labelled images, whose `class_names` start with the model's.

    Attributes:
        chosen: `[image]`: how each came before the person.
        confirmed: `[image]`: whether a person demonstrably gave its label.
    """

    images: Images
    chosen: np.ndarray
    confirmed: np.ndarray

    @classmethod
    def given(cls, images: Images, chosen: Chosen) -> "Reviewed":
        return cls(images, np.full(len(images), chosen), np.ones(len(images), bool))


def _figure(row: Row, column: str) -> float:
    try:
        return float(row.get(column, "").replace(",", "."))
    except ValueError:
        return np.nan


def _decided(model: Classifier, files: Sequence[Path | None]) -> Decisions:
    return Decisions.concatenate(list(decide_files(model, [file for file in files if file])))


def _has_written_novelty(rows: Sequence[Row], root: Path, model: Classifier) -> bool:
    """Before rows had checksums, only their novelty told one day's photos from their namesakes."""
    rows = [row for row in rows if not np.isnan(_figure(row, "novelty"))][:_NOVELTIES_COMPARED]
    if not rows or rows[0].get("checksum"):
        return True
    gaps = _decided(model, find_files(rows, root)).novelty - [
        _figure(row, "novelty") for row in rows
    ]
    return bool(np.mean(np.abs(gaps) < _SAME_NOVELTY) > 0.7)


def _root(table: Path, rows: list[Row], places: list[Path], model: Classifier, advice: str) -> Path:
    """The first of `places` where the table's paths start, or else the nearest to that."""
    found, namesakes = {}, None
    for place in dict.fromkeys(places):
        files = find_files(rows, place, table.stem, search=not is_predicted(rows[0]))
        found[place] = sum(file is not None for file in files)
        if found[place] == len(rows):
            if not is_predicted(rows[0]) or _has_written_novelty(rows, place, model):
                return place
            found[place], namesakes = 0, place
    if not any(found.values()):
        cause = f"The files of those names in {namesakes} are other images. " if namesakes else ""
        raise ValueError(
            f"the images that {table} lists are not in {places[0]}, such as {rows[0]['path']}. "
            f"{cause}{advice}"
        )
    return max(found, key=found.__getitem__)


def _corrected(rows: list[Row], root: Path, model: Classifier) -> list[bool]:
    """Whether a person wrote over the model's guess in each row's `label`."""
    files = find_files(rows, root)
    places = [
        i for i, row in enumerate(rows) if files[i] and row["label"] and not row.get("answer")
    ]
    corrected = [False] * len(rows)
    if places:
        decided = _decided(model, [files[place] for place in places])
        for place, label, confidence in zip(places, decided.label, decided.confidence, strict=True):
            row = rows[place]
            by_other_model = abs(_figure(row, "confidence") - confidence) > _SAME_CONFIDENCE
            differs = match_class(row["label"], model.class_names or []) != label
            corrected[place] = differs and not by_other_model
    return corrected


def _from_decisions(
    table: Path, rows: list[Row], root: Path, model: Classifier, all_reviewed: bool
) -> Reviewed:
    answered = np.array([bool(row.get("answer")) for row in rows])
    confirmed = answered | _corrected(rows, root, model)
    deferred = np.array([row.get("decision", "").lower() != "accept" for row in rows])
    if not confirmed.any():
        unseen = f"no row of {table} shows an answer or a changed label from a review"
        if "answer" in rows[0] and not all_reviewed:
            raise ValueError(f"{unseen}. Write each checked image's class in the column answer")
        warnings.warn(f"{unseen}. Its rows count in no bound", DataWarning, stacklevel=2)
    # With no `answer` at all, an unchanged deferred row is taken as checked, but proves nothing.
    used = confirmed | all_reviewed | (deferred & ~answered.any())
    used &= np.array([bool(row.get("answer") or row["label"]) for row in rows])
    if not used.any():
        raise ValueError(f"{table} has no reviewed row. If all were checked, pass --all-reviewed")
    at_random = all_reviewed and bool(confirmed.any())
    labelled = [row | {"label": row.get("answer") or row["label"]} for row in np.array(rows)[used]]
    images = listed_images(table, labelled, root, model.class_names or [], new_classes=True)
    chosen = np.where(at_random, "random", np.where(deferred, "deferred", "hand"))
    return Reviewed(images, chosen[used], (confirmed | at_random)[used])


def read_reviewed(
    data: Path,
    folder: RunFolder,
    model: Classifier,
    root: Path | None,
    all_reviewed: bool,
    advice: str,
) -> Reviewed:
    """
    Args:
        root: Where a table's paths may start.
        all_reviewed: A person checked every image of some folder or period, or a random choice.
        advice: What to do if a table's images are not found.
    """
    class_names = model.class_names or []
    chosen: Chosen = "random" if all_reviewed else "hand"
    if not is_table(data):
        return Reviewed.given(open_labelled(str(data), class_names, None, new_classes=True), chosen)
    rows = read_rows(data)
    places = [*(path.resolve() for path in (root, data.parent) if path), *predicted_folders(folder)]
    if is_predicted(rows[0]):
        return _from_decisions(
            data, rows, _root(data, rows, places, model, advice), model, all_reviewed
        )
    # A table of one's own has no checksums, so other days' folders must not stand in for its own.
    rows = answered_rows(data, rows)
    root = _root(data, rows, places[: 1 + bool(root)], model, advice)
    return Reviewed.given(listed_images(data, rows, root, class_names, new_classes=True), chosen)
