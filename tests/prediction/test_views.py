import numpy as np
import pytest
import torch
from scipy.stats import entropy
from support import bayesian_convnet, convnet, images
from torch import nn

from bayes_avu import (
    BayesianClassifier,
    DeferralRule,
    Ensemble,
    Policy,
    Prediction,
    Sampling,
    fit_deferral,
    fit_novelty,
    mutual_information,
    predict,
    predict_sequential,
)
from bayes_avu.core.choices import views_from
from bayes_avu.core.uncertainty import apply_view
from bayes_avu.prediction.draws import draws_of

ALL = views_from(flip=True, crop=True)


def test_a_view_is_a_flip_or_a_shift_that_repeats_the_edge():
    x = torch.randn(2, 3, 32, 16)
    padded = np.pad(x.numpy(), [(0, 0), (0, 0), (2, 2), (1, 1)], "edge")
    np.testing.assert_array_equal(apply_view(x, "flip"), x.numpy()[..., ::-1])
    np.testing.assert_array_equal(apply_view(x, "shift"), padded[..., 4:, 2:])
    np.testing.assert_array_equal(apply_view(x, "flip_shift"), padded[..., :-4, :-2][..., ::-1])


def test_no_view_is_a_change_that_training_lacked():
    assert views_from(flip=False, crop=False) == ()
    assert not any("flip" in view for view in views_from(flip=False, crop=True))
    assert not any("shift" in view for view in views_from(flip=True, crop=False))


@pytest.mark.parametrize(("draws", "views"), [(8, 4), (6, 3), (4, 2), (5, 1), (2, 1)])
def test_each_draw_keeps_its_weights_and_sees_the_views_in_turn(draws, views):
    bnn, x = bayesian_convnet(), images(4)
    found, source = (
        predict(bnn, x, num_samples=draws, views=ALL),
        draws_of(bnn, num_samples=draws, views=ALL),
    )
    assert (found.num_draws, found.views) == (draws, views)
    for draw in range(draws):
        seen = apply_view(x, ("unchanged", *ALL)[draw % views])
        expected = predict(bnn, seen, num_samples=draws).logits[draw]
        torch.testing.assert_close(found.logits[draw], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(source.network(draw)(x), expected, atol=1e-4, rtol=0)


def test_an_ordinary_network_gets_two_views_and_no_mutual_information():
    net, x = convnet().eval(), images()
    found = predict(net, x, views=["flip", "shift"])
    torch.testing.assert_close(found.logits, torch.stack([net(x), net(x.flip(3))]))
    with pytest.raises(ValueError, match="needs at least 2 draws"):
        _ = found.mutual_information


def test_mutual_information_is_the_disagreement_within_each_view():
    net, other, x = convnet().eval(), convnet().eval(), images()
    twins = predict([net, net], x, views=["flip"])
    assert twins.mutual_information.max() < 1e-6 < mutual_information(twins.logits).min()

    found = predict(Ensemble([net, other]), x, views=["flip"])
    probs = np.array(
        [[n(seen).softmax(1).detach() for n in (net, other)] for seen in (x, x.flip(3))]
    )
    expected = (entropy(probs.mean(1), axis=-1) - entropy(probs, axis=-1).mean(1)).mean(0)
    verdict = Policy(deferral=fit_deferral(found, review_budget=0.5)).decide(found.logits, views=2)
    for information in (found.mutual_information, verdict.mutual_information):
        np.testing.assert_allclose(information, expected, atol=1e-5)


def test_draws_are_averaged_within_a_view_and_views_are_joined_by_their_geometric_mean():
    # The two views' draws have the means (0.8, 0.2) and (0.5, 0.5): odds of 4 and 1, and so of 2.
    probs = torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.7, 0.3], [0.7, 0.3]])
    found = Prediction(probs.log()[:, None], views=2)
    policy = Policy(deferral=DeferralRule(1.0, "entropy", 1, None, 0.95, 0))
    for answer in (found, policy.decide(found.logits, views=2)):
        np.testing.assert_allclose(answer.probs, [[2 / 3, 1 / 3]], atol=1e-6)
        np.testing.assert_allclose(answer.entropy, [entropy([2, 1])], atol=1e-6)


def test_novelty_is_that_of_the_image_as_it_is():
    net, x = convnet().eval(), images()
    novelty = fit_novelty(net, images(40))
    plain, viewed = (predict(net, x, novelty=novelty, views=views) for views in ((), ALL))
    torch.testing.assert_close(viewed.layer_novelty, plain.layer_novelty)


@pytest.mark.parametrize("uncertainty", ["min_entropy", "mutual_information"])
def test_sequential_stopping_sees_every_view_and_matches_the_full_decisions(uncertainty):
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(9, 4)), torch.randn(800, 1, 3, 3)
    net[1].weight.data *= 8
    bnn = BayesianClassifier(net, dataset_size=1, init_scale=0.2)
    bnn.sampling = Sampling(num_samples=128, antithetic=True, views=ALL)
    rule = fit_deferral(full := predict(bnn, x), review_budget=0.2, uncertainty=uncertainty)
    answers = predict_sequential(bnn, x, threshold=rule)
    assert (answers.accept == rule.accept(full)).float().mean() >= 0.99
    assert not (answers.draws_used % 4).any()
    assert answers.draws_used.float().mean() < 96


@pytest.mark.parametrize(
    ("views", "message"),
    [("flip", "a list of names"), (["flop"], "Did you mean flip"), (["flip"], "views need")],
)
def test_bad_views_are_named(views, message):
    with pytest.raises(ValueError, match=message):
        predict(nn.Linear(2, 2), torch.randn(3, 2), views=views)
