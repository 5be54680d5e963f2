"""The answers for some images: the rows and columns of `bayes-avu predict`'s CSV."""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from bayes_avu.posthoc.policy import Verdict

COLUMNS = (
    "path",
    "label",
    "confidence",
    "entropy",
    "mutual_information",
    "decision",
    "draws",
    "novelty",
    "reason",
    "candidates",
)
_SHOWN_ROWS = 20


def cell_text(value: Any, digits: int = 6) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.{digits}f}"
    return str(value)


@dataclass(init=False, eq=False, repr=False)
class Decisions(Sequence):
    """A sequence with one dict for each image, so `pandas.DataFrame(answers)` works.

    Each column is also an attribute: an `[image]` NumPy array.

    Attributes:
        path: As it was given, or from the folder that was given. Empty for an image in memory.
        label: The most probable class's name.
        confidence: Its calibrated probability.
        entropy: In nats.
        mutual_information: In nats. NaN for a model that makes one draw.
        accept: True where the machine may decide. `decision` says the same in words.
        novelty: How unlike the training images it is. NaN for a model without novelty.
        reason: Why it is deferred: `unfamiliar`; `uncertified` if no threshold could be certified
            for its class; `unsure`; or `drifted` if only the cautious threshold defers it. Empty if
            it is accepted.
        candidates: The classes to consider, most probable first, joined by `|`. Empty for a model
            without candidate sets.
        probs: `[image, class]`.
        draws: How many draws each image took, with `sequential=True`.
        drifted: True where it has drifted, or the caller said so. It is no column.
        outcomes: The same answers as tensors, which is how a `DriftMonitor` reads them.
    """

    verdict: Any
    paths: Any
    class_names: Any
    draws: Any
    drifted: Any

    @classmethod
    def from_verdict(cls, verdict: Verdict, paths: Any, class_names: Any, _: int) -> "Decisions":
        return cls(verdict, paths, class_names)

    def __init__(
        self, verdict: Verdict, paths: Iterable[str], class_names: Sequence[str] | None, **_: Any
    ) -> None:
        self.verdict, self.paths = verdict, paths
        self.outcomes = verdict
        self.class_names = class_names or [str(label) for label in range(verdict.num_classes)]
        names = np.array(self.class_names, object)
        unknown = np.full(len(verdict), np.nan)
        self.path = np.fromiter(paths, object)
        self.label = names[verdict.predicted.numpy()]
        self.probs = verdict.probs.numpy()
        self.confidence = verdict.confidence.double().numpy()
        self.entropy = verdict.entropy.double().numpy()
        information = verdict.mutual_information.double().numpy()
        self.mutual_information = information if verdict.num_draws > 1 else unknown
        self.novelty = unknown if verdict.novelty is None else verdict.novelty.double().numpy()
        self.draws = None if verdict.draws_used is None else verdict.draws_used.numpy()
        self.accept = verdict.accept.numpy()
        self.decision = np.where(self.accept, "accept", "defer").astype(object)
        self.drifted = (
            np.zeros_like(self.accept) if verdict.drifted is None else verdict.drifted.numpy()
        )

        self.reason = np.where(self.accept, "", "unsure").astype(object)
        causes = {
            "uncertified": verdict.uncertified,
            "unfamiliar": verdict.unfamiliar,
            "drifted": verdict.deferred_for_drift,
        }
        for cause, cases in causes.items():
            if cases is not None:
                self.reason[cases.numpy()] = cause

        self.candidates = np.full(len(verdict), "", object)
        if verdict.candidates is not None:
            ranked = names[verdict.probs.argsort(1, descending=True).numpy()]
            for row, count in enumerate(verdict.candidates.sum(1)):
                self.candidates[row] = "|".join(ranked[row, :count])

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in COLUMNS if getattr(self, name) is not None)

    @classmethod
    def concatenate(cls, parts: Sequence["Decisions"]) -> "Decisions":
        verdict = Verdict.concatenate([part.outcomes for part in parts])
        return cls(verdict, np.concatenate([part.path for part in parts]), parts[0].class_names)

    def to_dict(self) -> dict[str, list]:
        """The columns as plain lists."""
        return {name: getattr(self, name).tolist() for name in self.columns}

    def __len__(self) -> int:
        return len(self.label)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray) -> "Decisions": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return {name: getattr(self, name).item(index) for name in self.columns}
        rows = np.arange(len(self))[index].tolist()
        return Decisions(self.outcomes[rows], self.path[rows], self.class_names)

    def __repr__(self) -> str:
        return f"Decisions({len(self):,} images, {int(self.accept.sum()):,} accepted)"

    def _repr_html_(self) -> str:
        rows = [self.columns, *(row.values() for row in self[:_SHOWN_ROWS])]
        cells = ("".join(f"<td>{html.escape(cell_text(c, 3))}</td>" for c in row) for row in rows)
        return f"<p>{self!r}</p><table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
