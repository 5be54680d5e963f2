"""A review job: what to ask the person next, their answers, and the result."""

import atexit
import os
import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Self

import filelock
import numpy as np
import torch
from PIL import Image

from bayes_avu.core.choices import check_count
from bayes_avu.data.decoding import upright_image
from bayes_avu.errors import SkippedImageWarning, UnreadableImageError
from bayes_avu.posthoc.spot_checks import UNANSWERED
from bayes_avu.workflow.review import result
from bayes_avu.workflow.review.origin import Origin, settings_for
from bayes_avu.workflow.review.pictures import Pictures
from bayes_avu.workflow.review.preparation import cause_of
from bayes_avu.workflow.review.records import (
    Label,
    Problem,
    Progress,
    Question,
    Source,
    Stage,
    Statement,
)
from bayes_avu.workflow.review.settings import Request
from bayes_avu.workflow.review.state import State
from bayes_avu.workflow.review.teacher import round_size
from bayes_avu.workflow.review.teaching import FITTING, Teaching

# An asker that has been silent for this long gives up its pictures.
_SECONDS_HELD = 60
_MOST_TAUGHT_AT_ONCE = 20
_NAMED_IN_WARNING = 5
_OPEN_JOBS: weakref.WeakValueDictionary[Path, "Job"] = weakref.WeakValueDictionary()


@atexit.register
def _close_all() -> None:
    for job in list(_OPEN_JOBS.values()):
        job.close()


class Job:
    """A folder that is being labelled, from `runs.review`. Any thread may call its methods.

    A script needs `next`, `answer` and `finish`, which take paths and names. An interface that must
    never wait uses `questions` and `record`, which take the numbers of pictures and classes.
    `None` is the answer "cannot tell". Exact copies of a picture share its answer.

    Attributes:
        path: The job's folder.
    """

    def __init__(self, request: Request, device: torch.device) -> None:
        self.path, self._closed = request.out, False
        if earlier := _OPEN_JOBS.get(self.path):  # As when a notebook's cell is run again.
            earlier.close()
        pictures = Pictures(request.images, self.path)
        self._file_lock = filelock.FileLock(self.path / ".review.lock", thread_local=False)
        try:
            self._file_lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise ValueError(
                f"another process has the job in {self.path} open; stop it first"
            ) from error
        try:
            settings = settings_for(request)
            self._origin = Origin(settings, device)
            settings = replace(settings, recipe=self._origin.recipe.model_dump())
            self._state = State(self.path, settings, pictures)
            settings.write(self.path)
            pictures.save()
        except BaseException:
            self._file_lock.release()
            raise
        self._lock, self._writing = threading.RLock(), threading.RLock()
        self._held: dict[str, tuple[float, list[int]]] = {}
        self._taken_back, self._warned_of = list[int](), set[Problem]()
        self._teaching = Teaching(self._state, self._origin, self._lock)
        _OPEN_JOBS[self.path] = self

    def __len__(self) -> int:
        return len(self._state.pictures)

    def __fspath__(self) -> str:
        return str(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the work in the background, and let another process open the job."""
        with self._writing:
            with self._lock:
                if self._closed:
                    return
                self._closed = True
            self._teaching.stop()
            if self.path.exists():
                self._state.pictures.save()
            self._file_lock.release()

    @contextmanager
    def _open(self) -> Iterator[State]:
        with self._lock:
            if self._closed:
                raise ValueError(
                    "this job is closed, or was opened again; resume it with runs.review"
                )
            yield self._state

    @property
    def classes(self) -> list[str]:
        return list(self._state.settings.classes)

    def add_class(self, name: str) -> int:
        """Returns its number, also if the job had it already."""
        with self._open() as state:
            return state.add_class(name)

    def rename_class(self, old: int | str, new: str) -> None:
        with self._open() as state:
            state.rename_class(state.settings.number_of(old) if isinstance(old, str) else old, new)

    def _wanted(self, first: Iterable[int] = ()) -> Iterator[int]:
        """The pictures that the person could answer now, best first, without exact copies."""
        state, standing = self._state, self._state.standing
        is_open = standing.usable & (standing.labels == UNANSWERED)
        if state.plan is None:
            best = self._teaching.wanted()
        else:
            best = map(int, standing.due)
            is_open &= state.place < 0
            is_open[standing.due] = True
        self._taken_back = [picture for picture in self._taken_back if is_open[picture]]
        seen = set[str | int]()
        for picture in chain(first, self._taken_back, best):
            if (
                is_open[picture]
                and (image := state.pictures.checksum(picture) or picture) not in seen
            ):
                seen.add(image)
                yield picture

    def _question(self, picture: int) -> Question:
        state = self._state
        if state.is_check(picture):
            return Question(picture, None, True)
        if state.plan is not None and state.place[picture] >= 0:
            return Question(picture, int(state.plan.labels[state.place[picture]]), False)
        if (suggestion := self._teaching.advice.picks.get(picture)) is not None:
            self._teaching.suggested.add(picture)
        return Question(picture, suggestion, False)

    def questions(self, count: int, asker: str = "") -> list[Question]:
        """Up to `count`, without waiting. The asker's unanswered ones come first again.

        What other askers hold is given only when nothing else is left.
        """
        check_count("count", count)
        with self._open():
            self._teaching.nudge()
            now = time.monotonic()
            _, held = self._held.pop(asker, (now, []))
            self._held = {
                who: own for who, own in self._held.items() if now - own[0] < _SECONDS_HELD
            }
            taken = {picture for _, pictures in self._held.values() for picture in pictures} - set(
                held
            )
            chosen = list(islice((p for p in self._wanted(held) if p not in taken), count))
            # From the far end, which their holders will reach last.
            chosen = chosen or list(self._wanted())[::-1][:count]
            self._held[asker] = now, chosen
            return list(map(self._question, chosen))

    def record(self, labels: Mapping[int, int | None]) -> None:
        """Answer or correct any pictures. The log has all when it returns. Repeats are safe."""
        with self._open() as state:
            state.record(labels)

    def take_back(self, labels: Mapping[int, int | None]) -> None:
        """Undo each picture's last answer, if it is this label. What stood before returns."""
        with self._open() as state:
            state.take_back(labels)
            self._taken_back[:0] = labels

    def next(self, count: int = 1) -> list[Path]:
        """Up to `count` images for the person, the same until some are answered. Empty when done.

        It waits for the features and the model. While teaching it gives few at a time, so that the
        model can learn in between. Show the person the image alone.
        """
        check_count("count", count)
        while True:
            self._teaching.catch_up()
            with self._open() as state:
                if state.plan is None:
                    count = min(count, max(_MOST_TAUGHT_AT_ONCE, round_size(state.ledger.lines)))
                verdicts = {p: state.pictures.verify(p) for p in islice(self._wanted(), count)}
                state.note(verdicts)
                if not any(verdicts.values()) and (verdicts or state.standing.done):
                    break
        self._warn_of_problems()
        return list(map(state.pictures.path, verdicts))

    def answer(self, labels: Mapping[str | os.PathLike, str | None]) -> None:
        """As `record`, by each image's path and its class's name."""
        pictures, settings = self._state.pictures, self._state.settings
        self.record(
            {
                pictures.number_of(path): None if name is None else settings.number_of(name)
                for path, name in labels.items()
            }
        )

    def undo(self, path: str | os.PathLike | None = None) -> Path:
        """Take back that image's last answer, by default the latest of all. Returns the image."""
        with self._open() as state:
            answers = state.ledger.answers
            latest = np.where(answers == UNANSWERED, -1, state.ledger.times).argmax()
            picture = int(latest) if path is None else state.pictures.number_of(path)
            if answers[picture] == UNANSWERED:
                raise ValueError(f"{path or 'the job'} has no answer to undo")
            self.take_back({picture: None if answers[picture] < 0 else int(answers[picture])})
            return state.pictures.path(picture)

    def progress(self) -> Progress:
        with self._open() as state:
            teaching, standing, plan = self._teaching, state.standing, state.plan
            total, answered = int(standing.usable.sum()), int(standing.by_person.sum())
            stage: Stage
            left: int | None
            if standing.done:
                stage, left = "done", 0
            elif plan is not None:
                stage = "checking" if standing.checking else "finishing"
                others = (standing.answers == UNANSWERED) & (state.place < 0)
                left = round(plan.expected_work(standing.answers) + others.sum())
            else:
                stage = "teaching" if any(True for _ in self._wanted()) else "waiting"
                if stage == "waiting":
                    teaching.nudge()
                left = teaching.advice.total and max(1, teaching.advice.total - answered)
            prepared = total if plan else min(total, len(teaching.prepared))
            failure = teaching.error
            error = f"{type(failure).__name__}: {failure}" if failure else None
            problems = len(state.pictures.problems)
            return Progress(stage, total, answered, left, prepared, problems, self.classes, error)

    def name(self, picture: int) -> str:
        """Its path from the images' folder."""
        self._state.check_picture(picture)
        return self._state.pictures.name(picture)

    def picture(self, picture: int, longest_side: int | None = 1600) -> Image.Image:
        """The whole image as the model's decoder reads it. One that cannot be read is left out."""
        name, pictures = self.name(picture), self._state.pictures
        problem = pictures.problems.get(picture) or pictures.verify(picture)
        try:
            if problem is None:
                shape = self._origin.backbone.preprocessing
                image = upright_image(pictures.path(picture), shape.value_range)
        except UnreadableImageError as error:
            problem = cause_of(error, pictures.path(picture))
        with self._lock:
            self._state.note({picture: problem})
        if problem is not None:
            raise UnreadableImageError(f"{name} is left out: {problem}")
        if longest_side is not None:
            image.thumbnail((longest_side, longest_side))
        return image

    def features(self) -> torch.Tensor:
        """`[picture, feature]`: what the head learns from. NaN for pictures that are left out."""
        return self._teaching.features()

    def labels(
        self,
        *,
        label: int | None = None,
        source: Source | None = None,
        start: int = 0,
        count: int | None = None,
    ) -> list[Label]:
        """The labels that stand: the person's, newest first, then the model's, least sure first.

        Args:
            label: Only those of this class, or with −1 those that are "cannot tell".
        """
        with self._lock:
            state, standing = self._state, self._state.standing
            rank = np.where(standing.by_person, state.ledger.times + len(self), state.place)
        shown = {
            None: standing.labels != UNANSWERED,
            "person": standing.by_person,
            "model": standing.by_model,
        }[source]
        pictures = np.flatnonzero(shown if label is None else shown & (standing.labels == label))
        pictures = pictures[np.argsort(-rank[pictures], kind="stable")][start:][:count]
        return [
            Label(p, None if given < 0 else given, "person" if standing.by_person[p] else "model")
            for p, given in zip(pictures.tolist(), standing.labels[pictures].tolist(), strict=True)
        ]

    def problems(self) -> list[Problem]:
        """The files that are left out: changed, missing, unreadable, or added too late."""
        with self._lock:
            return self._state.problems()

    def _warn_of_problems(self) -> None:
        if new := [problem for problem in self.problems() if problem not in self._warned_of]:
            self._warned_of.update(new)
            named = "; ".join(f"{p.name} ({p.reason})" for p in new[:_NAMED_IN_WARNING])
            message = f"left out {len(new):,} of the images: {named}. job.problems() lists all"
            warnings.warn(message, SkippedImageWarning, stacklevel=3)

    def statement(self) -> Statement:
        """What the labels so far have earned."""
        with self._lock:
            return result.statement_of(self._state.standing, self._state.plan, self._state.settings)

    def export(self, copies: bool = False) -> Statement:
        """Write `labels.csv` and the statement as they stand, at any stage.

        Args:
            copies: Also copy the images into `classes/<class>/`, and keep them in step.
        """
        with self._writing:
            with self._open() as state:
                pictures, labelled = state.pictures, state.standing.labels != UNANSWERED
            verdicts = {p: pictures.verify(p) for p in np.flatnonzero(labelled).tolist()}
            with self._open() as state:
                state.note(verdicts)
                standing, classes = state.standing, self.classes
                statement, problems = self.statement(), self.problems()
            result.write_labels(self.path, standing, pictures, classes)
            result.write_statement(self.path, statement, problems)
            if copies or (self.path / "classes").exists():
                result.copy_by_class(self.path / "classes", standing, pictures, classes)
            return statement

    def finish(self, copies: bool = False) -> Statement:
        """`export`, and make the folder a run that has learned from the person's answers.

        The labels stay as they are. An unfinished job can go on afterwards.
        """
        statement = self.export(copies)
        with FITTING:
            with self._open() as state:
                cases = state.new_cases()
            self._origin.write_run(self.path, state.settings.images, cases)
        return statement
