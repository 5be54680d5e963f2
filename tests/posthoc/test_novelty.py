import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf
from support import convnet, images
from torch import nn

from bayes_avu import (
    Novelty,
    Prediction,
    fit_avuts,
    fit_novelty,
    fit_temperature,
    load,
    metrics,
    predict,
    save,
)
from bayes_avu.posthoc.novelty import Gaussian, WatchedLayer


def test_the_distance_is_ledoit_and_wolfs():
    points = torch.randn(450, 6) @ torch.randn(6, 6)
    fitting, new = points[:400], points[400:]
    gaussian = Gaussian.fit(fitting)
    wanted = LedoitWolf().fit(fitting / gaussian.scale).mahalanobis(new / gaussian.scale) / 6
    np.testing.assert_allclose(gaussian.log_distance(new), np.log(wanted), atol=0.02)


def test_with_fewer_images_than_channels_new_ones_are_usual_and_shifted_ones_are_not():
    net = nn.Sequential(nn.Linear(50, 300), nn.ReLU(), nn.Linear(300, 3))
    novelty = fit_novelty(net, torch.randn(30, 50))
    usual, shifted = (
        predict(net, own * torch.randn(300, 50), novelty=novelty).novelty for own in (1, 2)
    )
    assert abs(usual.mean()) < 0.7
    assert 0.5 < usual.std() < 2
    assert shifted.quantile(0.05) > usual.quantile(0.99)


@pytest.mark.parametrize(("count", "junk", "size"), [(20, 1, 50), (100, 5, 20), (1000, 20, 1e4)])
def test_a_few_junk_frames_change_no_novelty(count, junk, size):
    clean, strange = torch.randn(count, 24), torch.randn(100, 24) + 2
    frames = size * (1 + 0.1 * torch.randn(junk, 24))
    wanted, found = (
        Novelty.fit([WatchedLayer("layer")], [points]).score([strange])
        for points in (clean, torch.cat([frames, clean]))
    )
    assert wanted.median() > 3
    torch.testing.assert_close(found, wanted)


def test_a_small_class_that_looks_different_stays_familiar():
    points = torch.randn(200, 24) + 20 * (torch.arange(200) < 20)[:, None]
    assert (
        Novelty.fit([WatchedLayer("layer")], [points]).score([torch.randn(50, 24) + 20]).median()
        < 3
    )


def test_it_ignores_neighbours_and_is_stored_with_the_model(tmp_path):
    net, x = convnet(), images()
    novelty = fit_novelty(net, images(60))
    wanted = predict(net, x, novelty=novelty).novelty
    save(tmp_path / "m", net, novelty=novelty)
    among_others = predict(load(tmp_path / "m", net=convnet()), torch.cat([x, 50 * images()]))
    torch.testing.assert_close(among_others.novelty[:12], wanted, atol=1e-4, rtol=1e-4)


def overconfident(count, shift, slope=0.2):
    """The right temperature is 1.5 × exp(slope × novelty)."""
    novelty, logits = torch.randn(count) + shift * torch.rand(count), 3 * torch.randn(count, 5)
    labels = logits.softmax(-1).multinomial(1)[:, 0]
    return Prediction(logits * 1.5 * (slope * novelty[:, None]).exp(), labels, novelty=novelty)


@pytest.mark.parametrize("fit", [fit_temperature, fit_avuts])
def test_the_adaptive_temperature_recovers_the_true_one_above_its_floor(fit):
    clean, test = overconfident(3000, 0), overconfident(3000, 8)
    calibration = fit(clean, shifted=overconfident(3000, 8))
    found = calibration.temperatures(torch.tensor([[-3.0], [0.0], [3.0], [8.0]]))[:, 0].tolist()
    assert found[:2] == pytest.approx([1.1 * fit_temperature(clean).temperature] * 2, rel=0.01)
    assert found[2:] == pytest.approx([1.5 * math.exp(0.6), 1.5 * math.exp(1.6)], rel=0.12)
    assert calibration.slopes[0] == pytest.approx(0.2, abs=0.03)
    assert metrics.ece(calibration.apply(test)) < metrics.ece(fit(clean).apply(test)) / 3
    with pytest.raises(ValueError, match="novelty"):
        calibration.apply(Prediction(test.logits))


def test_a_very_strange_input_is_never_made_surer():
    calibration = fit_avuts(overconfident(1000, 0, -0.2), shifted=overconfident(1000, 8, -0.2))
    strange = Prediction(torch.randn(3, 5), novelty=torch.tensor([5.0, 100.0, 1e6]))
    assert (calibration.apply(strange).confidence <= strange.confidence + 1e-6).all()
    falling = replace(calibration, temperature=1.0, centre=(0,), slopes=(-0.2,), bounds=(0.05, 20))
    assert falling.temperatures(torch.tensor([[1.0]])) < 1
    assert (falling.apply(strange).confidence <= strange.confidence + 1e-6).all()
