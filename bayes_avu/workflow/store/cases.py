"""What a run keeps of its images and its held-out answers, so that a refit can do without them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.seeding import digest
from bayes_avu._support.tensor_files import Stored, read_tensors, write_tensors
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.copies import copy_groups
from bayes_avu.data.images import Images, Source
from bayes_avu.data.splits import Splits
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.temperature import Calibration

CASES_FORMAT = ("cases", 3)
LEARNED_FORMAT = ("learned images", 3)
NO_DOMAIN = NO_FOLD = -1
_COLUMNS = ("labels", "learns", "calibrates", "certifies", "domain", "fold")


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
        perturbed: The features of perturbed copies, for an adaptive temperature. Never stored.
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
    perturbed: Features | None = None

    @classmethod
    def of(cls, features: Features, images: Images, **roles: Any) -> Self:
        """In the first domain and in no fold. Each of `roles` is one value, or one for each."""
        values = {"labels": images.labels, "domain": 0, "fold": NO_FOLD} | roles
        columns: dict = {
            name: torch.asarray(value, copy=True).expand(len(images)).clone()
            for name, value in values.items()
        }
        groups = np.full(len(images), "") if images.groups is None else images.groups.astype(str)
        return cls(features, groups=groups, **columns)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lacks_first_domain(self) -> bool:
        """Whether the images that earned the run its rule are not among the cases."""
        return self.fixed_domains > 0 and not (self.domain == 0).any()

    def followed_by(self, other: "Cases") -> "Cases":
        columns: dict = {n: torch.cat([getattr(self, n), getattr(other, n)]) for n in _COLUMNS}
        features = self.features.followed_by(other.features)
        groups = np.concatenate([self.groups, other.groups])
        return replace(self, features=features, groups=groups, **columns)

    def write(self, path: Path, run_id: str | None) -> None:
        features = self.features
        header = {"run": run_id, "fixed_domains": self.fixed_domains}
        lists = {"checksums": features.checksums.tolist(), "groups": self.groups.tolist()}
        stored = Stored({name: getattr(self, name) for name in _COLUMNS}, header | lists)
        stored.tensors.update(head_inputs=features.head_inputs, thumbnails=features.thumbnails)
        stored.put("descriptors", {str(i): layer for i, layer in enumerate(features.descriptors)})
        write_tensors(path, CASES_FORMAT, *stored)

    @classmethod
    def read(cls, path: Path) -> tuple[Self, str | None]:
        """The cases, and the id of their run."""
        stored = read_tensors(path, CASES_FORMAT)
        tensors, header = stored
        layers = stored.under("descriptors")
        features = Features(
            np.array(header["checksums"]),
            tensors["head_inputs"],
            [layers[str(layer)] for layer in range(len(layers))],
            tensors["thumbnails"],
        )
        columns: dict = {name: tensors[name] for name in _COLUMNS}
        groups = np.array(header["groups"])
        cases = cls(features, groups=groups, fixed_domains=header["fixed_domains"], **columns)
        return cases, header["run"]


@dataclass(frozen=True, eq=False)
class Learned:
    """The images that a model has learned from. They are never held out, or tested on.

    Attributes:
        checksums: Of all of them, and of the names of a training split's groups.
        thumbnails: uint8 `[image, byte]`, or `None` where only exact copies can be known.
    """

    checksums: frozenset[str] = frozenset()
    thumbnails: Tensor | None = None

    @classmethod
    def of(cls, checksums: frozenset[str], thumbnails: Tensor | None, groups: Any) -> Self:
        """A training split, whose `[image]` groups may be `None`."""
        names = set() if groups is None else set(groups) - {""}
        return cls(checksums | set(map(digest, names)), thumbnails)

    def plus(self, checksums: np.ndarray, thumbnails: Tensor) -> "Learned":
        if self.thumbnails is not None:
            thumbnails = torch.cat([self.thumbnails, thumbnails])
        return Learned(self.checksums | set(checksums.tolist()), thumbnails)

    def knows(
        self, checksums: Sequence[str] | np.ndarray, thumbnails: Tensor, groups: Any = None
    ) -> Tensor:
        """`[image]` booleans: which are learned ones, their near copies, or of their groups."""
        known = torch.tensor([checksum in self.checksums for checksum in checksums]).bool()
        if groups is not None:
            known |= torch.tensor([digest(group) in self.checksums for group in groups]).bool()
        if self.thumbnails is None or not len(known):
            return known
        copies = copy_groups(torch.cat([thumbnails, self.thumbnails]))
        return known | torch.from_numpy(np.isin(copies[: len(known)], copies[len(known) :]))

    def write(self, path: Path, run_id: str | None) -> None:
        # As numbers, since a header has no room for a million of them.
        numbers = np.array([int(checksum, 16) for checksum in sorted(self.checksums)], np.uint64)
        tensors = {"checksums": torch.from_numpy(numbers.view(np.int64))}
        if self.thumbnails is not None:
            tensors["thumbnails"] = self.thumbnails
        write_tensors(path, LEARNED_FORMAT, tensors, {"run": run_id})

    @classmethod
    def read(cls, path: Path) -> tuple[Self, str | None]:
        """The images, and the id of their run."""
        tensors, header = read_tensors(path, LEARNED_FORMAT)
        numbers = tensors["checksums"].numpy().view(np.uint64).tolist()
        checksums = frozenset(f"{number:016x}" for number in numbers)
        return cls(checksums, tensors.get("thumbnails")), header["run"]


VALIDATION_FORMAT = ("validation logits", 3)
_ANSWER_COLUMNS = ("logits", "labels", "layer_novelty", "groups")


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Uncalibrated answers, each from a model that did not learn from that image.

    Attributes:
        calibrates: `[example]` booleans: those that fit the temperature.
        certifies: Those that were chosen at random, and count in the risk bound.
        must_suit: Newer ones, which the rule must suit too. They may narrow it, and state no bound.
        perturbed: Answers on perturbed copies of the first kind, for an adaptive temperature.
        novelty_limit: The gate, where more images than the certifying ones have set it.
        earlier: The calibration to keep if these answers cannot fit one.
        within: A rule that the new one may not exceed.
    """

    answers: Prediction
    calibrates: Tensor
    certifies: Tensor
    must_suit: Tensor
    perturbed: Prediction | None = None
    novelty_limit: float | None = None
    earlier: Calibration | None = None
    within: DeferralRule | None = None

    @classmethod
    def split(cls, calibration: Prediction, deferral: Prediction) -> Self:
        """From one set for the temperature, and another for the rule."""
        answers = Prediction.concatenate([calibration, deferral])
        first = torch.arange(len(answers)) < len(calibration)
        return cls(answers, first, ~first, torch.zeros_like(first))

    def write(self, path: Path, run_id: str | None) -> None:
        columns = {name: getattr(self.answers, name) for name in _ANSWER_COLUMNS}
        columns.update(calibrates=self.calibrates, certifies=self.certifies, vetoes=self.must_suit)
        header = {
            "run": run_id,
            "views": self.answers.views,
            "novelty_limit": self.novelty_limit,
            "widest": self.within and asdict(self.within),
        }
        tensors = {name: column for name, column in columns.items() if column is not None}
        write_tensors(path, VALIDATION_FORMAT, tensors, header)

    @classmethod
    def read(cls, path: Path) -> tuple[Self, str | None]:
        """The answers, and the id of their run."""
        tensors, header = read_tensors(path, VALIDATION_FORMAT)
        columns: dict = {name: tensors.get(name) for name in _ANSWER_COLUMNS}
        held = cls(
            Prediction(**columns, views=header["views"]),
            tensors["calibrates"],
            tensors["certifies"],
            tensors.get("vetoes", torch.zeros_like(tensors["certifies"])),
            novelty_limit=header["novelty_limit"],
            within=header["widest"] and DeferralRule(**header["widest"]),
        )
        return held, header.get("run")


def _marks(images: Images) -> list[str]:
    assert images.labels is not None
    return [
        f"{checksum}:{label}"
        for checksum, label in zip(images.checksums(), images.labels, strict=True)
    ]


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
