import copy
from collections import Counter

import pytest
import torch
from support import bayesian_convnet, convnet, images
from torch import nn
from torch.overrides import TorchFunctionMode

from bayes_avu import BayesianClassifier, predict
from bayes_avu.models import bayesian_resnet8


class Awkward(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.conv = quirk, nn.Conv2d(2, 2, 3, padding=1)
        self.norm, self.head = nn.BatchNorm2d(2), nn.Linear(72, 3)

    def forward(self, x):
        raw = self.conv(x)
        x = self.norm(raw)
        if self.quirk == "branch" and x.abs().sum() > 0:
            x = x.tanh()
        if self.quirk == "skip":
            x = x + raw
        if self.quirk == "twice":
            x = self.conv(x)
        return self.head(x.view(x.size(0), 72) if self.quirk == "view" else x.flatten(1))


def hooked():
    net = convnet()
    net[0].register_forward_hook(lambda _, __, output: output.tanh())
    return net


class Counting(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def calls_of(bnn, x, **options):
    """Of each operation, in one prediction with five draws."""
    with Counting() as counting:
        predict(bnn, x, num_samples=5, **options)
    return counting.calls


def assert_fast_equals_plain(bnn, x, **options):
    plain = predict(bnn, x, num_samples=5, fast=False).logits
    for count in (len(x), 1):
        fast = predict(bnn, x[:count], num_samples=5, **options).logits
        torch.testing.assert_close(fast, plain[:, :count], atol=2e-5, rtol=1e-4)


def test_a_resnet_takes_every_fast_path_and_gives_the_plain_answer():
    bnn, x = bayesian_resnet8(dataset_size=10, init_scale=0.05), torch.randn(5, 3, 8, 8)
    bnn.set_reference(torch.randn(16, 3, 8, 8))
    assert_fast_equals_plain(bnn, x)
    many, one = calls_of(bnn, x), calls_of(bnn, x[:1])
    assert (many["conv2d"], many["batch_norm"]) == (5 * 7, 0)
    assert one["conv2d"] == 7


@pytest.mark.parametrize(
    ("make", "unfolded", "stacks"),
    [
        (convnet, 0, True),
        (lambda: Awkward("view"), 0, True),
        (lambda: Awkward("skip"), 1, True),
        (lambda: Awkward("twice"), 1, True),
        (lambda: Awkward("branch"), 1, False),
        (hooked, 1, True),
    ],
)
def test_what_cannot_be_folded_or_batched_takes_the_plain_path(make, unfolded, stacks):
    bnn = BayesianClassifier(make(), dataset_size=10, init_scale=0.1, select="*")
    bnn.set_reference(3 * images() + 1)
    assert_fast_equals_plain(bnn, images())
    assert calls_of(bnn, images())["batch_norm"] == 5 * unfolded
    assert calls_of(bnn, images(1))["linear"] == (1 if stacks else 5)


def test_draws_beyond_the_memory_cap_are_made_again_and_are_the_same():
    bnn = BayesianClassifier(nn.Linear(512, 512), dataset_size=10)
    assert_fast_equals_plain(bnn, torch.randn(4, 512), max_memory_mb=12)
    remade = calls_of(bnn, torch.randn(4, 512), max_memory_mb=12)["randn"] // 2
    assert 0 < remade < 5
    with pytest.raises(ValueError, match=r"max_memory_mb=2 is too little.*needs \d+"):
        predict(bnn, torch.randn(4, 512), max_memory_mb=2)


@pytest.mark.parametrize(
    "change",
    [
        lambda bnn: bnn.net[0].weight.data.add_(0.1 * torch.randn(4, 2, 3, 3)),
        lambda bnn: bnn.net[1].bias.data.add_(1),
        lambda bnn: bnn.raw_scales[0].data.add_(1),
        lambda bnn: bnn.set_reference(2 * images()),
        lambda bnn: bnn.reference.inputs.mul_(2),
        lambda bnn: bnn.load_state_dict(bayesian_convnet().state_dict()),
        lambda bnn: bnn.net.__setitem__(2, nn.Tanh()),
        lambda bnn: setattr(bnn.net[1], "eps", 1.0),
        lambda bnn: bnn.double(),
    ],
)
def test_cached_draws_are_kept_until_the_model_changes(change):
    bnn, x = bayesian_convnet(), images()
    before = predict(bnn, x, num_samples=5).logits[:2]
    assert not calls_of(bnn.eval(), x[:3])["randn"]
    change(bnn)
    after = predict(bnn, x, num_samples=2).logits
    assert torch.equal(after, predict(copy.deepcopy(bnn), x, num_samples=2).logits)
    assert not torch.equal(after.double(), before.double())


def test_cached_draws_do_not_follow_the_model_to_another_device():
    bnn, x = bayesian_convnet(), images()
    predict(bnn, x, num_samples=2)
    with pytest.raises(NotImplementedError, match="meta"):  # Its weights have no values there.
        predict(bnn.to("meta"), x, num_samples=2)
