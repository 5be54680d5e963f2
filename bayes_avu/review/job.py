"""A review job: what to ask the person next, their answers, and the result."""

import atexit
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from PIL import Image

from bayes_avu._support import files
from bayes_avu._support.seeding import digest
from bayes_avu.core.choices import check_count
from bayes_avu.data.decoding import upright_image
from bayes_avu.data.images import Images
from bayes_avu.data.names import some
from bayes_avu.errors import DataWarning, SkippedImageWarning, UnreadableImageError, warn
from bayes_avu.posthoc.spot_checks import UNANSWERED
from bayes_avu.review.result import Result, Statement, statement_of, take_in_tables
from bayes_avu.review.settings import JOB_FILE, Request
from bayes_avu.review.starting import StartingModel, settings_for
from bayes_avu.review.state import Key, Problem, State
from bayes_avu.review.teacher import FITTING, Teaching, round_size

Stage = Literal["teaching", "checking", "finishing", "done", "paused"]
Source = Literal["person", "model"]

# An asker that has been silent for this long gives up its pictures.
_SECONDS_HELD = 60
# The folder and the result are looked after once a second, or in a twentieth of the time.
_SECONDS_BETWEEN_LOOKS = 1
_REST_PER_LOOK = 20
_MOST_TAUGHT_AT_ONCE = 20
_OPEN_JOBS: dict[Path, "Job"] = {}


@atexit.register
def _close_all() -> None:
    for job in list(_OPEN_JOBS.values()):
        job.close()


@dataclass(frozen=True)
class Question:
    """A picture for the person, with the checksum of its `image`.

    A spot check is `blind`, and never has a `suggestion`.
    """

    picture: int
    suggestion: int | None
    blind: bool
    image: str


@dataclass(frozen=True)
class Label:
    """A label that stands. `None` is "cannot tell"."""

    picture: int
    label: int | None
    source: Source
    image: str


@dataclass(frozen=True)
class Progress:
    """Where a job is. An undo can take it back a stage. It is paused while its folder is away.

    Attributes:
        total: The pictures, without those that are left out.
        left: About how many the person has still to answer. `None` until there is a model.
        prepared: How many of `total` have their features.
        problems: How many files are left out.
        error: Why it is paused, or why some work in the background has failed.
        revision: It grows with each change of the answers, the classes or the folder.
        saved: Whether `labels.csv` and the statement are up to date.
    """

    stage: Stage
    total: int
    answered: int
    left: int | None
    prepared: int
    problems: int
    classes: list[str]
    error: str | None
    revision: int
    saved: bool


class Job:
    """A folder that is being labelled, from `runs.review`. Any thread may call its methods.

    A script needs `next`, `answer` and `finish`, which take paths and names. An interface that must
    never wait uses `questions` and `record`, which take the numbers of classes, and a picture's
    number or the checksum of its image. `None` is the answer "cannot tell". An answer belongs to
    the image's content, so it follows a renamed file, and exact copies share it.

    While the job is open, `labels.csv` and the statement follow the answers by themselves.

    Attributes:
        path: The job's folder.
    """

    def __init__(self, request: Request, device: torch.device) -> None:
        self.path = request.out
        if self.path in _OPEN_JOBS:  # As when a notebook's cell is run again.
            _OPEN_JOBS[self.path].close()
        with ExitStack() as stack:
            stack.enter_context(files.locked(self.path, ".review.lock"))
            self._state = state = State(self.path, settings_for(request))
            self._starting = StartingModel(self.path, state.settings, device)
            state.change(recipe=self._starting.recipe.model_dump())
            take_in_tables(state, edited_only=False)
            state.pictures.save()
            self._file_lock = stack.pop_all()
        self._lock = threading.RLock()
        self._writing = threading.RLock()  # Where both are needed, this one is taken first.
        self._closed = threading.Event()
        self._held: dict[str, tuple[float, list[int]]] = {}
        self._asked: dict[Path, int] = {}
        self._taken_back: list[int] = []
        self._warned_of: set[Problem] = set()
        self._saved_revision = -1
        self._save_error: Exception | None = None
        self._teaching = Teaching(state, self._starting, self._lock)
        with self._lock:
            self._teaching.nudge()
        threading.Thread(target=self._keep_up, name="review", daemon=True).start()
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
        with self._writing, self._file_lock:
            if self._closed.is_set():
                return
            with self._lock:
                self._closed.set()
            del _OPEN_JOBS[self.path]
            self._teaching.stop()
            self._save_changes()

    @contextmanager
    def _open(self) -> Iterator[State]:
        with self._lock:
            if self._closed.is_set():
                raise ValueError(
                    "this job is closed, or was opened again; resume it with runs.review"
                )
            yield self._state

    # Following the folder and the log

    def _scan(self) -> None:
        if self._state.pictures.needs_scan():
            with self._lock:
                self._state.scan()

    def _is_saved(self) -> bool:
        return self._saved_revision == self._state.revision or not self._state.lines

    def _save(self) -> Result:
        """The caller holds `_writing`."""
        with self._lock:
            take_in_tables(self._state)
            revision = self._state.revision
            result = Result(self._state)
            self._state.pictures.save()
        result.write()
        self._saved_revision = revision
        self._save_error = None
        return result

    def _save_changes(self) -> None:
        if (self.path / JOB_FILE).exists():
            with self._lock:
                self._state.pictures.save()
            if not self._is_saved():
                self._save()

    def _keep_up(self) -> None:
        seconds = 0.0
        while not self._closed.wait(max(_SECONDS_BETWEEN_LOOKS, _REST_PER_LOOK * seconds)):
            start = time.thread_time()
            with self._writing:
                try:
                    if not self._closed.is_set():
                        self._scan()
                        self._save_changes()
                except Exception as error:  # It is shown, and tried again.
                    self._save_error = error
            seconds = time.thread_time() - start

    def _pause(self) -> str | None:
        pictures = self._state.pictures
        if pictures.away:
            return f"the job's images are not in {pictures.root}; it goes on when they are back"
        return None

    def _check_folder(self) -> None:
        if pause := self._pause():
            raise FileNotFoundError(pause)

    # Classes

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

    # Questions and answers

    def _wanted(self, first: Iterable[int] = ()) -> Iterator[int]:
        """The pictures that the person could answer now, best first, without exact copies."""
        state = self._state
        now = state.labels
        is_open = now.usable & (now.labels == UNANSWERED)
        best = self._teaching.wanted()
        if state.plan is not None:
            best = map(int, now.due)
            is_open[state.plan.rows] = False
            is_open[now.due] = True
        self._taken_back = [picture for picture in self._taken_back if is_open[picture]]
        seen = set()
        for picture in chain(first, self._taken_back, best):
            if state.pictures.away:
                return
            if is_open[picture] and state.verify(picture):
                image = state.pictures.checksum(picture)
                if image not in seen and state.answer_to(picture) == UNANSWERED:
                    seen.add(image)
                    yield picture

    def _question(self, picture: int) -> Question:
        state = self._state
        image = str(state.pictures.checksum(picture))
        if state.is_check(picture):
            return Question(picture, None, True, image)
        suggestion = self._teaching.advice.picks.get(picture)
        if state.plan is not None and picture in state.place:
            suggestion = int(state.plan.labels[state.place[picture]])
        return Question(picture, suggestion, False, image)

    def questions(self, count: int, asker: str = "") -> list[Question]:
        """Up to `count`, without waiting. The asker's unanswered ones come first again.

        What other askers hold is given only when nothing else is left.
        """
        check_count("count", count)
        with self._open() as state:
            self._teaching.nudge()
            now = time.monotonic()
            _, held = self._held.pop(asker, (now, []))
            self._held = {
                other: entry
                for other, entry in self._held.items()
                if now - entry[0] < _SECONDS_HELD
            }
            taken = {picture for _, pictures in self._held.values() for picture in pictures}
            taken.difference_update(held)
            chosen = list(islice((p for p in self._wanted(held) if p not in taken), count))
            # From the far end, which their holders will reach last.
            chosen = chosen or list(self._wanted())[::-1][:count]
            self._held[asker] = now, chosen
            questions = list(map(self._question, chosen))
            if state.plan is None:
                state.note_suggested(q.image for q in questions if q.suggestion is not None)
            return questions

    def record(self, labels: Mapping[Key, int | None], at: float | None = None) -> None:
        """Answer or correct any pictures. The log has all when it returns. Repeats are safe.

        Args:
            at: When the person gave them, as by `time.time()`. An answer that arrives late does not
                replace a newer one.
        """
        with self._open() as state:
            state.record(labels, at)

    def take_back(self, labels: Mapping[Key, int | None], at: float | None = None) -> None:
        """Undo each picture's last answer, if it is this label. What stood before returns."""
        with self._open() as state:
            state.take_back(labels, at)
            self._taken_back[:0] = map(state.number_of, labels)

    def next(self, count: int = 1) -> list[Path]:
        """Up to `count` images for the person, the same until some are answered. Empty when done.

        It waits for the features and the model. While teaching it gives few at a time, so that the
        model can learn in between. Show the person the image alone.

        Raises:
            FileNotFoundError: The images' folder is away. Call again when it is back.
        """
        check_count("count", count)
        while True:
            with self._open() as state:
                # Large folders take a while to list, and the background does so anyway.
                if state.pictures.away or state.labels.done or not state.labels.usable.all():
                    self._scan()
            self._teaching.catch_up()
            with self._open():
                if state.plan is None:
                    count = min(count, max(_MOST_TAUGHT_AT_ONCE, round_size(state.lines)))
                chosen = list(islice(self._wanted(), count))
                self._check_folder()
                if chosen or not (state.labels.usable & (state.labels.labels == UNANSWERED)).any():
                    self._asked = {state.pictures.path(picture): picture for picture in chosen}
                    self._warn_of_problems()
                    return list(self._asked)

    def _picture_at(self, path: str | os.PathLike) -> int:
        """The image that is at this path, or that `next` gave by it."""
        pictures = self._state.pictures
        picture = pictures.at(path)
        if picture is None or not pictures.verify(picture):
            self._state.scan()
            picture = pictures.at(path)
        asked = self._asked.pop(pictures.root / path, picture)
        if asked is None:
            raise ValueError(f"{path} is none of the job's images, which lie in {pictures.root}")
        if picture is not None and pictures.checksum(picture) != pictures.checksum(asked):
            raise ValueError(f"{path} is another image than when it was asked for; call next again")
        return asked

    def answer(self, labels: Mapping[str | os.PathLike, str | None]) -> None:
        """As `record`, by each image's path and its class's name."""
        with self._open() as state:
            number_of = state.settings.number_of
            numbers = [None if name is None else number_of(name) for name in labels.values()]
            state.record(dict(zip(map(self._picture_at, labels), numbers, strict=True)))

    def undo(self, path: str | os.PathLike | None = None) -> Path:
        """Take back that image's last answer, by default the latest of all. Returns the image."""
        with self._open() as state:
            lines = np.where(state.labels.answers == UNANSWERED, -1, state.labels.lines)
            picture = int(lines.argmax()) if path is None else self._picture_at(path)
            label = state.answer_to(picture)
            if label == UNANSWERED:
                raise ValueError(f"{path or 'the job'} has no answer to undo")
            self.take_back({picture: None if label < 0 else label})
            return state.pictures.path(picture)

    # Looking

    def progress(self) -> Progress:
        with self._open() as state:
            teaching = self._teaching
            now = state.labels
            total = prepared = int(now.usable.sum())
            answered = int(now.by_person.sum())
            stage: Stage = "done"
            left: int | None = 0
            if not now.done and state.plan is not None:
                stage = "checking" if now.checking else "finishing"
                unplanned = np.delete(now.counted, state.plan.rows) == UNANSWERED
                left = round(state.plan.expected_work(now.counted) + unplanned.sum())
            elif not now.done:
                stage = "teaching"
                left = teaching.advice.total and max(1, teaching.advice.total - answered)
                prepared = min(total, int(teaching.prepared.sum()))
            failure = teaching.error or self._save_error
            return Progress(
                stage="paused" if state.pictures.away else stage,
                total=total,
                answered=answered,
                left=left,
                prepared=prepared,
                problems=len(state.problems()),
                classes=self.classes,
                error=self._pause()
                or (f"{type(failure).__name__}: {failure}" if failure else None),
                revision=state.revision,
                saved=self._is_saved(),
            )

    def name(self, picture: Key) -> str:
        """Its path from the images' folder."""
        with self._lock:
            return self._state.pictures.name(self._state.number_of(picture))

    def picture(self, picture: Key, longest_side: int | None = 1600) -> Image.Image:
        """The whole image as the model's decoder reads it. One that cannot be read is left out."""
        state = self._state
        pictures = state.pictures
        value_range = self._starting.backbone.preprocessing.value_range
        with self._lock:
            picture = state.number_of(picture)
        while True:
            with self._lock:
                if picture in pictures.problems or not state.verify(picture):
                    self._check_folder()
                    reason = pictures.problems.get(picture, "it has changed, or is missing")
                    raise UnreadableImageError(f"{pictures.name(picture)} is left out: {reason}")
                path = pictures.path(picture)
            try:
                image = upright_image(path, value_range)
            except UnreadableImageError as error:
                with self._lock:
                    state.leave_out(picture, path, str(error).rpartition(f"{path.name}: ")[2])
                continue
            # Otherwise another file took its name meanwhile, and that one was decoded.
            if pictures.verify(picture) and pictures.path(picture) == path:
                image.thumbnail((longest_side, longest_side) if longest_side else image.size)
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
            state = self._state
            now = state.labels
        listed = []
        if source != "model":
            answered = np.flatnonzero(now.by_person)
            listed += answered[np.argsort(-now.lines[answered], kind="stable")].tolist()
        if source != "person":
            listed += [picture for picture in reversed(state.place) if now.by_model[picture]]
        listed = [picture for picture in listed if label in (None, now.labels[picture])]
        return [
            Label(
                picture,
                int(now.labels[picture]) if now.labels[picture] >= 0 else None,
                "person" if now.by_person[picture] else "model",
                str(state.pictures.checksum(picture)),
            )
            for picture in listed[start:][:count]
        ]

    def problems(self) -> list[Problem]:
        """The files that are left out: changed, missing, unreadable, or added too late."""
        with self._lock:
            return self._state.problems()

    def _warn_of_problems(self) -> None:
        if new := [problem for problem in self.problems() if problem not in self._warned_of]:
            self._warned_of.update(new)
            named = some([f"{problem.name} ({problem.reason})" for problem in new])
            message = f"left out {len(new):,} of the images: {named}. job.problems() lists all"
            warn(message, SkippedImageWarning)

    # The result

    def statement(self) -> Statement:
        """What the labels so far have earned."""
        with self._lock:
            return statement_of(self._state)

    def export(self, copies: bool = False) -> Statement:
        """Write `labels.csv` and the statement as they stand, at any stage.

        Args:
            copies: Also copy the images into `classes/<class>/`, with the model's labels in a
                subfolder `model-guesses`. No copy is ever deleted.
        """
        with self._writing:
            with self._open():
                self._scan()
            result = self._save()
            if copies:
                self._check_folder()
                result.copy_into_class_folders()
            return result.statement

    def finish(self, copies: bool = False) -> Statement:
        """`export`, and make the folder a run that has learned from the person's answers.

        The labels stay as they are. An unfinished job can go on afterwards.
        """
        statement = self.export(copies)
        try:
            self.refit()
        except ValueError as error:
            message = f"the labels are written, but they make no run yet: {error}"
            warn(message, DataWarning)
        return statement

    def refit(self) -> None:
        """The second half of `finish`. It raises `ValueError` if the answers make no run."""
        with FITTING:
            with self._open() as state:
                self._check_folder()
                taught = state.taught()
                paths = np.array(list(map(state.pictures.path, taught)), object)
                names = np.array(list(map(state.pictures.name, taught)), object)
                labels = state.labels.answers[taught]
                chances = state.chances()[taught]
                images = Images(paths, names, labels, class_names=self.classes, chances=chances)
                checksums = list(map(state.pictures.checksum, taught))
                key = digest([checksums, labels.tolist(), self.classes, chances.tolist()])
            self._starting.write_run(images, key, state.settings.images)
