"""Bounds on an error rate that hold for any distribution, from a finite number of cases."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaln
from scipy.stats import beta

CANDIDATES = 20
DEFER_ALL = -1.0
ACCEPT_ALL = float(np.finfo(np.float32).max)
_LEAST_USEFUL_COVERAGE = 0.5


def risk_bound(errors: float, accepted: float, failure_rate: float) -> float:
    """The one-sided Clopper-Pearson upper bound."""
    if errors == accepted:
        return 1.0
    return float(beta.ppf(1 - failure_rate, errors + 1, accepted - errors))


def exact_interval(count: int, total: int, failure_rate: float = 0.05) -> tuple[float, float]:
    """The two-sided Clopper-Pearson interval of a share."""
    tail = failure_rate / 2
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

    least, most = 1e-12, 1 - 1e-12
    seen = min(max(errors / total, least), most)
    low = brentq(excess, least, seen) if excess(least) > 0 else 0.0
    return low, brentq(excess, seen, most) if excess(most) > 0 else 1.0


def just_below(ordered: np.ndarray, rank: int) -> tuple[float, int]:
    """The threshold that accepts what lies strictly below `ordered[rank]`, and how many do.

    Given that order statistic, the cases below it are independent draws from the accepted
    region, so their errors are exactly binomial although the data chose the threshold.
    """
    if rank >= len(ordered):
        return ACCEPT_ALL, len(ordered)
    threshold = math.nextafter(float(ordered[rank]), -math.inf)
    return threshold, int(np.searchsorted(ordered, ordered[rank]))


def fewest_cases(max_risk: float, failure_rate: float) -> int:
    """The accepted cases that `certify` needs if there is no error among them."""
    return math.ceil(math.log(failure_rate / CANDIDATES) / math.log1p(-max_risk))


def certify(
    ordered: np.ndarray, wrong: np.ndarray, max_risk: float, failure_rate: float
) -> tuple[float, float | None]:
    """The widest candidate whose bound holds at a Bonferroni share of `failure_rate`; its bound."""
    total, fewest = len(ordered), fewest_cases(max_risk, failure_rate)
    ranks = np.unique(np.linspace(min(fewest, total), total, CANDIDATES).round().astype(int))
    for rank in ranks[::-1]:
        threshold, accepted = just_below(ordered, rank)
        bound = risk_bound(int(wrong[:accepted].sum()), accepted, failure_rate / len(ranks))
        if bound <= max_risk:
            return threshold, bound
    return DEFER_ALL, None


def times_more_needed(wrong: np.ndarray, max_risk: float, failure_rate: float) -> float:
    """The factor on the data at which `certify` would succeed, were the error rates to stay.

    Args:
        wrong: `[case]`, from the surest to the least sure.
    """
    if not len(wrong):
        return math.inf
    counts = np.ceil(np.linspace(_LEAST_USEFUL_COVERAGE, 1, 6) * len(wrong)).astype(int)
    errors = wrong.cumsum()[counts - 1]
    for factor in np.geomspace(1.05, 1000, 142):
        pairs = zip(factor * errors, factor * counts, strict=True)
        if any(risk_bound(*pair, failure_rate / CANDIDATES) <= max_risk for pair in pairs):
            return float(factor)
    return math.inf
