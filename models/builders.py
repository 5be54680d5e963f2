"""One function for each ResNet: `resnet20` and `bayesian_resnet20`, and so on."""

from typing import Any

from torch import nn

from bayes_avu.core.choices import DEFAULT_MOPED_DELTA
from bayes_avu.deploy.classifier import BayesianClassifier
from bayes_avu.models.architecture import Architecture, build_network
from bayes_avu.models.backbones import find_backbone
from bayes_avu.models.weights import Pretrained


class ResNetBuilder:
    """Builds one deterministic ResNet when called."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(
        self,
        num_classes: int | None = None,
        *,
        in_channels: int = 3,
        dropout: float = 0.0,
        pretrained: Pretrained | None = None,
    ) -> nn.Module:
        """A network from `[example, channel, height, width]` to `[example, class]` logits.

        Args:
            num_classes: By default 10 for the CIFAR ResNets and 1,000 for the ImageNet ones.
            in_channels: The images' channels.
            dropout: The share of channels that its dropout layers drop.
            pretrained: A safetensors file, a state dict, a Hugging Face hub name such as
                `timm/resnet18.a1_in1k`, or torchvision's name such as `IMAGENET1K_V1`. The first
                and last layers are adapted to `in_channels` and `num_classes`.
        """
        if num_classes is None:
            num_classes = find_backbone(self.__name__).num_classes
        architecture = Architecture(self.__name__, num_classes, in_channels, dropout)
        return build_network(architecture, pretrained)


class BayesianResNetBuilder:
    """Builds one Bayesian ResNet when called."""

    def __init__(self, twin: ResNetBuilder) -> None:
        self.twin = twin
        self.__name__ = f"bayesian_{twin.__name__}"

    def __call__(
        self,
        num_classes: int | None = None,
        *,
        dataset_size: int,
        in_channels: int = 3,
        pretrained: Pretrained | None = None,
        **options: Any,
    ) -> BayesianClassifier:
        """A `BayesianClassifier` around the deterministic twin, whose arguments it shares.

        Args:
            dataset_size: The number of training examples.
            **options: For `BayesianClassifier`. With `pretrained`, `moped_delta` is 0.03 unless
                it is given.
        """
        if pretrained is not None:
            options.setdefault("moped_delta", DEFAULT_MOPED_DELTA)
        net = self.twin(num_classes, in_channels=in_channels, pretrained=pretrained)
        return BayesianClassifier(net, dataset_size=dataset_size, **options)


resnet8 = ResNetBuilder("resnet8")
resnet20 = ResNetBuilder("resnet20")
resnet32 = ResNetBuilder("resnet32")
resnet44 = ResNetBuilder("resnet44")
resnet56 = ResNetBuilder("resnet56")
resnet110 = ResNetBuilder("resnet110")
resnet18 = ResNetBuilder("resnet18")
resnet34 = ResNetBuilder("resnet34")
resnet50 = ResNetBuilder("resnet50")
resnet101 = ResNetBuilder("resnet101")
resnet152 = ResNetBuilder("resnet152")

bayesian_resnet8 = BayesianResNetBuilder(resnet8)
bayesian_resnet20 = BayesianResNetBuilder(resnet20)
bayesian_resnet32 = BayesianResNetBuilder(resnet32)
bayesian_resnet44 = BayesianResNetBuilder(resnet44)
bayesian_resnet56 = BayesianResNetBuilder(resnet56)
bayesian_resnet110 = BayesianResNetBuilder(resnet110)
bayesian_resnet18 = BayesianResNetBuilder(resnet18)
bayesian_resnet34 = BayesianResNetBuilder(resnet34)
bayesian_resnet50 = BayesianResNetBuilder(resnet50)
bayesian_resnet101 = BayesianResNetBuilder(resnet101)
bayesian_resnet152 = BayesianResNetBuilder(resnet152)
