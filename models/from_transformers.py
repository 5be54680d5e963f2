"""transformers' vision models as backbones. Only the library's own classes are ever built."""

import copy
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.utils import logging

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.errors import warn
from bayes_avu.models.backbones import IMAGENET_MEAN, IMAGENET_STD
from bayes_avu.models.weights import Config, Description, Repository, Weights, load_matching

# Keys with one of these in their name can point at code, kernels or other files.
_POINTERS = ("auto_map", "custom_pipelines", "_implementation", "quantization", "transformers_")
_UNUSED = ("id2label", "label2id", "num_labels", "dtype", "torch_dtype", "_name_or_path")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# In 255ths. The library's two ways to resize differ by up to about this.
_SAME_PIXELS = 2.5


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
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as of a layer with no outputs.
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _settings(name: str, config: Config, classes: int = 0) -> Any:
    if name not in transformers.CONFIG_MAPPING or name.startswith("timm"):
        raise ValueError(
            f"transformers {transformers.__version__} has no model of type {name!r}, and code "
            "that comes with a model is never run"
        )
    fields = _plain(copy.deepcopy(config)) | {"num_labels": classes}
    with _quietly():
        return transformers.CONFIG_MAPPING[name].from_dict(fields)


def _classes_for(settings: Any, mapping: Any) -> list[Any]:
    """The library's classes for these settings. First comes the one that saved the checkpoint."""
    kinds = mapping.get(type(settings), ())
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    return sorted(kinds, key=lambda kind: kind.__name__ not in (settings.architectures or ()))


def _embedding_class(settings: Any) -> Any:
    """For a model of images and text, or its image tower: the class that gives the embedding."""
    saved_as = (settings.architectures or [""])[0]
    if saved_as.endswith("VisionModelWithProjection"):
        return getattr(transformers, saved_as, None)
    kinds = _classes_for(settings, transformers.MODEL_MAPPING)
    if (
        "ForImageClassification" not in saved_as
        and kinds
        and hasattr(kinds[0], "get_text_features")
    ):
        return kinds[0] if hasattr(kinds[0], "get_image_features") else None
    return None


def _model_class(settings: Any, classes: int, embedding: bool) -> Any:
    if embedding and not classes and (embedder := _embedding_class(settings)):
        return embedder
    kinds = _classes_for(settings, transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING)
    if not classes:  # Those with a teacher have two heads on two sets of features.
        kinds = [kind for kind in kinds if not kind.__name__.endswith("WithTeacher")]
        kinds += _classes_for(settings, transformers.MODEL_MAPPING)
    for kind in kinds:
        if kind.main_input_name == "pixel_values":
            return kind
    task = "classify" if classes else "take"
    raise ValueError(f"a model of type {settings.model_type!r} does not {task} images")


def _processed(processor: Any, images: list[Image.Image]) -> Tensor:
    pixels = processor(images, return_tensors="pt").get("pixel_values")
    if pixels is None or pixels.ndim != 4:
        raise ValueError(
            f"{type(processor).__name__} cuts an image into a sequence of patches or tiles. Name "
            "a variant of the model that takes one image of a fixed size"
        )
    return pixels.flip(1) if getattr(processor, "do_flip_channel_order", False) else pixels


def _preprocessing(processor: Any, channels: int) -> tuple[Preprocessing, str | None]:
    """Found by watching the processor, since each family reads its settings in its own way."""
    # They scale pixels in many ways, all linear, so black and white show the whole of it.
    mode = "L" if channels == 1 else "RGB"
    pixels = _processed(processor, [Image.new(mode, (64, 64), name) for name in ("black", "white")])
    size = min(pixels.shape[-2:])
    black, white = pixels.double()[..., size // 2, size // 2]
    mean, std = (
        v.round(decimals=6).tolist() for v in (black / (black - white), 1 / (white - black))
    )
    settings = processor.to_dict()
    linear = settings.get("resample", Image.Resampling.BILINEAR) == Image.Resampling.BILINEAR
    plain = Preprocessing(size, mean, std, interpolation="bilinear" if linear else "bicubic")

    colours = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    probe = Image.fromarray(colours).convert(mode).resize((2 * size + 7, size + 13))
    (wanted,) = _processed(processor, [probe])
    sides = settings.get("size") or {}
    if wanted.shape[1:] != (size, size):
        return replace(plain, squash=True), "takes images that are not square"
    edge = sides.get("shortest_edge") or sides.get("height") or size
    resized = {max(size, int(edge / share)) for share in (1, 0.875, settings.get("crop_pct") or 1)}
    probe_pixels = torch.tensor(np.atleast_3d(np.asarray(probe))).permute(2, 0, 1)[None]
    gaps = {}
    for side, squash in product(sorted(resized), (True, False)):
        rounding = None if squash else "down"
        tried = replace(plain, crop_fraction=size / side, squash=squash, rounding=rounding)
        gaps[tried] = 255 * max(std) * float((tried(probe_pixels) - wanted).abs().max())
    best = min(gaps, key=gaps.__getitem__)
    return best, None if gaps[best] <= _SAME_PIXELS else "resizes images in a way of its own"


def _processor(name: str) -> Any:
    for path in Repository(name).files(*_PROCESSOR_FILES):
        # A processor_config.json may say nothing of images.
        if path.name == _PROCESSOR_FILES[1] or b'"image_processor"' in path.read_bytes():
            with _quietly():
                return transformers.AutoImageProcessor.from_pretrained(
                    path.parent, trust_remote_code=False, local_files_only=True
                )
    return None


def describe(name: str, weights: Any) -> Description:
    saved = Repository(name).config()
    config = _plain(saved)
    settings = _settings(config["model_type"], config)
    # Stored CLIP models that lack this key read the mean of the patches.
    config["image_embedding"] = _embedding_class(settings) is not None
    _model_class(settings, 0, config["image_embedding"])
    vision = getattr(settings, "vision_config", settings)
    config["num_channels"] = channels = getattr(vision, "num_channels", 3)
    processor = _processor(name)
    if processor is None:
        warn(f"{name} has no preprocessor_config.json, so ImageNet's preprocessing is assumed")
        size = getattr(vision, "image_size", 224)
        inexact = None
        preprocessing = Preprocessing(
            size, IMAGENET_MEAN[:channels], IMAGENET_STD[:channels], 0.875
        )
    else:
        preprocessing, inexact = _preprocessing(processor, channels)
        config["blue_first"] = bool(getattr(processor, "do_flip_channel_order", False))
    names = saved.get("id2label") or {}
    labels = tuple(str(names[number]) for number in sorted(names, key=int))
    if all(label.startswith("LABEL_") for label in labels):  # The library's own placeholders
        labels = ()
    return Description(config["model_type"], config, preprocessing, labels, inexact)


class _Features(nn.Module):
    """The model's image embedding, else its logits, else its pooled output.

    A classifier of no classes gives, as its logits, what its last layer would read.
    """

    def __init__(self, model: nn.Module, blue_first: bool, resized: bool) -> None:
        super().__init__()
        self.model = model
        self.blue_first = blue_first
        self.options = {"return_dict": True}
        kinds = {type(layer) for layer in model.modules()}
        flag = "interpolate_pos_encoding"
        if resized and any(flag in inspect.signature(kind.forward).parameters for kind in kinds):
            self.options[flag] = True

    def forward(self, x: Tensor) -> Tensor:
        run: Any = getattr(self.model, "get_image_features", self.model)
        output = run(pixel_values=x.flip(1) if self.blue_first else x, **self.options)
        if isinstance(output, Tensor):
            return output
        for key in ("image_embeds", "logits", "pooler_output"):
            if key in output:
                return output[key].flatten(1)
        raise ValueError("the model gives no single vector for an image")


def _new_model(model_class: Any, settings: Any, classes: int) -> nn.Module:
    with _quietly():
        model = model_class(copy.deepcopy(settings))
    for name, layer in list(model.named_modules()):
        unused = not classes and name == "classifier"
        if isinstance(layer, nn.Linear) and (unused or not layer.out_features):
            model.set_submodule(name, nn.Identity())
    if hasattr(model, "get_text_features"):
        for name, _ in [*model.named_children(), *model.named_parameters(recurse=False)]:
            if name.startswith(("text_", "logit_")):
                delattr(model, name)
    return model


def _as_loaded(model: Any, weights: Weights, dtype: torch.dtype) -> dict[str, Tensor]:
    """`weights` under today's names. The library's loader knows those of its checkpoints."""
    with _quietly():
        loaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=dict(weights),
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # Older releases report a mismatch by its name alone.
    mismatched = {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
    absent = mismatched.union(report["missing_keys"])
    return {key: tensor for key, tensor in loaded.state_dict().items() if key not in absent}


def network(
    name: str, config: Config, size: int, classes: int, weights: Weights | None
) -> nn.Module:
    settings = _settings(name, config, classes)
    model_class = _model_class(settings, classes, config.get("image_embedding", False))
    if not classes and model_class.__name__ == "SiglipForImageClassification":
        settings.num_labels = 1  # Its loader fails on a classifier of no classes.
    model = _new_model(model_class, settings, classes)
    if weights is not None:
        load_matching(model, _as_loaded(model, weights, torch.float32), name)
    for key, parameter in model.named_parameters():
        if key.endswith("mask_token"):  # Only pretraining reads it, so it gets no gradient.
            parameter.requires_grad_(False)
    native = getattr(getattr(settings, "vision_config", settings), "image_size", size)
    return _Features(model, config.get("blue_first", False), resized=size != native)


# Where the library's model sits in a network from `build_network`
_INSIDE = "body.model."


def _inner(tensors: Weights) -> dict[str, Tensor]:
    return {key.removeprefix(_INSIDE): t for key, t in tensors.items() if key.startswith(_INSIDE)}


def checkpoint_names(net: nn.Module) -> dict[str, str]:
    """What the library's checkpoints call those tensors of `net` that it calls otherwise.

    Every release can load those names, while the names of its layers come and go.
    """
    state = _inner(net.state_dict())
    published = {}
    with suppress(ImportError):  # Before release 5, they were the same.
        from transformers.core_model_loading import revert_weight_conversion

        published = revert_weight_conversion(net.get_submodule(_INSIDE[:-1]), dict(state))
    names = {id(tensor): key for key, tensor in published.items()}
    pairs = ((key, names.get(id(tensor), key)) for key, tensor in state.items())
    return {_INSIDE + key: _INSIDE + name for key, name in pairs if key != name}


def converted(net: nn.Module, tensors: Weights) -> dict[str, Tensor]:
    """Another release's tensors for `net`, as this one names, splits and joins them."""
    inner = _inner(tensors)
    dtype = next(tensor.dtype for tensor in inner.values() if tensor.is_floating_point())
    loaded = _as_loaded(net.get_submodule(_INSIDE[:-1]), inner, dtype)
    outer = {key: tensor for key, tensor in tensors.items() if not key.startswith(_INSIDE)}
    return {_INSIDE + key: tensor for key, tensor in loaded.items()} | outer
