"""Prediction that stops drawing for an input once its accept-or-defer decision is settled."""

import math
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from scipy.special import ndtr, stdtrit
from torch import Tensor

from bayes_avu.core.checks import check_logit_values
from bayes_avu.core.choices import DeferralScore, check_choice
from bayes_avu.core.outcomes import check_score
from bayes_avu.core.uncertainty import pool_views
from bayes_avu.networks.functional import Inputs
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.posthoc.policy import Policy, Verdict
from bayes_avu.posthoc.temperature import Calibration
from bayes_avu.prediction.draws import Draws, Model, draws_of, novelty_of
from bayes_avu.prediction.predictive import Data, batches, logits_and_novelty

DEFAULT_MOST_DRAWS = 128
# Entropy's figures here were chosen on CIFAR-10 validation images, for 99% of the same decisions.
DEFAULT_STANDARD_ERRORS = {"entropy": 2.25, "min_entropy": 2.25, "mutual_information": 3.0}
_PRIOR_DRAWS = 4
_PRIOR_FACTOR = 3.0
_BIAS = 0.2
# An antithetic pair cancels what is linear in the weights. This share of the variance stays.
_LEFT_BY_PAIRING = 0.35

SequentialPrediction = Verdict
"""What `predict_sequential` returns: a `Verdict` that has `draws_used`."""


def _checkpoints(most: int, uncertainty: str, antithetic: bool, views: int) -> list[int]:
    """…, 8, 12, 16, 24, 32, 48, …, most: those at which all views have had as many draws."""
    first = [2, 3, 4, 6, 8]
    fewest = views
    if uncertainty == "mutual_information":
        first = [4, 8]
        fewest = 2 * views
    counts = [count for count in first if not (antithetic and count % 2)]
    while counts[-1] < most:
        counts.append(counts[-1] + 2 ** (counts[-1].bit_length() - 2))
    return [*(count for count in counts if fewest <= count < most and not count % views), most]


def _variance(values: Tensor, views: int) -> Tensor:
    """Over the first axis, the draws. What lies between views is no noise: all have been seen.

    With one draw for each view, the two cannot be told apart, and both count.
    """
    if len(values) == views:
        return values.var(0)
    return values.unflatten(0, (-1, views)).var(0).mean(0)


def _entropy_gap(
    log_probs: Tensor, terms: Tensor, threshold: Tensor, views: int
) -> tuple[Tensor, Tensor]:
    """`[example]`: how far ln entropy lies from the threshold's, and its spread between draws.

    Two draws say little about that spread. But ln entropy moves with the logits, and every class's
    logit shows how much those move, so their variance counts as a few more draws.

    Args:
        terms: `[1 + draw, example]`: the uncertainty of the answer, and then each draw's part.
    """
    entropy = terms[0].double().clamp_min(1e-30)
    terms = terms[1:]
    count = len(log_probs)
    logits = log_probs.clamp_min(-100)
    usual = _PRIOR_FACTOR * _variance(logits - logits.mean(-1, keepdim=True), views).mean(-1)
    seen = _variance(terms / terms.mean(0).double().clamp_min(1e-30), views)
    variance = ((count - 1) * seen + _PRIOR_DRAWS * usual) / (count - 1 + _PRIOR_DRAWS)
    # Few draws understate the entropy of many.
    gap = (entropy / threshold.clamp_min(0)).log() + _BIAS * variance / count
    return gap.abs(), variance.sqrt()


def _assess(
    logits: Tensor,
    layer_novelty: Tensor | None,
    policy: Policy,
    most: int,
    standard_errors: float,
    antithetic: bool,
    views: int,
) -> tuple[Verdict, Tensor]:
    """The verdict on `[draw, example, class]`, and which examples more draws would not change."""
    verdict = policy.decide(logits, layer_novelty, views=views)
    rule = policy.rule
    count = len(logits)
    if count == most:
        return verdict, torch.ones_like(verdict.accept)
    log_probs = policy.log_probs(logits, layer_novelty)
    probs = log_probs.exp()
    log_mean, by_view = pool_views(log_probs, views)
    threshold = rule.thresholds_for(verdict.label)

    # The delta method: to first order, the uncertainty is a mean of these terms over draws.
    if rule.uncertainty != "mutual_information":
        each = torch.cat([verdict.probs[None], probs])
        terms = -(each * log_mean).sum(-1)
        if rule.uncertainty == "min_entropy":  # It rises with the other classes' probability.
            terms = each.scatter(-1, verdict.label.expand(len(each), -1)[..., None], 0).sum(-1)
            threshold = -torch.expm1(-threshold)
        gap, spread = _entropy_gap(log_probs, terms, threshold, views)
        spread = spread * math.sqrt(_LEFT_BY_PAIRING if antithetic else 1)
        freedom = count - 1 + _PRIOR_DRAWS
    else:
        terms = (probs * (log_probs - by_view.repeat(count // views, 1, 1))).sum(-1)
        # It behaves like a variance, whose error few draws understate: allow for a chi-square's.
        spread = _variance(terms, views).sqrt().double().clamp_min(math.sqrt(2) * threshold)
        gap = (verdict.mutual_information - threshold).abs()
        freedom = count - views
    # Student's t, since the spread of a few draws is itself a rough estimate.
    margin = -stdtrit(freedom, ndtr(-standard_errors))
    # The goal is the decision after `most` draws, which includes the draws already made.
    tolerance = margin * math.sqrt((1 - count / most) / count)
    side_settled = gap > tolerance * spread
    top_two = probs.gather(-1, log_mean.topk(2).indices.expand(count, -1, -1))
    margins = top_two[..., 0] - top_two[..., 1]
    class_settled = margins.mean(0) > tolerance * _variance(margins, views).sqrt()
    settled = side_settled & (class_settled | ~verdict.accept)
    if verdict.unfamiliar is not None and not rule.sure_passes:
        settled |= verdict.unfamiliar
    return verdict, settled


@torch.no_grad()
def decide_sequentially(
    source: Draws,
    x: Inputs,
    policy: Policy,
    novelty: Novelty | None,
    standard_errors: float | None = None,
) -> Verdict:
    """The verdict on `[example, ...]` inputs, each from the draws that it needed."""
    uncertainty = policy.rule.uncertainty
    most = source.num_draws
    views = len(source.views)
    check_score(uncertainty, most // views)
    standard_errors = standard_errors or DEFAULT_STANDARD_ERRORS[uncertainty]
    # The two draws of a pair see different views, so they cancel less.
    antithetic = source.origin is not None and source.origin.antithetic and views == 1
    unsettled = torch.arange(len(x), device="cpu")
    logits = torch.empty(0, device="cpu")
    layers = None
    rows = []
    parts = []
    for count in _checkpoints(most, uncertainty, antithetic, views):
        draws = range(len(logits), count)
        new, scores = logits_and_novelty(
            source, x[unsettled], draws, None if draws.start else novelty
        )
        if new.ndim != 3:
            raise ValueError(f"sequential stopping needs one answer an input; got {new.shape}")
        check_logit_values(new)
        logits = torch.cat([logits, new])
        layers = layers if draws.start else scores
        remaining = None if layers is None else layers[unsettled]
        verdict, settled = _assess(
            logits, remaining, policy, most, standard_errors, antithetic, views
        )
        verdict = replace(verdict, draws_used=torch.full_like(unsettled, count))
        parts.append(verdict[settled])
        rows.append(unsettled[settled])
        unsettled = unsettled[~settled]
        logits = logits[:, ~settled]
        if not len(unsettled):
            break
    return replace(Verdict.concatenate(parts), num_draws=most // views)[torch.cat(rows).argsort()]


@torch.no_grad()
def predict_sequential(
    model: Model,
    data: Data,
    *,
    threshold: float | DeferralRule,
    calibration: Calibration | None = None,
    uncertainty: DeferralScore = "entropy",
    max_samples: int = DEFAULT_MOST_DRAWS,
    standard_errors: float | None = None,
    seed: int | None = None,
    novelty: Novelty | bool | None = None,
    **options: Any,
) -> SequentialPrediction:
    """Decide each input from as few draws as settle it.

    An input stops once its uncertainty is clearly on one side of the threshold and, if it is
    accepted, its top class is clearly ahead. Its draws are the first of `predict`'s. With
    `antithetic` draws, which are the default of a run's model, it needs about a quarter fewer.

    Args:
        model: As in `predict`.
        data: As in `predict`. Labels are ignored.
        threshold: Accept up to this uncertainty, in nats; or a rule, with its uncertainty and gate.
        calibration: Applied to each draw, as it was when the threshold was fitted.
        uncertainty: As in `fit_deferral`.
        max_samples: The most draws for one input. Decisions aim to match those at this number.
        standard_errors: How clear is clear. More gives closer agreement, from more draws. By
            default 3 for mutual information, and otherwise 2.25.
        seed: As in `predict`.
        novelty: As in `predict`.
        **options: `guide`, `batchnorm`, `max_memory_mb` and the other options of `predict`.
    """
    rule = threshold
    if not isinstance(rule, DeferralRule):
        rule = DeferralRule(float(rule), uncertainty, math.nan, None, 0, 0)
    check_choice("uncertainty", rule.uncertainty, DEFAULT_STANDARD_ERRORS)
    if math.isnan(rule.threshold) or not (standard_errors is None or standard_errors > 0):
        raise ValueError("threshold must be a number, and standard_errors must be positive")
    policy = Policy(calibration, rule)
    parts = []
    novelty = novelty_of(model, novelty, options.get("guide"), options.get("samples"))
    rest = batches(data)
    first = next(rest)
    source = draws_of(model, num_samples=max_samples, seed=seed, inputs=first[0], **options)
    for x, _ in chain([first], rest):
        parts.append(decide_sequentially(source, x, policy, novelty, standard_errors))
    return Verdict.concatenate(parts)
