"""One entry for each backbone. It imports no torch, so that a mistyped name is refused at once."""

from dataclasses import dataclass

from bayes_avu.core.choices import check_choice

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Backbone:
    """
    Attributes:
        builder: `module:function`, from an `Architecture` to a network with random weights.
        head: The name of its last layer, which maps features to logits.
        size: The side of the images that it was designed for.
        num_classes: Of the data that it was designed for.
        mean: Of each channel, for pretrained weights. So too `std`.
    """

    builder: str
    head: str
    size: int
    num_classes: int
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


_CIFAR = Backbone("bayes_avu.models.cifar:cifar_resnet", "linear", 32, 10)
_IMAGENET = Backbone("bayes_avu.models.imagenet:imagenet_resnet", "fc", 224, 1000)

BACKBONES = {
    **{f"resnet{depth}": _CIFAR for depth in (8, 20, 32, 44, 56, 110)},
    **{f"resnet{depth}": _IMAGENET for depth in (18, 34, 50, 101, 152)},
}
ARCHITECTURES = tuple(BACKBONES)


def find_backbone(name: str) -> Backbone:
    check_choice("the model", name, BACKBONES)
    return BACKBONES[name]
