"""Each corruption's settings at each level: CIFAR-10-C's, then ImageNet-C's."""

from collections.abc import Callable

import torch
from torch import Tensor

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.checks import check_choice
from bayes_avu.data.corruptions import blur, digital, noise, weather
from bayes_avu.data.corruptions.filters import Canvas
from bayes_avu.data.names import CORRUPTIONS, LEVELS

LARGEST_SMALL_SIDE = 64
_SMALL_SIDE, _LARGE_SIDE = 32, 224
# ImageNet-C gives the elastic transform as shares of 244 pixels, on images of 224.
_ELASTIC = 244 / 224

# fmt: off
_SETTINGS: dict[Callable[..., Tensor], tuple[list, list]] = {
    noise.gaussian_noise: ([.04, .06, .08, .09, .10], [.08, .12, .18, .26, .38]),
    noise.shot_noise: ([500, 250, 100, 75, 50], [60, 25, 12, 5, 3]),
    noise.impulse_noise: ([.01, .02, .03, .05, .07], [.03, .06, .09, .17, .27]),
    noise.speckle_noise: ([.06, .1, .12, .16, .2], [.15, .2, .35, .45, .6]),
    blur.gaussian_blur: ([.4, .6, .7, .8, 1], [1, 2, 3, 4, 6]),
    blur.defocus_blur: (
        [(.3, .4), (.4, .5), (.5, .6), (1, .2), (1.5, .1)],
        [(3, .1), (4, .5), (6, .5), (8, .5), (10, .5)],
    ),
    blur.glass_blur: (
        [(.05, 1, 1), (.25, 1, 1), (.4, 1, 1), (.25, 1, 2), (.4, 1, 2)],
        [(.7, 1, 2), (.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    ),
    blur.zoom_blur: ([1.05, 1.10, 1.15, 1.20, 1.25], [1.10, 1.15, 1.20, 1.25, 1.30]),
    digital.brightness: ([.05, .1, .15, .2, .3], [.1, .2, .3, .4, .5]),
    digital.contrast: ([.75, .5, .4, .3, .15], [.4, .3, .2, .1, .05]),
    digital.saturate: (
        [(.3, 0), (.1, 0), (1.5, 0), (2, .1), (2.5, .2)],
        [(.3, 0), (.1, 0), (2, 0), (5, .1), (20, .2)],
    ),
    digital.pixelate: ([.95, .9, .85, .75, .65], [.6, .5, .4, .3, .25]),
    weather.fog: (
        [(.2, 3), (.5, 3), (.75, 2.5), (1, 2), (1.5, 1.75)],
        [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    ),
    weather.frost: (
        [(1, .2), (1, .3), (.9, .4), (.85, .4), (.75, .45)],
        [(1, .4), (.8, .6), (.7, .7), (.65, .7), (.6, .75)],
    ),
    weather.spatter: (
        [(.62, .1, .7, .7, False), (.65, .1, .8, .7, False), (.65, .3, 1, .69, False),
         (.65, .1, .7, .69, True), (.65, .1, .5, .68, True)],
        [(.65, .3, 4, .69, False), (.65, .3, 3, .68, False), (.65, .3, 2, .68, False),
         (.65, .3, 1, .65, True), (.67, .4, 1, .65, True)],
    ),
    digital.elastic_transform: (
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
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.numel() == 0:
        raise ValueError(
            f"images must be [image, 1 or 3 channels, height, width]; got {tuple(images.shape)}"
        )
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
