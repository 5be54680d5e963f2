"""The names of data sets, files and classes. It imports no torch, so a typo is refused at once."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path

from bayes_avu.core.choices import did_you_mean
from bayes_avu.errors import DataWarning, warn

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
        return text in content.read(200)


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


def expanded(typed: str | os.PathLike[str]) -> Path:
    """`~/photos` starts at home, but `~scan1.png` is a file's name."""
    return Path(typed if os.path.lexists(typed) else os.path.expanduser(typed))


def _nearest_path(path: Path) -> str:
    """Mends the first part of `path` that does not exist."""
    wrong = next(part for part in (*reversed(path.parents), path) if not part.exists())
    entries = [entry.name for entry in wrong.parent.glob("*")]
    near = get_close_matches(wrong.name, entries, 1)
    return f". Did you mean {wrong.with_name(near[0]) / path.relative_to(wrong)}?" if near else ""


def existing(typed: str | Path) -> Path:
    path = expanded(typed)
    if not path.exists():
        raise ValueError(f"no such file or folder: {typed}{_nearest_path(path)}")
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


_INVISIBLE_AND_CURLY = str.maketrans("‘’“”–", "''\"\"-", "\u200b\u200e\u200f\ufeff\u00ad")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?%?")
# In names this short, such as the letters A and a or the genotypes AA and Aa, case may matter.
_CASE_MATTERS = 2


def _trimmed(name: str) -> str:
    name = unicodedata.normalize("NFC", name).translate(_INVISIBLE_AND_CURLY)
    return " ".join(name.strip().removeprefix("'").split())


def folded(name: str) -> str:
    """Without the differences of case, Unicode form, a full stop and what stands between words."""
    name = unicodedata.normalize("NFKC", _trimmed(name)).casefold().removesuffix(".")
    return re.sub(r"(?<=[^\W_])([ _]+|(?<=\D)-(?=\D))(?=[^\W_])", " ", name)


def value_of(name: str) -> str | Decimal:
    """What is left of a name that a spreadsheet took for a number."""
    if not _NUMBER.fullmatch(name := folded(name)):
        return name
    number = Decimal(name.removesuffix("%").replace(",", "."))
    return number / 100 if name.endswith("%") else number


def match_class(cell: str, class_names: Sequence[str]) -> str | None:
    """The class that a retyped name stands for, or `None`. The closest spelling wins.

    Raises:
        ValueError: It fits several classes equally well.
    """
    if cell in class_names:
        return cell
    for key in (_trimmed, folded, value_of):
        wanted = key(cell)
        matches = [name for name in class_names if key(name) == wanted]
        if len(matches) > 1:
            raise ValueError(
                f"{cell!r} could be the class {' or '.join(map(repr, matches))}; spell it as one "
                "of them, after an apostrophe if a spreadsheet changes it"
            )
        if matches:
            return matches[0]
    return None


def _same_class(name: str) -> str:
    """Stricter than `value_of`: where no class is known yet, 7 and 007 may well be two."""
    trimmed = _trimmed(name)
    if len(trimmed) <= _CASE_MATTERS:
        return trimmed
    return re.sub(r"^(-?\d+)\.0+$", r"\1", folded(name))


def _merged(counts: Counter[str], where: Path | str) -> dict[str, str]:
    """Each spelling's class, which takes the name that most images have."""
    groups = defaultdict(list)
    lookalikes = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], len(name), name)):
        groups[_same_class(name)].append(name)
    for names in groups.values():
        lookalikes[value_of(names[0])].append(names[0])
    for grouping, verdict in (
        (groups, "spells a class in several ways, which count as the first"),
        (lookalikes, "has classes that differ only by case or by spelling, and stay apart"),
    ):
        if sets := [
            " and ".join(map(repr, names)) for names in grouping.values() if len(names) > 1
        ]:
            message = f"{where} {verdict}: {some(sets)}. Rename them if that is wrong"
            warn(message, DataWarning)
    return {name: names[0] for names in groups.values() for name in names}


def classes_of(labels: Iterable[str], known: Sequence[str], where: Path | str) -> dict[str, str]:
    """The class of each distinct label: one of `known` if it fits, and otherwise a new one."""
    counts = Counter(labels)
    matched = {label: name for label in counts if (name := match_class(label, known)) is not None}
    return matched | _merged(Counter({n: counts[n] for n in counts.keys() - matched}), where)


def numbered(
    labels: Sequence[str], class_names: Sequence[str], where: Path | str, new_classes: bool = False
) -> tuple[list[int], list[str]]:
    """Each label's index, and the names that those count: `class_names`, then any new ones."""
    classes = classes_of(labels, class_names, where)
    new = sorted(set(classes.values()) - set(class_names))
    if new and not new_classes:
        raise ValueError(
            f"{where} has classes that the training data lacks: {some(new)}"
            + (did_you_mean(new[0], class_names) or f". Its classes are {some(class_names)}")
        )
    places = {name: place for place, name in enumerate([*class_names, *new])}
    return [places[classes[label]] for label in labels], list(places)
