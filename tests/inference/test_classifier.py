import copy
import gc
import subprocess
import sys
import weakref

import pyro
import pytest
import torch
import torchvision
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from support import bayesian_convnet, convnet, images
from torch import nn

from bayes_avu import AvUCElbo, BayesianClassifier, predict


def train(bnn, steps=2, elbo=None):
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.01}), elbo or AvUCElbo(threshold=0.5))
    for _ in range(steps):
        svi.step(images(), torch.randint(3, (12,)))
    return svi


def values(module):
    return [parameter.detach().clone() for parameter in module.parameters()]


def all_moved(before, module):
    return not any(map(torch.equal, before, module.parameters()))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def odd_convolutions():
    first = nn.Conv2d(4, 4, (3, 1), padding=(1, 0), groups=2, padding_mode="reflect")
    return nn.Sequential(first, nn.Flatten(), nn.Linear(36, 3))


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 3))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (odd_convolutions, lambda: torch.randn(4, 4, 3, 3)),
        (lambda: odd_convolutions().double(), lambda: torch.randn(4, 4, 3, 3).double()),
        (transformer, lambda: torch.randn(4, 3, 8)),
        (Tied, lambda: torch.randint(5, (4, 2))),
        (lambda: torchvision.models.resnet18(num_classes=3), lambda: torch.randn(4, 3, 32, 32)),
    ],
)
def test_any_network_is_reproduced_at_zero_scale_and_trains_as_a_copy(make, inputs):
    net, x = make().eval(), inputs()
    before, expected = values(net), net(x).detach()
    bnn = BayesianClassifier(net, dataset_size=10, init_scale=1e-8)
    for count in (1, 4):
        logits = predict(bnn, x[:count], num_samples=2, batchnorm="shared").logits
        torch.testing.assert_close(logits[1], expected[:count], atol=1e-4, rtol=0)
    labels = torch.zeros(expected.shape[:-1], dtype=torch.long)
    AvUCElbo(threshold=0.5).loss_and_grads(bnn.model, bnn.guide, x, labels)
    assert all(parameter.grad.abs().sum() > 0 for parameter in bnn.parameters())
    assert all(map(torch.equal, before, net.parameters()))
    assert all(parameter.grad is None for parameter in net.parameters())


def test_tied_weights_get_one_site_and_one_draw():
    bnn = BayesianClassifier(Tied(), dataset_size=10, select="head.weight", init_scale=1.0)
    tokens = torch.arange(5)
    trace = poutine.trace(bnn.model).get_trace(tokens)
    assert bnn.bayesian_names == ["embedding.weight"]
    weight = trace.nodes["embedding.weight"]["value"]
    torch.testing.assert_close(
        trace.nodes["_RETURN"]["value"], weight @ weight.T + bnn.net.head.bias
    )


def test_it_recovers_a_posterior_known_by_quadrature():
    class Slope(nn.Module):
        def __init__(self):
            super().__init__()
            self.slope = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return torch.cat([torch.zeros_like(x), self.slope * x], 1)

    x = torch.randn(60, 1)
    y = torch.bernoulli(x[:, 0].sigmoid()).long()
    grid = torch.linspace(-4, 5, 2000)
    density = (
        nn.functional.logsigmoid(grid * x * (2 * y[:, None] - 1)).sum(0) - grid**2 / 2
    ).softmax(0)
    mean = (density * grid).sum()
    bnn = BayesianClassifier(Slope(), dataset_size=60, kl_weight=1, init_scale=0.5)
    optimizer = torch.optim.Adam(bnn.parameters())
    elbo = AvUCElbo(0, num_particles=16, vectorize_particles=True)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 0.08 * (1 - step / 200)
        optimizer.zero_grad()
        elbo.loss_and_grads(bnn.model, bnn.guide, x, y)
        optimizer.step()
    assert bnn.means()["slope"].item() == pytest.approx(mean.item(), abs=0.04)
    deviation = (density * (grid - mean) ** 2).sum().sqrt()
    assert bnn.scales()["slope"].item() == pytest.approx(deviation.item(), rel=0.1)


def test_two_models_train_apart_and_survive_copying_loading_and_a_cleared_store():
    first, second = bayesian_convnet(), bayesian_convnet()
    train(first)
    held = values(first)
    for bnn in (second, copy.deepcopy(first)):
        before = values(bnn)
        train(bnn, elbo=Trace_ELBO())
        assert all_moved(before, bnn)
    assert all(map(torch.equal, held, first.parameters()))

    svi = train(second)
    second.load_state_dict(first.state_dict())
    svi.evaluate_loss(images(), torch.zeros(12).long())
    assert all(map(torch.equal, held, second.parameters()))
    pyro.clear_param_store()
    svi.step(images(), torch.randint(3, (12,)))
    assert all_moved(held, second)
    assert len(svi.optim.get_state()) == len(held)


def test_dropped_models_are_freed():
    bnn = bayesian_convnet()
    train(bnn)
    predict(bnn, images(), num_samples=2)
    references = [weakref.ref(thing) for thing in (bnn, *bnn.parameters())]
    del bnn
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_all_parameters_exist_from_the_start():
    bnn = bayesian_convnet()
    before = set(bnn.parameters())
    train(bnn)
    assert set(bnn.parameters()) == before
    assert len(before) == len(list(convnet().parameters())) + len(bnn.bayesian_names)


def test_moped_starts_at_the_weights_floors_the_scale_and_moves_with_the_model():
    net = nn.Linear(2, 2, bias=False)
    net.weight.data = torch.tensor([[0.0, 1e-20], [-2.0, 300.0]])
    bnn = BayesianClassifier(net, dataset_size=1, moped_delta=0.5).double()
    assert bnn.scales()["weight"].flatten().tolist() == pytest.approx(
        [1e-8, 1e-8, 1, 150], rel=1e-3
    )
    torch.testing.assert_close(bnn.priors()["weight"].mean, net.weight.detach().double())
    assert bnn.kl().isfinite()
    assert bnn.to("meta").priors()["weight"].mean.is_meta


@pytest.mark.parametrize(
    ("select", "names"),
    [
        (None, ["0.weight", "0.bias", "3.weight", "6.weight", "6.bias"]),
        ("6", ["6.weight", "6.bias"]),
        (["1.*", "6.bias"], ["1.weight", "1.bias", "6.bias"]),
        (lambda name: name == "3.weight", ["3.weight"]),
    ],
)
def test_select_picks_the_sample_sites(select, names):
    bnn = bayesian_convnet(select=select)
    assert poutine.trace(bnn.guide).get_trace(images()).stochastic_nodes == names


def test_pyros_own_predictive_works():
    bnn = bayesian_convnet().eval()
    samples = Predictive(bnn.model, guide=bnn.guide, num_samples=5, parallel=True)(images())
    assert samples["obs"].shape == (5, 12)


def test_training_collects_reference_inputs_and_evaluation_leaves_no_trace():
    bnn = BayesianClassifier(convnet(), dataset_size=100)
    svi = train(bnn, steps=24)
    assert bnn.reference.inputs.shape == (256, 2, 6, 6)
    assert len(bnn.reference.inputs.unique(dim=0)) == 256
    state = copy.deepcopy(bnn.state_dict())
    svi.evaluate_loss(images(), torch.zeros(12).long())
    torch.testing.assert_close(bnn.state_dict(), state, atol=0, rtol=0)
    bnn.set_reference(fixed := images())
    train(bnn)
    assert torch.equal(bnn.reference.inputs, fixed)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.zeros(4, 2, 6, 6), torch.zeros(4, 2).long(), r"\(4, 2\).*\(4, 3\)"),
        (torch.zeros(4, 2, 6, 6), torch.full((4,), 3), "found 3"),
        (torch.full((4, 2, 6, 6), torch.nan), torch.zeros(4).long(), "inputs contain NaN"),
        (torch.zeros(0, 2, 6, 6), torch.zeros(0).long(), "empty"),
    ],
)
def test_bad_batches_name_their_cause(x, y, message):
    bnn = bayesian_convnet()
    with pytest.raises(ValueError, match=message):
        AvUCElbo().loss(bnn.model, bnn.guide, x, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": "fc"}, "'fc' matches no.*0.weight"),
        ({"dataset_size": 0}, "dataset_size"),
        ({"prior_scale": 0}, "prior_scale"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bayesian_convnet(**options)


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_fit_with_its_own_generator_repeats_and_leaves_the_global_one_alone(vectorize):
    net, x, y = nn.Linear(4, 3), torch.randn(12, 4), torch.arange(12) % 3

    def loss(seed):
        bnn = BayesianClassifier(net, dataset_size=12, init_scale=1.0)
        bnn.generator = torch.Generator().manual_seed(seed)
        elbo = AvUCElbo(threshold=0.5, num_particles=2, vectorize_particles=vectorize)
        return elbo.loss_and_grads(bnn.model, bnn.guide, x, y)

    before = torch.get_rng_state()
    assert loss(0) == loss(0) != loss(1)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_tensor_of_zeros_is_bayesian_under_moped_too():
    net = nn.Linear(4, 3)
    nn.init.zeros_(net.weight)
    scales = BayesianClassifier(net, dataset_size=1, moped_delta=0.1, init_scale=0.02).scales()
    torch.testing.assert_close(scales["weight"], torch.full((3, 4), 0.02))
    torch.testing.assert_close(scales["bias"], 0.1 * net.bias.abs())


@pytest.mark.parametrize("fixed", [False, True])
def test_training_that_resumes_from_a_state_dict_predicts_as_if_it_never_stopped(fixed):
    whole, resumed = (BayesianClassifier(convnet(), dataset_size=100) for _ in range(2))
    whole.set_reference(images() if fixed else None)
    for _ in range(3):
        whole(images(200))
    resumed.load_state_dict(whole.state_dict())
    for bnn in (whole, resumed):
        torch.manual_seed(1)
        bnn(images(200))
    x = images()
    assert torch.equal(*(predict(bnn, x, num_samples=2).logits for bnn in (whole, resumed)))


def test_a_state_dict_of_release_0_3_loads():
    bnn = BayesianClassifier(
        nn.Linear(2, 3, bias=False),
        dataset_size=1,
        moped_delta=0.1,
        prior_scale=pyro.distributions.HalfNormal(1.0),
    )
    state = {name: torch.randn(3, 2) for name in ("net.weight", "raw_scales.0", "prior_means.0")}
    state["given_priors.posteriors.0"] = torch.randn(2)
    state["reference._extra_state"] = torch.randn(5, 2)
    bnn.load_state_dict(state)
    torch.testing.assert_close({name: bnn.state_dict()[name] for name in state}, state)
    torch.testing.assert_close(bnn.priors()["weight"].mean, state["prior_means.0"])


def test_the_elbo_loads_nothing_of_prediction_posthoc_or_data():
    program = "import sys; from bayes_avu import AvUCElbo; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    folders = {name.split(".")[1] for name in modules if name.startswith("bayes_avu.")}
    assert "inference" in folders
    assert not folders & {"prediction", "posthoc", "data", "deploy", "storage"}
