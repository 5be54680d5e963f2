"""What a job's labels have earned, and the files that hold them."""

import math
import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bayes_avu._support import files
from bayes_avu._support.spreadsheet import as_text
from bayes_avu.posthoc.spot_checks import CANNOT_TELL, UNANSWERED, CheckPlan
from bayes_avu.workflow.review.pictures import Pictures
from bayes_avu.workflow.review.records import ClassCount, Problem, Statement
from bayes_avu.workflow.review.settings import CONFIDENCE, Settings
from bayes_avu.workflow.store.run_folder import write_table

STATEMENT_FORMAT = ("statement", 3)
_UNSAFE_IN_FOLDER_NAME = re.compile(r'[<>:"/\\|?*]|^\.|[. ]$')
_LONGEST_FOLDER_NAME = 60


@dataclass(frozen=True, eq=False)
class Standing:
    """A job's labels at one moment. All are `[picture]`, and false for pictures that are left out.

    Attributes:
        labels: Class numbers, `CANNOT_TELL`, or `UNANSWERED` where there is no label.
        answers: The person's, as the plan counts them. A picture that is gone cannot be checked,
            and may have been removed for what it showed, so it counts as "cannot tell".
        due: The pictures that the plan has for the person now, in order. Not `[picture]`.
        checking: Whether those are spot checks.
    """

    usable: np.ndarray
    by_person: np.ndarray
    by_model: np.ndarray
    labels: np.ndarray
    answers: np.ndarray
    due: np.ndarray
    checking: bool

    @classmethod
    def of(cls, given: np.ndarray, usable: np.ndarray, plan: CheckPlan | None) -> "Standing":
        by_person, by_model = usable & (given != UNANSWERED), np.zeros(len(given), bool)
        answers = np.where(~usable & (given == UNANSWERED), CANNOT_TELL, given)
        labels, due, checking = np.where(by_person, given, UNANSWERED), np.empty(0, int), False
        if plan is not None:
            share = plan.model_share(answers)
            by_model[plan.rows[share]], labels[plan.rows[share]] = True, plan.labels[share]
            # All checks come first, even past the last catch: none is then seen with a suggestion.
            due = plan.rows[plan.heads & (answers[plan.rows] == UNANSWERED)]
            if not (checking := bool(len(due))):
                due = np.flatnonzero(usable & (labels == UNANSWERED))
        return cls(usable, by_person, by_model, labels, answers, due, checking)

    @property
    def done(self) -> bool:
        return bool((self.by_person | self.by_model).sum() == self.usable.sum())


def _percent(share: float) -> str:
    """Rounded up, to three digits."""
    step = 10.0 ** (math.floor(math.log10(share)) - 2)
    return f"{100 * math.ceil(share / step - 1e-6) * step:.3g}%"


def statement_of(standing: Standing, plan: CheckPlan | None, settings: Settings) -> Statement:
    labels, classes = standing.labels, settings.classes
    total, by_person, by_model = (
        int(m.sum()) for m in (standing.usable, standing.by_person, standing.by_model)
    )
    allowed = {count.label: count.allowed for count in plan.counts} if plan else {}

    def bound(label: int | None, asked: float) -> tuple[int, float]:
        among = labels != UNANSWERED if label is None else labels == label
        wrong = min(allowed.get(label, 0), int((among & standing.by_model).sum()))
        return wrong, max(asked, wrong / max(1, int(among.sum())))

    max_wrong, max_error = bound(None, settings.max_error)
    per_class = {classes[label]: bound(label, asked)[1] for label, asked in settings.per_class}
    unlabelled, left_out = total - by_person - by_model, len(labels) - total
    text = f"Done. You labelled {by_person:,} of {total:,}."
    if unlabelled:
        text = (
            f"Unfinished. You labelled {by_person:,} of {total:,}, the model labelled "
            f"{by_model:,}, and {unlabelled:,} are left without a label."
        )
    if by_model:
        which = f"those {by_person + by_model:,} labels" if unlabelled else "all the labels"
        text += (
            f" With {CONFIDENCE:.0%} confidence, at most {_percent(max_error)} of {which} are wrong"
        )
        text += "".join(
            f', and at most {_percent(e)} of the labels "{n}"' for n, e in per_class.items()
        )
        text += "."
    if left_out:
        text += f" {left_out:,} other {'file is' if left_out == 1 else 'files are'} left out."
    counts = (
        np.bincount(labels[source & (labels >= 0)], minlength=len(classes)).tolist()
        for source in (standing.by_person, standing.by_model)
    )
    return Statement(
        text=text,
        done=not unlabelled,
        total=total,
        by_person=by_person,
        by_model=by_model,
        cannot_tell=int((labels == CANNOT_TELL).sum()),
        unlabelled=unlabelled,
        left_out=left_out,
        checks=int((standing.answers[plan.rows[plan.heads]] != UNANSWERED).sum()) if plan else 0,
        catches=int(plan.caught(standing.answers).sum()) if plan else 0,
        confidence=CONFIDENCE,
        max_error=max_error,
        max_wrong=max_wrong,
        per_class=per_class,
        classes=list(map(ClassCount, classes, *counts)),
    )


def write_statement(folder: Path, statement: Statement, problems: list[Problem]) -> None:
    content = asdict(statement) | {"problems": list(map(asdict, problems))}
    files.write_json(folder / "statement.json", *STATEMENT_FORMAT, content)
    lines = [
        statement.text,
        "A label is wrong if it differs from what you would have said.",
        "",
        f"Spot checks: {statement.checks:,}, and {statement.catches:,} differed from the model",
        f"Cannot tell: {statement.cannot_tell:,}",
        *(
            f"{c.name}: {c.by_person:,} by you, {c.by_model:,} by the model"
            for c in statement.classes
        ),
        *(f"Left out {problem.name}: {problem.reason}" for problem in problems),
    ]
    files.write_bytes(folder / "statement.txt", "\n".join([*lines, ""]).encode())


def write_labels(folder: Path, standing: Standing, pictures: Pictures, classes: list[str]) -> None:
    names = [*map(as_text, classes), ""]  # `CANNOT_TELL` is the last.
    rows = [
        {
            "path": as_text(pictures.name(picture)),
            "label": names[standing.labels[picture]],
            "source": "person" if standing.by_person[picture] else "model",
        }
        for picture in np.flatnonzero(standing.labels != UNANSWERED).tolist()
    ]
    write_table(folder / "labels.csv", rows, ("path", "label", "source"))


def _folder_names(classes: list[str]) -> list[str]:
    """Safe on every system, and distinct on those that ignore case."""
    names: dict[str, str] = {}
    for name in classes:
        name = _UNSAFE_IN_FOLDER_NAME.sub("_", name[:_LONGEST_FOLDER_NAME])
        while name.casefold() in names:
            name += "_"
        names[name.casefold()] = name
    return list(names.values())


def copy_by_class(folder: Path, standing: Standing, pictures: Pictures, classes: list[str]) -> None:
    """Fill `folder/<class>/`. Earlier copies whose label no longer stands are removed."""
    homes = _folder_names(classes)
    sources = {pictures.path(p).relative_to(pictures.root): p for p in range(len(pictures))}
    wanted = {
        folder / homes[standing.labels[picture]] / path: pictures.root / path
        for path, picture in sources.items()
        if standing.labels[picture] >= 0
    }
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
        elif path not in wanted and Path(*path.relative_to(folder).parts[1:]) in sources:
            path.unlink()
    for copy, source in wanted.items():
        if not copy.exists() or copy.stat().st_size != source.stat().st_size:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
