"""Cases that came back from review: class folders, a table, or `predict`'s CSV as corrected."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from bayes_avu._support.files import read_json, write_json
from bayes_avu.data.images import Images
from bayes_avu.data.sources import is_table, open_labelled
from bayes_avu.data.tables import Row, listed_images, missing_files, read_rows
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.store.run_folder import RunFolder

PREDICTED_FORMAT = ("predicted folders", 1)
_REMEMBERED = 100


def _remembered(folder: RunFolder) -> list[str]:
    try:
        return read_json(folder.path / "predicted.json", *PREDICTED_FORMAT)["folders"]
    except (OSError, ValueError):
        return []


def remember_folder(folder: RunFolder, images: Path) -> None:
    """`predict`'s paths start at the folder that it was given, so the run notes that folder."""
    if (name := str(images.resolve())) not in (known := _remembered(folder)):
        with suppress(OSError):  # A run may be read-only; `--images` then names the folder.
            content = {"folders": [name, *known][:_REMEMBERED]}
            write_json(folder.path / "predicted.json", *PREDICTED_FORMAT, content)


def _root(table: Path, rows: list[Row], places: list[Path], model: Classifier) -> Path:
    """The folder where the table's paths start."""
    complete = [place for place in dict.fromkeys(places) if not missing_files(rows, place)]
    if not complete:
        nearest = min(places, key=lambda place: len(missing_files(rows, place)))
        if len(missing_files(rows, nearest)) == len(rows):
            raise ValueError(
                f"none of the files in {table} is in {places[0]}, such as {rows[0]['path']}; name "
                "the folder where its paths start with --images"
            )
        return nearest
    if len(complete) == 1 or not rows[0].get("novelty"):
        return complete[0]
    # Cameras number their files alike, but only the right image has the novelty that was written.
    written = float(rows[0]["novelty"].replace(",", "."))
    found = model.decide([place / rows[0]["path"] for place in complete]).novelty
    return complete[int(np.abs(found - written).argmin())]


def read_reviewed(data: Path, folder: RunFolder, model: Classifier, root: Path | None) -> Images:
    """Numbered by the model's classes. A class that it lacks is refused by name."""
    class_names = model.class_names or []
    if not is_table(data):
        return open_labelled(str(data), class_names, None)
    rows, places = read_rows(data), [path.resolve() for path in (root, data.parent) if path]
    if root is None and "decision" in rows[0]:
        places += map(Path, _remembered(folder))
    return listed_images(data, rows, _root(data, rows, places, model), class_names)
