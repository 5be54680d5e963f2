"""What is left of a prediction once its draw and class axes are reduced away."""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from bayes_avu.core.uncertainty import check_uncertainty


@dataclass(frozen=True, eq=False)
class Outcomes:
    """`[example]` tensors from which every metric follows, small enough to keep for any test set.

    `labels`, `log_likelihood` and `squared_error` are `None` for unlabelled data.
    """

    num_draws: int
    num_classes: int
    predicted: Tensor
    confidence: Tensor
    entropy: Tensor
    mutual_information: Tensor
    labels: Tensor | None = None
    log_likelihood: Tensor | None = None
    squared_error: Tensor | None = None

    def __len__(self) -> int:
        return len(self.predicted)

    @property
    def outcomes(self) -> Self:
        """Itself, so that metrics treat it and a `Prediction` alike."""
        return self

    @property
    def correct(self) -> Tensor:
        return self.predicted == require_labels(self.labels)

    def uncertainty(self, name: str) -> Tensor:
        check_uncertainty(name, self.num_draws)
        return self.entropy if name == "entropy" else self.mutual_information

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        columns = [part.tensors() for part in parts]
        joined: dict = {name: torch.cat([part[name] for part in columns]) for name in columns[0]}
        return replace(parts[0], **joined)


def require_labels(derived_from_labels: Tensor | None) -> Tensor:
    if derived_from_labels is None:
        raise ValueError(
            "this needs labels: give predict() batches of (x, y), or use Prediction(logits, labels)"
        )
    return derived_from_labels
