"""The description of a network: building from it, and telling whether it still fits one."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

import bayes_avu.models.resnets as resnets
from bayes_avu.core.checks import check_count
from bayes_avu.core.choices import check_choice
from bayes_avu.models.backbones import find_backbone
from bayes_avu.models.layers import HeadedNetwork, StandardisedLinear, take_last_layer
from bayes_avu.models.libraries import LIBRARIES, library
from bayes_avu.models.weights import Pretrained, load_pretrained, read_weights

_PACKAGES = ("bayes_avu", "torch", *LIBRARIES)
# Attributes with these in their names change in ordinary use, and leave the logits alone.
_INCIDENTAL = ("training", "architecture", "backward", "cache", "compiled", "momentum")


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again. Our networks carry it as `.architecture`.

    Attributes:
        library: The library that knows `name`, or `None` for one of ours. `resolve_backbone` fills
            in this and the next two.
        config: That library's settings, as JSON.
        size: The side of the images that the library's network is built for.
        standardised: Whether the head standardises its features.
        checkpoint_classes: If not 0, the body is cut from the library's own classifier of so many
            classes, and the head starts as that classifier's last layer.
    """

    name: str
    num_classes: int
    in_channels: int = 3
    dropout: float = 0.0
    library: str | None = None
    config: str = "{}"
    size: int = 224
    standardised: bool = False
    checkpoint_classes: int = 0

    def __post_init__(self) -> None:
        if self.library is None:
            find_backbone(self.name)
        else:
            check_choice("the model's library", self.library, LIBRARIES)
        check_count("in_channels", self.in_channels)
        check_count("size", self.size)
        if self.num_classes < 2:
            raise ValueError(f"num_classes must be at least 2; got {self.num_classes}")

    @property
    def head(self) -> str:
        """The name of the last layer."""
        return "head" if self.library else find_backbone(self.name).head


@torch.no_grad()
def _from_library(architecture: Architecture, pretrained: Pretrained | None) -> nn.Module:
    assert architecture.library is not None
    name, size, config = architecture.name, architecture.size, json.loads(architecture.config)
    channels, classes = config.get("num_channels", 3), architecture.checkpoint_classes
    if architecture.in_channels not in (1, channels):
        raise ValueError(f"{name} takes {channels} channels or 1; got {architecture.in_channels}")
    weights = None if pretrained is None else read_weights(pretrained, name)
    blank = torch.zeros(1, channels, size, size)
    try:
        body = library(architecture.library).network(name, config, size, classes, weights).eval()
        trained = take_last_layer(body, blank) if classes else None
        _, width = body(blank).shape
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ValueError(f"cannot build {name} for {size} pixels: {cause}") from error
    net = HeadedNetwork(body, channels, width, architecture.num_classes, architecture.dropout)
    if trained is not None and architecture.num_classes == classes:
        net.head.load_state_dict({"bias": torch.zeros(classes)} | trained.state_dict())
    return net


def build_network(
    architecture: Architecture, pretrained: Pretrained | None = None, *, channels_last: bool = True
) -> nn.Module:
    """An ordinary network, with random weights unless `pretrained` is given.

    Args:
        channels_last: Give our ResNets the layout that convolutions run fastest in. Pass `False`
            to train on Apple's MPS, where BatchNorm's gradients can be wrong in that layout.
    """
    if architecture.library:
        net = _from_library(architecture, pretrained).train()
    else:
        net = getattr(resnets, find_backbone(architecture.name).builder)(
            architecture.name,
            architecture.num_classes,
            architecture.in_channels,
            architecture.dropout,
        )
        if pretrained is not None:
            load_pretrained(net, pretrained, architecture.name, architecture.head)
        if channels_last:
            net = net.to(memory_format=torch.channels_last)
    vars(net)["architecture"] = architecture
    if architecture.standardised:
        head = StandardisedLinear(head_of(net).in_features, architecture.num_classes)
        net.set_submodule(architecture.head, head)
    return net


def head_of(net: nn.Module) -> nn.Linear:
    """The last layer of a network from `bayes_avu.models`, which maps features to logits."""
    architecture = getattr(net, "architecture", None)
    head = net.get_submodule(architecture.head) if isinstance(architecture, Architecture) else None
    if not isinstance(head, nn.Linear):
        raise ValueError(
            "only a network from bayes_avu.models, with a linear head, has a known head"
        )
    return head


@torch.no_grad()
def select_outputs(net: nn.Module, rows: list[int]) -> None:
    """Keep these outputs of the head, in this order."""
    head = head_of(net)
    head.weight, head.bias = nn.Parameter(head.weight[rows]), nn.Parameter(head.bias[rows])
    head.out_features = len(rows)
    vars(net)["architecture"] = replace(vars(net)["architecture"], num_classes=len(rows))


def _same(actual: Any, stock: Any) -> bool:
    if actual is stock:
        return True
    if isinstance(stock, Tensor):
        return isinstance(actual, Tensor) and torch.equal(actual, stock.to(actual))
    if isinstance(stock, list | tuple) and isinstance(actual, list | tuple):
        return len(actual) == len(stock) and all(map(_same, actual, stock))
    if type(actual) is not type(stock):
        return False
    if isinstance(stock, nn.Module):
        return True  # Each layer is compared in its own turn.
    if isinstance(stock, dict):
        return _same(list(actual.items()), list(stock.items()))
    if isinstance(stock, MethodType):
        return _same(actual.__func__, stock.__func__)
    if isinstance(stock, FunctionType):
        return actual.__code__ is stock.__code__
    if isinstance(stock, partial):
        return _same(
            (actual.func, actual.args, actual.keywords), (stock.func, stock.args, stock.keywords)
        )
    return bool(actual == stock) or (
        hasattr(stock, "__dict__") and _same(vars(actual), vars(stock))
    )


def _settings(layer: nn.Module, others: nn.Module) -> dict[str, Any]:
    """All that `layer` holds but tensors and layers. `others` says which attributes are read."""
    return {
        name: list(value.values()) if name.endswith("_hooks") else value  # Their keys are counters.
        for name, value in vars(layer).items()
        if hasattr(others, name)
        and not any(word in name for word in _INCIDENTAL)
        and not name.endswith(("_parameters", "_buffers", "_modules"))
    }


def _changed_part(actual: nn.Module, stock: nn.Module) -> str | None:
    if type(actual) is not type(stock):
        return type(actual).__name__
    for name in dir(type(actual)):
        method = getattr(type(actual), name) if "forward" in name or name == "__call__" else None
        if isinstance(method, FunctionType) and method.__module__.split(".")[0] not in _PACKAGES:
            return name
    now, then = _settings(actual, stock), _settings(stock, stock)
    return next((k for k in now | then if not _same(now.get(k), then.get(k))), None)


def _tensors(net: nn.Module) -> dict[str, Any]:
    """The shape and first name of each saved tensor, and the value of each unsaved buffer."""
    first_names: dict[int, str] = {}
    saved = {
        name: (tuple(getattr(tensor, "shape", ())), first_names.setdefault(id(tensor), name))
        for name, tensor in net.state_dict(keep_vars=True).items()
    }
    return {name: b for name, b in net.named_buffers() if "cache" not in name} | saved


def _first_change(net: nn.Module, stock: nn.Module) -> str | None:
    found, expected = (dict(each.named_modules(remove_duplicate=False)) for each in (net, stock))
    for name in found | expected:
        if name not in found or name not in expected:
            return name
        if part := _changed_part(found[name], expected[name]):
            return f"{name or 'the network'}: {part}"
    for name, layer in found.items():
        if isinstance(layer, nn.Sequential | nn.ModuleDict) and not _same(
            *([key for key, _ in each.named_children()] for each in (layer, expected[name]))
        ):
            return f"{name}: the order of its layers"
    now, then = _tensors(net), _tensors(stock)
    return next((k for k in now | then if not _same(now.get(k), then.get(k))), None)


def architecture_and_change(net: nn.Module) -> tuple[Architecture | None, str | None]:
    """The architecture that builds `net` again, or else the first change that prevents it.

    Both are `None` for a network that was never one of ours.
    """
    architecture = getattr(net, "architecture", None)
    if not isinstance(architecture, Architecture):
        return None, None
    with suppress(AttributeError, ValueError):  # A new linear head may have other classes.
        architecture = replace(architecture, num_classes=head_of(net).out_features)
    with torch.random.fork_rng([]), torch.device("cpu"):
        change = _first_change(net, build_network(architecture))
    return (None, change) if change else (architecture, None)
