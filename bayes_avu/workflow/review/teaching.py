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
from bayes_avu.workflow.review.preparation import Preparation
from bayes_avu.workflow.review.state import State
from bayes_avu.workflow.review.teacher import POOL, Advice, Teacher, round_size

# Pyro's stack of effect handlers is global, so only one thread at a time may fit.
FITTING = threading.RLock()
_FEWEST_PREPARED = 64
_SECONDS_WITHOUT_BAR = 2


class Teaching:
    """`lock` guards `state` and these attributes. It is never held during long work.

    Attributes:
        prepared: The pictures that have features, in the state's order.
        suggested: Those that went out with the model's label.
        error: What stopped a thread.
    """

    def __init__(self, state: State, origin: Origin, lock: threading.RLock) -> None:
        self._state, self._lock = state, lock
        self._preparation = Preparation(origin.backbone, state.pictures, origin.width)
        self._teacher = Teacher(self._preparation.features, origin.recipe, origin.earlier)
        self.advice, self.prepared, self.suggested = Advice({}), list[int](), set[int]()
        self.error: Exception | None = None
        self._stopped = self._all_prepared = False
        self._advised_on: tuple[object, ...] = ()
        self._advised_at = 0
        self._learner: threading.Thread | None = None
        self._preparer = self._in_thread(self._prepare)

    def _in_thread(self, work: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self.error = error

        (thread := threading.Thread(target=run, name="review", daemon=True)).start()
        return thread

    def stop(self) -> None:
        self._stopped = True
        for thread in filter(None, (self._preparer, self._learner)):
            thread.join()

    def _prepare(self) -> None:
        """With a plan, no features are needed any more, and it only looks for changed files."""
        state, pictures = self._state, self._state.pictures
        for batch in self._preparation.batches(state.order):
            if self._stopped:
                return
            verdicts = {p: pictures.verify(p) for p in batch if p not in pictures.problems}
            ready = [picture for picture, problem in verdicts.items() if problem is None]
            damaged = {} if state.plan else self._preparation.fill(ready)
            with self._lock:
                state.note(verdicts | damaged)
                for picture in damaged:
                    pictures.forget(picture)
                self.prepared += [picture for picture in ready if picture not in damaged]
        pictures.save()
        self._all_prepared = True

    def _situation(self) -> tuple[int, int, int]:
        """What a round depends on, apart from the answers. The pool grows by doubling."""
        count = len(self.prepared)
        if not self._all_prepared:
            count = 0 if count < _FEWEST_PREPARED else 2 ** (count.bit_length() - 1)
        return count, len(self._state.settings.classes), len(self._state.pictures.problems)

    def _is_due(self) -> bool:
        state, situation = self._state, self._situation()
        if state.plan or state.standing.done or self._stopped or not situation[0]:
            return False
        if situation != self._advised_on or (self.advice.enough and self._all_prepared):
            return True
        news, answers = state.ledger.lines - self._advised_at, state.standing.answers
        used_up = all(answers[picture] != UNANSWERED for picture in self.advice.picks)
        return news >= (1 if used_up else round_size(self._advised_at))

    def _round(self) -> None:
        state = self._state
        with FITTING:
            with self._lock:
                if not self._is_due():
                    return
                standing, settings, complete = state.standing, state.settings, self._all_prepared
                situation, lines = self._situation(), state.ledger.lines
                prepared = np.array(self.prepared)
                taught = np.array(state.taught(), int)
            answers, size = standing.labels, int(standing.usable.sum())
            pool = prepared[: situation[0]]
            pool, taught = pool[standing.usable[pool]], taught[np.isin(taught, prepared)]
            advice = Advice({})
            if len(pool):
                advice = self._teacher.advise(pool[:POOL], taught.tolist(), answers, settings, size)
            if planning := advice.enough and complete:
                labels, confidence = np.zeros(len(answers), int), np.zeros(len(answers))
                labels[pool], confidence[pool] = self._teacher.labels(
                    pool, answers, len(settings.classes)
                )
            with self._lock:
                self.advice, self._advised_on, self._advised_at = advice, situation, lines
                if planning and not self._stopped and situation == self._situation():
                    state.begin_checks(labels, confidence, self.suggested)

    def nudge(self) -> None:
        """Begin a round in the background, if one is due. The caller holds the lock."""
        if not (self._learner and self._learner.is_alive()) and not self.error and self._is_due():
            self._learner = self._in_thread(self._round)

    def _wait_for_features(self) -> None:
        self._preparer.join(_SECONDS_WITHOUT_BAR)
        if self._preparer.is_alive():
            with progress_bar("Computing features", len(self._state.order), "image") as bar:
                while self._preparer.is_alive():
                    self._preparer.join(0.2)
                    bar.update(len(self.prepared) - bar.n)
        if self.error:
            raise self.error

    def catch_up(self) -> None:
        """Wait for all features, and learn in this thread. The same answers give the same picks."""
        self._wait_for_features()
        self._round()

    def features(self) -> Tensor:
        self._wait_for_features()
        usable, features = self._state.pictures.usable(), self._preparation.features
        for batch in self._preparation.batches(np.flatnonzero(usable)) if self._state.plan else ():
            usable[list(self._preparation.fill(batch))] = False
        return features.masked_fill(~torch.from_numpy(usable)[:, None], torch.nan)

    def wanted(self) -> Iterator[int]:
        """Pictures to teach with, best first, perhaps answered. The caller holds the lock."""
        if self.advice.enough:
            return iter(())
        # Until there is a model, or while it is catching up, any picture is better than none.
        return chain(
            self.advice.picks, map(int, self._state.order) if self.advice.total is None else ()
        )
