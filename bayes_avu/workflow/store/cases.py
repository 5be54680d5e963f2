"""What a run keeps of its images, so that an update can do without them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.data.copies import copy_groups

CASES_FORMAT = ("cases", 3)
LEARNED_FORMAT = ("learned images", 3)
NO_DOMAIN = NO_FOLD = -1


@dataclass(frozen=True, eq=False)
class Features:
    """Images as a backbone sees them.

    Attributes:
        checksums: `[example]` strings.
        head_inputs: `[draw, example, feature]`, with one draw if the backbone is frozen.
        descriptors: `[example, dimension]` for each layer that novelty watches.
        thumbnails: uint8 `[example, byte]`, by which near copies are found.
    """

    checksums: np.ndarray
    head_inputs: Tensor
    descriptors: list[Tensor]
    thumbnails: Tensor

    def __len__(self) -> int:
        return len(self.checksums)

    def __getitem__(self, examples: Tensor) -> "Features":
        return Features(
            self.checksums[examples.numpy()],
            self.head_inputs[:, examples],
            [points[examples] for points in self.descriptors],
            self.thumbnails[examples],
        )

    def followed_by(self, other: "Features") -> "Features":
        return Features(
            np.concatenate([self.checksums, other.checksums]),
            torch.cat([self.head_inputs, other.head_inputs], 1),
            [torch.cat(pair) for pair in zip(self.descriptors, other.descriptors, strict=True)],
            torch.cat([self.thumbnails, other.thumbnails]),
        )


@dataclass(frozen=True, eq=False)
class Cases:
    """Labelled images, and what each may be used for. All but `features` are `[example]`.

    Attributes:
        groups: Strings. The user's group of each, or empty.
        learns: It trains the head. Its held-out answer then comes from a head that did not see it.
        calibrates: It fits the temperature.
        certifies: It counts in the risk bound: it was chosen at random, and copies no other case.
        domain: The number of novelty's domain that it belongs to, or `NO_DOMAIN`.
        fold: Its fold in cross-fitting, or `NO_FOLD` if none of its group trains the head.
        fixed_domains: How many of novelty's first domains were fitted on images that are not here.
    """

    features: Features
    labels: Tensor
    groups: np.ndarray
    learns: Tensor
    calibrates: Tensor
    certifies: Tensor
    domain: Tensor
    fold: Tensor
    fixed_domains: int = 0

    @classmethod
    def of(cls, features: Features, labels: Any, groups: np.ndarray | None, **roles: Any) -> Self:
        """Each of `roles` is one value for all, or one for each."""
        count, roles = len(features), {"fold": NO_FOLD} | roles
        columns: dict = {
            n: torch.as_tensor(role).expand(count).clone() for n, role in roles.items()
        }
        groups = np.full(count, "") if groups is None else groups.astype(str)
        return cls(features, torch.tensor(np.asarray(labels)), groups, **columns)

    def __len__(self) -> int:
        return len(self.labels)

    def _tensors(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def followed_by(self, other: "Cases") -> "Cases":
        joined: dict = {
            n: torch.cat([own, getattr(other, n)]) for n, own in self._tensors().items()
        }
        groups = np.concatenate([self.groups, other.groups])
        return replace(
            self, features=self.features.followed_by(other.features), groups=groups, **joined
        )

    def write(self, path: Path, run_id: str | None) -> None:
        features = self.features
        header = {"run": run_id, "fixed_domains": self.fixed_domains}
        lists = {"checksums": features.checksums.tolist(), "groups": self.groups.tolist()}
        stored = Stored(self._tensors(), header | lists)
        stored.tensors.update(head_inputs=features.head_inputs, thumbnails=features.thumbnails)
        stored.put("descriptors", {str(i): own for i, own in enumerate(features.descriptors)})
        write_tensors(path, *CASES_FORMAT, *stored)

    @classmethod
    def read(cls, path: Path) -> tuple[Self, str | None]:
        """The cases, and the id of their run."""
        stored = read_tensors(path, *CASES_FORMAT)
        tensors, header, layers = stored.tensors, stored.header, stored.under("descriptors")
        features = Features(
            np.array(header["checksums"]),
            tensors["head_inputs"],
            [layers[str(layer)] for layer in range(len(layers))],
            tensors["thumbnails"],
        )
        names = ("labels", "learns", "calibrates", "certifies", "domain", "fold")
        columns: dict = {name: tensors[name] for name in names} | {
            "groups": np.array(header["groups"])
        }
        cases = cls(features, fixed_domains=header["fixed_domains"], **columns)
        return cases, header["run"]


@dataclass(frozen=True, eq=False)
class Learned:
    """The images that a model has learned from. They are never held out, or tested on.

    Attributes:
        checksums: Of all of them.
        thumbnails: uint8 `[image, byte]`, or `None` where only exact copies can be known.
    """

    checksums: frozenset[str] = frozenset()
    thumbnails: Tensor | None = None

    def plus(self, checksums: Sequence[str] | np.ndarray, thumbnails: Tensor | None) -> "Learned":
        parts = [own for own in (self.thumbnails, thumbnails) if own is not None]
        return Learned(
            self.checksums | set(map(str, checksums)), torch.cat(parts) if parts else None
        )

    def knows(self, checksums: Sequence[str] | np.ndarray, thumbnails: Tensor) -> Tensor:
        """`[image]` booleans: which of these images it has learned from, or has a near copy of."""
        known = torch.tensor(
            [checksum in self.checksums for checksum in checksums], dtype=torch.bool
        )
        if self.thumbnails is None or not len(known):
            return known
        groups = copy_groups(torch.cat([thumbnails, self.thumbnails]))
        return known | torch.from_numpy(np.isin(groups[: len(known)], groups[len(known) :]))

    def write(self, path: Path, run_id: str | None) -> None:
        # As numbers, since a header has no room for a million of them.
        numbers = np.array([int(own, 16) for own in sorted(self.checksums)], np.uint64)
        tensors = {"checksums": torch.from_numpy(numbers.view(np.int64))}
        if self.thumbnails is not None:
            tensors["thumbnails"] = self.thumbnails
        write_tensors(path, *LEARNED_FORMAT, tensors, {"run": run_id})

    @classmethod
    def read(cls, path: Path) -> tuple[Self, str | None]:
        """The images, and the id of their run."""
        tensors, header = read_tensors(path, *LEARNED_FORMAT)
        numbers = tensors["checksums"].numpy().view(np.uint64).tolist()
        return cls(frozenset(f"{own:016x}" for own in numbers), tensors.get("thumbnails")), header[
            "run"
        ]
