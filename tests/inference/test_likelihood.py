"""Each task trains through stock SVI, and goes to predict, the metrics, AvUTS, files and ArviZ."""

import math
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score, jaccard_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from bayes_avu import (
    AvUCElbo,
    BayesianClassifier,
    BayesianRegressor,
    Calibration,
    Maps,
    Prediction,
    RegressionPrediction,
    fit_avuts,
    fit_deferral,
    fit_temperature,
    load,
    metrics,
    plots,
    predict,
    save,
    to_arviz,
)
from bayes_avu.inference.likelihood import CategoricalLikelihood
from bayes_avu.models import UNet
from bayes_avu.prediction import predictive


def train(bnn, x, y, elbo=None, steps=60, guide=None, rate=0.1):
    elbo = elbo or AvUCElbo(warmup_steps=5)
    optimizer = pyro.optim.ClippedAdam({"lr": rate, "lrd": 0.05 ** (1 / steps), "clip_norm": 1e9})
    svi = pyro.infer.SVI(bnn.model, guide or bnn.guide, optimizer, elbo)
    for _ in range(steps):
        svi.step(x, y)
    return elbo


def pixels(count=6):
    x = torch.randn(count, 3, 5, 7)
    y = (x + 0.5 * torch.randn_like(x)).argmax(1)
    y[:, 0] = 255
    return x, y


def several():
    x = torch.randn(120, 3)
    y = (x + 0.5 * torch.randn_like(x) > 0).float()
    y[::7, 1] = torch.nan
    return x, y


def numbers(targets=2, count=200):
    x = torch.randn(count, 3)
    return x, x[:, :targets] + torch.tensor([0.2, 0.6])[:targets] * torch.randn(count, targets)


SEGMENTING = {"class_axis": 1, "ignore_index": 255}
TASKS = {
    "segmentation": (pixels, lambda: nn.Conv2d(3, 3, 1), BayesianClassifier, SEGMENTING),
    "labels": (several, lambda: nn.Linear(3, 3), BayesianClassifier, {"multi_label": True}),
    "regression": (numbers, lambda: nn.Linear(3, 2), BayesianRegressor, {}),
    "noises": (numbers, lambda: nn.Linear(3, 4), BayesianRegressor, {"heteroscedastic": True}),
}
AXES = {
    "segmentation": ("example", "height", "width"),
    "labels": ("example", "label_index"),
    "regression": ("example", "target_index"),
    "noises": ("example", "target_index"),
}


def task(name):
    data, network, kind, options = TASKS[name]
    x, y = data()
    return kind(network(), dataset_size=len(x), **options), x, y


@pytest.mark.parametrize("name", TASKS)
def test_the_whole_way(name, tmp_path):
    bnn, x, y = task(name)
    elbo = train(bnn, x, y, AvUCElbo(warmup_steps=5, num_particles=2, vectorize_particles=True))
    assert elbo.terms.avuc > 0
    answer = predict(bnn, (x, y), num_samples=6)
    calibration = fit_avuts(answer)
    calibrated = calibration.apply(answer)
    assert metrics.accuracy(calibrated) > 0.65
    save(tmp_path / "m", bnn, calibration=calibration)
    loaded = load(tmp_path / "m", net=TASKS[name][1]())
    assert type(loaded) is type(bnn)
    assert loaded.kl().item() == pytest.approx(bnn.kl().item())
    again = predict(loaded, (x, y), num_samples=6, calibration=loaded.calibration)
    assert metrics.nll(again) == pytest.approx(metrics.nll(calibrated))
    assert fit_deferral(answer.outcomes, review_budget=0.2).accept(again).shape == y.shape
    data = to_arviz(calibrated, bnn=bnn)
    assert all(figure.dims == AXES[name] for figure in data.uncertainty.data_vars.values())
    assert next(iter(data.log_likelihood.data_vars.values())).shape == (1, 6, *y.shape)
    assert type(bnn.posterior_as_prior(dataset_size=5)) is type(bnn)


@pytest.mark.parametrize("name", ["segmentation", "labels", "regression"])
def test_other_guides_and_nuts(name):
    bnn, x, y = task(name)
    guide = pyro.infer.autoguide.AutoNormal(bnn.model, init_loc_fn=bnn.init_to_means)
    train(bnn, x, y, guide=guide)
    kernel = pyro.infer.NUTS(bnn.model, init_strategy=bnn.init_to_means, max_tree_depth=3)
    mcmc = pyro.infer.MCMC(kernel, num_samples=8, warmup_steps=25, disable_progbar=True)
    mcmc.run(x, y)
    by_guide = metrics.nll(predict(bnn, (x, y), guide=guide, num_samples=8))
    assert metrics.nll(predict(bnn, (x, y), samples=mcmc)) == pytest.approx(by_guide, abs=0.15)


def nll_of(net, x, y, **options):
    bnn = BayesianClassifier(net, dataset_size=len(x), init_scale=1e-7, **options)
    elbo = AvUCElbo(beta=0)
    elbo.loss(bnn.model, bnn.guide, x, y)
    return elbo.terms


def test_the_likelihoods_are_torchs_losses():
    (x, y), net = pixels(), nn.Conv2d(3, 3, 1)
    whole = cross_entropy(net(x), y, ignore_index=255, reduction="sum").item()
    for masks in (y, y[:, None], y.byte(), y.float().numpy()):
        assert nll_of(net, x, masks, **SEGMENTING).nll == pytest.approx(whole, rel=1e-4)
    one, masks = nn.Conv2d(3, 1, 1), (x[:, :1] > 0).float()
    binary = binary_cross_entropy_with_logits(one(x), masks, reduction="sum").item()
    assert nll_of(one, x, masks, class_axis=1).nll == pytest.approx(binary, rel=1e-4)
    (x, y), net = several(), nn.Linear(3, 3)
    known = binary_cross_entropy_with_logits(net(x), y, reduction="none").nansum().item()
    assert nll_of(net, x, y, multi_label=True).nll == pytest.approx(known, rel=1e-4)


def test_class_weights_are_torchs_and_leave_the_kl_alone():
    (x, y), net, weights = pixels(), nn.Conv2d(3, 3, 1), torch.tensor([1.0, 20, 3])
    terms = nll_of(net, x, y, class_weight=weights, **SEGMENTING)
    mean = cross_entropy(net(x), y, weights, ignore_index=255).item()
    assert terms.nll == pytest.approx(mean * (y != 255).sum().item(), rel=1e-4)
    assert terms.kl == nll_of(net, x, y, **SEGMENTING).kl


@pytest.mark.parametrize(
    ("name", "kind", "options", "message"),
    [
        ("segmentation", BayesianClassifier, {"ignore_index": 255}, "class_axis=1"),
        ("segmentation", BayesianClassifier, {"class_axis": 1}, "ignore_index="),
        ("segmentation", BayesianClassifier, {"class_axis": 4}, "class_axis=4"),
        ("segmentation", BayesianClassifier, SEGMENTING | {"class_weight": [1, 2]}, "each of 3"),
        ("regression", BayesianClassifier, {}, "BayesianRegressor"),
        ("regression", BayesianRegressor, {"targets": 3}, "targets="),
        ("noises", BayesianRegressor, {}, "heteroscedastic=True"),
    ],
)
def test_an_error_names_the_argument_to_use(name, kind, options, message):
    data, network, *_ = TASKS[name]
    with pytest.raises(ValueError, match=message):
        train(kind(network(), dataset_size=9, **options), *data(), steps=1)


def test_a_likelihood_of_ones_own_trains_but_is_not_saved(tmp_path):
    class Reversed(CategoricalLikelihood):
        def read(self, outputs):
            return -outputs

    x = torch.randn(50, 3)
    bnn = BayesianClassifier(nn.Linear(3, 3), dataset_size=50, likelihood=Reversed())
    train(bnn, x, x.argmax(1))
    assert (bnn.net(x).argmin(1) == predict(bnn, x).predicted).float().mean() > 0.9
    with pytest.raises(ValueError, match="likelihood of your own"):
        save(tmp_path / "m", bnn)


def test_maps_keep_the_images_shape_and_score_as_scikit_learn_does():
    x, y = pixels()
    bnn = BayesianClassifier(UNet(3, width=2), dataset_size=6, **SEGMENTING)
    bnn.set_reference(x)
    answer = predict(bnn, (x, y), num_samples=4)
    assert answer.entropy.shape == answer.mutual_information.shape == y.shape
    known = y[y != 255], answer.predicted[y != 255]
    assert metrics.dice(answer) == pytest.approx(f1_score(*known, average="macro"))
    assert metrics.iou(answer, 2) == pytest.approx(jaccard_score(*known, average=None)[2])
    share = ((answer.predicted != y) & (y != 255)).sum((1, 2)) / 28
    assert answer.whole(0.7).correct.equal(share <= 0.7)
    assert len(plots.segmentation(answer, x, count=2).axes) == 11


def test_pavpu_by_hand():
    logits = torch.zeros(1, 1, 2, 8, 2)
    logits[..., 1] = torch.tensor([9, 9, 0.1, 0.1, -9, -9, -0.1, -0.1])
    labels = torch.ones(1, 2, 8).long()
    assert metrics.pavpu(Prediction(logits, labels), 0.3, patch=2) == 0.5
    labels[..., 2:4] = -100
    assert metrics.pavpu(Prediction(logits, labels), 0.3, patch=2) == pytest.approx(2 / 3)


def test_maps_too_large_for_their_logits_have_the_same_figures(monkeypatch):
    bnn, x, y = task("segmentation")
    calibration = Calibration(2.0, 0.5)
    whole = predict(bnn, (x, y), num_samples=4, calibration=calibration)
    for name, count in (("_MOST_LOGITS", 100), ("_SAMPLED_LOGITS", 1200), ("_LOGITS_AT_ONCE", 250)):
        monkeypatch.setattr(predictive, name, count)
    maps = predict(bnn, (x, y), num_samples=4, calibration=calibration)
    assert isinstance(maps, Maps)
    for name in ("predicted", "confidence", "entropy", "mutual_information", "expected_entropy"):
        torch.testing.assert_close(getattr(maps, name), getattr(whole, name))
    for metric in (metrics.nll, metrics.ece, metrics.dice, metrics.pavpu, metrics.aurc):
        assert metric(maps) == pytest.approx(metric(whole), rel=1e-4)
    assert 50 < len(maps.sample) < 110
    assert fit_temperature(maps, bounds=(1e-3, 1e5)).temperature > 0
    assert to_arviz(maps, bnn=bnn).uncertainty["entropy"].shape == y.shape
    with pytest.raises(ValueError, match="calibration="):
        calibration.apply(maps)


def test_each_label_is_a_task_of_its_own():
    logits = 3 * torch.randn(4000, 2)
    y = torch.bernoulli((logits / torch.tensor([1.0, 3.0])).sigmoid())
    y[::2, 0] = torch.nan
    answer = predict(nn.Identity(), (logits, y), multi_label=True)
    torch.testing.assert_close(answer.probs, logits.sigmoid())
    parts = [answer.of_label(label) for label in range(2)]
    assert list(map(len, parts)) == [2000, 4000]
    assert [fit_temperature(part).temperature for part in parts] == pytest.approx([1, 3], rel=0.12)


def test_a_regression_finds_least_squares_and_each_targets_noise():
    x, y = numbers()
    solution = torch.linalg.lstsq(x[:150], y[:150]).solution
    noise = (x[:150] @ solution - y[:150]).std(0)
    y[150:] = torch.nan
    bnn = BayesianRegressor(nn.Linear(3, 2, bias=False), dataset_size=200)
    elbo = train(bnn, x, y, AvUCElbo(), steps=200)
    torch.testing.assert_close(bnn.means()["weight"], solution.T, atol=0.04, rtol=0)
    torch.testing.assert_close(predict(bnn, x).aleatoric_std[0], noise, atol=0, rtol=0.1)
    assert 0.3 < elbo.tolerance < 0.8


@pytest.mark.parametrize("shape", [(200,), (200, 1)])
@pytest.mark.parametrize("flat", [False, True])
def test_one_target_comes_back_as_it_was_given(shape, flat):
    x, y = numbers(1)
    net = nn.Sequential(nn.Linear(3, 1), nn.Flatten(0) if flat else nn.Identity())
    bnn = BayesianRegressor(net, dataset_size=200)
    train(bnn, x, y.view(shape), steps=40)
    answer = predict(bnn, (x, y.view(shape)))
    assert answer.mean.shape == answer.std.shape == answer.interval()[0].shape == shape
    assert metrics.rmse(answer) < 0.3
    assert predict(bnn, x).mean.shape == (200,)


def test_a_mixture_of_normals_against_scipy():
    means, noises, y = torch.randn(5, 7).double(), torch.rand(5, 7).double() + 0.1, torch.randn(7)
    answer = RegressionPrediction(means, noises, y.double())
    low, high = answer.interval(0.8)
    np.testing.assert_allclose(stats.norm.cdf(low, means, noises).mean(0), 0.1, atol=1e-6)
    np.testing.assert_allclose(stats.norm.cdf(high, means, noises).mean(0), 0.9, atol=1e-6)
    density = stats.norm.pdf(y, means, noises).mean(0)
    assert metrics.nll(answer) == pytest.approx(-np.log(density).mean())
    torch.testing.assert_close(answer.std**2, (means**2 + noises**2).mean(0) - answer.mean**2)
    torch.testing.assert_close(answer.scaled(3).std, 3 * answer.std)
    with pytest.raises(ValueError, match="with_tolerance"):
        fit_deferral(answer, review_budget=0.1)


def test_avuts_widens_a_deviation_that_is_too_narrow():
    noise = torch.rand(5000) + 0.2
    answer = RegressionPrediction(torch.zeros(1, 5000), noise[None] / 2, noise * torch.randn(5000))
    assert fit_temperature(answer).temperature == pytest.approx(2, rel=0.03)
    low, high = fit_avuts(answer).apply(answer).interval(0.9)
    assert 0.88 < ((low < answer.targets) & (answer.targets < high)).float().mean() < 0.96


def test_a_pyro_model_with_a_normal_site():
    def model(x, y=None):
        weight = pyro.sample("weight", dist.Normal(torch.zeros(3), 1).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x @ weight, 0.2), obs=y)

    x, y = numbers(1)
    guide = pyro.infer.autoguide.AutoNormal(model)
    elbo = train(SimpleNamespace(model=model), x, y[:, 0], AvUCElbo(tolerance=0.2), 100, guide)
    assert elbo.terms.avuc > 0
    answer = predict(model, (x, y[:, 0]), guide=guide)
    assert metrics.nll(answer) == pytest.approx(math.log(0.2) + 1.419, abs=0.15)


class TwoInputs(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = nn.Linear(3, 3), wrap

    def forward(self, *, right, left):
        return self.wrap(self.layer(left - right))


@pytest.mark.parametrize("wrap", [lambda z: {"out": z}, lambda z: SimpleNamespace(logits=z)])
@pytest.mark.parametrize("noise", ["shared", "flipout"])
def test_a_dict_is_keyword_arguments_and_an_output_may_hold_its_logits(wrap, noise):
    x = {"left": torch.randn(80, 3), "right": torch.randn(80, 3)}
    y = (x["left"] - x["right"]).argmax(1)
    bnn = BayesianClassifier(TwoInputs(wrap), dataset_size=80, noise=noise)
    train(bnn, x, y, AvUCElbo(num_particles=2), steps=25)
    assert metrics.accuracy(predict(bnn, (x, y))) > 0.8
    assert predict(bnn, x | {"labels": y}).logits.equal(predict(bnn, (x, y)).logits)


def test_a_hugging_face_classifier_needs_no_wrapper():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    net = BertForSequenceClassification(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    x = {"attention_mask": torch.ones(12, 5).long(), "input_ids": torch.randint(9, (12, 5))}
    x["attention_mask"][:, 3:] = 0
    bnn = BayesianClassifier(net, dataset_size=12, select="classifier", init_scale=1e-7)
    train(bnn, x, torch.arange(12) % 2, steps=2, rate=0.01)
    expected = bnn.mean_network()(**x).logits
    torch.testing.assert_close(
        predict(bnn, x, num_samples=2).logits[1], expected, atol=1e-4, rtol=0
    )


def test_texts_of_several_lengths_give_one_row_a_token():
    batches = [(torch.randn(2, length, 4), torch.zeros(2, length).long()) for length in (1, 2)]
    assert predict(nn.Linear(4, 3), batches).groups.tolist() == [0, 1, 2, 2, 3, 3]
