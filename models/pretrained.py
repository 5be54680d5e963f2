"""Starting a network from weights that were trained elsewhere."""

import re
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
import torchvision
from torch import Tensor, nn

from bayes_avu._support.tensor_files import read_safetensors

Pretrained = str | Path | Mapping[str, Tensor]

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar", ".npz")


def _torchvision_weights(architecture: str, name: str) -> Mapping[str, Tensor]:
    offered = {}
    if architecture in torchvision.models.list_models():
        offered = torchvision.models.get_model_weights(architecture).__members__
    if (weights := offered.get(name.rpartition("_Weights.")[2])) is None:
        raise ValueError(
            f"pretrained weights {name!r} are no file, no hub name such as timm/resnet18.a1_in1k, "
            f"and none of torchvision's for {architecture} ({', '.join(offered) or 'it has none'})"
        )
    return weights.get_state_dict(check_hash=True, weights_only=True)


def _read(source: Pretrained, architecture: str) -> Mapping[str, Tensor]:
    if isinstance(source, Mapping):
        return source
    path = Path(source).expanduser()
    if isinstance(source, Path) or path.is_file() or path.suffix.lower() in _FILE_SUFFIXES:
        return read_safetensors(path)[0]
    if _HUB_NAME.fullmatch(source):
        try:
            downloaded = huggingface_hub.hf_hub_download(source, "model.safetensors")
        except OSError as error:
            raise ValueError(f"cannot get {source!r} from the Hugging Face hub: {error}") from error
        return read_safetensors(Path(downloaded))[0]
    return _torchvision_weights(architecture, source)


def load_pretrained(net: nn.Module, source: Pretrained, architecture: str, head: str) -> None:
    """Load `source` into `net`, which may have other classes and channels.

    With another class count the last layer keeps its random start. With another channel count
    the first layer answers a grey image as the pretrained one does.
    """
    own = net.state_dict()
    given = {name.removeprefix("module."): t for name, t in _read(source, architecture).items()}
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
    for name, tensor in own.items():
        if given[name].shape != tensor.shape:
            raise ValueError(
                f"the pretrained weights are not a {architecture}'s: {name} has shape "
                f"{tuple(given[name].shape)}, not {tuple(tensor.shape)}"
            )
    net.load_state_dict(given)
