"""Prediction that stops drawing for an input once its accept-or-defer decision is settled."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from bayes_avu.core.checks import check_logit_values
from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.uncertainty import (
    check_uncertainty,
    entropy_of,
    log_mean_probabilities,
    log_probabilities,
)
from bayes_avu.posthoc.calibrator import Calibrator
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.prediction.inputs import Data, batches
from bayes_avu.prediction.samplers import Model, Sampler, make_sampler

DEFAULT_MOST_DRAWS = 128
DEFAULT_STANDARD_ERRORS = 3.0
_FIRST_CHECK = 4


@dataclass(frozen=True, eq=False)
class SequentialPrediction:
    """Calibrated answers, each from as many draws as it needed.

    Attributes:
        probs: `[example, class]`.
        entropy: `[example]`, in nats.
        mutual_information: `[example]`, in nats.
        accept: `[example]` booleans: whether the machine may decide.
        draws_used: `[example]`.
    """

    probs: Tensor
    entropy: Tensor
    mutual_information: Tensor
    accept: Tensor
    draws_used: Tensor

    def __len__(self) -> int:
        return len(self.probs)

    @property
    def predicted(self) -> Tensor:
        """`[example]`: the most probable class."""
        return self.probs.argmax(-1)

    @property
    def confidence(self) -> Tensor:
        """`[example]`: its probability."""
        return self.probs.amax(-1)


def _checkpoints(most: int) -> list[int]:
    """4, 8, 12, 16, 24, 32, 48, …, most."""
    counts = [_FIRST_CHECK]
    while counts[-1] < most:
        counts.append(counts[-1] + max(_FIRST_CHECK, 2 ** (counts[-1].bit_length() - 2)))
    return [*counts[:-1], most]


def _assess(
    log_probs: Tensor, threshold: float, uncertainty: str, most: int, standard_errors: float
) -> tuple[SequentialPrediction, Tensor]:
    """The answers from `[draw, example, class]`, and which of them more draws would not change."""
    count, probs = len(log_probs), log_probs.exp()
    log_mean = log_mean_probabilities(log_probs)
    entropy, own_entropies = entropy_of(log_mean), entropy_of(log_probs)
    information = (entropy - own_entropies.mean(0)).clamp_min(0)
    value = entropy if uncertainty == "entropy" else information
    accept = value.double() <= threshold
    used = torch.full(accept.shape, count)
    answers = SequentialPrediction(log_mean.exp(), entropy, information, accept, used)
    if count == most:
        return answers, torch.ones_like(accept)

    # The delta method: to first order, the uncertainty is a mean of these terms over draws.
    terms = -(probs * log_mean).sum(-1)
    spread = terms.std(0)
    if uncertainty == "mutual_information":
        # It behaves like a variance, whose error few draws understate: allow for a chi-square's.
        spread = (terms - own_entropies).std(0).clamp_min(math.sqrt(2) * threshold)
    # Student's t, since the spread of a few draws is itself a rough estimate.
    margin = stats.t.isf(stats.norm.sf(standard_errors), count - 1)
    # The goal is the decision after `most` draws, which includes the draws already made.
    reach = margin * math.sqrt((1 - count / most) / count)
    side_settled = (value - threshold).abs() > reach * spread
    top_two = probs.gather(-1, log_mean.topk(2).indices.expand(count, -1, -1))
    margins = top_two[..., 0] - top_two[..., 1]
    class_settled = margins.mean(0) > reach * margins.std(0)
    return answers, side_settled & (class_settled | ~accept)


def _settle(
    sampler: Sampler,
    x: Tensor,
    calibration: Calibrator | None,
    threshold: float,
    uncertainty: str,
    standard_errors: float,
) -> dict[str, Tensor]:
    unsettled, log_probs = torch.arange(len(x)), torch.empty(0)
    results: dict[str, Tensor] = {}
    for count in _checkpoints(sampler.num_draws):
        logits = sampler.logits(x[unsettled], range(len(log_probs), count))
        if logits.ndim != 3:
            raise ValueError(f"sequential stopping needs one answer an input; got {logits.shape}")
        check_logit_values(logits)
        if calibration is not None:
            logits = calibration.apply(Prediction(logits)).logits
        log_probs = torch.cat([log_probs, log_probabilities(logits)])
        answers, settled = _assess(
            log_probs, threshold, uncertainty, sampler.num_draws, standard_errors
        )
        for name, values in vars(answers).items():
            results.setdefault(name, values)[unsettled] = values.clone()
        unsettled, log_probs = unsettled[~settled], log_probs[:, ~settled]
        if not len(unsettled):
            break
    return results


@torch.no_grad()
def predict_sequential(
    model: Model,
    data: Data,
    *,
    threshold: float | DeferralRule,
    calibration: Calibrator | None = None,
    uncertainty: Uncertainty = "entropy",
    max_samples: int = DEFAULT_MOST_DRAWS,
    standard_errors: float = DEFAULT_STANDARD_ERRORS,
    seed: int | None = None,
    **options: Any,
) -> SequentialPrediction:
    """Decide each input from as few draws as settle it.

    An input stops once its uncertainty is clearly on one side of the threshold and, if it is
    accepted, its top class is clearly ahead. Its draws are the first of `predict`'s.

    Args:
        model: As in `predict`.
        data: As in `predict`. Labels are ignored.
        threshold: Accept up to this uncertainty, in nats; or a rule, with its own uncertainty.
        calibration: Applied to each draw, as it was when the threshold was fitted.
        uncertainty: `entropy` or `mutual_information`.
        max_samples: The most draws for one input. Decisions aim to match those at this number.
        standard_errors: How clear is clear. More gives closer agreement, from more draws.
        seed: As in `predict`.
        **options: `guide`, `batchnorm`, `max_memory_mb` and the other options of `predict`.
    """
    if isinstance(threshold, DeferralRule):
        uncertainty, threshold = threshold.uncertainty, threshold.threshold
    if math.isnan(threshold) or not standard_errors > 0:
        raise ValueError("threshold must be a number, and standard_errors must be positive")
    sampler = make_sampler(model, num_samples=max_samples, seed=seed, **options)
    check_uncertainty(uncertainty, sampler.num_draws)
    with torch.random.fork_rng([]):
        parts = [
            _settle(sampler, x, calibration, threshold, uncertainty, standard_errors)
            for x, _ in batches(data)
        ]
    return SequentialPrediction(**{n: torch.cat([part[n] for part in parts]) for n in parts[0]})
