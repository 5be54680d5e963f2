"""Sets of images, held as files or as pixels."""

import os
import warnings
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bayes_avu._support.progress import progress_bar
from bayes_avu.data.decoding import decode, to_square
from bayes_avu.errors import SkippedImageWarning, UnreadableImageError

IN_MEMORY_BYTES = 2**31
_DECODED_AT_ONCE = 256
# Tiny files take less time to decode than threads take to hand them over.
_LEAST_BYTES_FOR_THREADS = 16_384

Indices = Sequence[int] | np.ndarray


def _try_decode(path: Path, channels: int, side: int) -> np.ndarray | UnreadableImageError:
    try:
        return decode(path, channels, side)
    except UnreadableImageError as error:
        return error


def decode_many(
    paths: Sequence[Path] | np.ndarray, channels: int, side: int, skip_unreadable: bool
) -> tuple[np.ndarray, list[int]]:
    """`[image, side, side, channel]` pixels of the readable files, and their places in `paths`."""
    settings = ([channels] * len(paths), [side] * len(paths))
    if paths[0].is_file() and paths[0].stat().st_size >= _LEAST_BYTES_FOR_THREADS:
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            results = list(pool.map(_try_decode, paths, *settings))
    else:
        results = list(map(_try_decode, paths, *settings))
    for result in results:
        if isinstance(result, UnreadableImageError):
            if not skip_unreadable:
                raise UnreadableImageError(f"{result}. Remove it, or pass --skip-unreadable")
            warnings.warn(f"{result}. Skipped", SkippedImageWarning, stacklevel=2)
    readable = [index for index, result in enumerate(results) if isinstance(result, np.ndarray)]
    pixels = np.array([results[index] for index in readable], dtype=np.uint8)
    return pixels.reshape(-1, side, side, channels), readable


def as_tensor(pixels: np.ndarray) -> Tensor:
    """`[image, height, width, channel]` to a channels-last `[image, channel, height, width]`."""
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


@dataclass(frozen=True, eq=False)
class Images:
    """Images with their names and class indices.

    Attributes:
        items: `[image]` paths, or `[image, height, width, channel]` uint8 pixels.
        names: `[image]` strings that identify them within their source.
        labels: `[image]`, or `None`.
    """

    items: np.ndarray
    names: np.ndarray
    labels: np.ndarray | None = None

    @classmethod
    def from_pixels(cls, split: str, pixels: np.ndarray, labels: np.ndarray | None) -> "Images":
        return cls(pixels, np.array([f"{split}/{i}" for i in range(len(pixels))], object), labels)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, indices: Indices | slice) -> "Images":
        labels = None if self.labels is None else self.labels[indices]
        return Images(self.items[indices], self.names[indices], labels)

    @property
    def on_disk(self) -> bool:
        return self.items.ndim == 1

    def sample(self, limit: int | None) -> "Images":
        """A fixed random choice of at most `limit`, in order. Smaller ones lie within larger."""
        if limit is None or limit >= len(self):
            return self
        return self[np.sort(np.random.default_rng(0).permutation(len(self))[:limit])]

    def pixels(self, channels: int, side: int) -> Tensor:
        """All of them, as uint8 `[image, channel, side, side]`."""
        if self.on_disk:
            return as_tensor(decode_many(self.items, channels, side, skip_unreadable=False)[0])
        if self.items.shape[1:] == (side, side, channels):
            return as_tensor(np.require(self.items, requirements=["C", "W"]))
        pictures = (Image.fromarray(i[..., 0] if i.shape[-1] == 1 else i) for i in self.items)
        return as_tensor(np.stack([to_square(picture, channels, side) for picture in pictures]))

    def decoded(
        self, channels: int, side: int, skip_unreadable: bool = False, check: bool = True
    ) -> "Images":
        """The readable ones, as pixels if they fit in memory. Larger sets stay where they are.

        Without `check`, the files of such a set are trusted and not opened.
        """
        fits = len(self) * channels * side**2 <= IN_MEMORY_BYTES
        if not self.on_disk:
            pixels = self.pixels(channels, side).permute(0, 2, 3, 1).numpy() if fits else self.items
            return Images(pixels, self.names, self.labels)
        if not (fits or check):
            return self
        size = side if fits else 1
        pixels, kept = np.empty((len(self), size, size, channels), np.uint8), list[int]()
        with progress_bar("Reading images", len(self), "image") as bar:
            bar.leave = False
            for start in range(0, len(self), _DECODED_AT_ONCE):
                paths = self.items[start : start + _DECODED_AT_ONCE]
                part, readable = decode_many(paths, channels, size, skip_unreadable)
                pixels[len(kept) : len(kept) + len(part)] = part
                kept += [start + index for index in readable]
                bar.update(len(paths))
        if not kept:
            raise ValueError(f"none of the {len(self)} images beside {self.items[0]} can be read")
        found = self[kept]
        return Images(pixels[: len(kept)], found.names, found.labels) if fits else found

    def fingerprint(self) -> int:
        """Changes with the names, the labels, and the pixels or the files' sizes."""
        content = self.items
        if self.on_disk:
            content = np.array([path.stat().st_size if path.exists() else 0 for path in content])
        checksum = zlib.crc32("\0".join(self.names).encode(errors="surrogateescape"))
        for array in (content, self.labels):
            if array is not None:
                checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum


@dataclass(frozen=True)
class Source:
    """Labelled images, in the splits that they came in: `train`, and perhaps `val` and `test`."""

    splits: dict[str, Images]
    class_names: list[str] = field(default_factory=list)

    def fingerprint(self) -> list[int]:
        return [images.fingerprint() for images in self.splits.values()]

    def select(self, names: Sequence[str]) -> Images:
        """The images with these names, which all lie in one split."""
        for images in self.splits.values():
            place = {name: index for index, name in enumerate(images.names)}
            if all(name in place for name in names):
                return images[[place[name] for name in names]]
        present = {name for images in self.splits.values() for name in images.names}
        missing = [name for name in names if name not in present]
        raise ValueError(f"{len(missing)} of the run's images are gone, such as {missing[:3]}")
