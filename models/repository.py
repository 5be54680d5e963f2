"""A model's files, in a local folder or on the Hugging Face hub. Only JSON and safetensors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import Tensor

from bayes_avu._support.tensor_files import read_safetensors

_WEIGHTS = "model.safetensors"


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
    """`name` is a folder if there is one, and otherwise a name on the hub."""

    name: str

    def file(self, filename: str) -> Path | None:
        """The file on disk, or `None` if the model has none of that name."""
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder / filename if (folder / filename).is_file() else None
        with downloading(f"{self.name!r} from the Hugging Face hub"):
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, filename))
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError):
                    raise  # The hub was not reached, so the file may well exist.
                return None

    def json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.file(filename)) is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{filename} of {self.name} is no JSON object: {error}") from error

    def weights(self) -> dict[str, Tensor]:
        paths = [self.file(_WEIGHTS)]
        if paths == [None] and (index := self.json(f"{_WEIGHTS}.index.json")):
            paths = [self.file(Path(shard).name) for shard in {*index["weight_map"].values()}]
        state: dict[str, Tensor] = {}
        for path in paths:
            if path is None:
                raise ValueError(
                    f"{self.name} lacks {_WEIGHTS}, or a part of it. Pickled files such as "
                    "pytorch_model.bin are never opened"
                )
            state |= read_safetensors(path)[0]
        return state
