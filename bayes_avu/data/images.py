"""Sets of images, held as files or as pixels."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.progress import progress_bar
from bayes_avu.core.preprocessing import PixelCrop
from bayes_avu.data.class_names import classes_of, numbered
from bayes_avu.data.decoding import as_pil, decode_many, to_square
from bayes_avu.data.depth import ValueRange
from bayes_avu.data.names import CHECKSUM_DIGITS, SPLIT_NAMES, file_checksum, some

IN_MEMORY_BYTES = 2**31
_DECODED_AT_ONCE = 256

Indices = Sequence[int] | np.ndarray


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

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, indices: Indices | slice) -> "Images":
        labels = None if self.labels is None else self.labels[indices]
        groups = None if self.groups is None else self.groups[indices]
        columns = {name: cells[indices] for name, cells in self.columns.items()}
        items, names = self.items[indices], self.names[indices]
        chances = None if self.chances is None else self.chances[indices]
        return Images(items, names, labels, groups, columns, self.class_names, chances)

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
        return cls(*map(joined, ("items", "names", "labels", "groups")), chances=chances)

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

    def pixels(
        self,
        channels: int,
        side: int,
        value_range: ValueRange | None = None,
        interpolation: str = "bilinear",
        squash: bool = False,
        crop: PixelCrop | None = None,
    ) -> Tensor:
        """All of them, as uint8 `[image, channel, side, side]`."""
        resizing = interpolation, squash, crop
        if self.on_disk:
            pixels, _ = decode_many(self.items, channels, side, False, value_range, *resizing)
            return as_tensor(pixels)
        if self.items.shape[1:] == (side, side, channels):
            return as_tensor(np.require(self.items, requirements=["C", "W"]))
        squares = [to_square(as_pil(item), channels, side, *resizing) for item in self.items]
        return as_tensor(np.array(squares, np.uint8).reshape(-1, side, side, channels))

    def decoded(
        self,
        channels: int,
        side: int,
        skip_unreadable: bool = False,
        check: bool = True,
        value_range: ValueRange | None = None,
        interpolation: str = "bilinear",
        squash: bool = False,
        crop: PixelCrop | None = None,
    ) -> "Images":
        """The readable ones, as pixels if they fit in memory. Larger sets stay where they are.

        Without `check`, the files of such a set are trusted and not opened.
        """
        fits = len(self) * channels * side**2 <= IN_MEMORY_BYTES
        if not (fits or (check and self.on_disk)) or not len(self):
            return self
        if not self.on_disk:
            resized = self.pixels(channels, side, value_range, interpolation, squash, crop)
            return replace(self, items=resized.permute(0, 2, 3, 1).numpy())
        size = side if fits else 1
        pixels, kept = np.empty((len(self), size, size, channels), np.uint8), list[int]()
        with progress_bar("Reading images", len(self), "image") as bar:
            bar.leave = False
            for start in range(0, len(self), _DECODED_AT_ONCE):
                paths = self.items[start : start + _DECODED_AT_ONCE]
                part, readable = decode_many(
                    paths, channels, size, skip_unreadable, value_range, interpolation, squash, crop
                )
                pixels[len(kept) : len(kept) + len(part)] = part
                kept += [start + index for index in readable]
                bar.update(len(paths))
        if not kept:
            raise ValueError(f"none of the {len(self)} images beside {self.items[0]} can be read")
        found = self[kept]
        return replace(found, items=pixels[: len(kept)]) if fits else found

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
            [classes.get(label, label) for label in labels], class_names, where
        )
        return cls({s: images[splits == s] for s in SPLIT_NAMES if s in splits}, class_names)

    def fingerprint(self) -> list[int]:
        return [images.fingerprint() for images in self.splits.values()]

    def select(self, names: Sequence[str]) -> Images:
        """The images with these names, in that order."""
        for images in self.splits.values():
            place = {name: index for index, name in enumerate(images.names)}
            if all(name in place for name in names):
                return images[[place[name] for name in names]]
        present = {name for images in self.splits.values() for name in images.names}
        if missing := [name for name in names if name not in present]:
            raise ValueError(f"{len(missing)} of the run's images are gone, such as {missing[:3]}")
        return Source({"all": Images.concatenate(list(self.splits.values()))}).select(names)
