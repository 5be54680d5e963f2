"""Weights that were trained elsewhere: in a file, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torchvision
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import Tensor, nn

from bayes_avu._support.tensor_files import read_safetensors
from bayes_avu.models.backbones import HUB_NAME, without_source

Pretrained = str | Path | Mapping[str, Tensor]

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar", ".npz")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
# DistributedDataParallel and torch.compile put these before each name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


@contextmanager
def downloading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # HTTP clients, proxies and hash checks share no narrower class.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(
            f"cannot get {what}. Check the name, the connection and any proxy, or use a local "
            f"copy. The cause: {cause}"
        ) from error


@dataclass(frozen=True)
class Repository:
    """A model's files, of which only JSON and safetensors are read.

    `name` is a folder if there is one, and otherwise a name on the hub, perhaps with `@revision`.
    """

    name: str

    def files(self, *filenames: str) -> Iterator[Path]:
        """Those that the model has, each fetched when it is asked for.

        Offline, a file that is not in the cache counts as absent if another of them is there.
        """
        if (folder := Path(self.name).expanduser()).is_dir():
            yield from (path for name in filenames if (path := folder / name).is_file())
            return
        repository, _, revision = self.name.partition("@")
        options: dict[str, Any] = {"revision": revision} if revision else {}
        unreached, found = None, False
        with downloading(f"{self.name!r} from the Hugging Face hub"):
            for name in filenames:
                try:
                    yield Path(huggingface_hub.hf_hub_download(repository, name, **options))
                    found = True
                except EntryNotFoundError as error:
                    if isinstance(error, LocalEntryNotFoundError):
                        unreached = error
            if unreached is not None and not found:
                raise unreached

    def _json(self, path: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path.name} of {self.name} is no JSON object: {error}") from error

    def config(self) -> dict[str, Any]:
        return next(map(self._json, self.files("config.json")), {})

    def weights(self) -> dict[str, Tensor]:
        paths = [next(self.files(_WEIGHTS, _INDEX), None)]
        if paths[0] and paths[0].name == _INDEX:
            shards = {Path(shard).name for shard in self._json(paths[0])["weight_map"].values()}
            paths = [next(self.files(shard), None) for shard in sorted(shards)]
        state: dict[str, Tensor] = {}
        for path in paths:
            if path is None:
                raise ValueError(
                    f"{self.name} lacks {_WEIGHTS}, or a part of it. Pickled files such as "
                    "pytorch_model.bin are never opened"
                )
            state |= read_safetensors(path)[0]
        return state


def repository_of(source: Pretrained | None) -> Repository | None:
    """If `source` names a folder, or a model on the hub."""
    if not isinstance(source, str | Path):
        return None
    path = Path(name := without_source(str(source))).expanduser()
    is_file = isinstance(source, Path) or path.is_file() or path.suffix.lower() in _FILE_SUFFIXES
    return Repository(name) if path.is_dir() or (HUB_NAME.fullmatch(name) and not is_file) else None


def torchvision_weights(architecture: str, source: Pretrained | None) -> Any:
    """torchvision's record of the weights that `source` names, or `None`."""
    if not isinstance(source, str) or architecture not in torchvision.models.list_models():
        return None
    offered = torchvision.models.get_model_weights(architecture).__members__
    return offered.get(source.rpartition("_Weights.")[2])


def read_weights(source: Pretrained, architecture: str) -> dict[str, Tensor]:
    state = source if isinstance(source, Mapping) else _fetch(source, architecture)
    return {_WRAPPERS.sub("", name): tensor for name, tensor in state.items()}


def _fetch(source: str | Path, architecture: str) -> Mapping[str, Tensor]:
    if repository := repository_of(source):
        return repository.weights()
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.is_file():
        if (weights := torchvision_weights(architecture, source)) is not None:
            # The one pickled format that is read: from torchvision's own address, tensors only.
            with downloading(weights.url):
                return weights.get_state_dict(check_hash=True, weights_only=True)
        if path.suffix.lower() not in _FILE_SUFFIXES:
            offered = {}
            if architecture in torchvision.models.list_models():
                offered = torchvision.models.get_model_weights(architecture).__members__
            raise ValueError(
                f"pretrained weights {source!r} are no file, no hub name such as "
                f"timm/resnet18.a1_in1k, and none of torchvision's for {architecture} "
                f"({', '.join(offered) or 'it has none'})"
            )
    return read_safetensors(path)[0]


def load_state(net: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, with the layers' versions that files do not keep and MNASNet asks for."""
    state = net.state_dict()
    state.clear()
    state.update(tensors)
    net.load_state_dict(state)


def load_matching(net: nn.Module, given: Mapping[str, Tensor], architecture: str) -> None:
    """Load the tensors that `net` has. `given` may hold more, such as its old head."""
    wanted = net.state_dict()
    state = {name: wanted[name] for name in wanted if name.endswith("num_batches_tracked")} | dict(
        given
    )
    for name, tensor in wanted.items():
        if name not in state:
            raise ValueError(
                f"the pretrained weights are not a {architecture}'s: {name} is missing"
            )
        if state[name].shape != tensor.shape:
            raise ValueError(
                f"the pretrained weights are not a {architecture}'s: {name} has shape "
                f"{tuple(state[name].shape)}, not {tuple(tensor.shape)}"
            )
    load_state(net, {name: state[name] for name in wanted})


def load_pretrained(net: nn.Module, source: Pretrained, architecture: str, head: str) -> None:
    """Load `source` into `net`, which may have other classes and channels.

    With another class count the last layer keeps its random start. With another channel count
    the first layer answers a grey image as the pretrained one does.
    """
    wanted = net.state_dict()
    given = read_weights(source, architecture)
    counters = {name: wanted[name] for name in wanted if name.endswith("num_batches_tracked")}
    given = counters | given
    if differing := sorted(wanted.keys() ^ given.keys()):
        raise ValueError(
            f"the pretrained weights are not a {architecture}'s: {len(differing)} tensors are "
            f"missing or extra, such as {', '.join(differing[:3])}"
        )
    if len(given[f"{head}.weight"]) != len(wanted[f"{head}.weight"]):
        given |= {name: wanted[name] for name in (f"{head}.weight", f"{head}.bias")}
    first, channels = given["conv1.weight"], wanted["conv1.weight"].shape[1]
    if first.shape[1] != channels:
        given["conv1.weight"] = first.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    load_matching(net, given, architecture)
