"""A job's work in the background: features, rounds of learning, and at their end the plan."""

import threading
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.progress import progress_bar
from bayes_avu.posthoc.spot_checks import UNANSWERED
from bayes_avu.workflow.review.origin import Origin
from bayes_avu.workflow.review.state import State
from bayes_avu.workflow.review.teacher import POOL, Advice, Teacher, round_size

# Pyro's stack of effect handlers is global, so only one thread at a time may fit.
FITTING = threading.RLock()
_FEWEST_PREPARED = 64
_SECONDS_WITHOUT_BAR = 2


class Teaching:
    """`lock` guards `state` and these attributes. It is never held during long work.

    Attributes:
        prepared: `[picture]`: whether it has its features.
        error: What stopped a thread.
    """

    def __init__(self, state: State, origin: Origin, lock: threading.RLock) -> None:
        self._state = state
        self._lock = lock
        self._backbone = origin.backbone
        self._features = torch.empty(state.size, origin.width)
        self._teacher = Teacher(self._features, origin.recipe, origin.earlier)
        self.prepared = np.zeros(state.size, bool)
        self.advice = Advice({})
        self.error: Exception | None = None
        self._stopped = False
        self._advised_on: tuple[int, ...] = ()
        self._advised_at = 0
        self._threads: dict[Callable[[], None], threading.Thread] = {}

    def _in_background(self, work: Callable[[], None]) -> threading.Thread:
        """The thread that is doing this work, or a new one. The caller holds the lock."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self.error = error

        if work not in self._threads or not self._threads[work].is_alive():
            self._threads[work] = threading.Thread(target=run, name="review", daemon=True)
            self._threads[work].start()
        return self._threads[work]

    def stop(self) -> None:
        self._stopped = True
        for thread in list(self._threads.values()):
            thread.join()

    def _unprepared(self, planned_too: bool = False) -> np.ndarray:
        """In the state's order. The plan's pictures have been read before, and need no features."""
        state = self._state
        lacking = state.labels.usable[: state.size] & ~self.prepared & (not state.pictures.away)
        if state.plan and not planned_too:
            lacking[state.plan.rows] = False
        return state.order[lacking[state.order]]

    def _prepare(self, planned_too: bool = False) -> None:
        state = self._state
        pictures = state.pictures
        while not self._stopped:
            with self._lock:
                batch = self._unprepared(planned_too)[: self._backbone.batch_size].tolist()
            if not batch:
                return
            paths = {}
            for picture in batch:
                with self._lock:
                    if not pictures.away and state.verify(picture):
                        paths[str(pictures.checksum(picture))] = pictures.path(picture)
            rows, problems = self._backbone.head_inputs(paths)
            with self._lock:
                for picture in batch:
                    checksum = pictures.checksum(picture)
                    if checksum in rows:
                        self._features.numpy()[picture] = rows[checksum]
                        self.prepared[picture] = True
                    elif checksum in problems:
                        state.leave_out(picture, paths[checksum], problems[checksum])

    def _situation(self) -> tuple[int, int, int]:
        """What a round depends on, apart from the answers. The pool grows by doubling."""
        count = int(self.prepared.sum())
        if len(self._unprepared()):
            count = 0 if count < _FEWEST_PREPARED else 2 ** (count.bit_length() - 1)
        return count, len(self._state.settings.classes), int(self._state.labels.usable.sum())

    def _is_due(self) -> bool:
        state = self._state
        if state.plan or state.labels.done or state.pictures.away or self._stopped:
            return False
        situation = self._situation()
        if not situation[0]:
            return False
        if situation != self._advised_on or (self.advice.enough and not len(self._unprepared())):
            return True
        used_up = (state.labels.counted[list(self.advice.picks)] != UNANSWERED).all()
        return state.lines - self._advised_at >= (1 if used_up else round_size(self._advised_at))

    def _round(self) -> None:
        state = self._state
        with FITTING:
            with self._lock:
                if not self._is_due():
                    return
                now = state.labels
                settings = state.settings
                lines = state.lines
                situation = self._situation()
                complete = not len(self._unprepared())
                prepared = state.order[self.prepared[state.order]]
                taught = state.taught()
            pool = prepared[: situation[0]]
            pool = pool[now.usable[pool]]
            taught = taught[np.isin(taught, prepared)].tolist()
            advice = Advice({})
            if len(pool):
                size = int(now.usable.sum())
                advice = self._teacher.advise(pool[:POOL], taught, now.labels, settings, size)
            planning = advice.enough and complete
            if planning:
                pool = np.sort(pool)
                guesses = self._teacher.labels(pool, now.labels)
            with self._lock:
                self.advice = advice
                self._advised_on = situation
                self._advised_at = lines
                if planning and not self._stopped and situation == self._situation():
                    state.begin_checks(pool, *guesses)

    def nudge(self) -> None:
        """Begin in the background whatever work is due. The caller holds the lock."""
        if self.error or self._stopped:
            return
        if len(self._unprepared()):
            self._in_background(self._prepare)
        if self._is_due():
            self._in_background(self._round)

    def _wait_for_features(self) -> None:
        with self._lock:
            preparer = self._in_background(self._prepare)
        preparer.join(_SECONDS_WITHOUT_BAR)
        if preparer.is_alive():
            with progress_bar("Computing features", self._state.size, "image") as bar:
                while preparer.is_alive():
                    preparer.join(0.2)
                    bar.update(int(self.prepared.sum()) - bar.n)
        if self.error:
            raise self.error

    def catch_up(self) -> None:
        """Wait for all features, and learn in this thread. The same answers give the same picks."""
        self._wait_for_features()
        self._round()

    def features(self) -> Tensor:
        self._wait_for_features()
        self._prepare(planned_too=True)
        usable = self._state.labels.usable
        features = torch.full((len(usable), self._features.shape[1]), torch.nan)
        known = np.flatnonzero(self.prepared & usable[: len(self.prepared)])
        features[known] = self._features[known]
        return features

    def wanted(self) -> Iterator[int]:
        """Pictures to teach with, best first, perhaps answered. The caller holds the lock.

        While the model is catching up, any picture is better than none.
        """
        return chain(self.advice.picks, map(int, self._state.order))
