"""What a job tells its callers. Pictures and classes are numbers, which never change."""

from dataclasses import dataclass
from typing import Literal

Stage = Literal["teaching", "waiting", "checking", "finishing", "done"]
Source = Literal["person", "model"]


@dataclass(frozen=True)
class Question:
    """A picture for the person. A spot check is `blind`, and never has a `suggestion`."""

    picture: int
    suggestion: int | None
    blind: bool


@dataclass(frozen=True)
class Label:
    """A label that stands. `None` is "cannot tell"."""

    picture: int
    label: int | None
    source: Source


@dataclass(frozen=True)
class Problem:
    """A file that is left out."""

    name: str
    reason: str


@dataclass(frozen=True)
class Progress:
    """Where a job is. An undo can take it back a stage.

    Attributes:
        total: The pictures, without those that are left out.
        left: About how many the person has still to answer. `None` until there is a model.
        prepared: How many of `total` have their features.
        problems: How many files are left out.
        error: Why the work in the background has stopped, if it has.
    """

    stage: Stage
    total: int
    answered: int
    left: int | None
    prepared: int
    problems: int
    classes: list[str]
    error: str | None


@dataclass(frozen=True)
class ClassCount:
    name: str
    by_person: int
    by_model: int


@dataclass(frozen=True)
class Statement:
    """What the labels so far have earned. Its bounds hold together, with `confidence`.

    Attributes:
        total: `by_person + by_model + unlabelled`. The files that are `left_out` are not in it.
        cannot_tell: How many of `by_person` have that answer.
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
    checks: int
    catches: int
    confidence: float
    max_error: float
    max_wrong: int
    per_class: dict[str, float]
    classes: list[ClassCount]

    def __str__(self) -> str:
        return self.text
