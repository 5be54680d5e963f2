"""The networks in a model file: their weights, and how to build them again."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from bayes_avu._support.tensor_files import Stored
from bayes_avu.models.builders import Architecture, build_network
from bayes_avu.models.changes import architecture_and_change
from bayes_avu.networks.copies import copy_network


def store_networks(stored: Stored, nets: Sequence[nn.Module]) -> None:
    """A network's architecture is stored only if building it again gives that very network."""
    architectures, changes = zip(*map(architecture_and_change, nets), strict=True)
    stored.header["architectures"] = [known and asdict(known) for known in architectures]
    stored.header["network_changes"] = changes
    known, names = architectures[0], stored.header["class_names"]
    if names is not None and known and len(names) != known.num_classes:
        raise ValueError(f"{len(names)} class names for {known.num_classes} classes")
    for index, net in enumerate(nets):
        stored.put(f"net{index}", net.state_dict())


def _network(
    path: Path, state: dict[str, Tensor], architecture: dict | None, given: nn.Module | None
) -> nn.Module:
    if given is not None:
        net = copy_network(given)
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


def _check_change(path: Path, change: str, given: nn.Module | None) -> None:
    changed = f"{path} holds a network that was changed after it was built ({change})"
    if given is None:
        raise ValueError(f"{changed}; make the same changes, and call load(path, net=that_network)")
    if architecture_and_change(given)[0] is not None:
        warnings.warn(f"{changed}, but net= is unchanged, so its logits may differ", stacklevel=4)


def restore_networks(path: Path, stored: Stored, given: nn.Module | None) -> list[nn.Module]:
    if change := next(filter(None, stored.header.get("network_changes", [])), None):
        _check_change(path, change, given)
    return [
        _network(path, stored.under(f"net{index}"), architecture, given)
        for index, architecture in enumerate(stored.header["architectures"])
    ]
