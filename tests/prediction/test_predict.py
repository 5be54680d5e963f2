import copy
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from support import bayesian_convnet, convnet, images
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bayes_avu import BayesianClassifier, Ensemble, fit_novelty, load, predict, save, to_arviz
from bayes_avu.errors import SharedStatisticsWarning
from bayes_avu.inference.guide import seeded_draw
from bayes_avu.networks import batchnorm


def with_dropout():
    layers = list(convnet())
    return Ensemble(
        [nn.Sequential(*layers[:3], nn.Dropout2d(0.4), *layers[3:6], nn.Dropout(), layers[6])],
        dropout=True,
    )


MODELS = [bayesian_convnet, convnet, with_dropout, lambda: Ensemble([convnet(), convnet()])]


@pytest.mark.parametrize("make", MODELS)
def test_an_answer_is_the_same_alone_and_in_any_batch(make):
    model, x, y = make(), images(), torch.randint(3, (12,))
    whole = predict(model, (x, y), num_samples=4)
    dataset = TensorDataset(x, y)
    for data in (
        DataLoader(dataset, 5),
        DataLoader(dataset, 1),
        dataset,
        (x.double().numpy(), y.numpy()),
    ):
        parts = predict(model, data, num_samples=4)
        torch.testing.assert_close(parts.logits, whole.logits)
        assert torch.equal(parts.labels, y)
    assert whole.num_draws == 1 or whole.mutual_information.min() > 0


@pytest.mark.parametrize("make", MODELS)
def test_buffers_modes_and_the_global_generator_are_as_before(make):
    model, x = make(), images()
    list(model.modules())[-1].eval()
    modes = [module.training for module in model.modules()]
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    predict(model, DataLoader(x, 5), num_samples=2)
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_seed_fixes_the_draws_and_more_draws_extend_fewer():
    bnn, x = bayesian_convnet(), images()
    few, many = (predict(bnn, x, num_samples=count, seed=3).logits for count in (2, 5))
    assert torch.equal(few, many[:2])
    assert not torch.allclose(few, predict(bnn, x, num_samples=2, seed=4).logits)


def test_draws_have_the_posteriors_mean_and_spread():
    bnn = BayesianClassifier(nn.Linear(1, 2, bias=False), dataset_size=1, init_scale=0.5)
    logits = predict(bnn, torch.ones(1, 1), num_samples=1500).logits[:, 0]
    torch.testing.assert_close(logits.mean(0), bnn.net.weight.detach()[:, 0], atol=0.04, rtol=0)
    torch.testing.assert_close(logits.T.cov(), 0.25 * torch.eye(2), atol=0.04, rtol=0)


def test_antithetic_pairs_mirror_each_other_about_the_mean():
    bnn, x = BayesianClassifier(nn.Linear(2, 2), dataset_size=1, init_scale=0.5), torch.randn(3, 2)
    plain, paired = (predict(bnn, x, num_samples=4, antithetic=flag) for flag in (False, True))
    assert torch.equal(paired.logits[::2], plain.logits[:2])
    torch.testing.assert_close(paired.logits[2:].mean(0), bnn.net(x))
    exported = to_arviz(paired, bnn=bnn).posterior["bias"].values[0]
    torch.testing.assert_close(torch.tensor(exported[2:].mean(0)), bnn.net.bias)


@torch.no_grad()
@pytest.mark.parametrize("mode", ["per_draw", "shared"])
def test_each_draw_equals_an_ordinary_network_with_its_own_or_shared_statistics(mode):
    bnn, x = bayesian_convnet(), images()
    logits = predict(bnn, x, num_samples=3, batchnorm=mode).logits
    for draw in range(3):
        net = copy.deepcopy(bnn.net)
        for name, mean in bnn.means().items():
            net.get_parameter(name).copy_(seeded_draw(name, mean, bnn.scales()[name], 0, draw))
        if mode == "per_draw":
            torch.optim.swa_utils.update_bn([bnn.reference.inputs], net)
        torch.testing.assert_close(logits[draw], net.eval()(x))


def test_statistics_from_several_passes_are_pooled(monkeypatch):
    monkeypatch.setattr(batchnorm, "_ELEMENTS_PER_PASS", 1)
    net = nn.Sequential(nn.BatchNorm2d(2))
    reference = images(64) + torch.linspace(0, 9, 64)[:, None, None, None]
    batchnorm.prepare_for_estimation(net, ["0"])
    found = batchnorm.estimate_statistics(net, ["0"], reference)
    torch.testing.assert_close(found["0.running_mean"], reference.mean((0, 2, 3)))
    torch.testing.assert_close(found["0.running_var"], reference.var((0, 2, 3)), rtol=1e-3, atol=0)


def test_without_reference_inputs_it_warns_and_shares():
    bnn, x = BayesianClassifier(convnet(), dataset_size=10), images()
    with pytest.warns(SharedStatisticsWarning, match="set_reference"):
        warned = predict(bnn, x, num_samples=2)
    assert torch.equal(warned.logits, predict(bnn, x, num_samples=2, batchnorm="shared").logits)


def test_a_list_of_networks_gives_one_draw_each():
    nets, x = [convnet().eval(), convnet().eval()], images()
    torch.testing.assert_close(predict(nets, x).logits, torch.stack([net(x) for net in nets]))


def test_a_users_pyro_model_keeps_its_draws_across_batches_and_its_batchnorm_still():
    features, x = convnet(4), images()

    def model(x, y=None):
        weight = pyro.sample("weight", dist.Normal(torch.zeros(4, 1), 1).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("label", dist.Bernoulli(logits=features(x) @ weight).to_event(1), obs=y)

    guide = AutoNormal(model)
    guide(x, torch.ones(12, 1))
    state = copy.deepcopy(features.state_dict())
    whole, parts = (predict(model, data, guide=guide, num_samples=3) for data in (x, x.split(5)))
    assert whole.logits.shape == (3, 12, 2)
    torch.testing.assert_close(whole.logits, parts.logits)
    torch.testing.assert_close(features.state_dict(), state)
    assert features.training


def test_the_network_never_sees_more_than_fits_in_memory():
    net, sizes = nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2)), []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    predict(
        BayesianClassifier(net, dataset_size=1), torch.randn(500, 4), num_samples=2, max_memory_mb=2
    )
    assert 1 < max(sizes) < 20


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        (torch.zeros(0, 2, 6, 6), {}, "empty"),
        (torch.full((1, 2, 6, 6), torch.nan), {}, "inputs contain NaN"),
        (torch.zeros(1, 2, 6, 6).byte(), {}, "uint8"),
        ([(torch.zeros(2, 2, 6, 6), torch.zeros(3).long())], {}, r"\(3,\).*\(2, 2, 6, 6\)"),
        ([(torch.zeros(2, 2, 6, 6), torch.zeros(2, 2).long())], {}, r"\(2, 2\).*\(2, 3\)"),
        (torch.zeros(1, 2, 6, 6), {"num_samples": 0}, "num_samples"),
    ],
)
def test_bad_input_names_its_cause(data, options, message):
    with pytest.raises(ValueError, match=message):
        predict(bayesian_convnet(), data, **{"num_samples": 2} | options)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, pixel_values, pixel_mask=1):
        return self.head(self.body(pixel_values * pixel_mask))


@pytest.mark.parametrize("select", [None, "head", "*"])
@pytest.mark.parametrize("count", [1, 1100])
def test_a_dict_batchs_other_keys_are_keyword_arguments(select, count):
    model, x, mask = Masked(), torch.randn(count, 4), torch.rand(count, 4).round()
    if select:
        model = BayesianClassifier(model, dataset_size=1, select=select, init_scale=0.3)
    batch = {"pixel_mask": mask.numpy(), "pixel_values": x, "labels": [2] * count}
    batch["path"] = ["a.png"] * count
    novelty = fit_novelty(model, {"x": torch.randn(30, 4), "pixel_mask": torch.ones(30, 4)})
    expected, masked = (
        predict(model, data, num_samples=2, novelty=novelty) for data in (x * mask, [batch])
    )
    torch.testing.assert_close((masked.logits, masked.novelty), (expected.logits, expected.novelty))
    assert masked.labels.unique().tolist() == [2]


def test_keys_that_cannot_reach_the_network_are_named():
    x = torch.randn(5, 4)
    with pytest.warns(UserWarning, match="takes no argument 'mask'"):
        predict(Masked(), {"x": x, "mask": x})
    with pytest.raises(ValueError, match="one row for each example.*pixel_mask"):
        predict(Masked(), {"x": x, "pixel_mask": x[0]})
    with pytest.raises(ValueError, match="but not the other keys"):
        predict(Masked(), {"x": x, "pixel_mask": x}, views=["flip"])


def test_a_pyro_model_gets_a_dict_batchs_other_keys():
    def model(x, y=None, shift=0):
        with pyro.plate("data", len(x)):
            pyro.sample("label", dist.Categorical(logits=x + shift), obs=y)

    x, shift = torch.randn(2, 5, 3)
    found = predict(model, {"x": x, "shift": shift}, guide=lambda x, y, shift: None, num_samples=1)
    torch.testing.assert_close(found.probs, (x + shift).softmax(1))


def test_statistics_that_no_draw_can_change_stay_and_need_no_reference(tmp_path):
    net, x = convnet(), images()
    for _ in range(5):
        net(3 * images() + 1)
    head = BayesianClassifier(net, dataset_size=1, select="6", init_scale=1e-7)
    for reference in (None, images(32)):
        head.set_reference(reference)
        torch.testing.assert_close(predict(head, x, num_samples=2).logits[1], net.eval()(x))

    later = BayesianClassifier(net, dataset_size=1, select="3", init_scale=1e-7)
    later.set_reference(reference)
    net[4].train().momentum = 1.0  # Only this layer follows the Bayesian one.
    net(reference)
    save(tmp_path / "m", later, include_reference=False)
    for model in (later, load(tmp_path / "m", net=convnet())):
        logits = predict(model, x, num_samples=2).logits[1]
        torch.testing.assert_close(logits, net.eval()(x), atol=1e-4, rtol=1e-4)


def test_pixels_of_one_image_form_a_group():
    x, y = torch.randn(5, 2, 4), torch.zeros(5, 2).long()
    y[1, 0] = y[3] = -100
    found = predict(nn.Linear(4, 3), list(zip(x.split(3), y.split(3), strict=True)))
    assert found.outcomes.groups.tolist() == [0, 0, 1, 2, 2, 4, 4]
    assert predict(nn.Linear(4, 3), x[:2]).outcomes.groups.tolist() == [0, 0, 1, 1]
    assert predict(nn.Linear(4, 3), x[:, 0]).groups is None


@pytest.mark.parametrize("with_guide", [False, True])
def test_a_thread_that_trains_meanwhile_keeps_its_random_numbers(with_guide):
    bnn, x, taken = BayesianClassifier(nn.Linear(4, 3), dataset_size=1), torch.randn(6, 4), []

    def take_a_number(*_):
        with ThreadPoolExecutor(1) as other_thread:
            taken.append(other_thread.submit(torch.rand, ()).result())

    def guide(x, y=None):
        take_a_number()
        return bnn.sample_prior()

    options = {"num_samples": 2, "guide": guide if with_guide else None}
    expected = predict(bnn, x, **options).logits
    bnn.net.register_forward_hook(take_a_number)
    taken.clear()
    torch.manual_seed(1)
    torch.testing.assert_close(predict(bnn, DataLoader(x, 3), **options).logits, expected)
    take_a_number()
    torch.manual_seed(1)
    assert len(taken) > 4
    assert taken == [torch.rand(()) for _ in taken]


def test_a_pyro_models_posterior_reaches_arviz_with_views_too():
    def model(x, y=None):
        weight = pyro.sample("weight", dist.Normal(torch.zeros(72, 3), 1).to_event(2))
        with pyro.plate("data", len(x)):
            pyro.sample("label", dist.Categorical(logits=x.flatten(1) @ weight), obs=y)

    x, guide = images(), AutoNormal(model)
    guide(x, torch.zeros(12).long())
    found = predict(model, x.split(5), guide=guide, num_samples=4, views=["flip"])
    weights = torch.tensor(to_arviz(found, prior_predictive=False).posterior["weight"].values[0])
    torch.testing.assert_close(found.logits[3], (x.flip(3).flatten(1) @ weights[3]).log_softmax(1))
