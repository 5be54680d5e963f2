"""The 16 corruptions of the paper's shift study, after Hendrycks and Dietterich (ICLR 2019)."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import affine_grid, conv2d, grid_sample, interpolate

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.choices import check_choice
from bayes_avu.data.names import CORRUPTIONS, LEVELS

LARGEST_SMALL_SIDE = 64
_SMALL_SIDE = 32
_LARGE_SIDE = 224
# ImageNet-C gives the elastic transform as shares of 244 pixels, on images of 224.
_ELASTIC = 244 / 224
_ZOOM_STEP = 0.01
_ICE = (0.85, 0.93, 1.0)
_WATER = (0.69, 0.93, 0.93)
_MUD = (0.25, 0.16, 0.08)


class Canvas(NamedTuple):
    """A batch to corrupt.

    Attributes:
        pixels: `[image, channel, height, width]` in [0, 1].
        scale: The factor on settings that are lengths in pixels.
    """

    pixels: Tensor
    scale: float
    generator: Generator

    def noise(self, draw: Callable[..., Tensor], planes: int | None = None) -> Tensor:
        """`[image, plane, height, width]` from `draw`. By default, a plane for each channel."""
        count, channels, *size = self.pixels.shape
        return draw((count, planes or channels, *size), generator=self.generator)


def _check_batch(images: Tensor) -> None:
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.numel() == 0:
        raise ValueError(
            f"images must be [image, 1 or 3 channels, height, width]; got {tuple(images.shape)}"
        )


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


def tint(canvas: Canvas, red: float, green: float, blue: float) -> Tensor:
    """`[channel, 1, 1]`: a colour, or its grey."""
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    colour = [red, green, blue] if canvas.pixels.shape[1] == 3 else [grey]
    return torch.tensor(colour).view(-1, 1, 1)


def gaussian_noise(canvas: Canvas, sigma: float) -> Tensor:
    return canvas.pixels + sigma * canvas.noise(torch.randn)


def shot_noise(canvas: Canvas, photons: float) -> Tensor:
    return torch.poisson(canvas.pixels * photons, canvas.generator) / photons


def impulse_noise(canvas: Canvas, share: float) -> Tensor:
    chance = canvas.noise(torch.rand)
    return torch.where(chance < share, (chance < share / 2).float(), canvas.pixels)


def speckle_noise(canvas: Canvas, sigma: float) -> Tensor:
    return canvas.pixels * (1 + sigma * canvas.noise(torch.randn))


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
    reach = max(1, round(reach * canvas.scale))
    height, width = pixels.shape[2:]
    for _ in range(rounds):
        shape = (2, len(pixels), 1, height, width)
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
    total = canvas.pixels.clone()
    height, width = canvas.pixels.shape[2:]
    for zoom in zooms:
        total += _zoom_matrix(height, zoom) @ canvas.pixels @ _zoom_matrix(width, zoom).T
    return total / (len(zooms) + 1)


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
    moved = corners + 2 * reach * (2 * torch.rand(count, 3, 2, generator=canvas.generator) - 1)
    homogeneous = torch.cat([moved, torch.ones(count, 3, 1)], -1)
    matrices = torch.linalg.solve(homogeneous, corners.expand(count, 3, 2)).mT
    grid = affine_grid(matrices, [count, 1, height, width], align_corners=False)
    field = smoothed(2 * canvas.noise(torch.rand, 2) - 1, sigma * side)
    grid += field.permute(0, 2, 3, 1) * 2 * strength * side / torch.tensor([width, height])
    return grid_sample(canvas.pixels, grid, padding_mode="reflection", align_corners=False)


def _plasma(canvas: Canvas, decay: float) -> Tensor:
    """`[image, 1, height, width]` in [0, 1]: random midpoint displacement."""
    count, _, height, width = canvas.pixels.shape
    field = torch.zeros(count, 1, 2, 2)
    amplitude = 1.0
    while field.shape[-1] < max(height, width, 3):
        side = 2 * field.shape[-1] - 1
        field = interpolate(field, (side, side), mode="bilinear", align_corners=True)
        displacement = amplitude * (2 * torch.rand(field.shape, generator=canvas.generator) - 1)
        displacement[..., ::2, ::2] = 0
        field += displacement
        # With the decay alone, the settings near 1.5 would give grain and not cloud.
        amplitude /= decay**2
    field = field[..., :height, :width]
    field = field - field.amin((2, 3), keepdim=True)
    return field / field.amax((2, 3), keepdim=True).clamp_min(1e-12)


def fog(canvas: Canvas, amount: float, decay: float) -> Tensor:
    brightest = canvas.pixels.amax((1, 2, 3), keepdim=True)
    return (canvas.pixels + amount * _plasma(canvas, decay)) * brightest / (brightest + amount)


def frost(canvas: Canvas, kept: float, amount: float) -> Tensor:
    """Bright veins on a cloudy sheet stand in for the original's photographs of frost."""
    side = min(canvas.pixels.shape[2:])
    noise = smoothed(canvas.noise(torch.randn, 2), 0.5 + side / 64)
    spread = noise.square().mean((2, 3), keepdim=True).sqrt()
    veins = (-3 * (noise / spread).abs()).exp().mean(1, keepdim=True)
    texture = (0.25 + 0.4 * _plasma(canvas, 1.3) + 0.6 * veins).clamp_max(1)
    return kept * canvas.pixels + amount * texture * tint(canvas, *_ICE)


def spatter(canvas: Canvas, mean: float, sd: float, blur: float, cut: float, mud: bool) -> Tensor:
    sigma = blur * canvas.scale
    # Blurring flattens noise in proportion to σ; making up for that keeps the share covered.
    liquid = smoothed(mean + sd * canvas.scale * canvas.noise(torch.randn, 1), sigma)
    drops = smoothed((liquid > cut).float(), 1.3 * sigma if mud else 0.5 * canvas.scale)
    if mud:
        return torch.lerp(canvas.pixels, tint(canvas, *_MUD), (drops > 0.65) * 0.9)
    return canvas.pixels + 0.4 * drops * tint(canvas, *_WATER)


# Each corruption's settings at each level: CIFAR-10-C's, then ImageNet-C's.
# fmt: off
_SETTINGS: dict[Callable[..., Tensor], tuple[list, list]] = {
    gaussian_noise: ([.04, .06, .08, .09, .10], [.08, .12, .18, .26, .38]),
    shot_noise: ([500, 250, 100, 75, 50], [60, 25, 12, 5, 3]),
    impulse_noise: ([.01, .02, .03, .05, .07], [.03, .06, .09, .17, .27]),
    speckle_noise: ([.06, .1, .12, .16, .2], [.15, .2, .35, .45, .6]),
    gaussian_blur: ([.4, .6, .7, .8, 1], [1, 2, 3, 4, 6]),
    defocus_blur: (
        [(.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)],
        [(3, .1), (4, .5), (6, .5), (8, .5), (10, .5)],
    ),
    glass_blur: (
        [(.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)],
        [(.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    ),
    zoom_blur: ([1.05, 1.10, 1.15, 1.20, 1.25], [1.10, 1.15, 1.20, 1.25, 1.30]),
    brightness: ([.05, .1, .15, .2, .3], [.1, .2, .3, .4, .5]),
    contrast: ([.75, .5, .4, .3, .15], [.4, .3, .2, .1, .05]),
    saturate: (
        [(.3, 0), (.1, 0), (1.5, 0), (2, .1), (2.5, .2)],
        [(.3, 0), (.1, 0), (2, 0), (5, .1), (20, .2)],
    ),
    pixelate: ([.95, .9, .85, .75, .65], [.6, .5, .4, .3, .25]),
    fog: (
        [(.2, 3), (.5, 3), (.75, 2.5), (1, 2), (1.5, 1.75)],
        [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    ),
    frost: (
        [(1, .2), (1, .3), (.9, .4), (.85, .4), (.75, .45)],
        [(1, .4), (.8, .6), (.7, .7), (.65, .7), (.6, .75)],
    ),
    spatter: (
        [(.62, .1, .7, .7, False), (.65, .1, .8, .7, False), (.65, .3, 1, .69, False),
         (.65, .1, .7, .69, True), (.65, .1, .5, .68, True)],
        [(.65, .3, 4, .69, False), (.65, .3, 3, .68, False), (.65, .3, 2, .68, False),
         (.65, .3, 1, .65, True), (.67, .4, 1, .65, True)],
    ),
    elastic_transform: (
        [(0, 0, .08), (.05, .2, .07), (.08, .06, .06), (.1, .04, .05), (.1, .03, .03)],
        [tuple(_ELASTIC * share for share in shares) for shares in
         [(2, .7, .1), (2, .08, .2), (.05, .01, .02), (.07, .01, .02), (.12, .01, .02)]],
    ),
}
# fmt: on
_BY_NAME = {function.__name__: function for function in _SETTINGS}


def corrupt(images: Tensor, name: str, level: int, *, seed: int = 0) -> Tensor:
    """Corrupt a batch. Each image gets its own noise, and the same call gives the same result.

    Images whose shorter side is at most 64 pixels get CIFAR-10-C's settings, and larger ones
    ImageNet-C's. Lengths in pixels are scaled from 32 or 224 to that side.

    Args:
        images: `[image, 1 or 3, height, width]`, as uint8 or as floats in [0, 1].
        name: One of `CORRUPTIONS`.
        level: 1 to 5.
        seed: Picks the noise.

    Returns:
        Images of the same shape, type and device.
    """
    check_choice("the corruption", name, CORRUPTIONS)
    if level not in LEVELS:
        raise ValueError(f"the level must be 1 to 5; got {level}")
    _check_batch(images)
    eight_bit = images.dtype == torch.uint8
    pixels = images.cpu().float().contiguous() / (255 if eight_bit else 1)
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise ValueError("images must be uint8, or floats in [0, 1]; corrupt before standardising")

    side = min(images.shape[2:])
    large = side > LARGEST_SMALL_SIDE
    settings = _SETTINGS[_BY_NAME[name]][large][level - 1]
    scale = side / (_LARGE_SIDE if large else _SMALL_SIDE)
    canvas = Canvas(pixels, scale, seeded_generator(seed, name, level))
    with torch.device("cpu"):
        result = _BY_NAME[name](canvas, *settings if isinstance(settings, tuple) else [settings])
    result = result.clamp(0, 1)
    return ((result * 255).round() if eight_bit else result).to(images)


# One of each family. The other twelve corruptions stay unseen, so that scores on them are fair.
PERTURBATIONS = ("speckle_noise", "gaussian_blur", "contrast", "spatter")


def perturb(images: Tensor, *, seed: int = 0) -> Tensor:
    """A copy of each image under noise, blur, lost contrast or spatter, at one of five strengths.

    The twenty combinations are dealt out evenly. The same call gives the same result, so give each
    batch, and each further copy, its own seed.

    Args:
        images: `[image, 1 or 3, height, width]`, as uint8 or as floats in [0, 1].
        seed: Picks each image's perturbation, and its noise.

    Returns:
        Images of the same shape, type and device.
    """
    _check_batch(images)
    kinds = list(itertools.product(PERTURBATIONS, LEVELS))
    generator = seeded_generator(seed, "perturb")
    order, dealt = (
        torch.randperm(count, generator=generator, device="cpu").tolist()
        for count in (len(images), len(kinds))
    )
    result = torch.empty_like(images)
    for turn, kind in enumerate(dealt[: len(images)]):
        chosen = order[turn :: len(kinds)]
        result[chosen] = corrupt(images[chosen], *kinds[kind], seed=seed)
    return result
