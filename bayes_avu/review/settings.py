"""What a job was asked to do, as `job.json` keeps it. It imports no torch."""

import json
import secrets
import unicodedata
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from bayes_avu._support import files
from bayes_avu.core.choices import did_you_mean
from bayes_avu.workflow.config.options import as_share, shares_by_class
from bayes_avu.workflow.config.paths import RECORD_FILE

JOB_FILE = "job.json"
JOB_FORMAT = ("review job", 3)
LOG_FILE = "answers.sqlite"
PLAN_FILE = "plan.safetensors"
CONFIDENCE = 0.95
_LONGEST_NAME = 200

# A recipe's name, and the changes to its keys.
Asked = tuple[str | None, dict[str, Any]]


def class_name(text: object) -> str:
    name = unicodedata.normalize("NFC", str(text)).strip()
    if not 0 < len(name) <= _LONGEST_NAME or any(
        unicodedata.category(c) in ("Cc", "Cs") for c in name
    ):
        raise ValueError(
            f"a class's name is one line of 1 to {_LONGEST_NAME} characters; got {name[:50]!r}"
        )
    return name


def new_class_name(text: object) -> str:
    name = class_name(text)
    if name.casefold() == "cannot tell":
        raise ValueError(f"{name!r} is an answer that every job has, and no class")
    return name


@dataclass
class Request:
    """The arguments of `runs.review`. `None` is what the job has, or else the default."""

    images: Path
    out: Path
    classes: Any
    run: Path | None
    asked: Asked | None
    max_error: float | None
    per_class: Any
    seed: int | None

    def __post_init__(self) -> None:
        images = self.images
        out = self.out
        run = self.run
        classes = self.classes
        if not images.is_dir():
            raise ValueError(f"{images} is a file; review takes a folder of images")
        if images.is_relative_to(out):
            raise ValueError(
                f"the images lie in {out}; give the job a folder of its own with --out"
            )
        if run and out.is_relative_to(run):
            raise ValueError(f"review leaves {run} as it was, so --out must lie outside it")
        if not (out / JOB_FILE).exists() and (visible := sorted(out.glob("[!.]*"))):
            content = (
                "a run; to start from it, give it as --run"
                if out / RECORD_FILE in visible
                else "other files"
            )
            raise ValueError(f"{out} holds {content}. Choose another --out")
        typed = classes.split(",") if isinstance(classes, str) else classes
        names = [] if typed is None else list(map(class_name, typed))
        if len(set(names)) < len(names):
            raise ValueError(f"the class {max(names, key=names.count)!r} is given twice")
        self.classes = names
        if self.max_error is not None:
            self.max_error = as_share("max_error", self.max_error)
        bounds = shares_by_class("per_class", self.per_class or {})
        self.per_class = {class_name(name): share for name, share in bounds.items()} or None
        name, changes = self.asked or (None, {})
        fixed = [key for key in changes if not key.startswith(("calibration.", "training."))]
        if run and (name or fixed):
            raise ValueError(f"--run brings its own model, so leave out {name or fixed[0]}")
        self.seed = None if self.seed is None else int(self.seed)


@dataclass(frozen=True)
class Settings:
    """The content of `job.json`.

    Attributes:
        run, run_id: The run that the job starts from, if any.
        asked: The recipe as it was given, and `recipe` every value of it.
        per_class: Pairs of a class's number and its bound.
        renames: For each, the lines that the log had by then, the class's number and its old name.
        suggested: The checksums of the images that went out with the model's label while teaching.
    """

    images: str
    classes: list[str]
    run: str | None = None
    run_id: str | None = None
    asked: Asked | None = None
    recipe: dict[str, Any] | None = None
    max_error: float = 0.05
    per_class: list[tuple[int, float]] = field(default_factory=list)
    seed: int = field(default_factory=lambda: secrets.randbits(48))
    renames: list[tuple[int, int, str]] = field(default_factory=list)
    suggested: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls(**files.read_json(folder / JOB_FILE, JOB_FORMAT))
        except TypeError as error:
            raise ValueError(f"{folder / JOB_FILE} is damaged: {error}") from error

    def write(self, folder: Path) -> None:
        files.write_json(folder / JOB_FILE, JOB_FORMAT, asdict(self))

    def number_of(self, name: object) -> int:
        if name not in self.classes and (name := class_name(name)) not in self.classes:
            near = did_you_mean(name, self.classes) or "."
            raise ValueError(f"the job has no class {name!r}{near} Its classes are {self.classes}")
        return self.classes.index(str(name))

    def classes_at(self, line: int) -> list[str]:
        """The names with which that line of the log was written."""
        names = list(self.classes)
        for lines, number, old in reversed(self.renames):
            if line < lines:
                names[number] = old
        return names

    def numbers(self) -> dict[str, int]:
        """Each class's number by its name, and by any name that it once had."""
        former = {old: number for _, number, old in self.renames}
        return former | {name: number for number, name in enumerate(self.classes)}

    def as_asked(self, request: Request) -> Self:
        """With what `request` gives. Until the first answer, all of it may change."""
        checking = (request.out / PLAN_FILE).exists()
        begun = checking or (request.out / LOG_FILE).exists()
        new = [new_class_name(name) for name in request.classes if name not in self.numbers()]
        settings = replace(self, classes=self.classes + new, images=str(request.images))
        numbers = settings.numbers()
        bounds = request.per_class and sorted(
            (numbers[name] if name in numbers else settings.number_of(name), share)
            for name, share in request.per_class.items()
        )
        for name, value, fixed in (
            ("max_error", request.max_error, checking),
            ("per_class", bounds, checking),
            ("seed", request.seed, begun),
            ("asked", request.asked, begun),
        ):
            if value is not None and json.loads(json.dumps(value)) != getattr(self, name):
                if fixed:
                    raise ValueError(
                        f"the job in {request.out} has another {name.replace('asked', 'recipe')}, "
                        "which can no longer change. Leave it out to resume, or choose "
                        "another --out"
                    )
                settings = replace(settings, **{name: value})  # type: ignore[arg-type]
        return settings if settings.asked == self.asked else replace(settings, recipe=None)
