"""Fog, frost and spatter, from generated textures."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from bayes_avu.data.corruptions.filters import Canvas, smoothed, tint, to_unit_range

_ICE, _WATER, _MUD = (0.85, 0.93, 1.0), (0.69, 0.93, 0.93), (0.25, 0.16, 0.08)


def _plasma(canvas: Canvas, decay: float) -> Tensor:
    """`[image, 1, height, width]` in [0, 1]: random midpoint displacement."""
    count, _, height, width = canvas.pixels.shape
    field, amplitude = torch.zeros(count, 1, 2, 2), 1.0
    while field.shape[-1] < max(height, width, 3):
        side = 2 * field.shape[-1] - 1
        field = interpolate(field, (side, side), mode="bilinear", align_corners=True)
        displacement = amplitude * (2 * canvas.uniform(*field.shape) - 1)
        displacement[..., ::2, ::2] = 0
        field += displacement
        # With the decay alone, the settings near 1.5 would give grain and not cloud.
        amplitude /= decay**2
    return to_unit_range(field[..., :height, :width])


def fog(canvas: Canvas, amount: float, decay: float) -> Tensor:
    brightest = canvas.pixels.amax((1, 2, 3), keepdim=True)
    return (canvas.pixels + amount * _plasma(canvas, decay)) * brightest / (brightest + amount)


def frost(canvas: Canvas, kept: float, amount: float) -> Tensor:
    """Bright veins on a cloudy sheet stand in for the original's photographs of frost."""
    side = min(canvas.pixels.shape[2:])
    noise = smoothed(canvas.normal(*canvas.plane_shape(2)), 0.5 + side / 64)
    spread = noise.square().mean((2, 3), keepdim=True).sqrt()
    veins = (-3 * (noise / spread).abs()).exp().mean(1, keepdim=True)
    texture = (0.25 + 0.4 * _plasma(canvas, 1.3) + 0.6 * veins).clamp_max(1)
    return kept * canvas.pixels + amount * texture * tint(canvas, *_ICE)


def spatter(canvas: Canvas, mean: float, sd: float, blur: float, cut: float, mud: bool) -> Tensor:
    sigma = blur * canvas.scale
    # Blurring flattens noise in proportion to σ; making up for that keeps the share covered.
    liquid = smoothed(mean + sd * canvas.scale * canvas.normal(*canvas.plane_shape(1)), sigma)
    drops = smoothed((liquid > cut).float(), 1.3 * sigma if mud else 0.5 * canvas.scale)
    if mud:
        return torch.lerp(canvas.pixels, tint(canvas, *_MUD), (drops > 0.65) * 0.9)
    return canvas.pixels + 0.4 * drops * tint(canvas, *_WATER)
