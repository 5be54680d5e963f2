"""Sets of images, held as files or as pixels."""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.runtime import progress_bar
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.names import (
    CHECKSUM_DIGITS,
    SPLIT_NAMES,
    classes_of,
    file_checksum,
    numbered,
    some,
)
from bayes_avu.errors import UnreadableImageError

IN_MEMORY_BYTES = 2**31
_DECODED_AT_ONCE = 256


def as_tensor(pixels: np.ndarray) -> Tensor:
    """`[image, height, width, channel]` to a channels-last `[image, channel, height, width]`."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def _checksum(item: Path | np.ndarray) -> str:
    if not isinstance(item, np.ndarray):
        return file_checksum(item)
    return hashlib.sha256(str(item.shape).encode() + item.tobytes()).hexdigest()[:CHECKSUM_DIGITS]


@dataclass(frozen=True, eq=False)
class Images:
    """Images with their names and class indices.

    Attributes:
        items: `[image]` paths, or `[image, height, width, channel]` uint8 pixels.
        names: `[image]` strings that identify them within their source.
        labels: `[image]`, or `None`.
        groups: `[image]` strings, or `None`. Images of one group stay in one split or fold.
        columns: What the table or the folder that listed them says, each as `[image]` strings.
        class_names: What the labels count, where a folder or a table gave them.
        chances: `[image]`: the chance with which each was picked at random, and 0 for one that was
            chosen in another way, which no bound may count. `None` for ordinary data, where every
            image has the chance 1.
    """

    items: np.ndarray
    names: np.ndarray
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    chances: np.ndarray | None = None

    @classmethod
    def from_pixels(cls, split: str, pixels: np.ndarray, labels: np.ndarray | None) -> "Images":
        return cls(pixels, np.array([f"{split}/{i}" for i in range(len(pixels))], object), labels)

    @classmethod
    def from_files(cls, files: Sequence[Path]) -> "Images":
        paths = np.array(files, object)
        return cls(paths, paths)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, indices: Sequence[int] | np.ndarray | slice) -> "Images":
        arrays: dict = {k: v[indices] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        columns = {name: cells[indices] for name, cells in self.columns.items()}
        return replace(self, columns=columns, **arrays)

    @property
    def on_disk(self) -> bool:
        return self.items.ndim == 1

    @classmethod
    def concatenate(cls, parts: Sequence["Images"]) -> "Images":
        """Parts that are held alike: all as files, or as pixels of one shape."""

        def joined(name: str) -> Any:
            arrays = [getattr(part, name) for part in parts]
            return None if arrays[0] is None else np.concatenate(arrays)

        chances = None
        if any(part.chances is not None for part in parts):
            chances = np.concatenate(
                [np.ones(len(part)) if part.chances is None else part.chances for part in parts]
            )
        return cls(
            joined("items"), joined("names"), joined("labels"), joined("groups"), chances=chances
        )

    def labelled(
        self,
        labels: Sequence[str] | np.ndarray,
        class_names: list[str],
        where: Path | str,
        new: bool = False,
    ) -> "Images":
        """With `[image]` names of classes as its labels, numbered by `class_names`.

        Args:
            where: What messages call the source.
            new: Number unknown classes after `class_names`, and do not refuse them.
        """
        numbers, class_names = numbered(list(labels), class_names, where, new)
        return replace(self, labels=np.array(numbers, np.int64), class_names=class_names)

    def renumbered(
        self, old_names: Sequence[str], class_names: list[str], new_classes: bool = False
    ) -> "Images":
        """With labels that count `class_names`, where they counted `old_names`."""
        labels = np.array(old_names, object)[self.labels]
        return self.labelled(labels, class_names, "the data", new_classes)

    def sample(self, limit: int | None) -> "Images":
        """A fixed random choice of at most `limit`, in order. Smaller ones lie within larger."""
        if limit is None or limit >= len(self):
            return self
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:limit])]

    def batches(self, size: int) -> Iterator["Images"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def read(self, channels: int, side: int, **decoding: Any) -> tuple[Tensor, list[int]]:
        """The readable ones as uint8 `[image, channel, side, side]`, and their places.

        Args:
            **decoding: As for `decode_many`.
        """
        if self.items.shape[1:] == (side, side, channels):
            return as_tensor(np.require(self.items, requirements=["C", "W"])), [*range(len(self))]
        pixels, readable = decode_many(self.items, channels, side, **decoding)
        return as_tensor(pixels), readable

    def pixels(self, channels: int, side: int, value_range: Any = None, **resizing: Any) -> Tensor:
        """All of them, as uint8 `[image, channel, side, side]`."""
        return self.read(channels, side, value_range=value_range, **resizing)[0]

    def cropped(self, preprocessing: Preprocessing) -> Tensor:
        """uint8 `[image, channel, size, size]`: what the network sees, before standardising."""
        return preprocessing.crop(self.pixels(**preprocessing.decoding))

    def scan(
        self, keep: Callable[[Tensor], Tensor | np.ndarray], **decoding: Any
    ) -> tuple["Images", np.ndarray]:
        """The readable ones, and the uint8 `[image, ...]` that `keep` makes of their pixels."""
        places = list[int]()
        with progress_bar("Reading images", len(self), "image") as bar:
            for number, batch in enumerate(self.batches(_DECODED_AT_ONCE)):
                pixels, readable = batch.read(**decoding)
                part = keep(pixels)
                if not number:
                    kept = np.empty((len(self), *part.shape[1:]), np.uint8)
                kept[len(places) : len(places) + len(part)] = part
                places += [number * _DECODED_AT_ONCE + place for place in readable]
                bar.update(len(batch))
        return self.readable(places), kept[: len(places)]

    def readable(self, places: list[int]) -> "Images":
        """Those that could be read, given their places. It refuses a set that has none."""
        if not places:
            raise UnreadableImageError(
                f"none of the {len(self)} images beside {self.items[0]} can be read"
            )
        return self if len(places) == len(self) else self[places]

    def decoded(self, channels: int, side: int, check: bool = True, **decoding: Any) -> "Images":
        """The readable ones, as pixels if they fit in memory. Larger sets stay where they are.

        Without `check`, the files of such a set are trusted and not opened.
        """
        fits = len(self) * channels * side**2 <= IN_MEMORY_BYTES
        ready = self.items.shape[1:] == (side, side, channels)
        if ready or not len(self) or not (fits or (check and self.on_disk)):
            return self
        images, pixels = self.scan(
            lambda part: part.permute(0, 2, 3, 1),
            channels=channels,
            side=side if fits else 1,
            **decoding,
        )
        return replace(images, items=pixels) if fits else images

    def checksums(self) -> list[str]:
        """A short digest of each image's content: its file's bytes, or its pixels once decoded."""
        return [_checksum(item) for item in self.items]

    def fingerprint(self) -> int:
        """Changes with the names, labels, groups and chances, and the pixels or the files' sizes.

        It reads no file, so only `checksums` shows that one was replaced by another of its size.
        """
        content = self.items
        if self.on_disk:
            content = np.array([path.stat().st_size if path.exists() else 0 for path in content])
        text = [*self.names, *(() if self.groups is None else self.groups)]
        checksum = zlib.crc32("\0".join(text).encode(errors="surrogateescape"))
        for array in (content, self.labels, self.chances):
            if array is not None:
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum


@dataclass(frozen=True)
class Source:
    """Labelled images, in the splits that they came in: `train`, and perhaps `val` and `test`."""

    splits: dict[str, Images]
    class_names: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, listed: Images, splits: np.ndarray, known: Sequence[str], where: Path, advice: str = ""
    ) -> "Source":
        """From images with the column `label`, and their `[image]` splits.

        Args:
            known: A run's classes, which keep their names and stay apart however alike they are.
            advice: What to do if there are too few classes.
        """
        labels = listed.columns["label"]
        classes = classes_of(labels[splits == "train"], known, where)
        class_names = sorted(set(classes.values()))
        if len(class_names) < 2:
            raise ValueError(
                f"{where} needs training images of at least two classes; "
                f"found {some(class_names) or 'none'}{advice}"
            )
        images = listed.labelled(
            [classes.get(label) or label for label in labels], class_names, where
        )
        return cls({s: images[splits == s] for s in SPLIT_NAMES if s in splits}, class_names)

    def fingerprint(self) -> list[int]:
        return [images.fingerprint() for images in self.splits.values()]

    def select(self, names: Sequence[str]) -> Images:
        """The images with these names, in that order."""
        # Splits that are held as pixels may differ in size, so they are joined only if need be.
        for images in self.splits.values():
            place = {name: index for index, name in enumerate(images.names)}
            if all(name in place for name in names):
                return images[[place[name] for name in names]]
        present = {name for images in self.splits.values() for name in images.names}
        missing = [name for name in names if name not in present]
        if missing:
            raise ValueError(f"{len(missing)} of the run's images are gone, such as {missing[:3]}")
        return Source({"all": Images.concatenate(list(self.splits.values()))}).select(names)
