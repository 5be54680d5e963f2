"""Digests by which a run knows its own files and images."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import torch

from bayes_avu.data.images import Images, Source
from bayes_avu.data.splits import Splits


def digest(content: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.blake2b(json.dumps(content, sort_keys=True).encode(), digest_size=8).hexdigest()


def weights_digest(model: torch.nn.Module, without: str | None = None) -> str:
    """Of all its tensors, or of all but those of the layer called `without`."""
    total = hashlib.blake2b(digest_size=8)
    for name, tensor in sorted(model.state_dict().items()):
        if name.rpartition(".")[0] != without:
            total.update(tensor.cpu().contiguous().numpy().data)
    return total.hexdigest()


def _marks(images: Images) -> list[str]:
    assert images.labels is not None
    return [f"{own}:{label}" for own, label in zip(images.checksums(), images.labels, strict=True)]


def _empty_splits() -> dict[str, list[str]]:
    return {split: [] for split in Splits._fields}


@dataclass(frozen=True)
class Membership:
    """The content of `splits.json`.

    Attributes:
        names: The images of each split.
        contents: For each of those, `checksum:label`. Empty in a run of format 1.
    """

    names: dict[str, list[str]] = field(default_factory=_empty_splits)
    contents: dict[str, list[str]] = field(default_factory=_empty_splits)

    @classmethod
    def of(cls, source: Source, names: dict[str, list[str]]) -> "Membership":
        """What the source holds under these names now."""
        return cls(names, {split: _marks(source.select(names[split])) for split in names})

    @property
    def digest(self) -> str:
        return digest([self.names, self.contents])

    def checksums(self, split: str) -> frozenset[str]:
        return frozenset(mark.partition(":")[0] for mark in self.contents.get(split, ()))

    def check(self, split: str, images: Images) -> None:
        """Refuse images of `split`, as the source holds them, that are not what they were."""
        if not self.contents:
            return
        recorded = dict(zip(self.names[split], self.contents[split], strict=True))
        pairs = [
            (name, recorded[name].split(":"), mark.split(":"))
            for name, mark in zip(images.names, _marks(images), strict=True)
        ]
        for column, part in enumerate(("content", "label")):
            altered = [name for name, then, now in pairs if then[column] != now[column]]
            if altered:
                raise ValueError(
                    f"the {part} of {len(altered)} of the run's {split} images has changed since "
                    f"it began, such as {altered[:3]}. Put them back, or score them as new data "
                    "with evaluate --shifted"
                )
