"""timm's models as backbones. timm is given tensors, and never a file or an address."""

import math
from typing import Any

from torch import nn

from bayes_avu.core.choices import did_you_mean
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from bayes_avu.models.weights import Config, Description, Repository, Weights, load_matching

# With these, a config could make timm fetch or unpickle a file.
_LOADING = {
    "cache_dir",
    "checkpoint_path",
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
}


def _preprocessing(
    settings: Config, channels: int, sides: list[int]
) -> tuple[Preprocessing, str | None]:
    """timm's transform for evaluation, and what of it is left out."""
    mean = settings.get("mean", IMAGENET_MEAN)
    std = settings.get("std", IMAGENET_STD)
    if len(mean) != channels:
        mean, std = ([sum(values) / len(values)] * channels for values in (mean, std))
    size = min(sides)
    share = settings.get("crop_pct") or 0.875
    mode = settings.get("crop_mode")
    kernel = settings.get("interpolation") or "bicubic"
    inexact = None
    if size != max(sides):
        inexact = f"takes images of {sides[0]} × {sides[1]} pixels"
    elif share > 1 or mode == "border":
        inexact = "pads images"
    elif kernel not in ("bilinear", "bicubic"):
        inexact = f"resizes with {kernel} interpolation"
    preprocessing = Preprocessing(
        size,
        mean,
        std,
        min(1.0, size / math.floor(size / share)),
        interpolation=kernel if kernel == "bilinear" else "bicubic",
        squash=mode in ("squash", "border"),
        rounding="even",
    )
    return preprocessing, inexact


def describe(name: str, weights: Any) -> Description:
    """It needs no timm, since our own ResNets take timm's weights too."""
    saved = Repository(name).config()
    settings = saved.get("pretrained_cfg", saved)
    arguments = saved.get("model_args") or {}
    channels, *sides = settings.get("input_size", (3, 224, 224))
    channels = arguments.get("in_chans") or channels
    if settings.get("fixed_input_size") and (built_for := arguments.get("img_size")):
        sides = [built_for] * 2 if isinstance(built_for, int) else built_for
    config = {
        "arguments": arguments,
        "num_channels": channels,
        "takes_size": bool(settings.get("fixed_input_size")) or "img_size" in arguments,
    }
    labels = saved.get("label_names") or settings.get("label_names") or saved.get("labels") or ()
    preprocessing, inexact = _preprocessing(settings, channels, sides)
    return Description(
        saved["architecture"], config, preprocessing, tuple(map(str, labels)), inexact
    )


def _classes_in(weights: Weights, net: Any) -> int:
    layers = net.pretrained_cfg.get("classifier") or "head"
    layer = layers if isinstance(layers, str) else layers[0]
    return len(weights.get(f"{layer}.weight", ()))


def network(
    name: str, config: Config, size: int, classes: int, weights: Weights | None
) -> nn.Module:
    import timm

    if name.partition(".")[0] not in (known := timm.list_models()):
        raise ValueError(f"timm {timm.__version__} has no {name!r}" + did_you_mean(name, known))
    if asked := sorted(_LOADING & config["arguments"].keys()):
        raise ValueError(f"the config of {name} asks to load other files, with {', '.join(asked)}")
    arguments = config["arguments"] | {"in_chans": config["num_channels"], "num_classes": classes}
    if config["takes_size"]:
        arguments["img_size"] = size
    net = timm.create_model(name, **arguments)
    if weights is not None:
        # timm's own loader resamples position tables for the new size. It is strict only if the
        # old head is there too.
        old_head = {"num_classes": _classes_in(weights, net)}
        source = {"state_dict": dict(weights), "input_size": (config["num_channels"], size, size)}
        loaded = timm.create_model(
            name, pretrained=True, pretrained_cfg=source | old_head, **arguments | old_head
        )
        load_matching(net, loaded.state_dict(), name)
    return net
