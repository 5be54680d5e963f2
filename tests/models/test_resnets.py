import huggingface_hub
import pytest
import safetensors.torch
import torch
import torchvision

from bayes_avu import models, predict

# He et al. (2016) give 0.27M to 1.7M for the CIFAR networks; the others are torchvision's counts.
PARAMETERS = {
    8: 75_290,
    20: 269_722,
    32: 464_154,
    44: 658_586,
    56: 853_018,
    110: 1_727_962,
    **{
        depth: torchvision.models.get_model_weights(f"resnet{depth}").DEFAULT.meta["num_params"]
        for depth in (18, 34, 50, 101, 152)
    },
}


@pytest.mark.parametrize(("depth", "count"), PARAMETERS.items())
def test_each_depth_has_its_published_size_and_a_bayesian_twin(depth, count):
    with torch.device("meta"):
        net = getattr(models, f"resnet{depth}")()
        bnn = getattr(models, f"bayesian_resnet{depth}")(dataset_size=10)
    assert sum(parameter.numel() for parameter in net.parameters()) == count
    assert bnn.net.state_dict().keys() == net.state_dict().keys()


@pytest.mark.parametrize("build", [models.bayesian_resnet8, models.bayesian_resnet18])
def test_any_class_and_channel_count_and_odd_sizes(build):
    bnn, x = build(7, in_channels=5, dataset_size=10), torch.randn(3, 5, 19, 27)
    assert bnn(x).shape == (3, 7)


def test_a_shortcut_takes_every_second_pixel_and_pads_channels_equally():
    block, x = models.resnet8().layer2[0].eval(), torch.rand(1, 16, 4, 4)
    block.bn2.weight.data.zero_()
    padding = torch.zeros(1, 8, 2, 2)
    torch.testing.assert_close(block(x), torch.cat([padding, x[:, :, ::2, ::2], padding], 1))


@pytest.fixture
def weights_file(tmp_path):
    state = {name: t.contiguous() for name, t in models.resnet8().state_dict().items()}
    state = {name: t for name, t in state.items() if "num_batches" not in name}
    safetensors.torch.save_file(state, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def test_pretrained_weights_start_the_posterior_and_the_prior(weights_file):
    weight = safetensors.torch.load_file(weights_file)["linear.weight"]
    bnn = models.bayesian_resnet8(dataset_size=10, pretrained=str(weights_file), moped_delta=0.2)
    assert torch.equal(bnn.priors()["linear.weight"].mean, weight)
    torch.testing.assert_close(bnn.scales()["linear.weight"], 0.2 * weight.abs())


def test_pretrained_weights_adapt_to_other_classes_and_to_grey(weights_file):
    grey = torch.randn(2, 1, 8, 8)
    expected = predict(models.resnet8(pretrained=weights_file), grey.expand(2, 3, 8, 8)).logits
    found = predict(models.resnet8(in_channels=1, pretrained=weights_file), grey).logits
    torch.testing.assert_close(found, expected)
    assert models.resnet8(4, pretrained=weights_file).linear.out_features == 4


def test_hub_and_torchvision_names_reach_their_libraries(weights_file, monkeypatch):
    files = {("someone/resnet8.a1", "model.safetensors"): weights_file}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: files[name])
    expected = models.resnet8(pretrained=weights_file).linear.weight
    assert torch.equal(models.resnet8(pretrained="someone/resnet8.a1").linear.weight, expected)

    state = torchvision.models.resnet18().state_dict()
    weights = torchvision.models.ResNet18_Weights
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: state)
    assert torch.equal(models.resnet18(pretrained="IMAGENET1K_V1").fc.weight, state["fc.weight"])


def test_wrong_weights_are_named_and_pickles_are_not_opened(weights_file, tmp_path):
    torch.save({}, tmp_path / "weights.pth")
    for source, message in (
        (weights_file, "not a resnet20's"),
        (tmp_path / "weights.pth", "never opened"),
        ("IMAGENET1K_V1", "it has none"),
    ):
        with pytest.raises(ValueError, match=message):
            models.resnet20(pretrained=source)
