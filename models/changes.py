"""Whether a network is still the one that its `architecture` builds, weights aside."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu.models.builders import Architecture, build_network, head_of
from bayes_avu.models.libraries import LIBRARIES

_PACKAGES = ("bayes_avu", "torch", *LIBRARIES)
# Attributes with these in their names change in ordinary use, and leave the logits alone.
_INCIDENTAL = ("training", "architecture", "backward", "cache", "compiled", "momentum")


def _same(own: Any, stock: Any) -> bool:
    if own is stock:
        return True
    if isinstance(stock, Tensor):
        return isinstance(own, Tensor) and torch.equal(own, stock.to(own))
    if isinstance(stock, list | tuple) and isinstance(own, list | tuple):
        return len(own) == len(stock) and all(map(_same, own, stock))
    if type(own) is not type(stock):
        return False
    if isinstance(stock, nn.Module):
        return True  # Each layer is compared in its own turn.
    if isinstance(stock, dict):
        return _same(list(own.items()), list(stock.items()))
    if isinstance(stock, MethodType):
        return _same(own.__func__, stock.__func__)
    if isinstance(stock, FunctionType):
        return own.__code__ is stock.__code__
    if isinstance(stock, partial):
        return _same((own.func, own.args, own.keywords), (stock.func, stock.args, stock.keywords))
    return bool(own == stock) or (hasattr(stock, "__dict__") and _same(vars(own), vars(stock)))


def _settings(layer: nn.Module, others: nn.Module) -> dict[str, Any]:
    """All that `layer` holds but tensors and layers. `others` says which attributes are read."""
    return {
        name: list(value.values()) if name.endswith("_hooks") else value  # Their keys are counters.
        for name, value in vars(layer).items()
        if hasattr(others, name)
        and not any(word in name for word in _INCIDENTAL)
        and not name.endswith(("_parameters", "_buffers", "_modules"))
    }


def _changed_part(own: nn.Module, stock: nn.Module) -> str | None:
    if type(own) is not type(stock):
        return type(own).__name__
    for name in dir(type(own)):
        method = getattr(type(own), name) if "forward" in name or name == "__call__" else None
        if isinstance(method, FunctionType) and method.__module__.split(".")[0] not in _PACKAGES:
            return name
    now, then = _settings(own, stock), _settings(stock, stock)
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
    own, expected = (dict(each.named_modules(remove_duplicate=False)) for each in (net, stock))
    for name in own | expected:
        if name not in own or name not in expected:
            return name
        if part := _changed_part(own[name], expected[name]):
            return f"{name or 'the network'}: {part}"
    for name, layer in own.items():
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
