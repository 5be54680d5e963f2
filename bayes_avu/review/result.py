"""What a job's labels have earned, and the files that hold them.

These files are the person's once they are written: a changed one is kept, and no copy is deleted.
"""

import csv
import io
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bayes_avu._support import files
from bayes_avu._support.files import as_text
from bayes_avu.data.folders import GUESSES_FOLDER
from bayes_avu.data.names import file_checksum, match_class
from bayes_avu.data.tables import read_cells
from bayes_avu.errors import DataWarning, warn
from bayes_avu.posthoc.spot_checks import CANNOT_TELL, UNANSWERED
from bayes_avu.review.settings import CONFIDENCE, Settings
from bayes_avu.review.state import State

STATEMENT_FORMAT = ("statement", 3)
COPIES_FORMAT = ("copies", 3)
_TABLES = ("labels.csv", "labels-missing.csv")
_COLUMNS = ("path", "label", "source", "guess", "answered", "chance", "checksum")
# Characters that Windows refuses in a folder's name, and the place after one of its devices' names.
_UNSAFE = re.compile(r'[<>:"/\\|?*]|^\.|[. ]$')
_DEVICE = re.compile(r"^(con|prn|aux|nul|com\d|lpt\d)(?= *(\.|$))", re.IGNORECASE)
_LONGEST_FOLDER_NAME = 60


@dataclass(frozen=True)
class ClassCount:
    """At most `max_missed` images of this class have another label."""

    name: str
    by_person: int
    by_model: int
    max_missed: int


@dataclass(frozen=True)
class Statement:
    """What the labels so far have earned. Its bounds hold together, with `confidence`.

    Attributes:
        total: `by_person + by_model + unlabelled`. The files that are `left_out` are not in it.
        cannot_tell: How many of `by_person` have that answer.
        missing: How many of `left_out` stand for images that have left the folder. So the folder
            holds `total + left_out − missing` images.
        checks: The spot checks that are answered.
        catches: Those whose answer differs from the model's label.
        max_wrong: At most so many labels differ from what the person would have said.
        max_error: A bound on their share of the labels given. It is what was asked for, unless
            the job is unfinished or pictures went missing after the checks began.
        per_class: Likewise, among the labels of each of these classes.
    """

    text: str
    done: bool
    total: int
    by_person: int
    by_model: int
    cannot_tell: int
    unlabelled: int
    left_out: int
    missing: int
    checks: int
    catches: int
    confidence: float
    max_error: float
    max_wrong: int
    per_class: dict[str, float]
    classes: list[ClassCount]

    def __str__(self) -> str:
        return self.text


def _percent(share: float) -> str:
    """Rounded up, to three digits."""
    step = 10.0 ** (math.floor(math.log10(share)) - 2)
    return f"{100 * math.ceil(share / step - 1e-6) * step:.3g}%"


def statement_of(state: State) -> Statement:
    now = state.labels
    plan = state.plan
    names = state.settings.classes
    total = int(now.usable.sum())
    by_person = int(now.by_person.sum())
    by_model = int(now.by_model.sum())
    unlabelled = total - by_person - by_model
    left_out = len(state.problems())

    answered, guessed = (
        np.bincount(now.labels[source & (now.labels >= 0)], minlength=len(names)).tolist()
        for source in (now.by_person, now.by_model)
    )
    allowed = {count.label: count.allowed for count in plan.counts} if plan else {}
    max_wrong = min(allowed.get(None, 0), by_model)
    max_error = max(state.settings.max_error, max_wrong / max(1, by_person + by_model))
    # The most wrong labels that each class can hold. A class's missed images are among the others'.
    wrong = [min(allowed.get(label, size), size) for label, size in enumerate(guessed)]
    missed = [min(max_wrong, sum(wrong) - within) for within in wrong]
    classes = list(map(ClassCount, names, answered, guessed, missed))
    per_class = {
        names[label]: max(asked, wrong[label] / max(1, answered[label] + guessed[label]))
        for label, asked in state.settings.per_class
    }

    text = f"Done. You labelled {by_person:,} of {total:,}."
    if not now.done:
        text = (
            f"Unfinished. You labelled {by_person:,} of {total:,}, the model labelled "
            f"{by_model:,}, and {unlabelled:,} are left without a label."
        )
    if by_model:
        which = f"those {by_person + by_model:,} labels" if unlabelled else "all the labels"
        text += (
            f" With {CONFIDENCE:.0%} confidence, at most {_percent(max_error)} of {which} are wrong"
        )
        for name, error in per_class.items():
            text += f', and at most {_percent(error)} of the labels "{name}"'
        text += "."
        rarest = max(classes, key=lambda one: one.max_missed - one.by_person - one.by_model)
        if not unlabelled and rarest.max_missed > rarest.by_person + rarest.by_model:
            text += (
                f' That does not protect a rare class: "{rarest.name}" has '
                f"{rarest.by_person + rarest.by_model:,} images, and up to {rarest.max_missed:,} "
                "more may have been missed."
            )
    if left_out:
        text += f" {left_out:,} other {'file is' if left_out == 1 else 'files are'} left out."
    return Statement(
        text=text,
        done=now.done,
        total=total,
        by_person=by_person,
        by_model=by_model,
        cannot_tell=int((now.labels == CANNOT_TELL).sum()),
        unlabelled=unlabelled,
        left_out=left_out,
        missing=total + left_out - len(state.pictures.present),
        checks=int((now.counted[plan.rows[plan.heads]] != UNANSWERED).sum()) if plan else 0,
        catches=int(plan.caught(now.counted).sum()) if plan else 0,
        confidence=CONFIDENCE,
        max_error=max_error,
        max_wrong=max_wrong,
        per_class=per_class,
        classes=classes,
    )


def _folder_names(classes: list[str]) -> list[str]:
    """Safe on every system, and distinct on those that ignore case."""
    names = {GUESSES_FOLDER: GUESSES_FOLDER}
    for name in classes:
        name = _DEVICE.sub(r"\1_", _UNSAFE.sub("_", name[:_LONGEST_FOLDER_NAME]))
        while name.casefold() in names:
            name += "_"
        names[name.casefold()] = name
    return list(names.values())[1:]


class Result:
    """A job's result at one moment. It is made under the job's lock, and written without it."""

    def __init__(self, state: State) -> None:
        self.statement = statement_of(state)
        self._folder = state.folder
        self._pictures = state.pictures
        self._classes = state.settings.classes
        self._labels = state.labels
        self._lost_labels = state.lost_labels()
        self._chances = state.chances()
        self._problems = state.problems()

    def _table(self, labels: np.ndarray) -> bytes:
        """With a byte order mark, without which Excel garbles all but ASCII."""
        names = [*map(as_text, self._classes), ""]  # `CANNOT_TELL` is the last.
        rows = [_COLUMNS]
        for picture in np.flatnonzero(labels != UNANSWERED).tolist():
            path = as_text(self._pictures.name(picture))
            label = names[labels[picture]]
            checksum = as_text(str(self._pictures.checksum(picture)))
            if self._labels.answers[picture] == UNANSWERED:
                rows.append((path, label, "model", label, "", "0", checksum))
            else:
                chance = f"{self._chances[picture]:.6g}"
                rows.append((path, label, "person", "", label, chance, checksum))
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        return text.getvalue().encode("utf-8-sig")

    def _lines(self) -> Iterator[str]:
        statement = self.statement
        yield statement.text
        yield "A label is wrong if it differs from what you would have said.\n"
        yield f"Spot checks: {statement.checks:,}, with {statement.catches:,} unlike the model"
        yield f"Cannot tell: {statement.cannot_tell:,}"
        for one in statement.classes:
            yield (
                f"{one.name}: {one.by_person:,} by you, {one.by_model:,} by the model, and at most "
                f"{one.max_missed:,} missed"
            )
        if (self._lost_labels != UNANSWERED).any():
            yield f"The labels of images that have left the folder are in {_TABLES[1]}."
        for problem in self._problems:
            yield f"Left out {problem.name}: {problem.reason}"

    def write(self) -> None:
        """The tables and the statement. A file that is not as we left it is renamed first."""
        contents = {
            _TABLES[0]: self._table(self._labels.labels),
            "statement.txt": "".join(f"{line}\n" for line in self._lines()).encode(),
        }
        if (self._lost_labels != UNANSWERED).any() or (self._folder / _TABLES[1]).exists():
            contents[_TABLES[1]] = self._table(self._lost_labels)
        edited = edited_files(self._folder, list(contents))
        kept = []
        for name, content in contents.items():
            path = self._folder / name
            if path.exists():
                # This fails at once, with nothing changed, while a spreadsheet holds the file.
                with path.open("r+b") as file:
                    if file.read() == content:
                        continue
            if name in edited:
                kept.append(path.rename(files.free_name(path, "-edited-")).name)
            files.write_bytes(path, content)
        record = asdict(self.statement) | {
            "problems": list(map(asdict, self._problems)),
            "files": {name: file_checksum(self._folder / name) for name in contents},
        }
        files.write_json(self._folder / "statement.json", STATEMENT_FORMAT, record)
        if kept:
            message = f"your changes in {self._folder} are kept as {' and '.join(kept)}"
            warn(message, DataWarning)

    def _place_of(self, picture: int, homes: list[str]) -> Path | None:
        """Where its copy belongs, from the job's folder."""
        label = self._labels.labels[picture]
        if label < 0:
            return None
        subfolder = GUESSES_FOLDER if self._labels.by_model[picture] else ""
        name = self._pictures.path(picture).relative_to(self._pictures.root)
        return Path("classes", homes[label], subfolder, name)

    def copy_into_class_folders(self) -> None:
        """Add the copies that are lacking, and move those whose label has changed.

        A copy that the person has moved or changed stays as it is, and so does one whose original
        is gone. One that has no label any more moves to `unlabelled/`.
        """
        record = self._folder / "copies.json"
        placed = files.read_json(record, COPIES_FORMAT)["files"] if record.exists() else {}
        homes = _folder_names(self._classes)
        contents = {
            path.relative_to(self._folder).as_posix(): file_checksum(path)
            for name in ("classes", "unlabelled")
            for path in (self._folder / name).rglob("*")
            if path.is_file()
        }
        copied = set(contents.values())
        try:
            for picture in np.flatnonzero(self._labels.usable).tolist():
                checksum = self._pictures.checksum(picture)
                place = self._place_of(picture, homes)
                # By checksum too, in case the numbers are ever dealt afresh.
                key = f"{picture} {checksum}"
                # A copy with no record is ours if it lies in its class, though perhaps unmarked.
                unmarked = place and place.as_posix().replace(f"/{GUESSES_FOLDER}/", "/", 1)
                wanted, actual = placed.get(key, (unmarked, unmarked))
                is_ours = contents.get(actual) == checksum
                if is_ours:
                    place = place or Path("unlabelled", Path(actual).name)
                    if place.as_posix() == wanted:
                        continue
                elif place is None or (key in placed and actual in contents) or checksum in copied:
                    continue
                target = self._folder / place
                if target.exists():
                    target = files.free_name(target, "-")
                if is_ours:
                    os.renames(self._folder / actual, target)
                    del contents[actual]
                else:
                    with files.replacing(target) as scratch:
                        shutil.copyfile(self._pictures.path(picture), scratch)
                        if file_checksum(scratch) != checksum:
                            raise OSError(f"{self._pictures.path(picture)} changed; copy again")
                placed[key] = place.as_posix(), target.relative_to(self._folder).as_posix()
        finally:
            files.write_json(record, COPIES_FORMAT, {"files": placed})


def edited_files(folder: Path, names: list[str] | tuple[str, ...] = _TABLES) -> list[str]:
    """Those of these files that are there, and are not known to be as the job wrote them."""
    written = {}
    with suppress(OSError, ValueError):
        written = files.read_json(folder / "statement.json", STATEMENT_FORMAT).get("files", {})
    present = [name for name in names if (folder / name).exists()]
    return [name for name in present if file_checksum(folder / name) != written.get(name)]


def _class_number(settings: Settings, cell: str) -> int | None:
    numbers = settings.numbers()
    with suppress(ValueError):
        return numbers.get(match_class(cell, list(numbers)) or "") if cell else CANNOT_TELL
    return None


def take_in_tables(state: State, edited_only: bool = True) -> None:
    """Log the labels that a person typed into the tables, and answers that the log has lost.

    Each row also holds the label that the job wrote in it, so a table that was open for a while
    undoes no later answer. What cannot be understood stays in the file, which is kept.
    """
    answers = {}
    for name in edited_files(state.folder) if edited_only else _TABLES:
        with suppress(OSError, ValueError):
            for row in read_cells(state.folder / name).values():
                if not row.keys() >= set(_COLUMNS) or not re.fullmatch(r"\w+", row["checksum"]):
                    continue
                known = state.knows(row["checksum"])
                typed = row["label"] not in ("", row["guess"], row["answered"])
                lost = row["source"] == "person" and not row["guess"] and not known
                label = _class_number(state.settings, row["label"])
                if (typed or lost) and label is not None:
                    answers[row["checksum"]] = label
    if answers:
        state.restore(answers)
