"""What the corruptions are built from."""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor


class Canvas(NamedTuple):
    """A batch to corrupt.

    Attributes:
        pixels: `[image, channel, height, width]` in [0, 1].
        scale: The factor on settings that are lengths in pixels.
    """

    pixels: Tensor
    scale: float
    generator: Generator

    def plane_shape(self, planes: int) -> tuple[int, ...]:
        return (len(self.pixels), planes, *self.pixels.shape[2:])

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape or self.pixels.shape, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape or self.pixels.shape, generator=self.generator)


def mirrored(index: Tensor, length: int) -> Tensor:
    """Fold indices of any range back into an axis, as if it were mirrored at its ends."""
    index = index % (2 * length)
    return torch.minimum(index, 2 * length - 1 - index)


def _blur_matrix(length: int, sigma: float) -> Tensor:
    radius = math.ceil(4 * sigma)
    offsets = torch.arange(-radius, radius + 1)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(0)
    # Subnormal weights would slow the matrix product down many times.
    weights = weights.masked_fill(weights < 1e-9, 0)
    columns = mirrored(torch.arange(length)[:, None] + offsets, length)
    return torch.zeros(length, length).scatter_add_(1, columns, weights.expand(length, -1))


def smoothed(planes: Tensor, sigma: float) -> Tensor:
    """Gaussian blur of `[..., height, width]`, as two matrix products: as quick for any σ."""
    if sigma == 0:
        return planes
    height, width = planes.shape[-2:]
    return _blur_matrix(height, sigma) @ planes @ _blur_matrix(width, sigma).T


def to_unit_range(planes: Tensor) -> Tensor:
    low, high = planes.amin((-2, -1), keepdim=True), planes.amax((-2, -1), keepdim=True)
    return (planes - low) / (high - low).clamp_min(1e-12)


def tint(canvas: Canvas, red: float, green: float, blue: float) -> Tensor:
    """`[channel, 1, 1]`: a colour, or its grey."""
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    return torch.tensor([red, green, blue] if canvas.pixels.shape[1] == 3 else [grey])[
        :, None, None
    ]
