"""Training augmentation, a batch at a time. None of it resembles a test corruption."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor
from torch.nn.functional import affine_grid, grid_sample, pad

from bayes_avu._support.seeding import seeded_globally

AUGMIX_VIEWS = 3
# torchvision picks one chain of operations for a call. A call for each image would cost as much as
# training on it.
_IMAGES_PER_CHAIN = 4


def _uniform(low: float, high: float, generator: Generator, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape, generator=generator)


def _warp(images: Tensor, rows: list[list[Tensor]], size: int) -> Tensor:
    matrices = torch.stack([torch.stack(row, -1) for row in rows], -2)
    grid = affine_grid(matrices, [len(images), 1, size, size], align_corners=False)
    return grid_sample(images, grid, align_corners=False)


def _shifted(images: Tensor, generator: Generator) -> Tensor:
    """Pad with black by an eighth of the side, and crop at random."""
    count = len(images)
    side = images.shape[-1]
    margin = max(1, side // 8)
    windows = pad(images, [margin] * 4).unfold(2, side, 1).unfold(3, side, 1)
    top, left = torch.randint(2 * margin + 1, (2, count), generator=generator)
    return windows[torch.arange(count), :, top, left]


def _resized_crops(images: Tensor, size: int, generator: Generator) -> Tensor:
    count = len(images)
    area = _uniform(0.25, 1, generator, count)
    ratio = _uniform(math.log(3 / 4), math.log(4 / 3), generator, count).exp()
    width = (area * ratio).sqrt().clamp_max(1)
    height = (area / ratio).sqrt().clamp_max(1)
    x, y = _uniform(-1, 1, generator, 2, count) * (1 - torch.stack([width, height]))
    zero = torch.zeros(count)
    return _warp(images, [[width, zero, x], [zero, height, y]], size)


def _affine(images: Tensor, generator: Generator) -> Tensor:
    angle, shear, x, y = _uniform(-1, 1, generator, 4, len(images))
    zoom = _uniform(0.7, 1.4, generator, len(images))
    cos = zoom * (angle * math.pi / 4).cos()
    sin = zoom * (angle * math.pi / 4).sin()
    return _warp(images, [[cos, 0.3 * shear - sin, 0.4 * x], [sin, cos, 0.4 * y]], images.shape[-1])


def _erased(images: Tensor, generator: Generator) -> Tensor:
    position = torch.linspace(0, 1, images.shape[-1])
    centre = _uniform(0.2, 0.8, generator, 2, len(images), 1)
    rows, columns = (position - centre).abs() < _uniform(0.15, 0.4, generator, 2, len(images), 1)
    colour = _uniform(0, 1, generator, *images.shape[:2], 1, 1)
    return torch.where((rows[:, :, None] & columns[:, None, :])[:, None], colour, images)


def _solarised(images: Tensor, generator: Generator) -> Tensor:
    above = images > _uniform(0.2, 0.8, generator, len(images), 1, 1, 1)
    return torch.where(above, 1 - images, images)


def _posterised(images: Tensor, generator: Generator) -> Tensor:
    levels = 2 ** torch.randint(1, 4, (len(images), 1, 1, 1), generator=generator)
    return (images.clamp_max(0.999) * levels).floor() / levels


def _channels_swapped(images: Tensor, generator: Generator) -> Tensor:
    order = _uniform(0, 1, generator, *images.shape[:2]).argsort()
    return images[torch.arange(len(images))[:, None], order]


def _inverted(images: Tensor, _generator: Generator) -> Tensor:
    return 1 - images


_HEAVY = (_affine, _erased, _solarised, _posterised, _channels_swapped, _inverted)


def _heavily_augmented(images: Tensor, generator: Generator) -> Tensor:
    chosen = _uniform(0, 1, generator, len(images), len(_HEAVY)).argsort() < 2
    for operation, these in zip(_HEAVY, chosen.T, strict=True):
        if these.any():
            images[these] = operation(images[these], generator)
    return images


def _augmixed(images: Tensor, generator: Generator) -> Tensor:
    from torchvision.transforms.v2 import AugMix  # Slow to import, and few runs need it.

    # This leaves out brightness, colour, contrast and sharpness, which are test corruptions.
    augmix = AugMix(all_ops=False)
    seed = int(torch.randint(2**62, (), generator=generator))
    pixels = (images * 255).round().byte().contiguous()
    with seeded_globally(images.device, seed):
        return torch.cat([augmix(group) for group in pixels.split(_IMAGES_PER_CHAIN)]) / 255


@dataclass(frozen=True)
class Augmentation:
    """Random changes to square training images.

    Attributes:
        size: The side of the result.
        crop: Shift images of that size by up to an eighth; take resized crops of larger ones.
        flip: Mirror half of them.
        heavy_share: The share of each batch that also gets two of: an affine map, erasing,
            solarising, posterising, swapped channels, inversion.
        augmix: Follow the batch with two AugMix copies of it (Hendrycks et al. 2020).
    """

    size: int
    crop: bool = True
    flip: bool = True
    heavy_share: float = 0.0
    augmix: bool = False

    @property
    def views(self) -> int:
        return AUGMIX_VIEWS if self.augmix else 1

    def __call__(self, images: Tensor, generator: Generator) -> Tensor:
        """uint8 `[image, channel, side, side]` to `[view × image, channel, size, size]`, 0 to 1."""
        start = (images.shape[-1] - self.size) // 2
        if self.flip:
            mirrored = _uniform(0, 1, generator, len(images), 1, 1, 1) < 0.5
            images = torch.where(mirrored, images.flip(-1), images)
        if not self.crop:
            images = images[..., start : start + self.size, start : start + self.size] / 255
        elif images.shape[-1] == self.size:
            images = _shifted(images, generator) / 255
        else:
            images = _resized_crops(images / 255, self.size, generator)
        if heavy := round(self.heavy_share * len(images)):
            images[:heavy] = _heavily_augmented(images[:heavy], generator)
        if self.augmix:
            images = torch.cat([images, _augmixed(torch.cat([images] * 2), generator)])
        return images.contiguous(memory_format=torch.channels_last)
