"""What must hold for any network that plain PyTorch trains, on tiny members of many families."""

import copy

import pytest
import timm
import torch
from torchvision import models

from bayes_avu import AvUCElbo, BayesianClassifier, fit_novelty, load, predict, save


def from_timm(name, **arguments):
    return lambda: timm.create_model(name, num_classes=3, **arguments)


FAMILIES = {
    "residual": from_timm("test_resnet"),
    "dense": lambda: models.DenseNet(4, (2, 2), 8, 2, num_classes=3),
    "dense, checkpointed": lambda: models.DenseNet(4, (2, 2), 8, 2, 0, 3, memory_efficient=True),
    "depthwise": lambda: models.MobileNetV2(3, 0.25, [[1, 16, 1, 1], [2, 24, 2, 2]]),
    "shuffled": lambda: models.ShuffleNetV2([2, 1, 1], [4, 8, 8, 8, 8], 3),
    "squeeze-excite": from_timm("test_efficientnet"),
    "group norm": from_timm("test_efficientnet_gn"),
    "weight-standardised": from_timm("test_nfnet"),
    "convnext": from_timm("test_convnext"),
    "vit": lambda: models.VisionTransformer(32, 8, 2, 2, 8, 8, num_classes=3),
    "vit, timm": from_timm("test_vit", img_size=32, depth=2),
    "swin": lambda: models.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], num_classes=3),
    "mixer": lambda: timm.models.MlpMixer(3, 32, num_blocks=2, embed_dim=8),
    "hybrid, tinyvit": from_timm(
        "tiny_vit_5m_224",
        embed_dims=[8] * 4,
        depths=[1] * 4,
        num_heads=[2] * 4,
        window_sizes=[2] * 4,
    ),
    "hybrid, levit": from_timm(
        "levit_128s", img_size=32, embed_dim=(16, 16), depth=(1, 1), num_heads=(2, 2)
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_conforms(family, tmp_path):
    net, x, y = FAMILIES[family](), torch.randn(8, 3, 32, 32), torch.arange(8) % 3
    for parameter in net.parameters():  # Many start at 0, which would hide a layer.
        parameter.data += 0.1 * torch.randn_like(parameter)
    for _ in range(3):
        net(x)
    state, modes = copy.deepcopy(net.state_dict()), [layer.training for layer in net.modules()]

    bnn = BayesianClassifier(net, dataset_size=8, init_scale=0.02, kl_weight=0)
    for _ in range(3):  # Stochastic depth may drop a block in one step.
        AvUCElbo(threshold=0.5).differentiable_loss(bnn.model, bnn.guide, x, y).backward()
    for (name, mean), raw in zip(bnn.means().items(), bnn.raw_scales, strict=True):
        assert mean.grad is not None, name
        assert raw.grad is not None, name
        assert "bias" in name or raw.grad.any(), name

    bnn.novelty = fit_novelty(bnn, x)
    fast, plain = (predict(bnn, x[:4], num_samples=3, fast=own) for own in (True, False))
    assert (plain.logits[0] - plain.logits[1]).abs().max() > 1e-4
    torch.testing.assert_close(fast.logits, plain.logits, atol=2e-4, rtol=2e-3)
    alone = predict(bnn, x[:1], num_samples=3).novelty
    torch.testing.assert_close(alone, plain.novelty[:1], atol=0.05, rtol=0.01)

    bnn.sampling = bnn.sampling.but(num_samples=3)
    save(tmp_path / "m", bnn, include_reference=False)
    again = predict(load(tmp_path / "m", net=FAMILIES[family]()), x[:4])
    torch.testing.assert_close(again.logits, fast.logits, atol=2e-4, rtol=2e-3)

    narrow = predict(
        BayesianClassifier(net, dataset_size=8, init_scale=1e-9),
        x,
        num_samples=2,
        batchnorm="shared",
    )
    assert [layer.training for layer in net.modules()] == modes
    assert all(torch.equal(state[name], own) for name, own in net.state_dict().items())
    assert all(parameter.grad is None for parameter in net.parameters())
    net.eval()
    torch.testing.assert_close(narrow.logits[1], net(x), atol=2e-4, rtol=2e-3)
