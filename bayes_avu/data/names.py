"""The names of data sets and corruptions. It imports no torch, so a typo is refused at once."""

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
# With formats that cannot be decoded, such as HEIC, so that they are reported and not overlooked.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".heic", ".heif", ".avif", ".dcm"}
)
SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def _nearest_path(path: Path) -> str:
    """Mends the first part of `path` that does not exist."""
    wrong = next(part for part in (*reversed(path.parents), path) if not part.exists())
    entries = [entry.name for entry in wrong.parent.glob("*")]
    near = get_close_matches(wrong.name, entries, 1)
    return f". Did you mean {wrong.with_name(near[0]) / path.relative_to(wrong)}?" if near else ""


def existing(given: str | Path) -> Path:
    if not (path := Path(given).expanduser()).exists():
        raise ValueError(f"no such file or folder: {given}{_nearest_path(path)}")
    return path


def locate(data: str) -> str:
    """An absolute path, or the name of a known data set. A path that exists wins over a name."""
    path = Path(data).expanduser()
    if data and path.exists():
        return str(path.resolve())
    if data.lower() in NAMED_SOURCES:
        return data.lower()
    raise ValueError(
        f"{data!r} is no folder, no .csv or .npz file, and none of {', '.join(NAMED_SOURCES)}"
        + ((data and _nearest_path(path)) or did_you_mean(Path(data).name.lower(), NAMED_SOURCES))
    )
