"""From the description of a network to the network."""

from dataclasses import dataclass
from pkgutil import resolve_name

import torch
from torch import nn

from bayes_avu.core.checks import check_count
from bayes_avu.models.backbones import find_backbone
from bayes_avu.models.pretrained import Pretrained, load_pretrained


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again. Our networks carry it as `.architecture`."""

    name: str
    num_classes: int
    in_channels: int = 3
    dropout: float = 0.0

    def __post_init__(self) -> None:
        find_backbone(self.name)
        check_count("in_channels", self.in_channels)
        if self.num_classes < 2:
            raise ValueError(f"num_classes must be at least 2; got {self.num_classes}")

    @property
    def head(self) -> str:
        """The name of the last layer."""
        return find_backbone(self.name).head


def build_network(architecture: Architecture, pretrained: Pretrained | None = None) -> nn.Module:
    """An ordinary network, in the channels-last layout that convolutions run fastest in."""
    net = resolve_name(find_backbone(architecture.name).builder)(architecture)
    if pretrained is not None:
        load_pretrained(net, pretrained, architecture.name, architecture.head)
    vars(net)["architecture"] = architecture
    return net.to(memory_format=torch.channels_last)


def head_of(net: nn.Module) -> nn.Module:
    """The last layer of a network from `build_network`."""
    return net.get_submodule(vars(net)["architecture"].head)
