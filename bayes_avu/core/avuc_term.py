"""The AvUC loss over the course of training: warm-up, a learned threshold, and β's ramp."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self, get_args

import torch
from torch import Tensor

from bayes_avu._support.ranks import sum_across_ranks
from bayes_avu.core.avuc import BatchScores, avuc_from_scores
from bayes_avu.core.checks import check_choice
from bayes_avu.core.choices import DEFAULT_WARMUP_PASSES, Variant

MIN_DEFAULT_WARMUP_STEPS = 50
# About the last 20 batches: the model improves quickly, so older ones describe another model.
_MEMORY = 0.95


@dataclass
class TermState:
    """Everything that changes during training, as plain numbers."""

    threshold: float | None
    steps: int = 0
    active_steps: int = 0
    passes: float = 0.0
    # Decayed sums: accurate and inaccurate uncertainty, then accurate and inaccurate counts.
    moments: list[float] = field(default_factory=lambda: [0.0] * 4)

    def as_tensor(self) -> Tensor:
        """`[8]`, with −1 for a threshold that is yet to be learned."""
        threshold = -1 if self.threshold is None else self.threshold
        numbers = [threshold, self.steps, self.active_steps, self.passes, *self.moments]
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")

    @classmethod
    def from_tensor(cls, state: Tensor) -> Self:
        threshold, steps, active_steps, passes, *moments = state.tolist()
        learned = None if threshold < 0 else threshold
        return cls(learned, int(steps), int(active_steps), passes, moments)


class AvUCTerm:
    """β × AvUC for one training run. `AvUCElbo` documents the arguments."""

    def __init__(
        self,
        beta: float,
        threshold: float | None,
        variant: Variant,
        warmup_steps: int | None = None,
        ramp_steps: int = 0,
        refit_steps: int = 0,
    ) -> None:
        check_choice("variant", variant, get_args(Variant))
        numbers = {
            "beta": beta,
            "threshold": threshold,
            "warmup_steps": warmup_steps,
            "ramp_steps": ramp_steps,
            "refit_steps": refit_steps,
        }
        for name, number in numbers.items():
            if number is not None and not 0 <= number < math.inf:
                raise ValueError(f"{name} must be finite and at least 0; got {number}")
        self.beta, self.variant = beta, variant
        self.warmup_steps, self.ramp_steps, self.refit_steps = warmup_steps, ramp_steps, refit_steps
        self.state = TermState(None if threshold is None else float(threshold))

    @property
    def weight(self) -> float:
        """β for the coming step."""
        return self.beta * min(1.0, (self.state.active_steps + 1) / (self.ramp_steps + 1))

    def loss(self, scores: BatchScores, across_ranks: bool) -> Tensor:
        """The unweighted loss, or 0 during the warm-up."""
        if not self._is_active():
            return scores.uncertainty.new_zeros(())
        return avuc_from_scores(scores, self.state.threshold, self.variant, across_ranks)

    def advance(self, scores: BatchScores, data_share: float) -> None:
        """Count a step over this rank's `data_share` of the data, and learn the threshold."""
        state, active = self.state, self._is_active()
        state.steps += 1
        if active:
            state.active_steps += 1
            if state.active_steps > self.refit_steps:
                return
        self._remember(scores, data_share)
        right_sum, wrong_sum, right_count, wrong_count = state.moments
        due = active or (state.threshold is None and self._is_warm())
        if due and right_count and wrong_count:
            state.threshold = (right_sum / right_count + wrong_sum / wrong_count) / 2

    def _remember(self, scores: BatchScores, data_share: float) -> None:
        outcomes = torch.stack([scores.accurate, scores.inaccurate])
        moments = torch.cat([(outcomes * scores.uncertainty.detach()).sum(-1), outcomes.sum(-1)])
        local = torch.cat([moments, moments.new_tensor([data_share])])
        *joined, joined_share = sum_across_ranks(local).tolist()
        self.state.passes += joined_share
        self.state.moments = [
            _MEMORY * old + new for old, new in zip(self.state.moments, joined, strict=True)
        ]

    def _is_active(self) -> bool:
        return self.state.threshold is not None and self.state.steps >= (self.warmup_steps or 0)

    def _is_warm(self) -> bool:
        if self.warmup_steps is not None:
            return self.state.steps >= self.warmup_steps
        return (
            self.state.steps >= MIN_DEFAULT_WARMUP_STEPS
            and self.state.passes >= DEFAULT_WARMUP_PASSES - 1e-6
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = TermState(**state)
