"""The answers of a job, by picture. Each is in the log before it is here."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from bayes_avu.posthoc.spot_checks import CANNOT_TELL, UNANSWERED
from bayes_avu.workflow.review.settings import Settings
from bayes_avu.workflow.store.answers import Answer, AnswerLog


class Ledger:
    """An answer is about an image's content, so exact copies share it.

    Attributes:
        answers: `[picture]` class numbers, `CANNOT_TELL` or `UNANSWERED`.
        times: `[picture]`: the line of the log that gave each its answer.
        lines: How many the log has.
        has_checks: Whether any of them answered a spot check.
    """

    def __init__(self, path: Path, settings: Settings, pictures: int) -> None:
        self._log, self.lines, self.has_checks = AnswerLog(path), 0, False
        self.answers, self.times = np.full(pictures, UNANSWERED), np.zeros(pictures, int)
        self._pictures: dict[str, tuple[int, ...]] = {}
        # For each image, the answers that an undo goes back through: label, line, and the entry.
        self._history: dict[str, list[tuple[int, int, Answer]]] = {}
        for line in self._log.lines():
            names = settings.classes_at(self.lines)
            if line.label is not None and line.label not in names:
                raise ValueError(f"{path} names the class {line.label!r}, which the job lacks")
            self._apply(line, CANNOT_TELL if line.label is None else names.index(line.label))

    def _apply(self, line: Answer, label: int) -> None:
        history = self._history.setdefault(line.image, [])
        if line.withdrawn:
            del history[-1:]
        elif not history or history[-1][0] != label:
            history.append((label, self.lines, line))
        self.lines += 1
        self.has_checks |= line.chosen == "random"
        self._show(line.image)

    def _show(self, image: str) -> None:
        history, pictures = self._history.get(image), list(self._pictures.get(image, ()))
        self.answers[pictures], self.times[pictures] = (
            history[-1][:2] if history else (UNANSWERED, 0)
        )

    def _write(self, entries: list[tuple[Answer, int]], classes: list[str]) -> None:
        named = [
            (line._replace(label=classes[label] if label >= 0 else None, time=""), label)
            for line, label in entries
        ]
        if named:
            self._log.append(line for line, _ in named)
        for line, label in named:
            self._apply(line, label)

    def attach(self, picture: int, image: str) -> bool:
        """Once a picture's checksum is known. Returns whether that may have given it an answer."""
        if picture in (copies := self._pictures.get(image, ())):
            return False
        self._pictures[image] = (*copies, picture)
        if image in self._history:
            self._show(image)
        return image in self._history

    def unattached(self) -> set[str]:
        """The images with an answer that no picture is known to hold."""
        return {
            image for image, history in self._history.items() if history
        } - self._pictures.keys()

    def _label(self, image: str) -> int:
        return history[-1][0] if (history := self._history.get(image)) else UNANSWERED

    def record(self, entries: Iterable[tuple[Answer, int]], classes: list[str]) -> None:
        """Each entry with its class's number, from which its label is filled in."""
        last = {line.image: (line, label) for line, label in entries}
        self._write(
            [entry for image, entry in last.items() if entry[1] != self._label(image)], classes
        )

    def take_back(self, labels: Mapping[str, int], classes: list[str]) -> None:
        """Each image's last answer, if it is that label. The one before is written again."""
        entries = []
        for image, label in labels.items():
            if self._label(image) == label:
                entries.append((Answer(image, None, withdrawn=True), CANNOT_TELL))
                entries += [(line, earlier) for earlier, _, line in self._history[image][-2:-1]]
        self._write(entries, classes)
