from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binom
from support import calibrated

from bayes_avu import (
    Decisions,
    DeferralRule,
    DriftMonitor,
    Policy,
    Prediction,
    find_drift,
    fit_deferral,
    fit_temperature,
)
from bayes_avu.errors import DeferralWarning


def test_a_budget_defers_that_share_and_reports_the_binomial_bound():
    prediction = calibrated(1000)
    rule = fit_deferral(prediction, review_budget=0.1)
    accepted = rule.accept(prediction)
    assert accepted.dtype == torch.bool
    assert accepted.sum() == 900
    errors = (prediction.predicted != prediction.labels)[accepted].sum().item()
    assert binom.cdf(errors, 900, rule.risk_bound) == pytest.approx(0.05)


def with_doubt(doubt, wrong, **options):
    return Prediction(np.log(np.stack([1 - doubt, doubt], 1)), np.asarray(wrong, int), **options)


def test_the_sequence_stops_before_the_first_binomial_test_that_fails():
    doubt, wrong = np.linspace(0.01, 0.4, 200), np.arange(200) >= 150
    rule = fit_deferral(with_doubt(doubt, wrong), max_risk=0.1)
    passing = [n for n in range(150, 200) if binom.cdf(n - 150, n, 0.1) <= 0.05]
    assert rule.coverage == max(passing) / 200
    assert rule.risk_bound == 0.1


def test_the_fewest_cases_are_those_of_the_rule_of_three():
    doubt = np.linspace(0.01, 0.4, 59)  # 0.95 ** 59 is the first power below 0.05.
    assert fit_deferral(with_doubt(doubt, 0 * doubt), max_risk=0.05).coverage == 1
    with pytest.warns(DeferralWarning, match="about 59 accepted cases"):
        fit_deferral(with_doubt(doubt[1:], np.zeros(58)), max_risk=0.05)


@pytest.mark.parametrize(("errors", "least"), [(np.arange(12), 0.99), (np.arange(250, 1000), 0.25)])
def test_neither_a_few_confident_errors_nor_a_weak_model_defer_everything(errors, least):
    wrong = np.isin(np.arange(1000), errors)
    rule = fit_deferral(with_doubt(np.linspace(0.01, 0.4, 1000), wrong), max_risk=0.05)
    assert rule.coverage >= least


def test_tied_cases_that_are_sorted_by_error_are_certified_like_shuffled_ones():
    prediction = with_doubt(np.full(1000, 0.1), np.arange(1000) < 50)
    assert fit_deferral(prediction, max_risk=0.1).coverage == 1


@pytest.mark.parametrize(("tied", "coverage"), [(1000, 1), (120, 0.88), (300, 1)])
def test_a_budget_takes_the_nearer_side_of_a_tie_and_names_it(tied, coverage):
    doubt = np.append(np.linspace(0.01, 0.2, 1000 - tied), np.full(tied, 0.3))
    with pytest.warns(DeferralWarning, match=f"{tied} of 1000 examples are tied"):
        rule = fit_deferral(with_doubt(doubt, np.zeros(1000)), review_budget=0.1)
    assert rule.coverage == coverage


@pytest.mark.parametrize("goal", [{"max_risk": 0.3}, {"review_budget": 0.05}])
def test_a_rule_within_another_is_no_wider_for_any_class(goal):
    prediction, classes = calibrated(2000, spread=6), torch.arange(3)
    earlier = DeferralRule(0.4, "entropy", 1, None, 0.95, 0, per_class=[1], class_thresholds=[0.2])
    assert fit_deferral(prediction, **goal).threshold > 0.4
    rule = fit_deferral(prediction, within=earlier, **goal)
    assert rule.thresholds_for(classes).tolist() == [0.4, 0.2, 0.4]
    with pytest.raises(ValueError, match="a rule on entropy"):
        fit_deferral(prediction, within=earlier, uncertainty="mutual_information", **goal)


def test_the_warning_holds_the_uncertified_classes_and_the_labels_that_would_do():
    logits = torch.eye(3)[[0] * 200 + [1] * 10 + [2] * 200] * torch.linspace(1, 5, 410)[:, None]
    prediction, names = Prediction(logits, logits.argmax(1)), ["good", "cracked", "dark"]
    with pytest.warns(DeferralWarning, match="defers the class cracked\\.") as caught:
        rule = fit_deferral(prediction, max_risk=0.1, per_class=[1], class_names=names)
    assert caught[0].message.classes == (1,)
    assert caught[0].message.more_labels > 410 * (36 / 10 - 1)
    assert rule.coverage == 400 / 410


@pytest.mark.parametrize("junk", [1, 2, 5])
def test_a_few_outliers_do_not_move_the_gate(junk):
    def limit(novelty):
        prediction = Prediction(torch.randn(len(novelty), 2), novelty=novelty)
        return fit_deferral(prediction, review_budget=0.2).novelty_limit

    novelty = torch.randn(100)
    assert limit(torch.cat([novelty, 20 + torch.rand(junk)])) == limit(novelty)


def test_the_cautious_rule_keeps_the_surest_share_of_each_group():
    prediction = calibrated(4000)
    rule = fit_deferral(prediction, max_risk=0.2, per_class=[0], cautious=0.5)
    usual, cautious = rule.accept(prediction), rule.cautious.accept(prediction)
    assert not (cautious & ~usual).any()
    for group in (prediction.predicted == 0, prediction.predicted != 0):
        assert cautious[group].sum() == (usual[group].sum() + 1) // 2 > 0
    unchanged = fit_deferral(prediction, max_risk=0.2, cautious=1)
    assert unchanged.cautious == unchanged


def test_too_little_data_says_so_and_defers_everything():
    prediction = calibrated(40, spread=20)
    with pytest.warns(DeferralWarning, match="40 examples are too few"):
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
        ({"max_risk": 3}, "share"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit_deferral(calibrated(10), **options)


def test_only_the_batch_that_has_drifted_gets_the_cautious_threshold():
    def cases(count, shift=0):
        return Prediction(3 * torch.randn(count, 3), novelty=torch.randn(count) + shift)

    reference, stream = cases(500), Prediction.concatenate([cases(256), cases(256, 1), cases(300)])
    drifted = find_drift(reference, stream)
    assert drifted.nonzero()[:, 0].tolist() == list(range(256, 512))
    rule = fit_deferral(reference, review_budget=0.2)
    expected = torch.where(drifted, rule.cautious.accept(stream), rule.accept(stream))
    verdict = Policy(deferral=rule).decide(stream.logits, stream.novelty_by_layer, drifted=drifted)
    assert rule.accept(stream, drifted).tolist() == verdict.accept.tolist() == expected.tolist()
    assert rule.accept(replace(stream.outcomes, drifted=drifted)).tolist() == expected.tolist()


def test_a_fair_sample_in_sorted_order_has_drifted_for_neither_test():
    reference = Prediction(torch.randn(500, 3), novelty=torch.randn(500))
    stream = Prediction(torch.randn(1024, 3), novelty=torch.randn(1024).sort().values)
    assert DriftMonitor(reference).update(stream[-256:])
    assert not DriftMonitor(reference).update(stream)
    assert not find_drift(reference, stream).any()


def test_a_class_without_a_certified_threshold_is_deferred_for_that_reason():
    rule = DeferralRule(0.1, "entropy", 0.5, 0.1, 0.95, 9, per_class=[0], class_thresholds=[-1])
    verdict = Policy(deferral=rule).decide(torch.tensor([[[20.0, 0], [0, 20], [0, 1]]]))
    assert Decisions(verdict, "abc", None).reason.tolist() == ["uncertified", "", "unsure"]


def test_a_rule_on_min_entropy_is_a_threshold_on_the_top_probability():
    prediction = calibrated(1000)
    rule = fit_deferral(prediction, review_budget=0.3, uncertainty="min_entropy")
    surest = prediction.probs.amax(1) > prediction.probs.amax(1).sort().values[299]
    assert rule.accept(prediction).tolist() == surest.tolist()
    assert Policy(deferral=rule).decide(prediction.logits).accept.tolist() == surest.tolist()
    assert np.exp(-rule.threshold) == pytest.approx(prediction.confidence[~surest].max().item())
