import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from bayes_avu import SpotChecks
from bayes_avu.posthoc.spot_checks import UNANSWERED, design_checks

REPEATS = 200


def finished(checks, truth, batch=10_000):
    while len(rows := checks.next(batch)):
        checks.answer(rows, truth[rows])
    return checks


def model(kind, size=1000):
    """Labels, confidences and true labels."""
    rng = np.random.default_rng(0)
    labels, confidence = rng.integers(2, size=size), rng.beta(6, 1, size)
    wrong = rng.random(size) > confidence
    if kind == "sure and wrong":
        confidence, wrong = np.full(size, 0.999), rng.random(size) < 0.3
    elif kind == "surest where wrong":
        confidence = np.where(wrong, 1.0, 0.98)
    elif kind == "sorted":
        confidence, wrong = np.full(size, 0.99), np.arange(size) < 100
    elif kind == "copies":
        labels, confidence, wrong = (x[:40].repeat(size // 40) for x in (labels, confidence, wrong))
        confidence = confidence**0.1
    return labels, confidence, np.where(wrong, 1 - labels, labels)


def is_rare(failures, chance=0.05):
    return stats.binom.sf(sum(failures) - 1, len(failures), chance) > 0.001


@pytest.mark.parametrize(
    "kind", ["calibrated", "sure and wrong", "surest where wrong", "sorted", "copies"]
)
def test_the_bound_holds_for_any_model(kind):
    labels, confidence, truth = model(kind)
    assert (labels != truth).mean() > 0.07
    failures = [
        (finished(SpotChecks(labels, confidence, seed=seed), truth).labels != truth).mean() > 0.05
        for seed in range(REPEATS)
    ]
    assert is_rare(failures)
    assert any(failures)  # With so many wrong labels the bound is tight.


def test_the_bound_holds_for_a_person_who_stops_at_the_worst_time():
    labels, confidence, truth = model("sure and wrong", 400)
    failures = []
    for seed in range(REPEATS):
        checks, failed = SpotChecks(labels, confidence, seed=seed), False
        for _ in range(6):
            checks.answer(rows := checks.next(3), truth[rows])
            failed |= (checks.labels != truth)[checks.by_model].sum() > checks.max_wrong
        failures.append(failed)
    assert is_rare(failures)


@pytest.mark.parametrize("kind", ["calibrated", "sure and wrong"])
def test_a_class_has_its_own_bound_together_with_that_of_all(kind):
    labels, confidence, truth = model(kind)
    failures = []
    for seed in range(REPEATS):
        checks = SpotChecks(labels, confidence, 0.1, per_class={0: 0.02}, seed=seed)
        wrong = finished(checks, truth).labels != truth
        failures.append(wrong.mean() > 0.1 or wrong[checks.labels == 0].mean() > 0.02)
    assert is_rare(failures)


def test_a_class_that_ends_small_leaves_the_model_only_what_may_be_wrong():
    labels, truth = np.zeros(1000, int), (np.arange(1000) >= 300).astype(int)
    checks = SpotChecks(labels, np.linspace(1, 0.99, 1000), 0.2, per_class={0: 0.05}, seed=0)
    finished(checks, truth)
    assert 0 < checks.by_model.sum() <= 0.05 * (checks.labels == 0).sum()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 3000), st.floats(0.001, 0.5), st.floats(0.5, 0.999), st.floats(0.5, 50))
def test_each_count_meets_its_share_of_the_negative_binomial(size, max_error, level, sureness):
    rng = np.random.default_rng(size)
    labels, confidence = rng.integers(3, size=size), rng.beta(sureness, 1, size)
    answers = np.full(size, UNANSWERED)
    plan = design_checks(labels, confidence, answers, max_error, {1: max_error / 2}, level)
    for count, members in zip(plan.counts, [(labels == 1).sum(), size], strict=True):
        assert count.allowed <= count.max_error * members + 1e-6
        if members > count.allowed:
            chance = stats.nbinom.sf(count.allowed, count.catches, count.rate)
            assert 0.99 * (1 - level) / 2 <= chance <= (1 - level) / 2


def test_a_calibrated_model_costs_the_expected_work_and_little_more_than_an_oracle():
    rng = np.random.default_rng(1)
    confidence, labels = rng.beta(1.5, 0.2, 10_000), np.zeros(10_000, int)
    truth = (rng.random(10_000) > confidence).astype(int)
    least = (truth[np.argsort(-confidence)].cumsum() > 500).sum()
    runs = [finished(SpotChecks(labels, confidence, seed=seed), truth) for seed in range(20)]
    work = np.mean([checks.by_person.sum() for checks in runs])
    assert least < work < least + 1300
    design = design_checks(
        labels, confidence, answers := np.full(10_000, UNANSWERED), 0.05, {}, 0.95
    )
    assert design.checks + design.leftover == pytest.approx(work, rel=0.15)
    assert design.toss(0).expected_work(answers) == pytest.approx(work, rel=0.15)


def test_the_share_ends_before_the_first_open_check():
    labels, confidence = np.zeros(500, int), np.linspace(1, 0.98, 500)
    checks = SpotChecks(labels, confidence, seed=0)
    rows = checks.next(500)
    assert np.array_equal(rows, checks.next(500))
    others = np.delete(rows, 5)
    checks.answer(others, labels[others])
    assert np.array_equal(checks.by_model.nonzero()[0], np.setdiff1d(range(rows[5]), rows))


def test_cannot_tell_is_a_catch_and_the_last_answer_stands():
    checks = SpotChecks(["cat"] * 500, np.linspace(1, 0.98, 500), seed=0)
    rows = checks.next(500)
    checks.answer(rows, [None] * len(rows))
    assert len(checks.next(500)) > 300
    assert checks.labels[rows[0]] is None
    checks.answer(rows, ["a new, long name"] + ["cat"] * (len(rows) - 1))
    assert not len(checks.next())
    assert checks.labels[rows[0]] == "a new, long name"


def test_coins_follow_the_seed_and_are_random_without_one():
    labels, confidence = torch.zeros(500, dtype=torch.long), torch.ones(500, dtype=torch.bfloat16)
    rows = [tuple(SpotChecks(labels, confidence, seed=s).next(99)) for s in (0, 0, 1, None, None)]
    assert rows[0] == rows[1]
    assert len(set(rows)) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SpotChecks([], []), "at least one"),
        (lambda: SpotChecks([0, 1], [0.5]), "2 labels and 1"),
        (lambda: SpotChecks([0.9], [1]), "swap"),
        (lambda: SpotChecks([0], [np.nan]), "NaN"),
        (lambda: SpotChecks([0], [[0.4, 0.6]]), "shape"),
        (lambda: SpotChecks([0], [1], max_error=5), "such as 0.05"),
        (lambda: SpotChecks([0], [1], per_class={"good": 0.01}), "not among"),
        (lambda: SpotChecks([0], [1]).answer([-1], [0]), "from 0 to 0"),
        (lambda: SpotChecks([0], [1]).answer([0], ["0"]), "with integers"),
        (lambda: SpotChecks([0], [1]).answer([0], [0, 1]), "2 labels for 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
