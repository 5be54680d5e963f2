"""The names of data sets and corruptions. It imports no torch, so a typo is refused at once."""

from difflib import get_close_matches
from pathlib import Path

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


def locate(data: str) -> str:
    """An absolute path, or the name of a known data set. A path that exists wins over a name."""
    path = Path(data).expanduser()
    if data and path.exists():
        return str(path.resolve())
    if data.lower() in NAMED_SOURCES:
        return data.lower()
    near = get_close_matches(data.lower(), NAMED_SOURCES, 1)
    raise ValueError(
        f"{data!r} is no folder, no .npz file, and none of {', '.join(NAMED_SOURCES)}"
        + (f". Did you mean {near[0]}?" if near else "")
    )
