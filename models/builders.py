"""From the description of a network to the network."""

import json
from dataclasses import dataclass
from pkgutil import resolve_name

import torch
from torch import nn

from bayes_avu.core.checks import check_count
from bayes_avu.core.choices import check_choice
from bayes_avu.models.backbones import find_backbone
from bayes_avu.models.layers import HeadedNetwork, StandardisedLinear
from bayes_avu.models.libraries import LIBRARIES, library
from bayes_avu.models.pretrained import Pretrained, load_pretrained, read_weights


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again. Our networks carry it as `.architecture`.

    Attributes:
        library: The library that knows `name`, or `None` for one of ours. `resolve_backbone` fills
            in this and the next two.
        config: That library's settings, as JSON.
        size: The side of the images that the library's network is built for.
        standardised: Whether the head standardises its features.
    """

    name: str
    num_classes: int
    in_channels: int = 3
    dropout: float = 0.0
    library: str | None = None
    config: str = "{}"
    size: int = 224
    standardised: bool = False

    def __post_init__(self) -> None:
        if self.library is None:
            find_backbone(self.name)
        else:
            check_choice("the model's library", self.library, LIBRARIES)
        check_count("in_channels", self.in_channels)
        check_count("size", self.size)
        if self.num_classes < 2:
            raise ValueError(f"num_classes must be at least 2; got {self.num_classes}")

    @property
    def head(self) -> str:
        """The name of the last layer."""
        return "head" if self.library else find_backbone(self.name).head


def _borrowed(architecture: Architecture, pretrained: Pretrained | None) -> nn.Module:
    assert architecture.library is not None
    name, size, config = architecture.name, architecture.size, json.loads(architecture.config)
    channels = config.get("num_channels", 3)
    if architecture.in_channels not in (1, channels):
        raise ValueError(f"{name} takes {channels} channels or 1; got {architecture.in_channels}")
    weights = None if pretrained is None else read_weights(pretrained, name)
    try:
        body = library(architecture.library).body(name, config, size, weights)
        with torch.no_grad():
            _, width = body.eval()(torch.zeros(1, channels, size, size)).shape
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ValueError(f"cannot build {name} for {size} pixels: {cause}") from error
    return HeadedNetwork(body, channels, width, architecture.num_classes, architecture.dropout)


def build_network(
    architecture: Architecture, pretrained: Pretrained | None = None, *, channels_last: bool = True
) -> nn.Module:
    """An ordinary network, with random weights unless `pretrained` is given.

    Args:
        channels_last: Give our ResNets the layout that convolutions run fastest in. Pass `False`
            to train on Apple's MPS, where BatchNorm's gradients can be wrong in that layout.
    """
    if architecture.library:
        net = _borrowed(architecture, pretrained).train()
    else:
        net = resolve_name(find_backbone(architecture.name).builder)(architecture)
        if pretrained is not None:
            load_pretrained(net, pretrained, architecture.name, architecture.head)
        if channels_last:
            net = net.to(memory_format=torch.channels_last)
    vars(net)["architecture"] = architecture
    if architecture.standardised:
        head = StandardisedLinear(head_of(net).in_features, architecture.num_classes)
        net.set_submodule(architecture.head, head)
    return net


def head_of(net: nn.Module) -> nn.Linear:
    """The last layer of a network from `bayes_avu.models`, which maps features to logits."""
    architecture = getattr(net, "architecture", None)
    head = net.get_submodule(architecture.head) if isinstance(architecture, Architecture) else None
    if not isinstance(head, nn.Linear):
        raise ValueError(
            "only a network from bayes_avu.models, with a linear head, has a known head"
        )
    return head
