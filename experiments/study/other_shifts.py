"""Shifts that are none of the 16 corruptions, and that no training augmentation resembles.

Each takes `[image, 3, height, width]` in [0, 1], and a strength in (0, 1].
"""

import torch
from torch import Tensor

LEVELS = (1, 3, 5)


def colour_cast(images: Tensor, strength: float) -> Tensor:
    """A wrong white balance."""
    return images * (1 + strength * torch.tensor([0.4, 0, -0.7]))[:, None, None]


def banding(images: Tensor, strength: float) -> Tensor:
    """A flickering lamp, seen through a rolling shutter."""
    rows, phases = torch.arange(images.shape[2]), torch.arange(len(images))
    return images * (1 + 0.3 * strength * (1.1 * rows + phases[:, None]).sin())[:, None, :, None]


def colour_fringes(images: Tensor, strength: float) -> Tensor:
    """A cheap lens: red and blue move apart, by up to three pixels each."""
    step, (red, green, blue) = max(1, round(3 * strength)), images.unbind(1)
    return torch.stack([red.roll(step, -1), green, blue.roll(-step, -1)], 1)


def reflection(images: Tensor, strength: float) -> Tensor:
    """Another scene, mirrored in a pane of glass."""
    return images.lerp(images.roll(1, 0), 0.35 * strength)


OTHER_SHIFTS = {f.__name__: f for f in (colour_cast, banding, colour_fringes, reflection)}


def shift(pixels: Tensor, name: str, level: int) -> Tensor:
    """As `corrupt`, for uint8 images."""
    return (255 * OTHER_SHIFTS[name](pixels / 255, level / 5)).round().clamp(0, 255).byte()
