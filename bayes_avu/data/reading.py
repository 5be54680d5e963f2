"""Labelled images as tensors, for programs that run their own loop."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.sources import open_source


class LabelledImages(NamedTuple):
    """
    Attributes:
        pixels: uint8 `[image, channel, size, size]`.
        labels: `[image]` indices into `class_names`.
        names: What the source calls each image.
    """

    pixels: Tensor
    labels: Tensor
    class_names: list[str]
    names: list[str]


def read_images(data: str | os.PathLike, preprocessing: Preprocessing) -> dict[str, LabelledImages]:
    """Read a source into memory, resized and cropped but not yet standardised.

    Args:
        data: Whatever `--data` takes.
        preprocessing: Calling it on `pixels` gives the network's inputs.

    Returns:
        `train`, and `val` and `test` if the source has them. Data without splits is all `train`.
    """
    source = open_source(os.fspath(data))
    return {
        split: LabelledImages(
            preprocessing.crop(images.pixels(**preprocessing.decoding)),
            torch.tensor(images.labels),
            source.class_names,
            images.names.tolist(),
        )
        for split, images in source.splits.items()
    }
