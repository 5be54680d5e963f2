"""What came back from review: class folders, a table, or `predict`'s CSV with answers."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayes_avu.data.images import Images
from bayes_avu.data.listed_files import Row
from bayes_avu.data.sources import is_table, open_labelled
from bayes_avu.data.tables import answered_rows, listed_images, read_rows
from bayes_avu.errors import DataWarning
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.decision_table import predicted_folders
from bayes_avu.workflow.run import Run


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
            warnings.warn(f"{unseen}. Its rows count in no bound", DataWarning, stacklevel=2)
        for row in rows:
            row["label"] = row["label"] or row["unchecked"]
            row["chance"] = "1" if shows_review else "0"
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
        listed = listed_images(data, rows, root, predicted_folders(run), f". {advice}")
        images = listed.labelled(listed.columns["label"], class_names, data, new=True)
    else:
        images = open_labelled(str(data), class_names, None, new_classes=True)
    at_random = np.full(len(images), all_reviewed) if images.chances is None else images.chances > 0
    deferred = np.char.lower(np.array(images.columns.get("decision", ""), str)) == "defer"
    chosen = np.where(at_random, "random", np.where(deferred, "deferred", "hand"))
    return Reviewed(images, chosen, at_random | (not (all_reviewed and "answer" in images.columns)))
