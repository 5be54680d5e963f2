"""A pretrained model, found by the name that a user types, with its preprocessing and classes."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import nn

import bayes_avu.models.from_timm as from_timm
import bayes_avu.models.from_torchvision as from_torchvision
from bayes_avu.core.choices import check_count
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.errors import DataWarning, warn
from bayes_avu.models.architecture import Architecture, build_network
from bayes_avu.models.backbones import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    check_model_name,
    find_backbone,
    origin_of,
)
from bayes_avu.models.weights import (
    Description,
    Pretrained,
    Repository,
    library,
    read_weights,
    repository_of,
    torchvision_weights,
)

_IMAGENET_CROP = 0.875
_LARGEST_UNCROPPED = 64


@dataclass(frozen=True)
class ResolvedBackbone:
    """
    Attributes:
        architecture: With two classes, until `build` is told how many there are.
        preprocessing: What its pretrained weights expect, at the size that was asked for.
        weights: Where those come from. `None` means a random start.
        labels: The classes of their last layer, in its order, if the checkpoint names them.
    """

    architecture: Architecture
    preprocessing: Preprocessing
    weights: Pretrained | None
    labels: tuple[str, ...] = ()

    @property
    def pretrained(self) -> bool:
        return self.weights is not None

    def classifier(
        self, num_classes: int, *, dropout: float = 0.0, channels_last: bool = True
    ) -> nn.Module | None:
        """The network with its trained last layer, if the checkpoint has one of that size."""
        if self.weights is None:
            return None
        architecture = replace(self.architecture, num_classes=num_classes, dropout=dropout)
        weights = read_weights(self.weights, architecture.name)
        if architecture.library is None:
            if len(weights.get(f"{architecture.head}.weight", ())) == num_classes:
                return build_network(architecture, weights, channels_last=channels_last)
        elif any(tensor.ndim > 1 and len(tensor) == num_classes for tensor in weights.values()):
            with suppress(ValueError):  # Another layer has that size.
                return build_network(replace(architecture, checkpoint_classes=num_classes), weights)
        return None

    def build(
        self,
        num_classes: int,
        *,
        dropout: float = 0.0,
        channels_last: bool = True,
        standardised: bool = False,
    ) -> nn.Module:
        """The network, with a linear head for `num_classes`. This fetches the weights.

        The head is the checkpoint's own if that has as many classes, unless `standardised`.
        """
        architecture = replace(
            self.architecture, num_classes=num_classes, dropout=dropout, standardised=standardised
        )
        weights = None if self.weights is None else read_weights(self.weights, architecture.name)
        net = None
        if architecture.library and not standardised:
            net = replace(self, weights=weights).classifier(num_classes, dropout=dropout)
        return net or build_network(architecture, weights, channels_last=channels_last)


def _library_of(name: str) -> str:
    config = Repository(name).config()
    for key, home in (("architecture", "timm"), ("model_type", "transformers")):
        if key in config:
            return home
    raise ValueError(f"{name} has no config.json of timm or transformers")


def _describe_ours(name: str, size: int | None, weights: Pretrained | None) -> Description:
    """Published weights bring their preprocessing, which suits the size they were trained at."""
    entry = find_backbone(name)
    published = None
    if torchvision_weights(name, weights):
        published = from_torchvision.describe(name, weights)
    elif repository := repository_of(weights):
        with suppress(ValueError, KeyError):  # Weights alone are enough.
            published = from_timm.describe(repository.name, weights)
    if published and size in (None, published.preprocessing.size):
        return published
    crop = _IMAGENET_CROP if (size or entry.size) > _LARGEST_UNCROPPED else 1.0
    usual = Preprocessing(entry.size, IMAGENET_MEAN, IMAGENET_STD, crop)
    if published is None:
        return Description(name, {}, usual)
    scaling = published.preprocessing
    return published._replace(preprocessing=replace(usual, mean=scaling.mean, std=scaling.std))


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
    origin = origin_of(name)
    name = check_model_name(name)
    if size is not None:
        check_count("size", size)
    if origin == "ours":
        description = _describe_ours(name, size, pretrained)
        architecture = Architecture(name, 2)
    else:
        home = origin if origin == "torchvision" else _library_of(name)
        description = library(home).describe(name, pretrained)
        if pretrained is None:
            pretrained = "DEFAULT" if origin == "torchvision" else name
        else:
            description = description._replace(labels=())  # They name the outputs of other weights.
        side = size or description.preprocessing.size
        config = json.dumps(description.config)
        architecture = Architecture(description.name, 2, library=home, config=config, size=side)
    if description.inexact:
        warn(
            f"in its own library, {name} {description.inexact}. Here they are resized to a square "
            "in the nearest way, so its answers will differ a little",
            DataWarning,
        )
    preprocessing = replace(description.preprocessing, size=size or description.preprocessing.size)
    if channels is not None and channels != preprocessing.channels:
        scaling = preprocessing.mean, preprocessing.std
        mean, std = ((sum(values) / len(values),) * channels for values in scaling)
        preprocessing = replace(preprocessing, mean=mean, std=std)
    architecture = replace(architecture, in_channels=preprocessing.channels)
    return ResolvedBackbone(architecture, preprocessing, pretrained, description.labels)
