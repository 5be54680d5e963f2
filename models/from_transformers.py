"""transformers' vision models as backbones. Only the library's own classes are ever built."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.utils import logging

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from bayes_avu.models.libraries import Config, Description
from bayes_avu.models.pretrained import load_matching
from bayes_avu.models.repository import Repository

# Keys with one of these in their name can point at code, kernels or other files.
_POINTERS = ("auto_map", "custom_pipelines", "_implementation", "quantization", "transformers_")
_UNUSED = ("id2label", "label2id", "num_labels", "dtype", "torch_dtype", "_name_or_path")


def _plain(config: Config) -> Config:
    """`config` with nothing but the shape of the network, at any depth."""
    if str(config.get("model_type")).startswith("timm"):
        raise ValueError("this config wraps a timm model; name that model itself")
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _UNUSED and not any(pointer in key for pointer in _POINTERS)
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the library's report that the old head was left out."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _class_and_settings(name: str, config: Config) -> tuple[Any, Any]:
    if name not in transformers.CONFIG_MAPPING or name.startswith("timm"):
        raise ValueError(
            f"transformers {transformers.__version__} has no model of type {name!r}, and code "
            "that comes with a model is never run"
        )
    fields = _plain(copy.deepcopy(config)) | {"num_labels": 0}
    settings = transformers.CONFIG_MAPPING[name].from_dict(fields)
    for mapping in (
        transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
        transformers.MODEL_MAPPING,
    ):
        if type(settings) in mapping:
            found = mapping[type(settings)]
            model_class = found[0] if isinstance(found, tuple) else found
            if model_class.main_input_name == "pixel_values":
                return model_class, settings
    raise ValueError(f"a model of type {name!r} does not take images")


def _preprocessing(processor: Any, channels: int) -> Preprocessing:
    # Processors scale pixels in many ways, all linear, so black and white show the whole of it.
    mode = "L" if channels == 1 else "RGB"
    images = [Image.new(mode, (64, 64), colour) for colour in ("black", "white")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    size = min(pixels.shape[-2:])
    black, white = pixels[..., size // 2, size // 2]
    mean, std = (
        v.round(decimals=6).tolist() for v in (black / (black - white), 1 / (white - black))
    )
    own = processor.to_dict()
    if own.get("do_flip_channel_order"):
        mean, std = mean[::-1], std[::-1]
    sides = own.get("size") or {}
    crop = min(1.0, size / (sides.get("shortest_edge") or sides.get("height") or size))
    if own.get("crop_pct") and size < 384:  # From 384 on, ConvNeXt's processor does not crop.
        crop = own["crop_pct"]
    linear = own.get("resample", Image.Resampling.BILINEAR) == Image.Resampling.BILINEAR
    interpolation = "bilinear" if linear else "bicubic"
    return Preprocessing(size, mean, std, crop, interpolation=interpolation)


def describe(name: str, weights: Any) -> Description:
    files = Repository(name)
    config = _plain(files.json("config.json") or {})
    _, settings = _class_and_settings(config["model_type"], config)
    channels = getattr(settings, "num_channels", 3)
    if (path := files.file("preprocessor_config.json")) is None:
        warnings.warn(
            f"{name} has no preprocessor_config.json, so ImageNet's preprocessing is assumed",
            stacklevel=3,
        )
        size = getattr(settings, "image_size", 224)
        preprocessing = Preprocessing(
            size, IMAGENET_MEAN[:channels], IMAGENET_STD[:channels], 0.875
        )
    else:
        with _quietly():
            processor = transformers.AutoImageProcessor.from_pretrained(
                path.parent, trust_remote_code=False, local_files_only=True
            )
        preprocessing = _preprocessing(processor, channels)
        config["blue_first"] = bool(getattr(processor, "do_flip_channel_order", False))
    return Description(config["model_type"], config | {"num_channels": channels}, preprocessing)


class _Features(nn.Module):
    """What the library's own classifier would read, or else the model's pooled output."""

    def __init__(self, model: nn.Module, blue_first: bool, resized: bool) -> None:
        super().__init__()
        self.model, self.blue_first = model, blue_first
        self.options = {"return_dict": True}
        kinds = {type(layer) for layer in model.modules()}
        flag = "interpolate_pos_encoding"
        if resized and any(flag in inspect.signature(kind.forward).parameters for kind in kinds):
            self.options[flag] = True

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(pixel_values=x.flip(1) if self.blue_first else x, **self.options)
        return output["logits" if "logits" in output else "pooler_output"].flatten(1)


def body(name: str, config: Config, size: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
    model_class, settings = _class_and_settings(name, config)
    model = model_class(copy.deepcopy(settings))
    if weights is not None:
        with _quietly():  # The library's loader knows the names that older releases gave tensors.
            loaded, report = model_class.from_pretrained(
                None, config=settings, state_dict=dict(weights), output_loading_info=True
            )
        found = {k: t for k, t in loaded.state_dict().items() if k not in report["missing_keys"]}
        load_matching(model, found, name)
    for key, parameter in model.named_parameters():
        if key.endswith("mask_token"):  # Only pretraining reads it, so it gets no gradient.
            parameter.requires_grad_(False)
    native = getattr(getattr(settings, "vision_config", settings), "image_size", size)
    return _Features(model, config.get("blue_first", False), resized=size != native)
