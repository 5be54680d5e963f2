import warnings

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import binom, entropy
from support import calibrated

from bayes_avu import Prediction, fit_deferral, fit_temperature
from bayes_avu.errors import DeferralWarning


def simulated(random, count, error_rate):
    """Doubt is uniform on (0, 0.5), and a case is wrong with probability `error_rate(doubt)`."""
    doubt = random.uniform(0, 0.5, count)
    wrong = random.random(count) < error_rate(doubt)
    return Prediction(np.log(np.stack([1 - doubt, doubt], 1)), wrong.astype(int))


@pytest.mark.parametrize(
    ("error_rate", "true_risk", "least_mean_coverage"),
    [
        (lambda doubt: doubt, lambda cut: cut / 2, 0.15),
        # The hardest case: every threshold is only just too risky.
        (lambda doubt: 0.105, lambda cut: 0.105, 0),
    ],
)
def test_the_guarantee_holds_in_simulation(error_rate, true_risk, least_mean_coverage):
    random, failures, coverages = np.random.default_rng(0), 0, []
    for _ in range(300):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeferralWarning)
            rule = fit_deferral(simulated(random, 1000, error_rate), max_risk=0.1, confidence=0.9)
        coverages.append(rule.coverage)
        if rule.coverage:
            limit = min(rule.threshold, np.log(2))
            cut = brentq(lambda d, limit=limit: entropy([d, 1 - d]) - limit, 0, 0.5)
            failures += true_risk(cut) > 0.1
    assert failures <= 0.1 * 300
    assert np.mean(coverages) >= least_mean_coverage


def test_a_budget_defers_that_share_and_reports_the_binomial_bound():
    prediction = calibrated(1000)
    rule = fit_deferral(prediction, review_budget=0.1)
    accepted = rule.accept(prediction)
    assert accepted.dtype == torch.bool
    assert accepted.sum() == 900
    errors = (prediction.predicted != prediction.labels)[accepted].sum().item()
    assert binom.cdf(errors, 900, rule.risk_bound) == pytest.approx(0.05)


def test_too_little_data_says_so_and_defers_everything():
    prediction = calibrated(40, spread=20)
    with pytest.warns(DeferralWarning, match="40 examples are too little"):
        rule = fit_deferral(prediction, max_risk=0.03)
    assert rule.risk_bound is None
    assert not rule.accept(prediction).any()


def test_data_that_fitted_the_temperature_carries_no_guarantee():
    prediction = calibrated(2000, spread=10)
    calibration = fit_temperature(prediction[:1000])
    assert fit_deferral(calibration.apply(prediction[1000:]), max_risk=0.1).risk_bound <= 0.1
    with pytest.warns(DeferralWarning, match="also fitted the temperature"):
        assert fit_deferral(calibration.apply(prediction[:1000]), max_risk=0.1).risk_bound is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either"),
        ({"max_risk": 0.1, "review_budget": 0.1}, "either"),
        ({"max_risk": 3}, "fraction"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_deferral(calibrated(10), **options)
