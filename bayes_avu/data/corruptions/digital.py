"""Changes of colour and of geometry."""

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from bayes_avu.data.corruptions.filters import Canvas, smoothed


def brightness(canvas: Canvas, added: float) -> Tensor:
    """At a fixed hue and saturation, each channel is proportional to HSV's value."""
    value = canvas.pixels.amax(1, keepdim=True)
    return torch.where(value > 0, canvas.pixels / value, 1) * (value + added).clamp_max(1)


def contrast(canvas: Canvas, factor: float) -> Tensor:
    return torch.lerp(canvas.pixels.mean((2, 3), keepdim=True), canvas.pixels, factor)


def saturate(canvas: Canvas, factor: float, added: float) -> Tensor:
    """One-channel images have no saturation, and stay as they are."""
    pixels = canvas.pixels
    if pixels.shape[1] == 1:
        return pixels
    value = pixels.amax(1, keepdim=True)
    chroma = value - pixels.amin(1, keepdim=True)
    saturation = (chroma / value.clamp_min(1e-12) * factor + added).clamp_max(1)
    # How far each channel lies below the value is fixed by the hue. HSV gives grey the hue of red.
    red = torch.tensor([0.0, 1.0, 1.0])[:, None, None]
    return value * (1 - saturation * torch.where(chroma > 0, (value - pixels) / chroma, red))


def _pixelation_matrix(length: int, factor: float) -> Tensor:
    """Each pixel becomes the mean of those whose centres fall in the same coarse cell."""
    cell = ((torch.arange(length) + 0.5) * max(1, int(length * factor)) / length).floor()
    together = (cell[:, None] == cell).float()
    return together / together.sum(1, keepdim=True)


def pixelate(canvas: Canvas, factor: float) -> Tensor:
    rows, columns = (_pixelation_matrix(length, factor) for length in canvas.pixels.shape[2:])
    return rows @ canvas.pixels @ columns.T


def elastic_transform(canvas: Canvas, strength: float, sigma: float, reach: float) -> Tensor:
    """The settings are shares of the shorter side. The sampling grid runs from −1 to 1."""
    count, _, height, width = canvas.pixels.shape
    side = min(height, width)
    corners = torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]]) * 2 / 3
    moved = corners + 2 * reach * (2 * canvas.uniform(count, 3, 2) - 1)
    homogeneous = torch.cat([moved, torch.ones(count, 3, 1)], -1)
    matrices = torch.linalg.solve(homogeneous, corners.expand(count, 3, 2)).mT
    grid = affine_grid(matrices, [count, 1, height, width], align_corners=False)
    field = smoothed(2 * canvas.uniform(*canvas.plane_shape(2)) - 1, sigma * side)
    grid += field.permute(0, 2, 3, 1) * 2 * strength * side / torch.tensor([width, height])
    return grid_sample(canvas.pixels, grid, padding_mode="reflection", align_corners=False)
