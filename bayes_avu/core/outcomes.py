"""What is left of a prediction once its draw and class axes are reduced away."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor

from bayes_avu.core.choices import DeferralScore, check_choice
from bayes_avu.core.uncertainty import check_uncertainty, entropy_of, pool_views


def check_score(name: str, num_draws: int) -> None:
    check_choice("uncertainty", name, get_args(DeferralScore))
    if name != "min_entropy":
        check_uncertainty(name, num_draws)


@dataclass(frozen=True, eq=False)
class Outcomes:
    """`[example]` tensors from which every metric follows, small enough to keep for any test set.

    `labels`, `log_likelihood` and `squared_error` are `None` for unlabelled data, and `novelty`
    is `None` if it was not measured. `num_draws` counts the draws that saw each view.
    `drifted`, where it is set, marks the cases to which a rule applies its cautious thresholds.
    `groups` is as in `Prediction`.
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
    novelty: Tensor | None = None
    drifted: Tensor | None = None
    groups: Tensor | None = None

    def __len__(self) -> int:
        return len(self.predicted)

    def __getitem__(self, examples: slice | Tensor | list[int]) -> Self:
        chosen: dict = {name: column[examples] for name, column in self.tensors().items()}
        return replace(self, **chosen)

    @property
    def outcomes(self) -> Self:
        """Itself, so that metrics treat it and a `Prediction` alike."""
        return self

    @classmethod
    def of_answers(cls, confidence: Tensor, uncertainty: Tensor, right: Tensor | None) -> Self:
        """For `[example]` answers that are simply right or wrong, as class 1 and class 0."""
        predicted = torch.ones_like(confidence, dtype=torch.long)
        labels = None if right is None else right.long()
        return cls(1, 2, predicted, confidence, uncertainty, 0 * uncertainty, labels)

    @property
    def correct(self) -> Tensor:
        return self.predicted == require_labels(self.labels)

    def uncertainty(self, name: str) -> Tensor:
        """In nats. `min_entropy` is −ln of the predicted class's probability."""
        check_score(name, self.num_draws)
        return self.confidence.log().abs() if name == "min_entropy" else getattr(self, name)

    def one_of_each_group(self) -> Self:
        """One example of each group, picked at random with a fixed seed, in their present order.

        If the groups are independent then so are these, however alike a group's examples are.
        """
        if self.groups is None:
            return self
        shuffled = np.random.default_rng(0).permutation(len(self))
        _, first = np.unique(self.groups.numpy()[shuffled], return_index=True)
        return self[sorted(shuffled[first].tolist())]

    def group_sizes(self) -> Tensor:
        """`[example]` floats: the number of examples in each one's group."""
        if self.groups is None:
            return torch.ones_like(self.confidence, dtype=torch.float64)
        _, group, sizes = self.groups.unique(return_inverse=True, return_counts=True)
        return sizes[group].double()

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return replace(parts[0], **join_columns([part.tensors() for part in parts]))


def reduce_draws(
    log_probs: Tensor, views: int, labels: Tensor | None = None
) -> tuple[Tensor, Outcomes]:
    """From `[draw, example, class]` to the `[example, class]` probabilities and their outcomes.

    Every metric, rule and decision reads these figures, the ONNX graph's too, so it is traceable.
    """
    log_mean, by_view = pool_views(log_probs, views)
    probs = log_mean.exp()
    log_likelihood = squared_error = None
    if labels is not None:
        log_likelihood = log_mean.gather(-1, labels.clamp_min(0)[:, None])[:, 0]
        squared_error = probs.square().sum(-1) - 2 * log_likelihood.exp() + 1
    information = entropy_of(by_view).mean(0) - entropy_of(log_probs).mean(0)
    return probs, Outcomes(
        num_draws=len(log_probs) // views,
        num_classes=probs.shape[-1],
        predicted=log_mean.argmax(-1),
        confidence=probs.amax(-1).clamp_max(1),
        entropy=entropy_of(log_mean),
        mutual_information=information.clamp_min(0),
        labels=labels,
        log_likelihood=log_likelihood,
        squared_error=squared_error,
    )


def join_columns(parts: list[dict[str, Tensor]]) -> dict[str, Any]:
    """Concatenate each named `[example, ...]` tensor, which every part must have."""
    for name in sorted(set().union(*parts)):
        if len({part[name].shape[1:] if name in part else None for part in parts}) > 1:
            raise ValueError(f"cannot join the parts: some lack {name}, or have another shape")
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def require_labels(derived_from_labels: Tensor | None) -> Tensor:
    if derived_from_labels is None:
        raise ValueError(
            "this needs labels: give predict() batches of (x, y), or use Prediction(logits, labels)"
        )
    return derived_from_labels
