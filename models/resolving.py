"""From the name that a user types to a backbone with its preprocessing."""

import json
from dataclasses import dataclass, replace

from torch import nn

from bayes_avu.core.choices import check_count
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.models.backbones import check_model_name, find_backbone, origin_of
from bayes_avu.models.builders import Architecture, build_network
from bayes_avu.models.libraries import library
from bayes_avu.models.pretrained import Pretrained
from bayes_avu.models.repository import Repository

_IMAGENET_CROP = 0.875
_LARGEST_UNCROPPED = 64


@dataclass(frozen=True)
class ResolvedBackbone:
    """
    Attributes:
        architecture: With two classes, until `build` is told how many there are.
        preprocessing: What its pretrained weights expect, at the size that was asked for.
        weights: Where those come from. `None` means a random start.
    """

    architecture: Architecture
    preprocessing: Preprocessing
    weights: Pretrained | None

    @property
    def pretrained(self) -> bool:
        return self.weights is not None

    def build(
        self,
        num_classes: int,
        *,
        dropout: float = 0.0,
        channels_last: bool = True,
        standardised: bool = False,
    ) -> nn.Module:
        """The network, with a linear head for `num_classes`. This fetches the weights."""
        architecture = replace(
            self.architecture, num_classes=num_classes, dropout=dropout, standardised=standardised
        )
        return build_network(architecture, self.weights, channels_last=channels_last)


def _library_of(name: str) -> str:
    config = Repository(name).json("config.json") or {}
    for key, found in (("architecture", "timm"), ("model_type", "transformers")):
        if key in config:
            return found
    raise ValueError(f"{name} has no config.json of timm or transformers")


def resolve_backbone(
    name: str,
    *,
    size: int | None = None,
    channels: int | None = None,
    pretrained: Pretrained | None = None,
) -> ResolvedBackbone:
    """Look a model up. At most its small config files are fetched.

    Args:
        name: One of ours (`resnet20`), of torchvision (`convnext_tiny`), a timm or transformers
            model on the Hugging Face hub (`timm/resnet50.a1_in1k`, `facebook/dinov2-small`), or a
            folder that one of those two saved.
        size: The side of the images, in pixels. By default the model's own.
        channels: 1 for grey images. By default the model's own.
        pretrained: Weights in place of the model's own, as `resnet18` takes them. Our networks
            have none of their own.
    """
    name, origin = check_model_name(name), origin_of(name)
    if size is not None:
        check_count("size", size)
    if origin == "ours":
        entry = find_backbone(name)
        crop = _IMAGENET_CROP if (size or entry.size) > _LARGEST_UNCROPPED else 1.0
        own = Preprocessing(entry.size, entry.mean, entry.std, crop)
        architecture = Architecture(name, 2)
    else:
        home = origin if origin == "torchvision" else _library_of(name)
        if pretrained is None:
            pretrained = "DEFAULT" if origin == "torchvision" else name
        kind, config, own = library(home).describe(name, pretrained)
        architecture = Architecture(
            kind, 2, library=home, config=json.dumps(config), size=size or own.size
        )
    if channels not in (None, own.channels):
        mean, std = ((sum(values) / len(values),) * channels for values in (own.mean, own.std))
        own = replace(own, mean=mean, std=std)
    architecture = replace(architecture, in_channels=own.channels)
    return ResolvedBackbone(architecture, replace(own, size=size or own.size), pretrained)
