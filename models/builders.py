"""From the description of a network to the network."""

from dataclasses import dataclass

import torch
import torchvision
from torch import nn

from bayes_avu.core.checks import check_choice, check_count
from bayes_avu.models.cifar import CifarResNet
from bayes_avu.models.pretrained import Pretrained, load_pretrained

CIFAR_RESNETS = ("resnet8", "resnet20", "resnet32", "resnet44", "resnet56", "resnet110")
IMAGENET_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
ARCHITECTURES = CIFAR_RESNETS + IMAGENET_RESNETS


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again. Our networks carry it as `.architecture`."""

    name: str
    num_classes: int
    in_channels: int = 3
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_choice("the model", self.name, ARCHITECTURES)
        check_count("in_channels", self.in_channels)
        if self.num_classes < 2:
            raise ValueError(f"num_classes must be at least 2; got {self.num_classes}")

    @property
    def head(self) -> str:
        """The name of the last layer."""
        return "linear" if self.name in CIFAR_RESNETS else "fc"


def _imagenet_resnet(architecture: Architecture) -> nn.Module:
    net = torchvision.models.get_model(architecture.name, num_classes=architecture.num_classes)
    if architecture.in_channels != 3:
        net.conv1 = nn.Conv2d(architecture.in_channels, 64, 7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
    if architecture.dropout:
        for stage in (net.layer1, net.layer2, net.layer3, net.layer4):
            stage.append(nn.Dropout2d(architecture.dropout))
    return net


def build_network(architecture: Architecture, pretrained: Pretrained | None = None) -> nn.Module:
    """An ordinary network, in the channels-last layout that convolutions run fastest in."""
    if architecture.name in CIFAR_RESNETS:
        depth = int(architecture.name.removeprefix("resnet"))
        net: nn.Module = CifarResNet(
            depth, architecture.num_classes, architecture.in_channels, architecture.dropout
        )
    else:
        net = _imagenet_resnet(architecture)
    if pretrained is not None:
        load_pretrained(net, pretrained, architecture.name, architecture.head)
    vars(net)["architecture"] = architecture
    return net.to(memory_format=torch.channels_last)
