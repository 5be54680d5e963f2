"""The examples most worth looking at, and small pictures of them."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Images

THUMBNAILS_FORMAT = ("thumbnails", 2)
SHOWN = 10
_LARGEST_SIDE = 96


def most_confident_mistakes(outcomes: Outcomes) -> list[int]:
    order = outcomes.confidence.argsort(descending=True, stable=True)
    return order[~outcomes.correct[order]][:SHOWN].tolist()


def least_certain(outcomes: Outcomes) -> list[int]:
    return outcomes.entropy.argsort(descending=True, stable=True)[:SHOWN].tolist()


def _shown(each_method: Iterable[Outcomes]) -> list[int]:
    picks = (most_confident_mistakes, least_certain)
    return sorted({i for outcomes in each_method for pick in picks for i in pick(outcomes)})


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
    write_tensors(path, *THUMBNAILS_FORMAT, tensors, {"names": chosen.names.tolist(), "key": key})


def read_thumbnails(
    path: Path, each_method: Iterable[Outcomes], key: str
) -> dict[int, tuple[str, Tensor]]:
    """For some of the clean test examples, the name and uint8 `[channel, side, side]`."""
    tensors, header = read_tensors(path, *THUMBNAILS_FORMAT)
    if header.get("key", key) != key or tensors["indices"].tolist() != _shown(each_method):
        raise ValueError(f"{path} belongs to another run or evaluation; evaluate makes it again")
    pictures = zip(header["names"], tensors["pixels"], strict=True)
    return dict(zip(tensors["indices"].tolist(), pictures, strict=True))
