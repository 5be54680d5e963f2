"""A job's answers and its plan of spot checks, and the labels that follow from them."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bayes_avu._support.seeding import derive_seed
from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.posthoc.spot_checks import CANNOT_TELL, UNANSWERED, CheckPlan, Count, design_checks
from bayes_avu.review.pictures import Pictures
from bayes_avu.review.settings import (
    CONFIDENCE,
    LOG_FILE,
    PLAN_FILE,
    Settings,
    new_class_name,
)
from bayes_avu.workflow.store.answers import Answer, AnswerLog

PLAN_FORMAT = ("spot checks", 3)
# The file's names for the arrays of a `CheckPlan`, in their order.
_PLAN_COLUMNS = ("rows", "labels", "doubts", "coins")

# A picture's number, or the checksum of its content.
Key = int | str


class _Step(NamedTuple):
    """An answer that an undo can go back to. `line` is its place in the log."""

    label: int
    line: int
    answer: Answer


@dataclass(frozen=True)
class Problem:
    """A file that is left out."""

    name: str
    reason: str


@dataclass(frozen=True, eq=False)
class Labels:
    """A job's labels at one moment. All but `due` are `[picture]`.

    Attributes:
        usable: Whether it is in the folder, can be read, and came in time to be in the statement.
        answers: The person's class numbers, `CANNOT_TELL` or `UNANSWERED`, also for lost images.
        lines: The place of each answer in the log.
        counted: The answers as the plan counts them. A picture that is gone cannot be checked, and
            may have been removed for what it showed, so it counts as "cannot tell".
        by_person, by_model: Whose label stands. Both are false where it is not usable.
        labels: The labels that stand, and `UNANSWERED` elsewhere.
        due: The pictures that the plan has for the person now, in order.
        checking: Whether those are spot checks.
    """

    usable: np.ndarray
    answers: np.ndarray
    lines: np.ndarray
    counted: np.ndarray
    by_person: np.ndarray
    by_model: np.ndarray
    labels: np.ndarray
    due: np.ndarray
    checking: bool

    @property
    def done(self) -> bool:
        return bool((self.by_person | self.by_model).sum() == self.usable.sum() > 0)


class State:
    """Each change is on the disk before it shows here. The caller holds a lock.

    An answer is about an image's content, so exact copies share it.

    Attributes:
        size: The pictures from this number on came too late for the statement.
        order: The others, shuffled. Any first part of it is a random sample.
        place: Each picture's place in the plan, if it has one.
        lines: How many the log has.
        revision: It grows with each change of the answers, the classes or the folder.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.settings = settings
        self.plan: CheckPlan | None = None
        self.place: dict[int, int] = {}
        self.revision = 0
        self._labels: Labels | None = None

        self.lines = 0
        self._log = AnswerLog(folder / LOG_FILE)
        self._history: dict[str, list[_Step]] = {}
        self._latest: dict[str, Answer] = {}
        logged = self._log.lines()
        for answer in logged:
            self._apply(answer)
        # If the log has been lost, its new lines must not be read with the classes' old names.
        renames = [(min(line, self.lines), *rest) for line, *rest in settings.renames]
        self.settings = replace(settings, renames=renames)  # type: ignore[arg-type]

        header: dict = {}
        if (folder / PLAN_FILE).exists():
            tensors, header = read_tensors(folder / PLAN_FILE, PLAN_FORMAT)
            rows, labels, risks, coins = (tensors[name].numpy() for name in _PLAN_COLUMNS)
            self._take(
                CheckPlan(rows, labels, risks, coins, tuple(Count(*c) for c in header["counts"]))
            )
        elif any(answer.chosen == "random" for answer in logged):
            raise ValueError(
                f"{folder / PLAN_FILE} is gone, and its coins must not be tossed again; put it back"
            )

        root = Path(settings.images)
        self.pictures = Pictures(root, folder, header.get("images", ()))
        if len(self.pictures) < header.get("pictures", 0):
            raise ValueError(f"{folder / 'pictures.json'} is gone; put it back")
        self.pictures.scan(self._history)
        if self.pictures.away and len(self.pictures):
            raise ValueError(
                f"{root} holds none of the images of the job in {folder}, whose labels stay as "
                "they are. Put the images back, or choose another --out for new ones"
            )
        if self.pictures.away:
            raise ValueError(f"{root} holds no images")
        self.size: int = header.get("pictures", len(self.pictures))
        self.order = np.random.default_rng(derive_seed(settings.seed, "order")).permutation(
            self.size
        )

    def changed(self) -> None:
        self._labels = None
        self.revision += 1

    # The folder

    def scan(self) -> None:
        pictures = self.pictures
        before = pictures.present, set(pictures.problems)
        pictures.scan(self._history)
        self._labels = None
        self.revision += before != (pictures.present, set(pictures.problems))

    def verify(self, picture: int) -> bool:
        """Whether its file can be used now. If that has moved, the folder is scanned for it."""
        pictures = self.pictures
        if not pictures.verify(picture):
            self.changed()
            self.scan()
            return self.labels.usable[picture] and pictures.verify(picture)
        if self.answer_to(picture) != self.labels.answers[picture]:
            self.changed()  # It has just turned out to be a copy of an answered image.
        return True

    def leave_out(self, picture: int, path: Path, reason: str) -> None:
        """It could not be decoded from `path`. That is the image's fault only if it was there."""
        if self.verify(picture) and self.pictures.path(picture) == path:
            self.pictures.problems[picture] = reason
            self.changed()

    def number_of(self, key: Key) -> int:
        pictures = self.pictures
        if not isinstance(key, str):
            if not (isinstance(key, int | np.integer) and 0 <= key < len(pictures)):
                raise ValueError(f"the pictures are 0 to {len(pictures) - 1}; got {key!r}")
            return int(key)
        if not pictures.holding(key):  # After a kill, its checksum may not have been saved.
            for picture in pictures.present.values():
                if not pictures.checksum(picture) and pictures.verify(picture):
                    self.changed()
                if pictures.holding(key):
                    break
            else:
                raise ValueError(f"the job has no image with the checksum {key[:50]!r}")
        return max(pictures.holding(key), key=self.labels.usable.__getitem__)

    def lost(self) -> list[int]:
        """The pictures whose content the job has read, and which no file holds any more."""
        pictures = self.pictures
        present = set(pictures.present.values())
        return [
            picture
            for picture in np.flatnonzero(~self.labels.usable).tolist()
            if (checksum := pictures.checksum(picture))
            and present.isdisjoint(pictures.holding(checksum))
        ]

    def problems(self) -> list[Problem]:
        """One for each name: the files that are left out, and those that are lost."""
        pictures = self.pictures
        late = "it was added after the " + ("spot checks began" if self.plan else "job was opened")
        reasons = {
            pictures.name(picture): pictures.problems.get(picture, late)
            for picture in pictures.present.values()
            if not self.labels.usable[picture]
        }
        for picture in self.lost():
            name = pictures.name(picture)
            if pictures.at(pictures.path(picture)) is None:
                reasons[name] = "it is missing"
            elif name in reasons or self.labels.answers[picture] != UNANSWERED:
                reasons[name] = "it has changed since the job first read it"
        return [Problem(*entry) for entry in sorted(reasons.items())]

    # The answers

    def _apply(self, answer: Answer) -> None:
        names = self.settings.classes_at(self.lines)
        if answer.label is not None and answer.label not in names:
            raise ValueError(f"{self._log.path} names the class {answer.label!r}, which is unknown")
        label = CANNOT_TELL if answer.label is None else names.index(answer.label)
        history = self._history.setdefault(answer.image, [])
        if answer.withdrawn:
            del history[-1:]
        # An undo writes the answer that returns once more, so that the last line always stands.
        elif not (history and self._latest[answer.image].withdrawn):
            history.append(_Step(label, self.lines, answer))
        self._latest[answer.image] = answer
        self.lines += 1

    def _write(self, entries: list[tuple[Answer, int]], at: float | None) -> None:
        """Each line with the number of its class, from which the label is filled in."""
        names = [*self.settings.classes, None]  # `CANNOT_TELL` is the last.
        stamp = _iso(time.time() if at is None else at)
        answers = [answer._replace(label=names[label], time=stamp) for answer, label in entries]
        if answers:
            self._log.append(answers)
            for answer in answers:
                self._apply(answer)
            self.changed()

    def knows(self, image: str) -> bool:
        """Whether the log has any line about the image with this checksum."""
        return image in self._history

    def answer_to(self, picture: int) -> int:
        history = self._history.get(self.pictures.checksum(picture) or "")
        return history[-1].label if history else UNANSWERED

    def _fresh(
        self, labels: Mapping[Key, int | None], at: float | None
    ) -> dict[str, tuple[int, int]]:
        """By checksum, each picture and its label, unless the log has something later than `at`."""
        fresh = {}
        for key, label in labels.items():
            picture = self.number_of(key)
            if label is not None:
                self._check_class(label)
            if not self.pictures.checksum(picture):
                self.verify(picture)
            image = self.pictures.checksum(picture)
            if image is None:
                raise OSError(f"{self.pictures.path(picture)} cannot be read, so it has no answer")
            if at is None or image not in self._latest or self._latest[image].time < _iso(at):
                fresh[image] = picture, CANNOT_TELL if label is None else int(label)
        return fresh

    def is_check(self, picture: int) -> bool:
        return bool(self.plan and picture in self.place and self.plan.heads[self.place[picture]])

    def _how_chosen(self, picture: int, image: str) -> Answer:
        if self.plan and self.is_check(picture):
            label = self.plan.labels[self.place[picture]]
            chance = max(count.rate for count in self.plan.counts if count.label in (None, label))
            return Answer(image, None, "random", chance)
        deferred = picture in self.place and not self.labels.by_model[picture]
        return Answer(image, None, "deferred" if deferred else "hand")

    def record(self, labels: Mapping[Key, int | None], at: float | None = None) -> None:
        entries = [
            (self._how_chosen(picture, image), label)
            for image, (picture, label) in self._fresh(labels, at).items()
            if at is not None or label != self.answer_to(picture)
        ]
        self._write(entries, at)

    def restore(self, labels: Mapping[str, int]) -> None:
        """Answers by checksum from our own table, whose images need not be in the folder."""
        self._write([(Answer(image, None), label) for image, label in labels.items()], None)
        self.scan()

    def take_back(self, labels: Mapping[Key, int | None], at: float | None = None) -> None:
        entries = []
        for image, (picture, label) in self._fresh(labels, at).items():
            if label == self.answer_to(picture):
                entries.append((Answer(image, None, withdrawn=True), CANNOT_TELL))
                entries += [(step.answer, step.label) for step in self._history[image][-2:-1]]
        self._write(entries, at)

    # The settings

    def change(self, **changes: object) -> None:
        settings = replace(self.settings, **changes)  # type: ignore[arg-type]
        settings.write(self.folder)
        self.settings = settings

    def _check_class(self, number: int) -> None:
        count = len(self.settings.classes)
        if not (isinstance(number, int | np.integer) and 0 <= number < count):
            raise ValueError(f"the job has {count} classes, and none numbered {number!r}")

    def add_class(self, name: str) -> int:
        name = new_class_name(name)
        if name not in self.settings.classes:
            self.change(classes=[*self.settings.classes, name])
            self.changed()
        return self.settings.classes.index(name)

    def rename_class(self, number: int, name: str) -> None:
        self._check_class(number)
        name = new_class_name(name)
        classes = list(self.settings.classes)
        if name in classes and classes[number] != name:
            raise ValueError(f"there is already a class {name!r}; choose another name")
        renames = [*self.settings.renames, (self.lines, int(number), classes[number])]
        classes[number] = name
        self.change(classes=classes, renames=renames)
        self.changed()

    def note_suggested(self, images: Iterable[str]) -> None:
        """Before a suggestion is shown: these images can never be checked blind."""
        if new := set(images).difference(self.settings.suggested):
            self.change(suggested=[*self.settings.suggested, *sorted(new)])

    # The plan

    def _take(self, plan: CheckPlan) -> None:
        self.plan = plan
        self.place = {picture: place for place, picture in enumerate(plan.rows.tolist())}
        self.changed()

    def begin_checks(self, pictures: np.ndarray, labels: np.ndarray, sureness: np.ndarray) -> None:
        """Fix the model's labels for these pictures, and then toss the coins.

        Any other picture stays with the person, and so does one that was shown with a suggestion.

        Args:
            labels, sureness: The model's class numbers, and their probabilities.
        """
        settings = self.settings
        suggested = [p for image in settings.suggested for p in self.pictures.holding(image)]
        answers = self.labels.answers.copy()
        answers[suggested] = answers[suggested].clip(min=CANNOT_TELL)
        per_class = dict(settings.per_class)
        design = design_checks(
            labels, sureness, answers[pictures], settings.max_error, per_class, CONFIDENCE
        )
        plan = replace(design, rows=pictures[design.rows]).toss(settings.seed)
        arrays = plan.rows, plan.labels, plan.risks, plan.coins
        tensors = dict(zip(_PLAN_COLUMNS, map(torch.from_numpy, arrays), strict=True))
        images = list(map(self.pictures.checksum, range(self.size)))
        header = {"counts": plan.counts, "pictures": self.size, "images": images}
        self.pictures.save()
        write_tensors(self.folder / PLAN_FILE, PLAN_FORMAT, tensors, header)
        self._take(plan)

    # What follows

    @property
    def labels(self) -> Labels:
        if self._labels is None:
            self._labels = self._derive_labels()
        return self._labels

    def _derive_labels(self) -> Labels:
        pictures = self.pictures
        plan = self.plan
        answers = np.full(len(pictures), UNANSWERED)
        lines = np.zeros(len(pictures), int)
        for image, history in self._history.items():
            for picture in pictures.holding(image) if history else ():
                answers[picture], lines[picture], _ = history[-1]
        answered = answers != UNANSWERED

        usable = np.zeros(len(pictures), bool)
        usable[list(pictures.present.values())] = True
        usable[list(pictures.problems)] = False
        usable[self.size :] &= answered[self.size :]

        counted = np.where(usable | answered, answers, CANNOT_TELL)
        by_person = usable & answered
        by_model = np.zeros_like(usable)
        labels = np.where(usable, answers, UNANSWERED)
        due = np.empty(0, int)
        checking = False
        if plan is not None:
            share = plan.model_share(counted)
            by_model[plan.rows[share]] = True
            labels[plan.rows[share]] = plan.labels[share]
            # All checks come first, even past the last catch: none is then seen with a suggestion.
            due = plan.rows[plan.heads & (counted[plan.rows] == UNANSWERED)]
            checking = len(due) > 0
            if not checking:
                due = np.flatnonzero(usable & (labels == UNANSWERED))
        return Labels(usable, answers, lines, counted, by_person, by_model, labels, due, checking)

    def lost_labels(self) -> np.ndarray:
        """`[picture]`: the labels of the lost pictures, and `UNANSWERED` for all others.

        The model's are those that would stand if only the lost checks were counted as catches.
        """
        labels = self.labels.answers.copy()
        if self.plan is not None:
            rows = self.plan.rows
            counted = self.labels.counted.copy()
            tails = rows[~self.plan.heads]
            counted[tails] = labels[tails]
            share = self.plan.model_share(counted)
            labels[rows[share]] = self.plan.labels[share]
        return np.where(np.isin(np.arange(len(labels)), self.lost()), labels, UNANSWERED)

    def chances(self) -> np.ndarray:
        """`[picture]`: the chance with which the person got each, or 0 if it was not at random.

        The checks are a sample of the plan's pictures, and all others were sure to be answered.
        Without both parts there is no sample of the folder, and every chance is 0.
        """
        chances = np.zeros(len(self.pictures))
        chances[: self.size] = self.labels.done
        if self.plan is not None and self.labels.by_model.any():
            rate = self.plan.counts[-1].rate
            chances[self.plan.rows] *= rate * (self.plan.coins < rate)
            chances *= rate > 0
        return chances

    def taught(self) -> np.ndarray:
        """One usable picture for each image that has a class from the person, oldest first."""
        labels = self.labels
        pictures = np.flatnonzero(labels.by_person & (labels.answers >= 0))
        return pictures[np.unique(labels.lines[pictures], return_index=True)[1]]


def _iso(seconds: float) -> str:
    """As the log writes times. Such texts sort as their times do."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
