"""The record of how images become a network's inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_avu.core.choices import check_choice


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_min(0)


def _cubic(distance: Tensor) -> Tensor:
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return torch.where(distance < 1, near, far * (distance < 2))


_KERNELS = {"bilinear": _triangle, "bicubic": _cubic}
_ROUNDINGS: dict[str, Callable[[float], int]] = {"down": math.floor, "even": round}


class PixelCrop(NamedTuple):
    """A central `size` that is cut at whole pixels, once the whole picture has been resized."""

    size: int
    rounding: str

    def margin(self, length: int) -> int:
        return _ROUNDINGS[self.rounding]((length - self.size) / 2)

    def window(self, length: int, shorter: int, side: int) -> tuple[int, int]:
        """The length that an axis is resized to, and where the square of `side` starts in it."""
        resized = side * length // shorter
        return resized, self.margin(resized) - self.margin(side)


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side to `size / crop_fraction`, take the central square, standardise.

    Attributes:
        mean: One entry a channel, on the scale where pixels lie in [0, 1].
        std: Likewise.
        value_range: The values of black and white in image files of more than 8 bits, where the
            depth that they declare is not the one that they use.
        interpolation: `"bilinear"` or `"bicubic"`.
        squash: Resize both sides to `size / crop_fraction`, whatever the picture's shape.
        rounding: Cut at whole pixels, as a backbone's library does. An odd margin is halved
            `"down"` (transformers) or to `"even"` (torchvision, timm). `None` cuts exactly.
    """

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    value_range: tuple[float, float] | None = None
    interpolation: str = "bilinear"
    squash: bool = False
    rounding: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(self.mean))
        object.__setattr__(self, "std", tuple(self.std))
        check_choice("interpolation", self.interpolation, _KERNELS)
        if self.rounding is not None:
            check_choice("rounding", self.rounding, _ROUNDINGS)
        ends = self.value_range
        if ends is not None:
            if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
                raise ValueError(f"value_range must be [black, white], rising; it is {ends}")
            object.__setattr__(self, "value_range", tuple(ends))

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def decoded_size(self) -> int:
        return round(self.size / self.crop_fraction)

    @property
    def _pixel_crop(self) -> PixelCrop | None:
        return PixelCrop(self.size, self.rounding) if self.rounding else None

    @property
    def decoding(self) -> dict[str, Any]:
        """The keyword arguments with which images are read for it."""
        return {
            "channels": self.channels,
            "side": self.decoded_size,
            "value_range": self.value_range,
            "interpolation": self.interpolation,
            "squash": self.squash,
            "crop": self._pixel_crop,
        }

    def whole(self) -> "Preprocessing":
        """The same, but that nothing is cut from a picture."""
        return replace(self, squash=True, crop_fraction=1.0, rounding=None)

    def crop(self, images: Tensor) -> Tensor:
        """The central `[..., size, size]` of square images."""
        start = PixelCrop(self.size, self.rounding or "down").margin(images.shape[-1])
        return images[..., start : start + self.size, start : start + self.size]

    def _resized(self, images: Tensor) -> Tensor:
        """A square of `decoded_size`, with the weights that Pillow uses on files.

        torch's `interpolate` cannot start at half a pixel, as the central square often does.
        """
        side = self.decoded_size
        shorter = min(images.shape[-2:])
        in_bytes = images.dtype == torch.uint8
        values = images.to(torch.promote_types(images.dtype, torch.float32))
        for _ in ("width", "height"):
            length = values.shape[-1]
            seen = length if self.squash else shorter
            start = (length - seen) / 2
            step = seen / side
            if self._pixel_crop and not self.squash:
                resized, first = self._pixel_crop.window(length, shorter, side)
                start = first * length / resized
                step = length / resized
            centres = start + step * (torch.arange(side, device=values.device) + 0.5)
            distance = (torch.arange(length, device=values.device)[:, None] + 0.5 - centres).abs()
            weights = _KERNELS[self.interpolation](distance / max(1, step))
            values = (values @ (weights / weights.sum(0)).to(values.dtype)).mT
            values = (values + 0.5).floor().clamp(0, 255) if in_bytes else values.clamp(0, 1)
        return values.to(images.dtype)

    def __call__(self, images: Tensor) -> Tensor:
        """`[image, channel, height, width]`, uint8 or floats in [0, 1], to the network's inputs.

        Images that are `size` a side already count as cropped, and are only standardised.
        """
        if images.shape[-2:] not in ((self.size,) * 2, (self.decoded_size,) * 2):
            images = self._resized(images)
        mean, std = (
            torch.tensor(values, device=images.device)[:, None, None]
            for values in (self.mean, self.std)
        )
        full_scale = 255 if images.dtype == torch.uint8 else 1
        return (self.crop(images) - mean * full_scale) / (std * full_scale)
