import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy

from bayes_avu import (
    Calibration,
    Prediction,
    expected_entropy,
    mutual_information,
    predictive_entropy,
)


def test_probabilities_are_averaged_and_not_logits():
    prediction = Prediction([[[10.0, 0.0]], [[0.0, 2.0]]])
    assert prediction.probs[0, 0] == pytest.approx(0.560, abs=5e-4)


@given(st.integers(0, 2**31), st.integers(2, 5), st.integers(2, 6), st.floats(0.1, 30))
def test_entropies_match_scipy(seed, draws, classes, deviation):
    torch.manual_seed(seed)
    logits = deviation * torch.randn(draws, 7, classes, dtype=torch.float64)
    probs, prediction = logits.softmax(-1).numpy(), Prediction(logits)
    total, noise = entropy(probs.mean(0), axis=-1), entropy(probs, axis=-1).mean(0)
    for function, value, expected in (
        (predictive_entropy, prediction.entropy, total),
        (expected_entropy, prediction.expected_entropy, noise),
        (mutual_information, prediction.mutual_information, total - noise),
    ):
        np.testing.assert_allclose(value.numpy(), expected, atol=1e-9)
        torch.testing.assert_close(function(logits), value)
        assert (value >= 0).all()


def test_draws_that_are_sure_and_disagree_have_ln_2_of_information():
    prediction = Prediction([[[0.0, -math.inf]], [[-math.inf, 0.0]]])
    assert prediction.mutual_information.item() == pytest.approx(math.log(2))
    assert prediction.expected_entropy.item() == 0


def test_values_in_the_unit_interval_are_logits_unless_the_caller_says_otherwise():
    values = [[0.9, 0.1]]
    assert Prediction(values).confidence.item() == pytest.approx(1 / (1 + math.exp(-0.8)))
    assert Prediction.from_probs(values).confidence.item() == pytest.approx(0.9)
    with pytest.raises(ValueError, match="sum to 1"):
        Prediction.from_probs([[2.0, 1.0]])


def test_it_is_immutable_and_owns_its_data():
    logits = torch.zeros(2, 3)
    prediction = Prediction(logits)
    logits[0, 0] = 9
    prediction.entropy.zero_()
    assert prediction.entropy.tolist() == pytest.approx([math.log(3)] * 2)
    with pytest.raises(AttributeError, match="cannot assign"):
        prediction.logits = logits


def test_one_draw_has_no_mutual_information():
    with pytest.raises(ValueError, match="at least 2 draws"):
        _ = Prediction(torch.zeros(2, 3)).mutual_information


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (torch.zeros(3), None, r"\[example, class\]"),
        (torch.zeros(0, 3), None, "empty"),
        ([[0.0, math.nan]], None, "NaN"),
        (torch.zeros(2, 3), [[0, 1], [1, 1]], r"\(2, 2\).*\(2, 3\)"),
        (torch.zeros(2, 3), [0, -1], "found -1"),
    ],
)
def test_bad_input_names_its_cause(logits, labels, message):
    with pytest.raises(ValueError, match=message):
        Prediction(logits, labels)


def test_novelty_follows_its_examples():
    layers, labels = torch.randn(6, 4), torch.arange(6) % 3
    whole = Prediction(torch.randn(2, 6, 3), layer_novelty=layers).with_labels(labels)
    parts = [whole[4:], whole[:4].with_logits(whole.logits[:, :4] / 2)]
    order = [4, 5, 0, 1, 2, 3]
    joined = Prediction.concatenate(parts)
    assert torch.equal(joined.layer_novelty, layers[order])
    assert torch.equal(joined.labels, labels[order])
    outcomes = type(whole.outcomes).concatenate([part.outcomes for part in parts])
    assert torch.equal(outcomes[1:].novelty, layers.mean(1)[order[1:]])


def test_parts_that_do_not_match_and_bad_novelty_are_named():
    plain = Prediction(torch.randn(2, 3))
    with pytest.raises(ValueError, match="some lack novelty"):
        Prediction.concatenate([plain, Prediction(plain.logits, novelty=[0, 1])])
    with pytest.raises(ValueError, match="same numbers of draws"):
        Prediction.concatenate([plain, Prediction(torch.randn(2, 2, 3))])
    with pytest.raises(ValueError, match="for 2 examples"):
        Prediction(plain.logits, novelty=[0.0])
    with pytest.raises(ValueError, match="novelty contains NaN"):
        Prediction(plain.logits, novelty=[0.0, float("nan")])


def test_groups_survive_slicing_joining_and_calibration():
    prediction = Prediction(torch.randn(2, 4, 3), [0, 1, 2, 0], groups=[7, 7, 3, 9])
    joined = Prediction.concatenate([prediction[:1], prediction[1:]])
    assert Calibration(2.0, 0.5).apply(joined).outcomes[1:].groups.tolist() == [7, 3, 9]
    assert prediction.with_groups(None).groups is None
    with pytest.raises(ValueError, match="groups must be"):
        prediction.with_groups([0, 1])
