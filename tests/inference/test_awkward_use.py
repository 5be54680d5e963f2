"""Networks, data and Pyro programs as people really write them."""

import copy

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.contrib.autoname import scope
from support import bayesian_convnet, calibrated, convnet, images
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from bayes_avu import (
    AvUCElbo,
    BayesianClassifier,
    corrupt,
    load,
    metrics,
    predict,
    predict_sequential,
    save,
)


class Recomputing(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.last, self.reentrant = (
            nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
            nn.Linear(4, 3),
            reentrant,
        )

    def forward(self, x):
        if self.reentrant is None:
            return self.last(self.inner(x))
        return self.last(checkpoint(self.inner, x, use_reentrant=self.reentrant))


def gradients(reentrant):
    torch.manual_seed(0)
    bnn, x = (
        BayesianClassifier(Recomputing(reentrant), dataset_size=6, init_scale=0.5),
        torch.randn(6, 4),
    )
    AvUCElbo().differentiable_loss(
        bnn.model, bnn.guide, x.requires_grad_(), torch.arange(6) % 3
    ).backward()
    return [parameter.grad for parameter in bnn.parameters()]


def test_checkpointing_gives_the_same_gradients_or_is_refused():
    torch.testing.assert_close(gradients(False), gradients(None))
    with pytest.raises(ValueError, match="use_reentrant"):
        gradients(True)


class Caching(nn.Linear):
    def train(self, mode=True):
        super().train(mode)
        self.kept = None

    def forward(self, x):
        if self.training or self.kept is None:
            self.kept = 2 * self.weight
        return x @ self.kept.T


@pytest.mark.parametrize(
    "make",
    [
        lambda: Caching(4, 3, bias=False),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    ],
)
def test_what_a_layer_derives_from_its_weights_follows_the_draw(make):
    bnn, x = BayesianClassifier(make(), dataset_size=5, init_scale=0.3), torch.randn(5, 4)
    AvUCElbo().differentiable_loss(bnn.model, bnn.guide, x, torch.arange(5) % 3).backward()
    for _ in range(2):
        assert predict(bnn, x).mutual_information.min() > 1e-3


def test_a_hook_that_changes_only_later_inputs_is_not_folded_away():
    net = convnet()
    net[1].register_forward_hook(lambda _, __, output: output.clamp(-30, 30))
    bnn = BayesianClassifier(net, dataset_size=10)
    predict(bnn, images(), batchnorm="shared")
    x = 1000 * images()
    fast, plain = (predict(bnn, x, batchnorm="shared", fast=f).logits for f in (True, False))
    torch.testing.assert_close(fast, plain, atol=1e-3, rtol=1e-3)


def test_two_classifiers_in_one_model_both_train():
    pair = [BayesianClassifier(nn.Linear(4, 3), dataset_size=6) for _ in range(2)]
    before = [bnn.net.weight.clone() for bnn in pair]

    def both(part):
        return lambda x, y: [
            scope(getattr(b, part), prefix=f"b{i}")(x, y) for i, b in enumerate(pair)
        ]

    svi = pyro.infer.SVI(both("model"), both("guide"), pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    svi.step(torch.randn(6, 4), np.arange(6) % 3)
    assert not any(torch.equal(bnn.net.weight, old) for bnn, old in zip(pair, before, strict=True))


def test_a_loss_on_held_out_data_leaves_no_trace():
    bnn = BayesianClassifier(convnet(), dataset_size=10)
    before = copy.deepcopy(bnn.state_dict())
    AvUCElbo().loss(bnn.model, bnn.guide, images(), torch.arange(12) % 3)
    torch.testing.assert_close(bnn.state_dict(), before)
    assert bnn.reference.inputs is None


def test_scaling_the_model_does_not_shorten_the_warm_up():
    bnn, elbo = BayesianClassifier(nn.Linear(4, 3), dataset_size=400), AvUCElbo()
    model, guide = (pyro.poutine.scale(part, 1 / 400) for part in (bnn.model, bnn.guide))
    steps = 0
    while elbo.threshold is None:
        elbo.differentiable_loss(model, guide, torch.randn(10, 4), torch.arange(10) % 3)
        steps += 1
    assert 80 <= steps <= 81


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_jit_is_refused_and_torch_func_works():
    bnn, x = BayesianClassifier(nn.Linear(4, 3), dataset_size=6), torch.randn(6, 4)
    with pytest.raises(ValueError, match="(?i)jit"):
        pyro.infer.JitTrace_ELBO(ignore_jit_warnings=True).loss_and_grads(
            bnn.model, bnn.guide, x, torch.arange(6) % 3
        )
    assert torch.func.grad(lambda x: bnn(x).square().sum())(x).any()


CONTAINERS = [
    lambda x, y: [x, y],
    lambda x, y: (x.numpy(), y.numpy()),
    lambda x, y: (x.double().numpy(), y.tolist()),
    lambda x, y: (x, y[:, None]),
    lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy(), range(len(y), 0, -1))),
    lambda x, y: (x, y.numpy().astype(np.uint8)),
    lambda x, y: DataLoader(TensorDataset(x, y), batch_size=3),
    lambda x, y: ((a, b) for a, b in zip(x.split(2), y.split(2), strict=True)),
]


@given(st.integers(2, 9), st.sampled_from(range(len(CONTAINERS))))
def test_the_same_data_in_any_container_gives_the_same_prediction(count, container):
    bnn = BayesianClassifier(nn.Linear(4, 3), dataset_size=9, init_scale=0.3)
    x, y = torch.randn(count, 4), torch.arange(count) % 3
    wanted, found = (
        predict(bnn, data, num_samples=2) for data in ((x, y), CONTAINERS[container](x, y))
    )
    torch.testing.assert_close((found.logits, found.labels), (wanted.logits, wanted.labels))


def test_names_as_labels_are_refused_and_minus_100_is_left_out():
    bnn, x = BayesianClassifier(nn.Linear(4, 3), dataset_size=3), torch.randn(3, 4)
    with pytest.raises(ValueError, match="ind(ex|ices)"):
        predict(bnn, (x, ["cat", "dog", "cat"]))
    assert predict(bnn, (x, torch.tensor([2, -100, 1]))).labels.tolist() == [2, 1]


def test_another_default_device_changes_nothing():
    bnn, x, scored = bayesian_convnet(), images(), calibrated(200)
    pixels = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)

    def results():
        answers = predict_sequential(bnn, x, threshold=0.5, max_samples=8)
        return metrics.ece(scored), metrics.uce(scored), answers.probs, corrupt(pixels, "fog", 2)

    wanted = results()
    with torch.device("meta"):
        found = results()
    torch.testing.assert_close(found, wanted)


def test_a_bayesian_head_runs_its_backbone_once():
    calls = []

    class Counted(nn.Module):
        def forward(self, x):
            calls.append(len(x))
            return x

    bnn = BayesianClassifier(
        nn.Sequential(nn.Linear(4, 4), Counted(), nn.Linear(4, 3)), dataset_size=50, select="2"
    )
    x = torch.randn(50, 4)
    plain = predict(bnn, x, fast=False).logits
    predict(bnn, x)
    calls.clear()
    torch.testing.assert_close(predict(bnn, x).logits, plain)
    assert sum(calls) < 60  # Two images are also run the plain way, as a check.
    calls.clear()
    AvUCElbo(num_particles=4).differentiable_loss(bnn.model, bnn.guide, x, torch.arange(50) % 3)
    assert sum(calls) < 60


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize(("flatten", "turned"), [(nn.Flatten, True), (Viewing, False)])
def test_training_runs_channels_last_where_that_changes_nothing(flatten, turned):
    net, seen, x = convnet(), [], images()
    net[5] = flatten()
    net[4].register_forward_hook(lambda _, __, out: seen.append(not out.is_contiguous()))
    bnn = BayesianClassifier(net, dataset_size=12, init_scale=1e-9)
    bnn(x).square().sum().backward()
    assert seen[-1] == turned
    net(x).square().sum().backward()
    torch.testing.assert_close(bnn.net[0].weight.grad, net[0].weight.grad, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(bnn.net[4].running_mean, net[4].running_mean)


class Adapted(nn.Module):
    """Merges its adapter in evaluation mode, as LoRA layers do."""

    def __init__(self, in_place):
        super().__init__()
        self.base, self.delta = nn.Parameter(torch.ones(3, 1)), nn.Parameter(torch.ones(3, 1))
        self.in_place, self.merged = in_place, False

    def train(self, mode=True):
        if self.merged == mode:
            change, self.merged = -self.delta.data if mode else self.delta.data, not mode
            if self.in_place:
                self.base.data += change
            else:
                self.base.data = self.base.data + change
        return super().train(mode)

    def forward(self, x):
        return x @ (self.base if self.merged else self.base + self.delta).T


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("select", ["delta", "*"])
def test_merged_adapters_follow_the_draw_and_the_model_file(in_place, training, select, tmp_path):
    x, options = torch.ones(2, 1), {"dataset_size": 1, "init_scale": 1.0, "select": select}
    never_merging = type("Plain", (Adapted,), {"train": nn.Module.train})(in_place)
    expected = predict(BayesianClassifier(never_merging, **options), x, num_samples=3).logits
    bnn = BayesianClassifier(Adapted(in_place), **options).train(training)
    save(tmp_path / "m", bnn)
    for one in (bnn, load(tmp_path / "m", net=Adapted(in_place).eval())):
        torch.testing.assert_close(predict(one, x, num_samples=3).logits, expected)
    assert bnn.train().net.base.flatten().tolist() == [1, 1, 1]


def test_several_labels_an_image_are_refused_without_advice_to_drop_some():
    bnn, x = BayesianClassifier(nn.Linear(4, 3), dataset_size=2), torch.randn(2, 4)
    with pytest.raises(ValueError, match="pass multi_label=True$"):
        bnn.model(x, [[1, 0, 1], [0, 1, 0]])
    with pytest.raises(ValueError, match="one-hot"):
        bnn.model(x, [[1, 0, 0], [0, 1, 0]])
