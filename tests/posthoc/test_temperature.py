import pytest
import torch
from support import calibrated

from bayes_avu import Prediction, fit_avuts, fit_temperature, fit_threshold, metrics
from bayes_avu.errors import TemperatureBoundWarning


def scaled(prediction, factor):
    return Prediction(prediction.logits * factor, prediction.labels)


def test_temperature_scaling_undoes_a_factor_of_three():
    assert fit_temperature(scaled(calibrated(5000), 3)).temperature == pytest.approx(3, rel=0.05)


def test_the_threshold_is_halfway_between_the_two_mean_uncertainties():
    prediction = Prediction([[3.0, 0], [1.0, 0], [0.5, 0]], [0, 0, 1])
    first, second, wrong = prediction.entropy.tolist()
    assert fit_threshold(prediction) == pytest.approx(((first + second) / 2 + wrong) / 2)


def test_each_draw_is_scaled_before_the_mean():
    prediction = Prediction(5 * torch.randn(4, 200, 3), torch.randint(3, (200,)))
    prediction = Prediction(
        prediction.logits + 4 * torch.eye(3)[prediction.labels], prediction.labels
    )
    calibration = fit_avuts(prediction, uncertainty="mutual_information")
    expected = (prediction.logits / calibration.temperature).softmax(-1).mean(0)
    torch.testing.assert_close(calibration.apply(prediction).probs, expected)


@pytest.mark.parametrize("factor", [0.25, 3])
def test_default_avuts_does_not_collapse_or_depend_on_the_scale(factor):
    prediction = calibrated(2000, spread=8)
    plain, other = fit_avuts(prediction), fit_avuts(scaled(prediction, factor))
    assert plain.objective == "balanced"
    assert fit_temperature(prediction).temperature < plain.temperature < 1.5
    assert other.temperature == pytest.approx(factor * plain.temperature, rel=1e-2)
    assert other.threshold == pytest.approx(plain.threshold, rel=1e-2)


def test_default_avuts_never_sharpens_beyond_the_likelihood_temperature():
    weak = calibrated(2000, spread=1)
    calibration = fit_avuts(weak)
    assert calibration.temperature == fit_temperature(weak).temperature
    assert calibration.objective == "nll"


def test_the_papers_objective_ends_at_the_bound_and_says_what_to_do():
    with pytest.warns(TemperatureBoundWarning, match="lower bound.*balanced"):
        calibration = fit_avuts(scaled(calibrated(1000, spread=6), 2), objective="paper")
    assert calibration.temperature == pytest.approx(0.05, rel=0.02)


def test_counts_raises_hard_avu():
    prediction = scaled(calibrated(1000), 0.3)
    threshold = fit_threshold(prediction)
    calibration = fit_avuts(prediction, objective="counts")
    assert metrics.avu(calibration.apply(prediction), threshold) >= metrics.avu(
        prediction, threshold
    )
    assert calibration.temperature != 1


@pytest.mark.parametrize("fit", [fit_threshold, fit_temperature, fit_avuts])
def test_validation_data_with_no_errors_is_named(fit):
    with pytest.raises(ValueError, match="contain no errors"):
        fit(Prediction(torch.eye(3), [0, 1, 2]))


@pytest.mark.parametrize(("classes", "spread"), [(2, 8.0), (10, 3.0), (10, 12.0)])
def test_avuts_overstates_a_calibrated_models_errors_by_at_most_a_fifth(classes, spread):
    data = calibrated(20_000, classes, spread)
    doubt = 1 - fit_avuts(data).apply(data).confidence.mean().item()
    assert 0.9 < doubt / (1 - metrics.accuracy(data)) < 1.28
