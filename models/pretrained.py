"""Starting a network from weights that were trained elsewhere."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torchvision
from torch import Tensor, nn

from bayes_avu._support.tensor_files import read_safetensors
from bayes_avu.models.backbones import HUB_NAME
from bayes_avu.models.repository import Repository, downloading

Pretrained = str | Path | Mapping[str, Tensor]

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar", ".npz")


def torchvision_weights(architecture: str, source: Pretrained) -> Any:
    """torchvision's record of the weights that `source` names, or `None`."""
    if not isinstance(source, str) or architecture not in torchvision.models.list_models():
        return None
    offered = torchvision.models.get_model_weights(architecture).__members__
    return offered.get(source.rpartition("_Weights.")[2])


def read_weights(source: Pretrained, architecture: str) -> dict[str, Tensor]:
    state = source if isinstance(source, Mapping) else _fetch(source, architecture)
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}


def _fetch(source: str | Path, architecture: str) -> Mapping[str, Tensor]:
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.is_file():
        if (weights := torchvision_weights(architecture, source)) is not None:
            # The one pickled format that is read: from torchvision's own address, tensors only.
            with downloading(weights.url):
                return weights.get_state_dict(check_hash=True, weights_only=True)
        if path.suffix.lower() not in _FILE_SUFFIXES and not path.is_dir():
            if HUB_NAME.fullmatch(source):
                return Repository(source).weights()
            offered = {}
            if architecture in torchvision.models.list_models():
                offered = torchvision.models.get_model_weights(architecture).__members__
            raise ValueError(
                f"pretrained weights {source!r} are no file, no hub name such as "
                f"timm/resnet18.a1_in1k, and none of torchvision's for {architecture} "
                f"({', '.join(offered) or 'it has none'})"
            )
    return Repository(str(path)).weights() if path.is_dir() else read_safetensors(path)[0]


def load_matching(net: nn.Module, given: Mapping[str, Tensor], architecture: str) -> None:
    """Load the tensors that `net` has. `given` may hold more, such as its old head."""
    own = net.state_dict()
    state = {name: own[name] for name in own if name.endswith("num_batches_tracked")} | dict(given)
    for name, tensor in own.items():
        if name not in state:
            raise ValueError(
                f"the pretrained weights are not a {architecture}'s: {name} is missing"
            )
        if state[name].shape != tensor.shape:
            raise ValueError(
                f"the pretrained weights are not a {architecture}'s: {name} has shape "
                f"{tuple(state[name].shape)}, not {tuple(tensor.shape)}"
            )
    net.load_state_dict({name: state[name] for name in own})


def load_pretrained(net: nn.Module, source: Pretrained, architecture: str, head: str) -> None:
    """Load `source` into `net`, which may have other classes and channels.

    With another class count the last layer keeps its random start. With another channel count
    the first layer answers a grey image as the pretrained one does.
    """
    own = net.state_dict()
    given = read_weights(source, architecture)
    counters = {name: own[name] for name in own if name.endswith("num_batches_tracked")}
    given = counters | given
    if differing := sorted(own.keys() ^ given.keys()):
        raise ValueError(
            f"the pretrained weights are not a {architecture}'s: {len(differing)} tensors are "
            f"missing or extra, such as {', '.join(differing[:3])}"
        )
    if len(given[f"{head}.weight"]) != len(own[f"{head}.weight"]):
        given |= {name: own[name] for name in (f"{head}.weight", f"{head}.bias")}
    first, channels = given["conv1.weight"], own["conv1.weight"].shape[1]
    if first.shape[1] != channels:
        given["conv1.weight"] = first.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    load_matching(net, given, architecture)
