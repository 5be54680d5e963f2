"""Blurs."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from bayes_avu.data.corruptions.filters import Canvas, mirrored, smoothed

_ZOOM_STEP = 0.01


def gaussian_blur(canvas: Canvas, sigma: float) -> Tensor:
    return smoothed(canvas.pixels, sigma * canvas.scale)


def defocus_blur(canvas: Canvas, radius: float, sigma: float) -> Tensor:
    # The disk is drawn on whole pixels, where a radius just under 1 would leave a single point.
    radius = max(radius * canvas.scale, min(radius, 1.0))
    sigma *= canvas.scale
    reach = math.ceil(radius + 3 * sigma)
    offsets = torch.arange(-reach, reach + 1)
    disk = smoothed((offsets[:, None] ** 2 + offsets**2 <= radius**2).float(), sigma)
    _, channels, height, width = canvas.pixels.shape
    rows, columns = (mirrored(torch.arange(-reach, n + reach), n) for n in (height, width))
    kernel = (disk / disk.sum()).expand(channels, 1, -1, -1)
    return conv2d(canvas.pixels[:, :, rows][..., columns], kernel, groups=channels)


def glass_blur(canvas: Canvas, sigma: float, reach: int, rounds: int) -> Tensor:
    """Each pixel is taken from a window 2 × `reach` wide, all at once and not by swaps in turn."""
    pixels = smoothed(canvas.pixels, sigma * canvas.scale)
    reach, (height, width) = max(1, round(reach * canvas.scale)), pixels.shape[2:]
    for _ in range(rounds):
        shape = (2, *canvas.plane_shape(1))
        down, across = torch.randint(-reach, reach, shape, generator=canvas.generator)
        rows = (torch.arange(height)[:, None] + down).clamp(0, height - 1)
        columns = (torch.arange(width) + across).clamp(0, width - 1)
        origin = (rows * width + columns).expand_as(pixels).flatten(2)
        pixels = pixels.flatten(2).gather(2, origin).view(pixels.shape)
    return smoothed(pixels, sigma * canvas.scale)


def _zoom_matrix(length: int, zoom: float) -> Tensor:
    """Linear interpolation about the centre."""
    position = torch.arange(length) - (length - 1) / 2
    return (1 - (position[:, None] / zoom - position).abs()).clamp_min(0)


def zoom_blur(canvas: Canvas, most: float) -> Tensor:
    zooms = torch.linspace(1, most, round((most - 1) / _ZOOM_STEP) + 1).tolist()
    total, (height, width) = canvas.pixels.clone(), canvas.pixels.shape[2:]
    for zoom in zooms:
        total += _zoom_matrix(height, zoom) @ canvas.pixels @ _zoom_matrix(width, zoom).T
    return total / (len(zooms) + 1)
