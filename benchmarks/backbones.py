"""Each family of backbone against its own library, from pictures to logits, and then in ONNX.

The networks have random weights, and are tiny where the library allows. The tests run a few.
"""

import argparse
import json
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_model
from torch import Tensor, nn

from bayes_avu import fit_deferral, fit_novelty, load, predict, save
from bayes_avu.data.decoding import decode_many
from bayes_avu.deploy.onnx_file import OneDraw
from bayes_avu.deploy.onnx_graph import draws_graph, in_chunks, runner
from bayes_avu.models import head_of, resolve_backbone

TOLERANCE = 1e-4
CLASSES = 5
_COLOURS = np.random.default_rng(0).integers(0, 256, (4, 5, 7, 3), np.uint8)
# Wide, tall, square and small, with odd margins.
PICTURES = [
    Image.fromarray(colours).resize(size)
    for colours, size in zip(_COLOURS, [(97, 50), (61, 90), (70, 70), (23, 18)], strict=True)
]


class Checkpoint(NamedTuple):
    """The arguments of `resolve_backbone`, and what the library makes of `PICTURES`."""

    arguments: dict[str, Any]
    outputs: Tensor
    classifies: bool = True


@torch.no_grad()
def _enliven(net: nn.Module, run: Callable[[Tensor], Any], x: Tensor) -> None:
    """Layers that start at 0 would hide others, and features vanish without BatchNorm's own."""
    for parameter in net.parameters():
        if not parameter.any() or parameter.numel() < 4096:
            parameter += 0.05 * torch.randn_like(parameter)

    def fit_statistics(layer: Any, given: tuple[Tensor]) -> None:
        values = given[0].transpose(0, 1).flatten(1)
        layer.running_mean.copy_(values.mean(1))
        layer.running_var.copy_(values.var(1) + 0.2 * values.var(1).mean())
        layer.bias += 1  # Nearer to linear, a deep random network does not amplify rounding.

    with ExitStack() as hooks:
        for layer in net.eval().modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_pre_hook(fit_statistics))
        run(x)


def from_torchvision(name: str, folder: Path, **options: Any) -> Checkpoint:
    transform = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    net = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    _enliven(net, net, x := torch.stack([transform(picture) for picture in PICTURES]))
    save_model(net, str(path := folder / "weights.safetensors"))
    return Checkpoint({"name": name, "pretrained": path}, net(x))


def from_timm(
    name: str, folder: Path, resizing: dict | None = None, **arguments: Any
) -> Checkpoint:
    net = timm.create_model(name, num_classes=CLASSES, **arguments)
    side = arguments.get("img_size", 32)
    settings = net.pretrained_cfg | {"input_size": [3, side, side]} | (resizing or {})
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config | {"num_classes": CLASSES}))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=settings))
    _enliven(net, net, x := torch.stack([transform(picture) for picture in PICTURES]))
    save_model(net, str(folder / "model.safetensors"))
    return Checkpoint({"name": str(folder)}, net(x))


def from_transformers(
    name: str, processor: str, resizing: dict, folder: Path, **settings: Any
) -> Checkpoint:
    kind = getattr(transformers, name)
    net = kind(kind.config_class(num_labels=CLASSES, **settings))
    getattr(transformers, f"{processor}ImageProcessor")(**resizing).save_pretrained(folder)
    # Its other way to resize, through torchvision, is up to 2 grey levels from Pillow's.
    transform = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    x = transform(PICTURES, return_tensors="pt")["pixel_values"]

    def run(x: Tensor) -> Tensor:
        output = getattr(net, "get_image_features", net)(pixel_values=x)
        return next(output[k] for k in ("logits", "image_embeds", "pooler_output") if k in output)

    _enliven(net, run, x)
    net.save_pretrained(folder)
    return Checkpoint({"name": str(folder)}, run(x), "Classification" in name)


_SQUASHED = {"size": {"height": 32, "width": 32}}
_SHORTER = {"size": {"shortest_edge": 32}}
_CROPPED = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
_BOTH = _CROPPED | {"size": {"height": 37, "width": 37}}
_BLOCK = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_VIT = _BLOCK | {"image_size": 32, "patch_size": 8}
_TOWERS = {"vision_config": _VIT, "text_config": _BLOCK | {"vocab_size": 50_000}}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_SWIN = {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
_BLOCKS = {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2]} | _STAGES
_PYRAMID = _BLOCKS | {"num_attention_heads": [1, 2], "mlp_ratios": [1, 1]}
_LEVIT = {"image_size": 32, "hidden_sizes": [16] * 3, "depths": [1] * 3, "key_dim": [8] * 3}
_MOBILEVIT = {
    "hidden_sizes": [8] * 3,
    "neck_hidden_sizes": [8] * 7,
    "image_size": 32,
    "initializer_range": 0.3,
}
_OF = "ForImageClassification"
_TRANSFORMERS: dict[str, tuple[str, dict, dict]] = {
    f"ViT{_OF}": ("ViT", _SQUASHED, _VIT),
    f"DeiT{_OF}": ("DeiT", _BOTH, _VIT),
    f"DeiT{_OF}WithTeacher": ("DeiT", _BOTH, _VIT),
    f"Beit{_OF}": ("Beit", _SQUASHED, _VIT | {"use_relative_position_bias": True}),
    f"Dinov2{_OF}": ("Bit", _CROPPED, _VIT | {"image_size": 64}),
    f"Dinov2WithRegisters{_OF}": ("Bit", _CROPPED, _VIT | {"image_size": 64}),
    "DINOv3ViTModel": ("ViT", _SQUASHED, _VIT),
    f"IJepa{_OF}": ("ViT", _SQUASHED, _VIT),
    f"Swin{_OF}": ("ViT", _SQUASHED, _SWIN),
    f"Swinv2{_OF}": ("ViT", _SQUASHED, _SWIN),
    f"ResNet{_OF}": ("ConvNext", _SHORTER, _STAGES | {"embedding_size": 8}),
    f"RegNet{_OF}": ("ConvNext", _SHORTER, _STAGES | {"groups_width": 8}),
    f"Bit{_OF}": ("Bit", _CROPPED, _STAGES | {"num_groups": 2, "hidden_sizes": [32, 32]}),
    f"ConvNext{_OF}": ("ConvNext", _SHORTER, _STAGES | {"num_stages": 2}),
    f"ConvNextV2{_OF}": ("ConvNext", {"size": {"shortest_edge": 384}}, _STAGES | {"num_stages": 2}),
    f"MobileNetV1{_OF}": ("MobileNetV1", _CROPPED, {"depth_multiplier": 0.25}),
    f"MobileNetV2{_OF}": ("MobileNetV2", _CROPPED, {"depth_multiplier": 0.25}),
    f"MobileViT{_OF}": ("MobileViT", _CROPPED, _MOBILEVIT),
    f"PoolFormer{_OF}": ("PoolFormer", _CROPPED | _SHORTER, _BLOCKS),
    f"Levit{_OF}WithTeacher": ("Levit", _CROPPED | _SHORTER, _LEVIT),
    f"Segformer{_OF}": ("Segformer", _SQUASHED, _PYRAMID | {"sr_ratios": [2, 1]}),
    f"PvtV2{_OF}": ("Pvt", _SQUASHED, _PYRAMID | {"sr_ratios": [2, 1]}),
    "CLIPModel": ("CLIP", _CROPPED, _TOWERS | {"projection_dim": 6}),
    "CLIPVisionModelWithProjection": ("CLIP", _CROPPED, _VIT | {"projection_dim": 6}),
    f"CLIP{_OF}": ("CLIP", _CROPPED, _TOWERS),
    "SiglipModel": ("Siglip", _SQUASHED, _TOWERS),
    "SiglipVisionModel": ("Siglip", _SQUASHED, _VIT),
    f"Siglip{_OF}": ("Siglip", _SQUASHED, _TOWERS),
}
_ONE_BLOCK = {"img_size": 32, "depth": 1}
_TIMM: dict[str, dict] = {
    "test_resnet": {"resizing": {"crop_pct": 0.9}},
    "test_efficientnet": {"resizing": {"crop_pct": 0.85, "crop_mode": "squash"}},
    "test_efficientnet_gn": {},
    "test_nfnet": {},
    "test_convnext": {},
    "test_byobnet": {},
    "test_vit": _ONE_BLOCK,
    "deit_tiny_distilled_patch16_224": _ONE_BLOCK,
    "eva02_tiny_patch14_224": _ONE_BLOCK | {"img_size": 28},
    "mixer_s32_224": {"img_size": 64},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "depths": [2, 1], "num_heads": [2, 2]},
    "levit_128s": {"img_size": 32, "embed_dim": [16, 16], "depth": [1, 1], "num_heads": [2, 2]},
    "mobilenetv3_small_050": {},
    "dla46_c": {},
}
_INCEPTION = {"aux_logits": False, "transform_input": True, "init_weights": False}
_TORCHVISION: dict[str, dict] = {"googlenet": _INCEPTION, "inception_v3": _INCEPTION} | {
    name: {}
    for name in (
        *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "maxvit_t", "mnasnet0_5"),
        *("mobilenet_v2", "mobilenet_v3_small", "regnet_y_400mf", "resnext50_32x4d"),
        *("shufflenet_v2_x0_5", "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11", "vit_b_32"),
    )
}
FAMILIES: dict[str, Callable[[Path], Checkpoint]] = {
    **{
        f"transformers/{name}": partial(from_transformers, name, processor, resizing, **settings)
        for name, (processor, resizing, settings) in _TRANSFORMERS.items()
    },
    **{f"timm/{name}": partial(from_timm, name, **extra) for name, extra in _TIMM.items()},
    **{f"torchvision/{n}": partial(from_torchvision, n, **o) for n, o in _TORCHVISION.items()},
}


def _gap(found: Tensor, wanted: Tensor) -> float:
    assert (wanted[0] - wanted[1]).abs().max() > 10 * TOLERANCE, "it ignores the picture"
    return float((found - wanted).abs().max())


@torch.no_grad()
def gap_to_library(checkpoint: Checkpoint, folder: Path) -> tuple[float, Any]:
    """The largest difference in a logit or an embedding, and our model as it opens from a file."""
    backbone = resolve_backbone(**checkpoint.arguments)
    save(folder / "ours", backbone.build(CLASSES), preprocessing=backbone.preprocessing)
    model: Any = load(folder / "ours")
    pixels, _ = decode_many(PICTURES, **model.preprocessing.decoding)
    x, net = model.preprocessing(torch.from_numpy(pixels).movedim(-1, 1)), model.members[0].eval()
    return _gap(net(x) if checkpoint.classifies else net.body(x), checkpoint.outputs), model


@torch.no_grad()
def gap_to_onnx(model: Any) -> float:
    """The largest difference in a logit, with the layers that novelty watches in the graph too."""
    pixels = torch.from_numpy(decode_many(PICTURES, **model.preprocessing.decoding)[0])
    x = model.preprocessing(pixels.movedim(-1, 1))
    model.novelty = fit_novelty(model, torch.cat([x, x.flip(-1)]))
    wanted = predict(model, x).with_labels(torch.zeros(len(x), dtype=torch.long))
    model.deferral = fit_deferral(wanted, review_budget=0.5)
    run = runner(in_chunks(draws_graph(OneDraw(model)), chunk=3))
    return _gap(run(pixels)["logits"][0], wanted.logits[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the families' names; by default all")
    parser.add_argument("--no-export", action="store_true", help="which takes most of the time")
    options, failures = parser.parse_args(), 0
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name, make in FAMILIES.items():
        if options.only and not any(part in name for part in options.only):
            continue
        torch.manual_seed(0)
        start, gaps, problem = time.process_time(), {}, ""
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(record=True) as said:
            try:
                with torch.no_grad():
                    checkpoint = make(folder := Path(scratch))
                gaps["library"], model = gap_to_library(checkpoint, folder)
                assert head_of(resolve_backbone(**checkpoint.arguments).build(2)).in_features
                if not options.no_export:
                    gaps["ONNX"] = gap_to_onnx(model)
            except Exception as error:
                problem = " ".join(repr(error).split())[:300]
        failed = bool(problem) or max(gaps.values()) > TOLERANCE
        failures += failed
        figures = [f"{kind} {gap:.0e}" for kind, gap in gaps.items()]
        notes = {str(warning.message)[:100] for warning in said}
        seconds = f"{time.process_time() - start:.0f} s"
        print("FAILS" if failed else "ok", name, *figures, seconds, problem, *notes, flush=True)
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
