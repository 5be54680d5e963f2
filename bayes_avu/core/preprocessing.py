"""The record of how images become a network's inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `size / crop_fraction`, take the central square, standardise.

    `mean` and `std` have one entry a channel, on the scale where pixels lie in [0, 1].
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def decoded_size(self) -> int:
        return round(self.size / self.crop_fraction)

    @property
    def decoding(self) -> dict[str, Any]:
        """The keyword arguments with which images are read for it."""
        return {"channels": self.channels, "side": self.decoded_size}

    def crop(self, images: Tensor) -> Tensor:
        """The central `[..., size, size]` of square images."""
        start = (images.shape[-1] - self.size) // 2
        return images[..., start : start + self.size, start : start + self.size]

    def __call__(self, images: Tensor) -> Tensor:
        """Crop and standardise `[image, channel, side, side]`: uint8, or floats in [0, 1]."""
        mean, std = (
            torch.tensor(values, device=images.device)[:, None, None]
            for values in (self.mean, self.std)
        )
        full_scale = 255 if images.dtype == torch.uint8 else 1
        return (self.crop(images) - mean * full_scale) / (std * full_scale)
