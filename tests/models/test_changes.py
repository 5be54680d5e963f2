import pytest
import torch
from torch import nn

from bayes_avu import load, predict, save
from bayes_avu.models import Architecture, build_network, resnet8


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "a layer replaced": lambda net: setattr(net, "bn1", nn.Identity()),
    "a layer added": lambda net: net.layer3.append(nn.Tanh()),
    "a stride": lambda net: setattr(net.conv1, "stride", (2, 2)),
    "an epsilon": lambda net: setattr(net.layer1[0].bn2, "eps", 1.0),
    "a deeper head": lambda net: setattr(net, "linear", nn.Sequential(nn.Linear(64, 3))),
    "a bias dropped": lambda net: setattr(net.linear, "bias", None),
    "a hook": lambda net: net.bn1.register_forward_hook(lambda *given: given[2] + 1),
    "a pre-hook": lambda net: net.register_forward_pre_hook(lambda _, x: -x[0]),
    "a method": lambda net: setattr(net.layer1, "forward", torch.tanh),
    "a subclass": lambda net: setattr(net.bn1, "__class__", Doubled),
    "a padding mode": lambda net: setattr(net.conv1, "padding_mode", "reflect"),
    "a tie": lambda net: setattr(net.layer1[0].conv1, "weight", net.layer1[0].conv2.weight),
    "a parametrisation": lambda net: nn.utils.parametrizations.weight_norm(net.conv1),
}


def logits(model):
    return predict(model, torch.linspace(-2, 2, 384).view(2, 3, 8, 8)).logits


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_network_is_asked_for_and_then_gives_its_logits(change, tmp_path):
    net, other = resnet8(), resnet8()
    change(net), change(other)
    save(tmp_path / "m", net, class_names="abcdefghij"[: logits(net).shape[-1]])
    with pytest.raises(ValueError, match="was changed.*net="):
        load(tmp_path / "m")
    assert torch.equal(logits(load(tmp_path / "m", net=other)), logits(net))


def test_a_method_replaced_on_the_class_is_a_change(tmp_path, monkeypatch):
    net = resnet8()
    monkeypatch.setattr(type(net.layer1[0]), "forward", lambda self, x: x)
    save(tmp_path / "m", net)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"layer1\.0: forward"):
        load(tmp_path / "m")
    with pytest.warns(UserWarning, match="net= is unchanged"):
        load(tmp_path / "m", net=resnet8())


def test_a_new_linear_head_and_harmless_changes_need_no_network(tmp_path):
    net = resnet8()
    net.linear, net.note = nn.Linear(64, 3), "mine"
    net.register_forward_hook(print).remove()
    net(torch.randn(4, 3, 8, 8))
    net.bn1.momentum = 0.01
    net.eval().conv1.requires_grad_(False)
    with pytest.raises(ValueError, match="10 class names for 3"):
        save(tmp_path / "m", net, class_names="abcdefghij")
    save(tmp_path / "m", net, class_names="abc")
    assert torch.equal(logits(load(tmp_path / "m")), logits(net))


def test_the_channels_last_layout_can_be_left_out():
    for channels_last in (True, False):
        net = build_network(Architecture("resnet8", 2), channels_last=channels_last)
        assert net.conv1.weight.is_contiguous() != channels_last
