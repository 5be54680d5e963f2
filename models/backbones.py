"""What a model's name means. It imports no torch, so that a mistyped name is refused at once."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bayes_avu.core.choices import check_choice, did_you_mean

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Backbone:
    """One of our own networks.

    Attributes:
        head: The name of its last layer, which maps features to logits.
        size: The side of the images that it was designed for.
        num_classes: Of the data that it was designed for.
        weights: Its usual pretrained weights, with `{}` for its name.
    """

    head: str
    size: int
    num_classes: int
    weights: str | None = None


_CIFAR = Backbone("linear", 32, 10)
_IMAGENET = Backbone("fc", 224, 1000, weights="timm/{}.a1_in1k")

BACKBONES = {
    **{f"resnet{depth}": _CIFAR for depth in (8, 20, 32, 44, 56, 110)},
    **{f"resnet{depth}": _IMAGENET for depth in (18, 34, 50, 101, 152)},
}
ARCHITECTURES = tuple(BACKBONES)

# Written out, since asking torchvision would import torch.
_TORCHVISION_FAMILIES = {
    "": "alexnet googlenet inception_v3 maxvit_t",
    "convnext_": "tiny small base large",
    "densenet": "121 161 169 201",
    "efficientnet_": "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l",
    "mnasnet": "0_5 0_75 1_0 1_3",
    "mobilenet_": "v2 v3_small v3_large",
    "regnet_x_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf",
    "regnet_y_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf",
    "resnext": "50_32x4d 101_32x8d 101_64x4d",
    "shufflenet_v2_x": "0_5 1_0 1_5 2_0",
    "squeezenet": "1_0 1_1",
    "swin_": "t s b v2_t v2_s v2_b",
    "vgg": "11 13 16 19 11_bn 13_bn 16_bn 19_bn",
    "vit_": "b_16 b_32 l_16 l_32 h_14",
    "wide_resnet": "50_2 101_2",
}
TORCHVISION_MODELS = tuple(
    family + member
    for family, members in _TORCHVISION_FAMILIES.items()
    for member in members.split()
)
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
_TIMM_SOURCE = re.compile(r"^(hf[-_]hub|local-dir):")

Origin = Literal["ours", "torchvision", "folder", "hub"]


def find_backbone(name: str) -> Backbone:
    check_choice("the model", name, BACKBONES)
    return BACKBONES[name]


def usual_weights(name: str) -> str | None:
    """For one of our networks. Those of other libraries bring their own."""
    pattern = BACKBONES[name].weights if name in BACKBONES else None
    return pattern and pattern.format(name)


def without_source(name: str) -> str:
    """timm spells a hub name `hf-hub:timm/resnet50.a1_in1k`, and a folder `local-dir:path`."""
    return _TIMM_SOURCE.sub("", name)


def origin_of(name: str) -> Origin:
    """Where the model of this name comes from. A name that means nothing raises `ValueError`."""
    if name in BACKBONES:
        return "ours"
    if name in TORCHVISION_MODELS:
        return "torchvision"
    path = Path(name := without_source(name)).expanduser()
    if name and path.is_dir():
        if not (path / "config.json").is_file():
            raise ValueError(f"the folder {name} has no config.json from timm or transformers")
        return "folder"
    if path.is_file():
        raise ValueError(f"{name} is a file; name the folder that holds it and its config.json")
    if HUB_NAME.fullmatch(name):
        return "hub"
    if path.name != name:
        raise ValueError(f"there is no model folder {name}")
    raise ValueError(
        f"there is no model {name!r}. Name one of ours (resnet20), of torchvision (convnext_tiny), "
        "of the Hugging Face hub (timm/resnet50.a1_in1k, facebook/dinov2-small) or a folder"
        + did_you_mean(name, [*BACKBONES, *TORCHVISION_MODELS])
    )


def check_model_name(name: str) -> str:
    """`name`, with a folder made absolute so that it means the same from anywhere."""
    plain = without_source(name)
    return str(Path(plain).expanduser().resolve()) if origin_of(name) == "folder" else plain
