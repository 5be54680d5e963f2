import copy

import pytest
import torch
from support import bayesian_convnet, convnet, images
from torch import nn

from bayes_avu import BayesianClassifier, predict
from bayes_avu.models import bayesian_resnet8
from bayes_avu.prediction.posterior_draws import _CACHE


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


def assert_fast_equals_plain(bnn, x, **options):
    plain = predict(bnn, x, num_samples=5, fast=False).logits
    for count in (len(x), 1):
        fast = predict(bnn, x[:count], num_samples=5, **options).logits
        torch.testing.assert_close(fast, plain[:, :count], atol=2e-5, rtol=1e-4)
    return _CACHE[bnn].bank


def test_a_resnet_takes_every_fast_path_and_gives_the_plain_answer():
    bnn = bayesian_resnet8(dataset_size=10, init_scale=0.05)
    bnn.set_reference(torch.randn(16, 3, 8, 8))
    bank = assert_fast_equals_plain(bnn, torch.randn(5, 3, 8, 8))
    assert len(bank.folded.pairs) == 7
    assert bank.folded.channels_last
    assert bank.can_stack


@pytest.mark.parametrize(
    ("make", "folded", "stacks"),
    [
        (convnet, 2, True),
        (lambda: Awkward("view"), 1, True),
        (lambda: Awkward("skip"), 0, True),
        (lambda: Awkward("twice"), 0, True),
        (lambda: Awkward("branch"), 0, False),
        (hooked, 1, True),
    ],
)
def test_what_cannot_be_folded_or_batched_takes_the_plain_path(make, folded, stacks):
    bnn = BayesianClassifier(make(), dataset_size=10, init_scale=0.1, select="*")
    bnn.set_reference(3 * images() + 1)
    bank = assert_fast_equals_plain(bnn, images())
    assert (len(bank.folded.pairs), bank.can_stack) == (folded, stacks)


def test_draws_beyond_the_memory_cap_are_made_again_and_are_the_same():
    bnn = BayesianClassifier(nn.Linear(512, 512), dataset_size=10)
    assert 0 < assert_fast_equals_plain(bnn, torch.randn(4, 512), max_memory_mb=12).capacity < 5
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
        lambda bnn: bnn.double(),
    ],
)
def test_cached_draws_are_kept_until_the_model_changes(change):
    bnn, x = bayesian_convnet(), images()
    before = predict(bnn, x, num_samples=2).logits
    bank = _CACHE[bnn].bank
    predict(bnn, x[:3], num_samples=2)
    assert _CACHE[bnn].bank is bank
    change(bnn)
    after = predict(bnn, x, num_samples=2).logits
    assert torch.equal(after, predict(copy.deepcopy(bnn), x, num_samples=2).logits)
    assert not torch.equal(after.double(), before.double())


def test_cached_draws_do_not_follow_the_model_to_another_device():
    bnn = bayesian_convnet()
    predict(bnn, images(), num_samples=2)
    snapshot = _CACHE[bnn].snapshot
    assert snapshot.is_current(bnn, 0, True)
    assert not snapshot.is_current(bnn.to("meta"), 0, True)
