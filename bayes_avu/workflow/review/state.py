"""A job's pictures, answers and plan, kept in step with its folder. The caller holds a lock."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from bayes_avu._support.seeding import derive_seed
from bayes_avu.data.images import Images
from bayes_avu.posthoc.spot_checks import CANNOT_TELL, CheckPlan, design_checks
from bayes_avu.workflow.pipeline.new_cases import NewCases
from bayes_avu.workflow.review.ledger import Ledger
from bayes_avu.workflow.review.pictures import Pictures
from bayes_avu.workflow.review.plan_file import PLAN_FILE, read_plan, write_plan
from bayes_avu.workflow.review.records import Problem
from bayes_avu.workflow.review.result import Standing
from bayes_avu.workflow.review.settings import CONFIDENCE, Settings, class_name
from bayes_avu.workflow.store.answers import Answer


class State:
    """Each change is on the disk before it shows here.

    Attributes:
        order: The pictures, shuffled. Any first part of it is a random sample.
        place: `[picture]`: its place in the plan, or −1.
    """

    def __init__(self, folder: Path, settings: Settings, pictures: Pictures) -> None:
        self.folder, self.settings, self.pictures = folder, settings, pictures
        self.ledger = Ledger(folder / "answers.sqlite", settings, len(pictures))
        self.order = np.random.default_rng(derive_seed(settings.seed, "order")).permutation(
            len(pictures)
        )
        self.plan: CheckPlan | None = None
        self.place, self._outside = np.full(len(pictures), -1), dict[int, str]()
        self._standing: Standing | None = None
        if (folder / PLAN_FILE).exists():
            self._take_plan()
        elif self.ledger.has_checks:
            raise ValueError(
                f"{folder / PLAN_FILE} is gone, and its coins must not be tossed again; put it back"
            )
        for picture in range(len(pictures)):
            if (checksum := pictures.checksum(picture)) is not None:
                self.ledger.attach(picture, checksum)
        # After a kill, the checksums of the first answers may not have been saved.
        lost = self.ledger.unattached()
        for picture in self.order.tolist() if lost else ():
            if pictures.checksum(picture) is None:
                self.note({picture: pictures.verify(picture)})
                lost.discard(str(pictures.checksum(picture)))
                if not lost:
                    break

    def _take_plan(self) -> None:
        self.plan, self._outside = read_plan(self.folder, len(self.pictures))
        self.place[self.plan.rows] = np.arange(len(self.plan.rows))
        self.pictures.problems |= self._outside
        self._standing = None

    @property
    def standing(self) -> Standing:
        if self._standing is None:
            self._standing = Standing.of(self.ledger.answers, self.pictures.usable(), self.plan)
        return self._standing

    def problems(self) -> list[Problem]:
        return [
            Problem(self.pictures.name(p), why) for p, why in sorted(self.pictures.problems.items())
        ]

    def is_check(self, picture: int) -> bool:
        place = self.place[picture]
        return self.plan is not None and place >= 0 and bool(self.plan.heads[place])

    def note(self, verdicts: Mapping[int, str | None]) -> None:
        """What `Pictures.verify` or the decoder found: a problem, or `None`."""
        for picture, problem in verdicts.items():
            checksum = self.pictures.checksum(picture)
            if problem is not None and picture not in self.pictures.problems:
                self.pictures.problems[picture], self._standing = problem, None
            elif problem is None and checksum and self.ledger.attach(picture, checksum):
                self._standing = None

    def _images(self, labels: Mapping[int, int | None]) -> Iterable[tuple[int, str, int]]:
        """Each picture with its checksum and label. One that was never readable has no answer."""
        for picture, label in labels.items():
            self.check_picture(picture)
            if label is not None:
                self._check_class(label)
            if self.pictures.checksum(picture) is None:
                self.note({picture: self.pictures.verify(picture)})
            if (checksum := self.pictures.checksum(picture)) is not None:
                self.note({picture: None})
                yield picture, checksum, CANNOT_TELL if label is None else int(label)

    def _entry(self, picture: int, image: str) -> Answer:
        if self.plan is not None and self.is_check(picture):
            label = self.plan.labels[self.place[picture]]
            chance = max(count.rate for count in self.plan.counts if count.label in (None, label))
            return Answer(image, None, "random", chance)
        deferred = self.place[picture] >= 0 and not self.standing.by_model[picture]
        return Answer(image, None, "deferred" if deferred else "hand")

    def record(self, labels: Mapping[int, int | None]) -> None:
        entries = [(self._entry(p, image), label) for p, image, label in self._images(labels)]
        self.ledger.record(entries, self.settings.classes)
        self._standing = None

    def take_back(self, labels: Mapping[int, int | None]) -> None:
        self.ledger.take_back(
            {image: label for _, image, label in self._images(labels)}, self.settings.classes
        )
        self._standing = None

    def check_picture(self, number: int) -> None:
        if not (isinstance(number, int | np.integer) and 0 <= number < len(self.pictures)):
            raise ValueError(f"the pictures are 0 to {len(self.pictures) - 1}; got {number!r}")

    def _check_class(self, number: int) -> None:
        if not (isinstance(number, int | np.integer) and 0 <= number < len(self.settings.classes)):
            raise ValueError(
                f"the job has {len(self.settings.classes)} classes, and none numbered {number!r}"
            )

    def _change(self, settings: Settings) -> None:
        settings.write(self.folder)
        self.settings = settings

    def add_class(self, name: str) -> int:
        if (name := class_name(name)) not in self.settings.classes:
            self._change(replace(self.settings, classes=[*self.settings.classes, name]))
        return self.settings.classes.index(name)

    def rename_class(self, number: int, name: str) -> None:
        self._check_class(number)
        classes, name = list(self.settings.classes), class_name(name)
        if name in classes and classes[number] != name:
            raise ValueError(f"there is already a class {name!r}; choose another name")
        renames = [*self.settings.renames, (self.ledger.lines, int(number), classes[number])]
        classes[number] = name
        self._change(replace(self.settings, classes=classes, renames=renames))

    def begin_checks(self, labels: np.ndarray, confidence: np.ndarray, suggested: set[int]) -> None:
        """Fix the model's `[picture]` labels, and then toss the coins.

        Args:
            suggested: Pictures that were shown with a suggestion. They cannot be checked blind, so
                they stay with the person.
        """
        settings, answers = self.settings, self.ledger.answers.copy()
        answers[list(suggested)] = np.maximum(answers[list(suggested)], CANNOT_TELL)
        usable = np.flatnonzero(self.standing.usable)
        bounds = settings.max_error, dict(settings.per_class), CONFIDENCE
        design = design_checks(labels[usable], confidence[usable], answers[usable], *bounds)
        plan = replace(design, rows=usable[design.rows]).toss(settings.seed)
        self.pictures.save()
        write_plan(self.folder, plan, len(self.pictures), self.pictures.problems)
        self._take_plan()

    def _chances(self) -> np.ndarray:
        """`[picture]`: the chance with which each was chosen, or 0 if it was not at random.

        The checks are a sample of the plan's pictures, and all others were sure to be answered.
        Without both parts there is no sample of the folder, and every chance is 0.
        """
        standing, chances = self.standing, np.ones(len(self.pictures))
        if not standing.done:
            return 0 * chances
        if self.plan is not None and standing.by_model.any():
            rate = self.plan.counts[-1].rate
            chances[self.plan.rows] = rate * (self.plan.coins < rate)
            chances *= rate > 0
        return chances

    def new_cases(self) -> NewCases:
        """The person's answers, for a run to learn from."""
        taught, pictures = self.taught(), self.pictures
        paths, names = (
            np.array(list(map(of, taught)), object) for of in (pictures.path, pictures.name)
        )
        images = Images(paths, names, self.standing.labels[taught])
        return NewCases(images, list(self.settings.classes), self._chances()[taught])

    def taught(self) -> list[int]:
        """One usable picture for each image that has a class from the person, oldest first."""
        labels, by_person = self.standing.labels, self.standing.by_person
        pictures = np.flatnonzero(by_person & (labels >= 0))
        return pictures[np.unique(self.ledger.times[pictures], return_index=True)[1]].tolist()
