"""Pretrained weights: the libraries that have them, and reading them."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import torchvision
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import Tensor, nn

from bayes_avu._support.tensor_files import read_safetensors
from bayes_avu.core.choices import check_choice, require_extra
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.models.backbones import HUB_NAME, without_source

LIBRARIES = ("torchvision", "timm", "transformers")

Config = dict[str, Any]
Weights = Mapping[str, Tensor]


class Description(NamedTuple):
    """A pretrained model. `name` and `config` build it again with no files and no network.

    Attributes:
        labels: The classes of its last layer, if its files name them.
        inexact: What the library does to an image that `preprocessing` only comes near.
    """

    name: str
    config: Config
    preprocessing: Preprocessing
    labels: tuple[str, ...] = ()
    inexact: str | None = None


def library(name: str) -> Any:
    """Its module, which has two functions.

    `describe(name, weights)` gives the `Description` of the model that the user named, without
    fetching its weights.

    `network(name, config, size, classes, weights)` goes from `[example, channel, size, size]` to
    `[example, classes]`, or to features for 0 classes. Its `name` and `config` come from files that
    anyone may have written.
    """
    check_choice("the model's library", name, LIBRARIES)
    require_extra(name, name)
    return import_module(f"bayes_avu.models.from_{name}")


Pretrained = str | Path | Mapping[str, Tensor]

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar", ".npz")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# Older checkpoints lack BatchNorm's counter, which no prediction reads.
_COUNTER = "num_batches_tracked"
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
        """Those that the model has. The cached ones come first, and the hub is asked only about
        files that the cache knows nothing of, each when its turn comes.
        """
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            yield from (path for name in filenames if (path := folder / name).is_file())
            return
        repository, _, revision = self.name.partition("@")
        options: dict[str, Any] = {"revision": revision} if revision else {}
        with downloading(f"{self.name!r} from the Hugging Face hub"):
            cached = {
                name: hub.try_to_load_from_cache(repository, name, **options) for name in filenames
            }
            yield from (Path(path) for path in cached.values() if isinstance(path, str))
            for name in filenames:
                try:
                    if cached[name] is None:
                        yield Path(hub.hf_hub_download(repository, name, **options))
                except EntryNotFoundError as error:
                    # A mirror's plain 404 comes as the same error as a hub that does not answer.
                    reply = getattr(error.__cause__, "response", None)
                    absent = getattr(reply, "status_code", None) == HTTPStatus.NOT_FOUND
                    if isinstance(error, LocalEntryNotFoundError) and not absent:
                        raise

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


def _offered_by_torchvision(architecture: str) -> Mapping[str, Any]:
    if architecture not in torchvision.models.list_models():
        return {}
    return torchvision.models.get_model_weights(architecture).__members__


def torchvision_weights(architecture: str, source: Pretrained | None) -> Any:
    """torchvision's record of the weights that `source` names, or `None`."""
    name = source.rpartition("_Weights.")[2] if isinstance(source, str) else ""
    return _offered_by_torchvision(architecture).get(name)


def read_weights(source: Pretrained, architecture: str) -> dict[str, Tensor]:
    state = source if isinstance(source, Mapping) else _fetch(source, architecture)
    return {_WRAPPERS.sub("", name): tensor for name, tensor in state.items()}


def _fetch(source: str | Path, architecture: str) -> Mapping[str, Tensor]:
    if repository := repository_of(source):
        return repository.weights()
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.is_file():
        weights = torchvision_weights(architecture, source)
        if weights is not None:
            # The one pickled format that is read: from torchvision's own address, tensors only.
            with downloading(weights.url):
                return weights.get_state_dict(check_hash=True, weights_only=True)
        if path.suffix.lower() not in _FILE_SUFFIXES:
            offered = _offered_by_torchvision(architecture)
            raise ValueError(
                f"pretrained weights {source!r} are no file, no hub name such as "
                f"timm/resnet18.a1_in1k, and none of torchvision's for {architecture} "
                f"({', '.join(offered) or 'it has none'})"
            )
    return read_safetensors(path)[0]


def load_state(net: nn.Module, tensors: Mapping[str, Tensor], assign: bool = False) -> None:
    """`load_state_dict`, with the layers' versions that files do not keep and MNASNet asks for."""
    state = net.state_dict()
    state.clear()
    state.update(tensors)
    net.load_state_dict(state, assign=assign)


def load_matching(net: nn.Module, weights: Mapping[str, Tensor], architecture: str) -> None:
    """Load the tensors that `net` has. `weights` may hold more, such as its old head."""
    state = net.state_dict()
    misfit = f"the pretrained weights are not a {architecture}'s"
    for name, tensor in state.items():
        if name in weights:
            if weights[name].shape != tensor.shape:
                raise ValueError(
                    f"{misfit}: {name} has shape {tuple(weights[name].shape)}, not "
                    f"{tuple(tensor.shape)}"
                )
            state[name] = weights[name]
        elif not name.endswith(_COUNTER):
            raise ValueError(f"{misfit}: {name} is missing")
    net.load_state_dict(state)


def load_pretrained(net: nn.Module, source: Pretrained, architecture: str, head: str) -> None:
    """Load `source` into `net`, which may have other classes and channels.

    With another class count the last layer keeps its random start. With another channel count
    the first layer answers a grey image as the pretrained one does.
    """
    wanted = net.state_dict()
    weights = read_weights(source, architecture)
    differing = sorted(name for name in wanted.keys() ^ weights if not name.endswith(_COUNTER))
    if differing:
        raise ValueError(
            f"the pretrained weights are not a {architecture}'s: {len(differing)} tensors are "
            f"missing or extra, such as {', '.join(differing[:3])}"
        )
    if len(weights[f"{head}.weight"]) != len(wanted[f"{head}.weight"]):
        weights |= {name: wanted[name] for name in (f"{head}.weight", f"{head}.bias")}
    first = weights["conv1.weight"]
    channels = wanted["conv1.weight"].shape[1]
    if first.shape[1] != channels:
        weights["conv1.weight"] = first.sum(1, keepdim=True).expand(-1, channels, -1, -1) / channels
    load_matching(net, weights, architecture)
