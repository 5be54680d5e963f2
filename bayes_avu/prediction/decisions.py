"""The answers for some images: the rows and columns of `bayes-avu predict`'s CSV."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, overload

import numpy as np
import torch

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.posthoc.policy import Verdict

COLUMNS = ("path", "label", "confidence", "entropy", "mutual_information", "decision")
LATER_COLUMNS = ("novelty", "reason", "candidates")
CANDIDATE_SEPARATOR = "|"
_SHOWN_ROWS = 20


def cell_text(value: Any, digits: int = 6) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.{digits}f}"
    return str(value)


@dataclass(frozen=True, eq=False, repr=False)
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
        reason: Why it is deferred: `unfamiliar`, `unsure`, or `drifted` if only the cautious
            threshold defers it. Empty if it is accepted.
        candidates: The classes to consider, most probable first, joined by `|`. Empty for a model
            without candidate sets.
        probs: `[image, class]`.
        draws: How many draws each image took, with `sequential=True`.
        drifted: True where its batch has drifted, or the caller said so. It is no column.
    """

    path: np.ndarray
    label: np.ndarray
    confidence: np.ndarray
    entropy: np.ndarray
    mutual_information: np.ndarray
    accept: np.ndarray
    novelty: np.ndarray
    reason: np.ndarray
    candidates: np.ndarray
    probs: np.ndarray
    draws: np.ndarray | None = None
    drifted: np.ndarray | None = None

    @classmethod
    def from_verdict(
        cls, verdict: Verdict, paths: Sequence[str], class_names: list[str] | None, num_draws: int
    ) -> "Decisions":
        """A policy's tensors, with the classes named."""
        names = np.array(class_names or list(map(str, range(verdict.probs.shape[1]))), object)
        accept, unknown = verdict.accept.numpy(), np.full(len(paths), np.nan)
        reason = np.where(accept, "", "unsure").astype(object)
        causes = {"unfamiliar": verdict.unfamiliar, "drifted": verdict.deferred_for_drift}
        for cause, cases in causes.items():
            if cases is not None:
                reason[cases.numpy()] = cause
        candidates = [""] * len(paths)
        if verdict.candidates is not None:
            ranked = names[verdict.probs.argsort(1, True).numpy()]
            counts = verdict.candidates.sum(1).tolist()
            candidates = [
                CANDIDATE_SEPARATOR.join(r[:n]) for r, n in zip(ranked, counts, strict=True)
            ]
        information = verdict.mutual_information.double().numpy()
        return cls(
            path=np.array(paths, object),
            label=names[verdict.label.numpy()],
            confidence=verdict.confidence.double().numpy(),
            entropy=verdict.entropy.double().numpy(),
            mutual_information=information if num_draws > 1 else unknown,
            accept=accept,
            novelty=unknown if verdict.novelty is None else verdict.novelty.double().numpy(),
            reason=reason,
            candidates=np.array(candidates, object),
            probs=verdict.probs.numpy(),
            drifted=np.zeros_like(accept),
        )

    @property
    def decision(self) -> np.ndarray:
        return np.where(self.accept, "accept", "defer").astype(object)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*COLUMNS, *(() if self.draws is None else ("draws",)), *LATER_COLUMNS)

    @property
    def outcomes(self) -> Outcomes:
        """As tensors, which is how a `DriftMonitor` reads them."""
        figures = (self.confidence, self.entropy, np.nan_to_num(self.mutual_information))
        confidence, entropy, information = (torch.tensor(v, device="cpu") for v in figures)
        unknown = np.isnan(self.novelty).any()
        return Outcomes(
            num_draws=1 if np.isnan(self.mutual_information).any() else 2,
            num_classes=self.probs.shape[1],
            predicted=torch.tensor(self.probs.argmax(1), device="cpu"),
            confidence=confidence,
            entropy=entropy,
            mutual_information=information,
            novelty=None if unknown else torch.tensor(self.novelty, device="cpu"),
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def concatenate(cls, parts: Sequence["Decisions"]) -> "Decisions":
        each = [part._arrays() for part in parts]
        return cls(**{name: np.concatenate([arrays[name] for arrays in each]) for name in each[0]})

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
            return {name: cells[0] for name, cells in self[np.array([index])].to_dict().items()}
        return replace(self, **{name: cells[index] for name, cells in self._arrays().items()})

    def __repr__(self) -> str:
        return f"Decisions({len(self):,} images, {int(self.accept.sum()):,} accepted)"

    def _repr_html_(self) -> str:
        rows = [self.columns, *(row.values() for row in self[:_SHOWN_ROWS])]
        cells = ("".join(f"<td>{html.escape(cell_text(c, 3))}</td>" for c in row) for row in rows)
        return f"<p>{self!r}</p><table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
