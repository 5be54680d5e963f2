"""torchvision's classifiers as backbones."""

import re
from collections import OrderedDict
from typing import Any

import torchvision
from torch import nn
from torchvision.models.vision_transformer import interpolate_embeddings

from bayes_avu.core.choices import check_choice
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.models.backbones import TORCHVISION_MODELS
from bayes_avu.models.weights import (
    Config,
    Description,
    Weights,
    load_matching,
    torchvision_weights,
)

# The published DenseNets say `norm.1` for the layer that is now `norm1`.
_OLD_DENSE_LAYER = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12]\.)")


def describe(name: str, weights: Any) -> Description:
    record = torchvision_weights(name, weights) or torchvision_weights(name, "DEFAULT")
    preset = record.transforms()
    size = preset.crop_size[0]
    resized = preset.resize_size[0]
    preprocessing = Preprocessing(
        size,
        preset.mean,
        preset.std,
        min(1.0, size / resized),
        interpolation=preset.interpolation.value,
        rounding="even",
    )
    return Description(name, {}, preprocessing)


def _options(name: str, size: int) -> dict[str, Any]:
    if name in ("googlenet", "inception_v3"):
        return {"aux_logits": False, "transform_input": True, "init_weights": False}
    if name.startswith("maxvit"):
        return {"input_size": (size, size)}
    return {"image_size": size} if name.startswith("vit") else {}


def _current_name(published: str) -> str:
    name = published.replace(".mlp.linear_1.", ".mlp.0.").replace(".mlp.linear_2.", ".mlp.3.")
    return _OLD_DENSE_LAYER.sub(r"\1\2", name)


def network(
    name: str, config: Config, size: int, classes: int, weights: Weights | None
) -> nn.Module:
    check_choice("the model", name, TORCHVISION_MODELS)
    net = torchvision.models.get_model(name, num_classes=classes or 1000, **_options(name, size))
    if not classes and name.startswith("squeezenet"):  # Its last layer is a convolution.
        net.classifier = nn.AdaptiveAvgPool2d(1)
    elif not classes:
        *_, last = (key for key, layer in net.named_modules() if isinstance(layer, nn.Linear))
        net.set_submodule(last, nn.Identity())
    if weights is not None:
        state = OrderedDict((_current_name(key), tensor) for key, tensor in weights.items())
        if name.startswith("vit") and "encoder.pos_embedding" in state:
            state = interpolate_embeddings(size, net.patch_size, state)
        load_matching(net, state, name)
    return net
