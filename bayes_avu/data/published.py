"""The published corrupted test sets: CIFAR-10-C's arrays and ImageNet-C's folders."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

import numpy as np

from bayes_avu.data.corruptions import CORRUPTIONS, LEVELS
from bayes_avu.data.folders import read_labelled_folder
from bayes_avu.data.images import Images


def _array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers ({error})") from error


def _class_and_stem(name: str) -> tuple[str, str]:
    return PurePosixPath(name).parent.name, PurePosixPath(name).stem


class PublishedCorruptions:
    """`<name>.npy` files with `labels.npy`, or `<name>/<level>/<class>/<image>` folders.

    Args:
        fitted_on: Names of validation images cut from the same originals, which are left out.
    """

    def __init__(self, root: Path, class_names: list[str], fitted_on: Collection[str] = ()) -> None:
        self.root, self.class_names = root, class_names
        self._as_arrays = (root / "labels.npy").is_file()
        self.cropped = not self._as_arrays  # ImageNet-C holds central crops.
        suffix = ".npy" if self._as_arrays else ""
        self.names = [name for name in CORRUPTIONS if (root / f"{name}{suffix}").exists()]
        if not self.names:
            raise ValueError(
                f"{root} has neither CIFAR-10-C's layout (labels.npy, fog.npy, …) nor "
                "ImageNet-C's (fog/1/<class>/<image>, …)"
            )
        if self._as_arrays and any(PurePosixPath(name).suffix for name in fitted_on):
            raise ValueError(
                f"the run's validation files are among the images of {root}, and cannot be told "
                "from the rest there; train with --data cifar10, or use generated corruptions"
            )
        self._excluded = set(map(_class_and_stem, fitted_on))

    def read(self, name: str, level: int) -> Images:
        if self._as_arrays:
            images = self._read_array(name, level)
        else:
            images = read_labelled_folder(self.root / name / str(level), self.class_names, None)
        kept = [i for i, n in enumerate(images.names) if _class_and_stem(n) not in self._excluded]
        if not kept:
            raise ValueError(f"{self.root} has no test images for {name} at level {level}")
        return images[kept]

    def _read_array(self, name: str, level: int) -> Images:
        pixels, labels = _array(self.root / f"{name}.npy"), _array(self.root / "labels.npy")
        count, remainder = divmod(len(pixels), len(LEVELS))
        if pixels.ndim != 4 or pixels.dtype != np.uint8 or remainder or len(labels) != len(pixels):
            raise ValueError(
                f"{name}.npy must be uint8 [5 × images, height, width, channel], with a label for "
                f"each; it is {pixels.dtype}{list(pixels.shape)}, with {len(labels)} labels"
            )
        if (classes := int(labels.max()) + 1) != len(self.class_names):
            raise ValueError(
                f"{self.root} has labels for {classes} classes, and the run has "
                f"{len(self.class_names)}"
            )
        part = slice((level - 1) * count, level * count)
        return Images.from_pixels("test", pixels[part], labels[part].astype(np.int64))
