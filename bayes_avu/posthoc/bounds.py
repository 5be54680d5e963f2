"""Bounds on an error rate that hold for any distribution, from a finite number of cases."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import bdtr, betainc, betaincinv, betaln

DEFER_ALL = -1.0
ACCEPT_ALL = float(np.finfo(np.float32).max)
# Where `certify` starts, as shares of the cases, and each start's share of the failure rate. A
# late start survives a few confident errors, and an early one serves a weak model.
_STARTS = {0.15: 0.25, 0.3: 0.25, 0.6: 0.5}


def risk_bound(errors: float, accepted: float, failure_rate: float) -> float:
    """The one-sided Clopper-Pearson upper bound."""
    if errors == accepted:
        return 1.0
    return float(betaincinv(errors + 1, accepted - errors, 1 - failure_rate))


def exact_interval(count: int, total: int) -> tuple[float, float]:
    """The two-sided 95% Clopper-Pearson interval of a share."""
    tail = 0.025
    return 1 - risk_bound(total - count, total, tail), risk_bound(count, total, tail)


def anytime_interval(errors: int, total: int, failure_rate: float) -> tuple[float, float]:
    """An interval for an error rate that holds at all totals at once, however often it is read.

    It holds the rates against which a beta mixture of bets has not won 1 / `failure_rate` (Ville's
    inequality). The mixture expects few errors.
    """
    if not total:
        return 0.0, 1.0
    mixture = betaln(errors + 0.5, total - errors + 5) - betaln(0.5, 5) + math.log(failure_rate)

    def excess(rate: float) -> float:
        return mixture - errors * math.log(rate) - (total - errors) * math.log1p(-rate)

    least = 1e-12
    most = 1 - 1e-12
    seen = min(max(errors / total, least), most)
    low = brentq(excess, least, seen) if excess(least) > 0 else 0.0
    return low, brentq(excess, seen, most) if excess(most) > 0 else 1.0


def p_value(errors: np.ndarray, accepted: np.ndarray, max_risk: float) -> np.ndarray:
    """The binomial chance of so few errors at a risk of `max_risk`. Counts may be fractions."""
    return np.where(errors < accepted, betainc(accepted - errors, errors + 1, 1 - max_risk), 1)


def just_below(ordered: np.ndarray, ranks: int | np.ndarray) -> np.ndarray:
    """For each rank, the threshold that accepts what lies strictly below `ordered[rank]`.

    Given that order statistic, the cases below it are independent draws from the accepted
    region, so their errors are exactly binomial although the data chose the threshold.
    """
    return np.append(np.nextafter(ordered, -math.inf), ACCEPT_ALL)[ranks]


def fewest_cases(max_risk: float, failure_rate: float) -> int:
    """The accepted cases that `certify` needs if there is no error among them."""
    return math.ceil(math.log(failure_rate) / math.log1p(-max_risk))


def _starts(total: int, max_risk: float, failure_rate: float) -> list[int]:
    """For each of `_STARTS`, how many of the surest cases it tests first. It reads no label."""
    starts = []
    for share in _STARTS:
        count = max(fewest_cases(max_risk, failure_rate), round(share * total))
        chances = bdtr(np.arange(count + 1), count, max_risk)
        allowed = max(0, int(np.searchsorted(chances, failure_rate, "right")) - 1)
        # The fewest cases among which as many errors are allowed are the likeliest to pass.
        passing = bdtr(allowed, np.arange(allowed, count), max_risk) <= failure_rate
        starts.append(min(total, count - int(passing.sum())))
    return starts


def certify(
    ordered: np.ndarray, wrong: np.ndarray, max_risk: float, failure_rate: float
) -> np.ndarray:
    """The thresholds that a fixed sequence of binomial tests reaches. All of them hold at once.

    From each start, it accepts one more case at a time until a test fails. A sequence that reaches
    the next start adds its failure rate to that start's. `docs/deferral.md` has the proof.

    Args:
        ordered: `[case]` rising uncertainties. Equal ones must be in random order.
        wrong: `[case]` booleans, in that order.
    """
    total = len(ordered)
    starts = _starts(total, max_risk, failure_rate)
    p_values = p_value(np.append(0, wrong.cumsum()), np.arange(total + 1), max_risk)
    certified = np.zeros(total + 1, bool)
    level = 0.0
    for start, end, share in zip(starts, [*starts[1:], total + 1], _STARTS.values(), strict=True):
        level += share * failure_rate
        if (1 - max_risk) ** start > level:  # No labels could pass, so the next start has it all.
            continue
        certified[start:end] = np.logical_and.accumulate(p_values[start:end] <= level)
        if not certified[start:end].all():
            level = 0.0
    certified[1:total] &= ordered[1:] > ordered[:-1]  # No threshold parts equal uncertainties.
    return just_below(ordered, np.flatnonzero(certified))


def times_more_needed(
    wrong: np.ndarray, weight: float, max_risk: float, failure_rate: float
) -> float:
    """The factor on the data at which one of `certify`'s starts would pass, at these error rates.

    Args:
        wrong: `[example]`, from the surest to the least sure.
        weight: The part of an independent case that each example is worth.
    """
    factors = np.geomspace(1.05, 1000, 142)
    enough = np.zeros(len(factors), bool)
    # The first start holds too few cases to show an error rate.
    for start, share in list(_STARTS.items())[1:]:
        count = math.ceil(start * len(wrong))
        p_values = p_value(
            weight * factors * wrong[:count].sum(), weight * factors * count, max_risk
        )
        enough |= p_values <= share * failure_rate
    return float(factors[enough].min(initial=math.inf))
