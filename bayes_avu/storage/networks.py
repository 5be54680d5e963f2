"""The networks in a model file: their weights, and how to build them again."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bayes_avu._support.runtime import current_versions
from bayes_avu._support.tensor_files import Stored
from bayes_avu.errors import warn
from bayes_avu.models.architecture import Architecture, architecture_and_change, build_network
from bayes_avu.models.weights import library, load_state
from bayes_avu.networks.copies import copy_network


def store_networks(stored: Stored, nets: Sequence[nn.Module]) -> None:
    """A network's architecture is stored only if building it again gives that very network."""
    architectures, changes = zip(*map(architecture_and_change, nets), strict=True)
    stored.header["architectures"] = [known and asdict(known) for known in architectures]
    stored.header["network_changes"] = changes
    known = architectures[0]
    names = stored.header["class_names"]
    if names is not None and known and len(names) != known.num_classes:
        raise ValueError(f"{len(names)} class names for {known.num_classes} classes")
    for index, net in enumerate(nets):
        stored.put(f"net{index}", net.state_dict())
    libraries = {
        each.library: version(each.library) for each in architectures if each and each.library
    }
    stored.header["versions"] = current_versions() | libraries
    if known and known.library == "transformers":
        stored.header["checkpoint_names"] = library("transformers").checkpoint_names(nets[0])


def _renamed(content: Any, names: Mapping[str, list[str]]) -> Any:
    """JSON `content` with each old name made new. In a list, a split tensor gives all its parts."""
    if isinstance(content, dict):
        return {_renamed(key, names): _renamed(value, names) for key, value in content.items()}
    if isinstance(content, list) and all(isinstance(item, str) for item in content):
        return list(dict.fromkeys(new for old in content for new in names.get(old, [old])))
    if isinstance(content, list):
        return [_renamed(item, names) for item in content]
    return names.get(content, [content])[0] if isinstance(content, str) else content


def _follow_transformers(stored: Stored, net: nn.Module) -> None:
    """Rewrite `stored` for the installed release, if that names its layers otherwise.

    Scales, novelty and BatchNorm statistics are stored by those names too. To see where each
    tensor goes, the library's loader is given tensors that hold their own number.
    """
    state = stored.under("net0")
    published = stored.header.get("checkpoint_names", {})

    def converted(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return library("transformers").converted(
            net, {published.get(n, n): t for n, t in tensors.items()}
        )

    old_names = list(state)
    wanted = net.state_dict()
    numbered = {name: torch.full(state[name].shape, float(i)) for i, name in enumerate(old_names)}
    sources = {
        name: [old_names[int(i)] for i in tensor.flatten().unique_consecutive().unique()]
        for name, tensor in converted(numbered).items()
        if name in wanted
    }
    names: dict[str, list[str]] = {}
    for new, olds in sources.items():
        for old in olds:
            names.setdefault(old, []).append(new)
    kept_whole = {new: old for old, (new, *rest) in names.items() if [old] == sources[new] + rest}

    groups = {key.rpartition("/")[0] for key in stored.tensors if key.rpartition("/")[2] in names}
    for group in groups:
        tensors = stored.under(group)
        if all(name in state and t.shape == state[name].shape for name, t in tensors.items()):
            moved = converted(state | tensors)
            moved = {new: moved[new] for old in tensors for new in names.get(old, ())}
        else:  # They have an axis of draws.
            moved = {_renamed(name, names): tensor for name, tensor in tensors.items()}
        for name in tensors:
            del stored.tensors[f"{group}/{name}"]
        stored.put(group, moved)

    seeds = stored.header.get("noise_names", {})
    bayesian = (stored.header.get("posterior") or {}).get("names", ())
    if any(old not in kept_whole.values() for old in bayesian):
        warn(
            "this release of transformers splits or joins some of the model's Bayesian tensors, "
            "so it gives other draws of the same posterior than it was calibrated on"
        )
    layers = {old.rpartition(".")[0]: [new[0].rpartition(".")[0]] for old, new in names.items()}
    for key in [key for key in stored.tensors if key.rpartition("/")[2] in layers]:
        group, _, layer = key.rpartition("/")
        stored.tensors[f"{group}/{layers[layer][0]}"] = stored.tensors.pop(key)
    for key in stored.header.keys() - {"architectures", "class_names"}:
        stored.header[key] = _renamed(stored.header[key], layers | names)
    stored.header["noise_names"] = {new: seeds.get(old, old) for new, old in kept_whole.items()}


def _network(path: Path, stored: Stored, index: int, users_net: nn.Module | None) -> nn.Module:
    architecture = stored.header["architectures"][index]
    home = architecture and architecture.get("library")
    if users_net is not None:
        net = copy_network(users_net)
    elif architecture is None:
        raise ValueError(f"{path} holds a network of your own; call load(path, net=YourNetwork())")
    else:
        with torch.random.fork_rng([]):
            net = build_network(Architecture(**architecture))
            renamed = stored.under(f"net{index}").keys() != net.state_dict().keys()
            if renamed and home == "transformers":
                _follow_transformers(stored, net)
    state = stored.under(f"net{index}")
    dtypes = {t.dtype for t in state.values() if t.is_floating_point()}
    if len(dtypes) == 1:
        net.to(dtypes.pop())
    try:
        load_state(net, state)
    except RuntimeError as error:
        advice = "pass the one it was saved from as net="
        if home and users_net is None:
            saved = stored.header.get("versions", {}).get(home)
            advice = f"in place of {home} {version(home)}, install "
            advice += f"{home}=={saved}, which saved it" if saved else "the release that saved it"
        raise ValueError(f"{path} does not fit the network; {advice}. {error}") from error
    return net


def _check_change(path: Path, change: str, users_net: nn.Module | None) -> None:
    changed = f"{path} holds a network that was changed after it was built ({change})"
    if users_net is None:
        raise ValueError(f"{changed}; make the same changes, and call load(path, net=that_network)")
    if architecture_and_change(users_net)[0] is not None:
        warn(f"{changed}, but net= is unchanged, so its logits may differ")


def restore_networks(path: Path, stored: Stored, users_net: nn.Module | None) -> list[nn.Module]:
    """Read the rest of `stored` only after this, which may rewrite its names."""
    if change := next(filter(None, stored.header.get("network_changes", [])), None):
        _check_change(path, change, users_net)
    count = len(stored.header["architectures"])
    return [_network(path, stored, index, users_net) for index in range(count)]
