import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from support import calibrated

from bayes_avu import Prediction, metrics
from bayes_avu.metrics import assign_bins


def binary(confidences, right):
    return Prediction.from_probs([[c, 1 - c] for c in confidences], [int(not r) for r in right])


def test_a_confidence_of_one_shares_the_last_bin():
    assert metrics.ece(binary([0.95, 1.0], [True, False]), bins=10) == pytest.approx(0.475)


def test_bins_are_closed_above_and_drop_nothing():
    values = torch.tensor([0.0, 0.1, 0.1001, 1.0, 1 + 1e-7])
    assert assign_bins(values, 10).tolist() == [0, 0, 1, 9, 9]
    assert metrics.uce(binary([1.0, 1.0], [True, False])) == pytest.approx(0.5)


def test_tied_confidences_stay_in_one_equal_mass_bin():
    prediction = binary([0.9] * 30, [True] * 15 + [False] * 15)
    assert metrics.ece(prediction, binning="equal_mass") == pytest.approx(0.4)


def test_equal_mass_bins_hold_equal_numbers():
    assert assign_bins(torch.rand(60) ** 3, 15, "equal_mass").bincount().tolist() == [4] * 15


def test_the_class_count_comes_from_the_logits():
    prediction = Prediction(torch.tensor([[0.0, 0.0, -math.inf, -math.inf]]), [0])
    assert metrics.uce(prediction) == pytest.approx(math.log(2) / math.log(4))


@given(st.integers(0, 2**31), st.integers(1, 20))
def test_scores_match_independent_computations(seed, bins):
    torch.manual_seed(seed)
    logits, labels = 2 * torch.randn(3, 50, 4).double(), torch.randint(4, (50,))
    prediction, probs = Prediction(logits, labels), logits.softmax(-1).mean(0)
    confidence, right = probs.amax(-1), (probs.argmax(-1) == labels).double()
    doubt = -(probs * probs.log()).sum(-1) / math.log(4)

    def binned(claimed, happened):
        members = ((claimed > b / bins) & (claimed <= (b + 1) / bins) for b in range(bins))
        return sum((claimed - happened)[inside].sum().abs().item() for inside in members) / 50

    assert metrics.accuracy(prediction) == pytest.approx(right.mean().item())
    assert metrics.nll(prediction) == pytest.approx(
        log_loss(labels.tolist(), probs.tolist(), labels=range(4))
    )
    brier = (probs - torch.eye(4)[labels]).square().sum(-1).mean().item()
    assert metrics.brier(prediction) == pytest.approx(brier)
    assert metrics.ece(prediction, bins) == pytest.approx(binned(confidence, right))
    assert metrics.uce(prediction, bins) == pytest.approx(binned(doubt, 1 - right))


def test_a_calibrated_model_has_almost_no_ece():
    assert metrics.ece(calibrated(20_000)) < 0.012


def test_avu_and_its_conditional_rates_count_the_four_cases():
    # At 0.5 nats, 0.99 is certain and 0.6 is not: 3 AC, 1 AU, 2 IC, 4 IU.
    prediction = binary([0.99] * 3 + [0.6] + [0.99] * 2 + [0.6] * 4, [True] * 4 + [False] * 6)
    assert metrics.avu(prediction, 0.5) == pytest.approx(7 / 10)
    assert metrics.p_accurate_given_certain(prediction, 0.5) == pytest.approx(3 / 5)
    assert metrics.p_uncertain_given_inaccurate(prediction, 0.5) == pytest.approx(4 / 6)
    assert metrics.avu_curve(prediction).avu.tolist() == pytest.approx([0.7] * 20 + [0.4])
    assert metrics.avu_area(prediction) == pytest.approx((19 * 0.7 + 0.55) / 20)


def test_selective_prediction_on_four_examples():
    prediction = binary([0.9, 0.8, 0.7, 0.6], [True, False, True, False])
    curve = metrics.risk_coverage(prediction)
    assert curve.coverage.tolist() == [0.25, 0.5, 0.75, 1]
    assert curve.risk.tolist() == pytest.approx([0, 1 / 2, 1 / 3, 1 / 2])
    assert metrics.aurc(prediction) == pytest.approx(1 / 3)
    assert metrics.error_auroc(prediction) == 0.75
    assert math.isnan(metrics.error_auroc(binary([0.9], [True])))


def test_detection_names_both_areas_under_precision_and_recall():
    scores = metrics.detection_scores(torch.arange(9.0), torch.tensor([6.5]))
    assert scores.auroc == pytest.approx(7 / 9)
    assert scores.aupr_out == pytest.approx(1 / 3)
    assert scores.aupr_in == pytest.approx((7 + 8 / 9 + 9 / 10) / 9)
    assert scores.fpr_at_95_tpr == 1
    assert scores.detection_accuracy == pytest.approx((7 / 9 + 1) / 2)


def test_labels_are_asked_for():
    with pytest.raises(ValueError, match="needs labels"):
        metrics.ece(Prediction(torch.zeros(2, 2)))
