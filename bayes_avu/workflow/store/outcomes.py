"""What an evaluation stores: each set's outcomes, and pictures of the examples worth a look.

A file of outcomes is named for all that they depend on.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Images

OUTCOMES_FORMAT = ("outcomes", 2)
THUMBNAILS_FORMAT = ("thumbnails", 2)
_SHOWN = 10
_LARGEST_SIDE = 96


def write_outcomes(path: Path, by_method: Mapping[str, Outcomes]) -> None:
    tensors = {
        f"{method}/{name}": tensor
        for method, outcomes in by_method.items()
        for name, tensor in outcomes.tensors().items()
    }
    first = next(iter(by_method.values()))
    header = {"num_draws": first.num_draws, "num_classes": first.num_classes, "key": path.stem}
    write_tensors(path, OUTCOMES_FORMAT, tensors, header)


def read_outcomes(path: Path) -> dict[str, Outcomes]:
    try:
        tensors, header = read_tensors(path, OUTCOMES_FORMAT)
        if header.pop("key", path.stem) != path.stem:
            raise ValueError("it was made for another set or run")
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(
            f"{path} is missing, damaged or another run's; evaluate makes it again"
        ) from error
    columns: dict[str, dict] = {}
    for key, tensor in tensors.items():
        method, name = key.split("/")
        columns.setdefault(method, {})[name] = tensor
    return {method: Outcomes(**header, **figures) for method, figures in columns.items()}


def gallery(outcomes: Outcomes) -> dict[str, list[int]]:
    """The examples most worth looking at, under their headings."""
    surest = outcomes.confidence.argsort(descending=True, stable=True)
    least_certain = outcomes.entropy.argsort(descending=True, stable=True)
    return {
        "Most confident mistakes": surest[~outcomes.correct[surest]][:_SHOWN].tolist(),
        "Least certain": least_certain[:_SHOWN].tolist(),
    }


def _shown(each_method: Iterable[Outcomes]) -> list[int]:
    return sorted(
        {i for outcomes in each_method for row in gallery(outcomes).values() for i in row}
    )


def write_thumbnails(
    path: Path,
    images: Images,
    each_method: Iterable[Outcomes],
    preprocessing: Preprocessing,
    key: str,
) -> None:
    """`key` names the outcomes that chose them."""
    side = min(preprocessing.size, _LARGEST_SIDE)
    indices = _shown(each_method)
    chosen = images[indices]
    tensors = {
        "indices": torch.tensor(indices),
        "pixels": chosen.pixels(
            preprocessing.channels, side, preprocessing.value_range, squash=preprocessing.squash
        ),
    }
    write_tensors(path, THUMBNAILS_FORMAT, tensors, {"names": chosen.names.tolist(), "key": key})


def read_thumbnails(
    path: Path, each_method: Iterable[Outcomes], key: str
) -> dict[int, tuple[str, Tensor]]:
    """For some of the clean test examples, the name and uint8 `[channel, side, side]`."""
    tensors, header = read_tensors(path, THUMBNAILS_FORMAT)
    if header.get("key", key) != key or tensors["indices"].tolist() != _shown(each_method):
        raise ValueError(f"{path} belongs to another run or evaluation; evaluate makes it again")
    pictures = zip(header["names"], tensors["pixels"], strict=True)
    return dict(zip(tensors["indices"].tolist(), pictures, strict=True))
