"""The names of data sets, splits and files. It imports no torch, so a typo is refused at once."""

import hashlib
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from bayes_avu.core.choices import did_you_mean

DOWNLOAD_FOLDER = "~/.cache/bayes-avu"
TORCHVISION_SOURCES = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}
NAMED_SOURCES = (*TORCHVISION_SOURCES, "fashion-mnist-sample", "digits")
CORRUPTIONS = (
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "speckle_noise",
    "gaussian_blur",
    "defocus_blur",
    "glass_blur",
    "zoom_blur",
    "brightness",
    "contrast",
    "saturate",
    "pixelate",
    "fog",
    "frost",
    "spatter",
    "elastic_transform",
)
LEVELS = (1, 2, 3, 4, 5)
# Files of other names are told by their content. DICOM cannot be read, but must not be overlooked.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".dib", ".gif", ".tif", ".tiff"}
    | {".webp", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".hif", ".avif", ".jp2", ".j2k"}
    | {".jxl", ".tga", ".pcx", ".dcm"}
)
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
CHECKSUM_DIGITS = 16
# Bins, thumbnails and snapshots of Windows, macOS, Linux and file servers. Others start with a dot.
_SYSTEM_NAMES = re.compile(
    r"\$recycle\.bin|recycler|system volume information|found\.\d{3}|__macosx|lost\+found"
    r"|network trash folder|temporary items|[#@](recycle|recycle\.bin|snapshot)|~snapshot"
    r"|@(eadir|tmp|sharebin|sharesnap|recently-snapshot|transcode|__thumb)|dfsrprivate",
    re.IGNORECASE,
)
_NAMED = 5


def some(items: Sequence[str]) -> str:
    """The first few, for a message, and a count of the rest."""
    more = f", and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + more


def split_called(name: str) -> str | None:
    return next((split for split, names in SPLIT_NAMES.items() if name.lower() in names), None)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or bool(_SYSTEM_NAMES.fullmatch(name))


def opens_with(file: Path, text: bytes) -> bool:
    """Whether there is such a file, with `text` near its start."""
    if not os.path.isfile(file):
        return False
    with file.open("rb") as content:
        return text in content.read(100)


def is_output(folder: Path) -> bool:
    """Whether it holds a run or a review's job. Other programs write files of those names too."""
    return any(opens_with(folder / name, b'"bayes-avu ') for name in ("run.json", "job.json"))


def read_checksum(path: Path) -> str:
    """A short digest of the file's bytes, which names an image wherever it lies."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:CHECKSUM_DIGITS]


def file_checksum(path: Path) -> str:
    """As `read_checksum`. A file that cannot be opened gets one that equals no other."""
    try:
        return read_checksum(path)
    except OSError:  # Decoding names it or skips it.
        return hashlib.sha256(bytes(path)).hexdigest()[:CHECKSUM_DIGITS]


def expanded(given: str | os.PathLike[str]) -> Path:
    """`~/photos` starts at home, but `~scan1.png` is a file's name."""
    return Path(given if os.path.lexists(given) else os.path.expanduser(given))


def _nearest_path(path: Path) -> str:
    """Mends the first part of `path` that does not exist."""
    wrong = next(part for part in (*reversed(path.parents), path) if not part.exists())
    entries = [entry.name for entry in wrong.parent.glob("*")]
    near = get_close_matches(wrong.name, entries, 1)
    return f". Did you mean {wrong.with_name(near[0]) / path.relative_to(wrong)}?" if near else ""


def existing(given: str | Path) -> Path:
    if not (path := expanded(given)).exists():
        raise ValueError(f"no such file or folder: {given}{_nearest_path(path)}")
    return path


def locate(data: str) -> str:
    """An absolute path, or the name of a known data set. A path that exists wins over a name."""
    path = expanded(data)
    if data and path.exists():
        return str(path.resolve())
    if data.lower() in NAMED_SOURCES:
        return data.lower()
    raise ValueError(
        f"{data!r} is no folder, no .csv or .npz file, and none of {', '.join(NAMED_SOURCES)}"
        + ((data and _nearest_path(path)) or did_you_mean(Path(data).name.lower(), NAMED_SOURCES))
    )
