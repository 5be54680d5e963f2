"""The accuracy-versus-uncertainty calibration (AvUC) loss, and its course over a training run."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self, get_args

import torch
from torch import Tensor

from bayes_avu._support.runtime import max_across_ranks, sum_across_ranks
from bayes_avu.core import checks
from bayes_avu.core.checks import as_labels
from bayes_avu.core.choices import DEFAULT_WARMUP_PASSES, Uncertainty, Variant, check_choice
from bayes_avu.core.uncertainty import log_mean_probabilities, log_probabilities, uncertainty_of

TINY_SUM = 1e-10
AREA_THRESHOLDS = 21
GATE_SOFTNESS = 0.5
_GATE_MARGIN = 1e-6
_SOFT_VARIANTS = ("soft", "balanced", "errors")


class BatchScores(NamedTuple):
    """What the loss needs of each example, as `[example]` tensors.

    `accurate` and `inaccurate` are 0/1 weights. Both are 0 where the label is ignored.
    """

    confidence: Tensor
    uncertainty: Tensor
    accurate: Tensor
    inaccurate: Tensor
    num_classes: int


def score_batch(
    logits: Tensor, labels: Tensor, uncertainty: str, ignore_index: int = -100
) -> BatchScores:
    """Check and reduce `[draw?, *example, class]` logits against `[*example]` labels."""
    if labels.ndim == 0 or labels.shape not in (logits.shape[:-1], logits.shape[1:-1]):
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} do not fit labels of shape "
            f"{tuple(labels.shape)}: logits need the labels' axes, then a class axis, and may "
            "start with a draw axis"
        )
    checks.check_logit_shape(logits)
    labels = labels.flatten().long()
    counted = labels != ignore_index
    if checks.can_read_freely(logits):
        checks.check_logit_values(logits)
        checks.check_label_range(labels * counted, logits.shape[-1])
    log_probs = log_probabilities(logits.reshape(-1, len(labels), logits.shape[-1]))
    log_mean = log_mean_probabilities(log_probs)
    log_confidence, predicted = log_mean.max(-1)
    accurate = ((predicted == labels) & counted).to(log_mean.dtype)
    return BatchScores(
        confidence=log_confidence.exp(),
        uncertainty=uncertainty_of(log_probs, log_mean, uncertainty),
        accurate=accurate,
        inaccurate=counted.to(log_mean.dtype) - accurate,
        num_classes=logits.shape[-1],
    )


def chance_beyond(tolerance: float, deviation: Tensor) -> Tensor:
    """The chance that a Normal error with this standard deviation exceeds the tolerance."""
    return torch.special.erfc(tolerance / (math.sqrt(2) * deviation))


def score_errors(errors: Tensor, deviation: Tensor, tolerance: float) -> BatchScores:
    """A regression's `[example]` answers, as two classes: within the tolerance, or beyond it.

    The uncertainty is ln 2 times the chance of being beyond. An error of NaN counts for nothing.
    """
    doubt = chance_beyond(tolerance, deviation)
    accurate = (errors.abs() <= tolerance).to(doubt)
    inaccurate = (errors.abs() > tolerance).to(doubt)
    return BatchScores(1 - doubt, math.log(2) * doubt, accurate, inaccurate, num_classes=2)


def _soft_gate(scores: BatchScores, threshold: float | Tensor) -> Tensor:
    """How far each example counts as uncertain, in (0, 1)."""
    uncertainty = scores.uncertainty
    most = math.log(scores.num_classes)
    share = torch.logit(uncertainty / most, _GATE_MARGIN)
    cut = torch.logit(uncertainty.new_ones(()) * (threshold / most), _GATE_MARGIN)
    return torch.sigmoid((share - cut) / GATE_SOFTNESS)


def _area_thresholds(scores: BatchScores, across_ranks: bool) -> Tensor:
    """`[threshold, 1]`: even steps from the least to the greatest counted uncertainty."""
    uncertainty = scores.uncertainty.detach()
    ignored = (scores.accurate + scores.inaccurate) == 0
    ends = torch.stack([-uncertainty, uncertainty]).masked_fill(ignored, -1e30).amax(-1)
    if across_ranks:
        ends = max_across_ranks(ends)
    steps = torch.linspace(0, 1, AREA_THRESHOLDS, dtype=ends.dtype, device=ends.device)
    return torch.lerp(-ends[0], ends[1], steps)[:, None]


def _four_sums(scores: BatchScores, variant: str, uncertain: Tensor) -> Tensor:
    """`[..., 2, 2]`: [[n_AC, n_AU], [n_IC, n_IU]] from `[..., example]` gates."""
    by_outcome = torch.stack([scores.accurate, scores.inaccurate])
    if variant not in _SOFT_VARIANTS:
        confidence = scores.confidence.detach() if variant == "stop_gradient" else scores.confidence
        by_outcome = by_outcome * torch.stack([confidence, 1 - confidence])
    squashed = scores.uncertainty.tanh()
    by_certainty = torch.stack([(1 - uncertain) * (1 - squashed), uncertain * squashed], -2)
    # Not a matrix product, which autocast would run in half precision.
    return (by_outcome[:, None] * by_certainty[..., None, :, :]).sum(-1)


def avuc_from_scores(
    scores: BatchScores, threshold: float | Tensor | None, variant: str, across_ranks: bool = False
) -> Tensor:
    """The scalar loss. With `across_ranks`, that of all ranks' batches joined."""
    check_choice("variant", variant, get_args(Variant))
    if variant == "errors":
        # The likelihood already makes right answers sure, and more of that is overconfidence.
        uncertainty = scores.uncertainty
        scores = scores._replace(
            uncertainty=uncertainty.lerp(uncertainty.detach(), scores.accurate)
        )
    if variant == "area":
        uncertain = scores.uncertainty > _area_thresholds(scores, across_ranks)
    elif threshold is None or not (isinstance(threshold, Tensor) or threshold >= 0):
        raise ValueError(f"variant {variant!r} needs a threshold ≥ 0 in nats; got {threshold}")
    elif variant in _SOFT_VARIANTS:
        uncertain = _soft_gate(scores, threshold)
    else:
        uncertain = scores.uncertainty > threshold

    sums = _four_sums(scores, variant, uncertain.to(scores.uncertainty.dtype))
    if across_ranks:
        sums = sum_across_ranks(sums)
    if variant in ("balanced", "errors"):
        counts = torch.stack([scores.accurate.sum(), scores.inaccurate.sum()])
        counts = sum_across_ranks(counts) if across_ranks else counts
        sums = sums / counts.clamp_min(1)[:, None]
    n_ac, n_au, n_ic, n_iu = sums.flatten(-2).unbind(-1)
    good = n_ac + n_iu + TINY_SUM
    bad = n_au + n_ic
    if variant == "area":
        return -torch.trapezoid(good / (good + bad), dx=1 / (AREA_THRESHOLDS - 1)).log()
    loss = torch.log1p(bad / good)
    # Times the error rate, a rare error pulls no harder than it does in the likelihood.
    return loss * counts[1] / counts.sum().clamp_min(1) if variant == "errors" else loss


def avuc_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    threshold: float | Tensor | None,
    variant: Variant = "paper",
    uncertainty: Uncertainty = "entropy",
    ignore_index: int = -100,
    across_ranks: bool = False,
) -> Tensor:
    """ln(1 + (n_AU + n_IC) / (n_AC + n_IU)), to add to a mean cross-entropy.

    Values (NaN, label range) are checked on the CPU only, so an accelerator never waits.

    Args:
        logits: `[*example, class]` or `[draw, *example, class]`. The class axis is last.
        labels: `[*example]` class indices, with one or more example axes.
        threshold: Uncertainty, in nats, up to which an example is certain. `area` ignores it.
        variant: `paper`, `stop_gradient`, `soft`, `area`, `balanced` or `errors`.
        uncertainty: `entropy`, or `mutual_information` with at least two draws.
        ignore_index: Examples with this label count for nothing.
        across_ranks: Under `DistributedDataParallel`, use all ranks' batches joined.

    Returns:
        A scalar in at least float32.
    """
    scores = score_batch(logits, as_labels(labels).to(logits.device), uncertainty, ignore_index)
    return avuc_from_scores(scores, threshold, variant, across_ranks)


MIN_DEFAULT_WARMUP_STEPS = 50
# About the last 20 batches: the model improves quickly, so older ones describe another model.
_MEMORY = 0.95
# About 20 passes. A network that has seen its data less often is seldom overconfident.
_RAMP_PER_WARMUP = 10


@dataclass
class TermState:
    """Everything that changes during training, as plain numbers."""

    threshold: float | None
    steps: int = 0
    active_steps: int = 0
    passes: float = 0.0
    # Decayed sums: accurate and inaccurate uncertainty, then accurate and inaccurate counts.
    moments: list[float] = field(default_factory=lambda: [0.0] * 4)
    tolerance: float | None = None

    def as_tensor(self) -> Tensor:
        """With −1 for a threshold that is yet to be learned, and any tolerance last."""
        threshold = -1 if self.threshold is None else self.threshold
        numbers = [threshold, self.steps, self.active_steps, self.passes, *self.moments]
        numbers += [self.tolerance] if self.tolerance else []
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")

    @classmethod
    def from_tensor(cls, state: Tensor) -> Self:
        threshold, steps, active_steps, passes, *rest = state.tolist()
        learned = None if threshold < 0 else threshold
        return cls(learned, int(steps), int(active_steps), passes, rest[:4], *rest[4:])


@dataclass
class AvUCTerm:
    """β × AvUC for one training run. `AvUCElbo` documents the arguments."""

    beta: float
    threshold: float | None
    variant: Variant
    warmup_steps: int | None = None
    ramp_steps: int | None = None
    refit_steps: int = 0
    tolerance: float | None = None

    def __post_init__(self) -> None:
        check_choice("variant", self.variant, get_args(Variant))
        for name, number in vars(self).items():
            if name != "variant" and number is not None and not 0 <= number < math.inf:
                raise ValueError(f"{name} must be finite and at least 0; got {number}")
        threshold = None if self.threshold is None else float(self.threshold)
        self.state = TermState(threshold, tolerance=self.tolerance)

    @property
    def weight(self) -> float:
        """β for the coming step."""
        state = self.state
        ramp = self.ramp_steps
        if ramp is None:
            warmup = state.steps - state.active_steps
            ramp = _RAMP_PER_WARMUP * warmup if self.variant == "errors" else 0
        return self.beta * min(1.0, (state.active_steps + 1) / (ramp + 1))

    def tolerance_for(self, errors: Tensor, training: bool) -> float:
        """For a regression. Until the term applies, it follows the batches' root mean square."""
        state = self.state
        if state.tolerance and (self.tolerance or not training or self._is_active()):
            return state.tolerance
        moments = torch.stack([errors.square().nansum(), errors.isfinite().sum()])
        squares, count = (sum_across_ranks(moments) if training else moments).tolist()
        latest = math.sqrt(squares / max(count, 1))
        tolerance = _MEMORY * (state.tolerance or latest) + (1 - _MEMORY) * latest
        if training:
            state.tolerance = tolerance
        return tolerance

    def loss(self, scores: BatchScores, across_ranks: bool) -> Tensor:
        """The unweighted loss, or 0 during the warm-up."""
        if not self._is_active():
            return scores.uncertainty.new_zeros(())
        return avuc_from_scores(scores, self.state.threshold, self.variant, across_ranks)

    def advance(self, scores: BatchScores, data_share: float) -> None:
        """Count a step over this rank's `data_share` of the data, and learn the threshold."""
        state = self.state
        active = self._is_active()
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
