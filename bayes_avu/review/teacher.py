"""The Bayesian head that learns from the person, picks what to ask, and says when to stop."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn

from bayes_avu._support.runtime import progress_bar
from bayes_avu._support.seeding import derive_seed
from bayes_avu.posthoc.spot_checks import UNANSWERED, Design, design_checks
from bayes_avu.review.settings import CONFIDENCE, Settings
from bayes_avu.review.starting import StartingModel
from bayes_avu.review.state import State
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.pipeline.head import Head

# Teaching looks at a random part of a larger folder, so that a round takes under a second or two.
POOL = 20_000
_FOR_AXES = 4_000
_AXES_FOR_CENTRES = 64
_CENTRES_PER_CLASS = 3
_FEWEST_CENTRES = 20
_MOST_CENTRES = 300
_FEWEST_IN_ROUND = 5
_ROUND_SHARE = 1 / 15
_COLD_STEPS = 150
_WARM_STEPS = 40
_CHUNK = 2048
_TEMPERATURES = torch.logspace(-1, 1, 81)
_LOG_TEMPERATURE_SCALE = 0.5
# Teaching ends when the checks would leave the person this many pictures for each one taught.
_LEFTOVER_PER_TAUGHT = 0.3
_PICKS = 200


def round_size(answered: int) -> int:
    """After so many more answers, the head learns again."""
    return max(_FEWEST_IN_ROUND, round(answered * _ROUND_SHARE))


@dataclass(frozen=True)
class Advice:
    """The result of a round.

    Attributes:
        picks: Pictures to ask for, best first, each with the head's label or `None`.
        enough: More teaching would cost more than it saves.
        total: About how many answers the job will have taken in the end.
    """

    picks: dict[int, int | None]
    enough: bool = False
    total: int | None = None


class Teacher:
    """Learns from `features`, `[picture, feature]`, of which only some rows need be filled yet.

    Answers are `[picture]`, as in `CheckPlan`.

    Args:
        earlier: The logits that a run's head gives to features. The prior is centred on it.
    """

    def __init__(
        self, features: Tensor, recipe: ResolvedRecipe, earlier: Callable[[Tensor], Tensor] | None
    ) -> None:
        self._features = features
        self._recipe = recipe
        self._earlier = earlier
        self._pool = np.empty(0, int)
        self._classes = 0
        self._learned: set[int] = set()
        # Each answered picture's logits from before the head learned from it.
        self._held_out: list[tuple[np.ndarray, Tensor]] = []

    def _begin(self, pool: np.ndarray, classes: int) -> None:
        """A head at its prior, with new axes."""
        width = self._features.shape[1]
        self._head = Head.blank(width, max(2, classes), self._recipe.posterior.init_scale)
        self._head.fit_axes(self._features[pool[:_FOR_AXES]])
        if self._earlier is not None:
            self._head.centre_on(self._earlier)
        self._pool = pool
        self._classes = classes
        self._inputs = self._standardised(pool)
        self._steps = _COLD_STEPS
        self._centres: list[int] = []

    def _standardised(self, pictures: np.ndarray) -> Tensor:
        return self._head.standardise(self._features[pictures])

    def _learn(self, taught: Sequence[int], answers: np.ndarray, seed: int) -> None:
        """From where the head was. Many new answers, as after a restart, are taken in turns."""
        self._learned &= set(taught)
        new = np.array([picture for picture in taught if picture not in self._learned], int)
        while True:
            turn, new = np.split(new, [max(_FEWEST_CENTRES, len(self._learned) // 3)])
            if len(turn) and (self._earlier is not None or self._steps == _WARM_STEPS):
                self._held_out.append((turn, self._head.probit_logits(self._standardised(turn))))
            self._learned.update(turn.tolist())
            pictures = np.array(sorted(self._learned))
            settings = {
                "seed": derive_seed(seed, len(pictures)),
                "training.epochs": self._steps,
                "avuc.warmup_epochs": None,
            }
            labels = torch.from_numpy(answers[pictures])
            self._head.fit(
                self._standardised(pictures)[None], labels, changed(self._recipe, settings)
            )
            self._steps = _WARM_STEPS
            if not len(new):
                return

    def _temperature(self, answers: np.ndarray) -> float:
        """The most probable one, going by the later half of the held-out logits."""
        cost = _TEMPERATURES.log().square() / (2 * _LOG_TEMPERATURE_SCALE**2)
        seen = 0
        for pictures, logits in reversed(self._held_out):
            labels = torch.from_numpy(answers[pictures])
            known = (labels >= 0) & (labels < logits.shape[1])
            log_probs = (logits[known] / _TEMPERATURES[:, None, None]).log_softmax(-1)
            cost = cost - log_probs[:, torch.arange(known.sum()), labels[known]].sum(1)
            seen += len(pictures)
            if seen > len(self._learned) / 2:
                break
        return _TEMPERATURES[cost.argmin()].item()

    def _probabilities(self, inputs: Tensor, temperature: float) -> Tensor:
        return (self._head.probit_logits(inputs) / temperature).softmax(1)[:, : self._classes]

    def labels(self, pictures: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The head's labels for these pictures, and their calibrated probabilities."""
        temperature = self._temperature(answers)
        chunks = np.array_split(pictures, 1 + len(pictures) // _CHUNK)
        parts = [self._probabilities(self._standardised(c), temperature).max(1) for c in chunks]
        confidence, labels = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        return labels, confidence.astype(float)

    def _typical(self, count: int, seed: int) -> list[int]:
        """The pictures nearest to k-means centres: a first few that cover the folder."""
        if not self._centres:
            leading = self._inputs[:_FOR_AXES, :_AXES_FOR_CENTRES].numpy()
            points, places = np.unique(leading, axis=0, return_index=True)
            means = KMeans(
                min(count, len(points)),
                n_init=1,
                max_iter=30,
                random_state=derive_seed(seed) % 2**32,
            )
            nearest = means.fit_transform(points).argmin(0)
            self._centres = self._pool[places[nearest]].tolist()
        return self._centres

    def _checks_if_stopped(
        self, probabilities: Tensor, answers: np.ndarray, settings: Settings, size: int
    ) -> Design:
        """The pool's open pictures stand in for the whole folder's."""
        confidence, labels = (column.numpy() for column in probabilities.max(1))
        said = answers[answers != UNANSWERED]
        rest = np.resize(
            np.flatnonzero(answers[self._pool] == UNANSWERED), max(size - len(said), 1)
        )
        return design_checks(
            np.append(labels[rest], said),
            np.append(confidence[rest], np.ones(len(said))),
            np.append(answers[self._pool[rest]], said),
            settings.max_error,
            dict(settings.per_class),
            CONFIDENCE,
        )

    def advise(
        self,
        pool: np.ndarray,
        taught: Sequence[int],
        answers: np.ndarray,
        settings: Settings,
        size: int,
    ) -> Advice:
        """Learn, and look ahead.

        Args:
            pool: Pictures that have features, in the random order in which they got them.
            taught: Those with features that the person has given a class, oldest first.
            size: The number of pictures that the claim will cover.
        """
        classes = len(settings.classes)
        if classes != self._classes or not np.array_equal(pool, self._pool):
            self._begin(pool, classes)
        answered = int((answers != UNANSWERED).sum())
        is_open = answers[pool] == UNANSWERED

        centres = _CENTRES_PER_CLASS * classes if self._earlier is None else 0
        centres = min(max(centres, _FEWEST_CENTRES), _MOST_CENTRES)
        typical = self._typical(centres, settings.seed) if answered < centres else []
        typical = [p for p in typical if answers[p] == UNANSWERED][: centres - answered]
        if not is_open.any() or (self._earlier is None and (typical or not taught)):
            return Advice(dict.fromkeys(typical + pool[is_open][:_PICKS].tolist()))

        if taught:
            self._learn(taught, answers, settings.seed)
        probabilities = self._probabilities(self._inputs, self._temperature(answers))
        # An answer teaches most where the two likeliest classes are closest.
        best = nn.functional.pad(probabilities, (0, 1)).topk(2).values
        order = (best[:, 0] - best[:, 1]).argsort(stable=True).numpy()
        order = np.append(np.flatnonzero(np.isin(pool, typical)), order[is_open[order]][:_PICKS])
        labels = probabilities.argmax(1)[order]
        picks = dict(zip(pool[order].tolist(), labels.tolist(), strict=True))

        design = self._checks_if_stopped(probabilities, answers, settings, size)
        enough = answered >= centres and design.leftover <= _LEFTOVER_PER_TAUGHT * answered
        return Advice(picks, enough, round(answered + design.checks + design.leftover))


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

    def __init__(self, state: State, starting: StartingModel, lock: threading.RLock) -> None:
        self._state = state
        self._lock = lock
        self._backbone = starting.backbone
        self._features = torch.empty(state.size, starting.width)
        self._teacher = Teacher(self._features, starting.recipe, starting.earlier)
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
