import pytest
import torch
from torch import nn

from bayes_avu import BayesianClassifier, Calibration, fit_deferral, predict, predict_sequential


@pytest.fixture
def bnn():
    net = nn.Linear(6, 4)
    net.weight.data *= 8
    return BayesianClassifier(net, dataset_size=1, init_scale=0.2)


@pytest.mark.parametrize(
    ("uncertainty", "most_draws"),
    [("entropy", 64), ("min_entropy", 64), ("mutual_information", 96)],
)
def test_it_matches_the_full_decisions_from_fewer_draws(bnn, uncertainty, most_draws):
    x, calibration = torch.randn(1500, 6), Calibration(1.5, 0.5)
    full = calibration.apply(predict(bnn, x, num_samples=128))
    rule = fit_deferral(full, review_budget=0.2, uncertainty=uncertainty)
    answers = predict_sequential(bnn, x, threshold=rule, calibration=calibration)
    assert (answers.accept == rule.accept(full)).float().mean() >= 0.99
    assert (answers.predicted == full.predicted)[answers.accept].float().mean() >= 0.99
    assert answers.draws_used.float().mean() < most_draws
    assert answers.draws_used.max() == 128


def test_antithetic_draws_settle_sooner_and_never_split_a_pair(bnn):
    x = torch.randn(1500, 6)
    full = predict(bnn, x, num_samples=128, antithetic=True)
    rule = fit_deferral(full, review_budget=0.2)
    plain, paired = (
        predict_sequential(bnn, x, threshold=rule, antithetic=a) for a in (False, True)
    )
    assert (paired.accept == rule.accept(full)).float().mean() >= 0.99
    assert paired.draws_used.sum() < plain.draws_used.sum()
    assert not (paired.draws_used % 2).any()


def test_each_answer_is_that_of_its_first_draws_whatever_its_batch(bnn):
    x = torch.randn(60, 6)
    answers = predict_sequential(bnn, x.split(7), threshold=0.6, max_samples=30)
    assert len(answers.draws_used.unique()) > 2
    for count in answers.draws_used.unique().tolist():
        these = answers.draws_used == count
        fixed = predict(bnn, x[these], num_samples=count)
        for name in ("probs", "confidence", "entropy", "mutual_information"):
            torch.testing.assert_close(getattr(answers, name)[these], getattr(fixed, name))
    whole = predict_sequential(bnn, x, threshold=0.6, max_samples=30)
    assert torch.equal(whole.draws_used, answers.draws_used)


def test_an_ordinary_network_uses_its_one_draw():
    answers = predict_sequential(nn.Linear(2, 2), torch.randn(3, 2), threshold=9.0)
    assert answers.draws_used.tolist() == [1] * 3
    assert answers.accept.all()
