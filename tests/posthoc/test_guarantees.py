"""Each stated guarantee, by simulation against a population whose true rates are known."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression
from support import calibrated

from bayes_avu import DeferralRule, DriftMonitor, Prediction, fit_deferral, fit_sets, metrics
from bayes_avu.posthoc.bounds import anytime_interval

pytestmark = pytest.mark.filterwarnings("ignore::bayes_avu.errors.DeferralWarning")


def population(count=60_000):
    """Strange cases, and those predicted as class 0, are wrong more often than they seem."""
    novelty, logits = torch.randn(count), 5 * torch.randn(count, 3)
    blur = 1 + 2 * (novelty > 1.5) + 0.7 * (logits.argmax(1) == 0)
    return Prediction(
        logits, (logits / blur[:, None]).softmax(-1).multinomial(1)[:, 0], novelty=novelty
    )


def risk(rule, outcomes, among=True):
    accepted = rule.accept(outcomes) & among
    return (~outcomes.correct)[accepted].sum() / accepted.sum().clamp_min(1)


ERROR_RATES = {
    "calibrated": lambda place: place / 2,
    "all only just too risky": lambda place: np.full_like(place, 0.201),
    "confident errors": lambda place: np.where(place < 0.1, 0.8, 0.067 + 0.3 * (place > 0.55)),
    "waves": lambda place: 0.205 + 0.2 * np.sin(25 * place),
}


@pytest.mark.parametrize(
    ("shape", "levels", "options"),
    [
        *((shape, 500, {"max_risk": 0.2}) for shape in ERROR_RATES),
        ("all only just too risky", 3, {"max_risk": 0.2}),
        ("waves", 12, {"max_risk": 0.2}),
        ("all only just too risky", 500, {"max_risk": 0.2, "per_class": True}),
        ("waves", 500, {"max_risk": 0.2, "within": DeferralRule(0.6, "entropy", 1, None, 1, 0)}),
        ("waves", 500, {"review_budget": 0.3}),
        ("waves", 5, {"review_budget": 0.3}),
    ],
)
def test_the_bound_fails_no_more_often_than_stated(shape, levels, options):
    """The population is `levels` equally likely uncertainties in each class, of known risk."""
    random, place = np.random.default_rng(0), np.tile((np.arange(levels) + 0.5) / levels, 2)
    rate, predicted = ERROR_RATES[shape](place), np.arange(2).repeat(levels)
    probs = np.where(np.eye(2)[predicted], 1 - place[:, None] / 2, place[:, None] / 2)
    everyone, broken, repeats = Prediction.from_probs(probs).outcomes, 0, 150
    groups = [predicted == 0, predicted == 1] if options.get("per_class") else [True]
    for _ in range(repeats):
        rows = random.integers(2 * levels, size=300)
        labels = torch.tensor(predicted[rows] ^ (random.random(300) < rate[rows]))
        rule = fit_deferral(replace(everyone[rows], labels=labels), confidence=0.8, **options)
        accepted = [rule.accept(everyone).numpy() & group for group in groups]
        broken += any(cases.any() and rate[cases].mean() > rule.risk_bound for cases in accepted)
    assert broken <= binom.ppf(0.99, repeats, 0.2)


def test_300_cases_certify_most_of_what_the_best_threshold_accepts():
    everyone = calibrated(30_000, spread=8).outcomes
    curve = metrics.risk_coverage(everyone)
    rules = [fit_deferral(part, max_risk=0.05) for part in (everyone[i::100] for i in range(100))]
    best = curve.coverage[curve.risk <= 0.05].max()
    assert np.mean([rule.accept(everyone).float().mean() for rule in rules]) > 0.75 * best
    assert sum(risk(rule, everyone) > 0.05 for rule in rules) <= binom.ppf(0.99, 100, 0.05)


def test_the_risk_bound_holds_with_the_gate():
    everyone = population().outcomes
    rules = [
        fit_deferral(
            everyone[torch.randint(60_000, (800,))], max_risk=0.1, confidence=0.8, gate=0.05
        )
        for _ in range(200)
    ]
    assert sum(risk(rule, everyone) > 0.1 for rule in rules) <= binom.ppf(0.99, 200, 0.2)
    assert np.mean([rule.coverage for rule in rules]) > 0.4
    assert np.mean([rule.unfamiliar(everyone).float().mean() for rule in rules]) == pytest.approx(
        0.05, abs=0.005
    )


def test_each_named_class_keeps_its_own_bound():
    everyone, broken = population().outcomes, {False: 0, True: 0}
    for _ in range(60):
        sample = everyone[torch.randint(60_000, (4000,))]
        for bounded in broken:
            rule = fit_deferral(sample, max_risk=0.1, per_class=[0] if bounded else False)
            broken[bounded] += risk(rule, everyone, everyone.predicted == 0) > 0.1
            assert rule.accept(everyone)[everyone.predicted == 0].any()
    assert broken[True] <= 3
    assert broken[False] > 30


def test_candidates_cover_as_often_as_asked():
    everyone = calibrated(20_000, spread=1.5)
    each = (
        fit_sets(everyone[torch.randint(20_000, (99,))], 0.9).members(everyone) for _ in range(150)
    )
    covered = np.mean([sets.gather(1, everyone.labels[:, None]).float().mean() for sets in each])
    assert covered == pytest.approx(0.9, abs=0.008)


def blobs(random, count):
    labels = random.integers(3, size=count)
    return 2.2 * np.eye(3, 20)[labels] + random.normal(size=(count, 20)), labels


def test_candidates_are_mapies_with_the_top_class_always_in():
    random = np.random.default_rng(0)
    model, (x, y), (new, _) = (
        LogisticRegression().fit(*blobs(random, 200)),
        blobs(random, 499),
        blobs(random, 2000),
    )
    theirs = (
        SplitConformalClassifier(model, confidence_level=0.95)
        .conformalize(x, y)
        .predict_set(new)[1][..., 0]
    )
    theirs[np.arange(2000), model.predict(new)] = True
    sets = fit_sets(Prediction.from_probs(model.predict_proba(x), y), 0.95)
    assert (
        sets.members(Prediction.from_probs(model.predict_proba(new))).numpy() == theirs
    ).mean() > 0.997


def test_too_few_labels_say_how_many_more_would_do():
    def fit(count):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return fit_deferral(calibrated(count, spread=12), max_risk=0.02), caught

    rule, (warning,) = fit(100)
    assert rule.coverage == 0
    assert fit(100 + 2 * warning.message.more_labels)[0].coverage > 0


def test_the_reviewed_cases_interval_holds_at_every_look():
    random, totals = np.random.default_rng(0), range(10, 400, 30)
    streams = (random.random((100, 400)) < 0.05).cumsum(1)
    intervals = [[anytime_interval(int(row[n - 1]), n, 0.1) for n in totals] for row in streams]
    assert sum(any(not low <= 0.05 <= high for low, high in row) for row in intervals) <= 10
    assert anytime_interval(0, 300, 0.05)[1] < 0.03


def stream(count, shift=0.0, sort=False):
    """Classes differ in their usual novelty, as real ones do."""
    classes = torch.randint(5, (count,))
    classes = classes.sort().values if sort else classes
    return Prediction(
        torch.eye(5)[classes], novelty=torch.randn(count) + classes / 2 + shift
    ).outcomes


@pytest.mark.parametrize("sort", [False, True])
def test_false_alarms_are_rare_with_50_references(sort):
    alarms = 0
    for _ in range(100):
        monitor, inputs = DriftMonitor(stream(50), false_alarm=0.1), stream(400, sort=sort)
        alarms += any(monitor.update(inputs[i : i + 20]) for i in range(0, 400, 20))
    assert alarms <= 10


def test_the_alarm_still_reacts_after_a_long_quiet_stretch_and_a_restart():
    reference = stream(300)
    monitor, restarted = DriftMonitor(reference), DriftMonitor(reference)
    assert not monitor.update(stream(10_000))
    restarted.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
    shifted = stream(64, shift=3)
    assert monitor.update(shifted)
    assert restarted.update(shifted)
    assert restarted.alarmed_at == monitor.alarmed_at
    with pytest.raises(ValueError, match="another reference"):
        DriftMonitor(stream(300)).load_state_dict(monitor.state_dict())
