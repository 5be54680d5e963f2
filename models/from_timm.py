"""timm's models as backbones. timm is given tensors, and never a file or an address."""

from collections.abc import Mapping
from typing import Any

import timm
from torch import Tensor, nn

from bayes_avu.core.choices import did_you_mean
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from bayes_avu.models.libraries import Config, Description
from bayes_avu.models.pretrained import load_matching
from bayes_avu.models.repository import Repository

# With these, a config could make timm fetch or unpickle a file.
_LOADING = {
    "cache_dir",
    "checkpoint_path",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
}


def describe(name: str, weights: Any) -> Description:
    saved = Repository(name).json("config.json") or {}
    own = saved.get("pretrained_cfg", saved)
    channels, *sides = own.get("input_size", (3, 224, 224))
    mean, std = own.get("mean", IMAGENET_MEAN), own.get("std", IMAGENET_STD)
    if len(mean) != channels:
        mean, std = ([sum(values) / len(values)] * channels for values in (mean, std))
    arguments = saved.get("model_args") or {}
    config = {
        "arguments": arguments,
        "num_channels": channels,
        "num_classes": saved.get("num_classes", own.get("num_classes", 1000)),
        "takes_size": bool(own.get("fixed_input_size")) or "img_size" in arguments,
    }
    crop, interpolation = min(1.0, own.get("crop_pct", 0.875)), own.get("interpolation", "bicubic")
    interpolation = interpolation if interpolation == "bilinear" else "bicubic"
    preprocessing = Preprocessing(min(sides), mean, std, crop, interpolation=interpolation)
    return Description(saved["architecture"], config, preprocessing)


def body(name: str, config: Config, size: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
    if name.partition(".")[0] not in (known := timm.list_models()):
        raise ValueError(f"timm {timm.__version__} has no {name!r}" + did_you_mean(name, known))
    if asked := sorted(_LOADING & config["arguments"].keys()):
        raise ValueError(f"the config of {name} asks to load other files, with {', '.join(asked)}")
    arguments = config["arguments"] | {"in_chans": config["num_channels"], "num_classes": 0}
    if config["takes_size"]:
        arguments["img_size"] = size
    net = timm.create_model(name, **arguments)
    if weights is not None:
        # timm's own loader resamples position tables for the new size. It is strict only if the
        # old head is there too.
        classes = {"num_classes": config["num_classes"]}
        source = {"state_dict": dict(weights), "input_size": (config["num_channels"], size, size)}
        loaded = timm.create_model(
            name, pretrained=True, pretrained_cfg=source | classes, **arguments | classes
        )
        load_matching(net, loaded.state_dict(), name)
    return net
