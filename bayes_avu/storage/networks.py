"""The networks in a model file: their weights, and how to build them again."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.tensor_files import Stored
from bayes_avu.models.builders import Architecture, build_network


def _architecture(net: nn.Module) -> dict[str, Any] | None:
    architecture = getattr(net, "architecture", None)
    return asdict(architecture) if isinstance(architecture, Architecture) else None


def store_networks(stored: Stored, nets: Sequence[nn.Module]) -> None:
    stored.header["architectures"] = [_architecture(net) for net in nets]
    known, names = stored.header["architectures"][0], stored.header["class_names"]
    if names is not None and known and len(names) != known["num_classes"]:
        raise ValueError(f"{len(names)} class names for {known['num_classes']} classes")
    for index, net in enumerate(nets):
        stored.put(f"net{index}", net.state_dict())


def _network(
    path: Path, state: dict[str, Tensor], architecture: dict | None, given: nn.Module | None
) -> nn.Module:
    if given is not None:
        net = copy.deepcopy(given)
    elif architecture is None:
        raise ValueError(f"{path} holds a network of your own; call load(path, net=YourNetwork())")
    else:
        with torch.random.fork_rng([]):
            net = build_network(Architecture(**architecture))
    if len(dtypes := {t.dtype for t in state.values() if t.is_floating_point()}) == 1:
        net.to(dtypes.pop())
    try:
        net.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(
            f"{path} does not fit the network; pass the one it was saved from as net=. {error}"
        ) from error
    return net


def restore_networks(path: Path, stored: Stored, given: nn.Module | None) -> list[nn.Module]:
    return [
        _network(path, stored.under(f"net{index}"), architecture, given)
        for index, architecture in enumerate(stored.header["architectures"])
    ]
