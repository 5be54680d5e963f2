"""From values of any depth to 8 bits, on one scale for all images and never by their content."""

import warnings

import numpy as np
from PIL import Image, TiffImagePlugin

from bayes_avu.errors import DataWarning

ValueRange = tuple[float, float]

# A 12-bit picture that is scaled as a 16-bit one spans this many of the 255 levels.
_FLAT_SPAN = 16
_SIGNED, _WHITE_IS_ZERO = 2, 0


def _scaled(values: np.ndarray, declared: ValueRange, given: ValueRange | None) -> np.ndarray:
    low, high = given or declared
    lowest, highest = values.min(), values.max()
    if np.isnan(lowest):
        raise ValueError("some of its values are NaN")
    if given is None and not low <= lowest <= highest <= high:
        raise ValueError(
            f"its values run from {lowest:g} to {highest:g}, outside {low} to {high}. Scale it "
            "first, or give the values of black and white as data.value_range"
        )
    levels = values.astype(np.result_type(values, np.float32))
    levels -= low
    levels *= np.float32(255 / (high - low))
    return levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)


def array_to_bytes(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """uint8 of the same shape. White is 1 for floats, 65535 for uint16, 255 for other integers."""
    kind = values.dtype.kind
    if kind not in "biuf":
        raise ValueError(f"it holds {values.dtype} values, not numbers")
    if values.dtype == np.uint8:
        return values
    if kind == "b":
        return values * np.uint8(255)
    white = 1 if kind == "f" else 65535 if (kind, values.itemsize) == ("u", 2) else 255
    return _scaled(values, (0, white), value_range)


def is_deep(image: Image.Image) -> bool:
    """Whether its values are other than plain bytes. Ask before it is loaded."""
    tags = getattr(image, "tag_v2", {})
    return (
        image.mode[0] in "IF"
        or tags.get(TiffImagePlugin.BITSPERSAMPLE, (8,))[0] > 8
        or tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == _SIGNED
        or (image.format == "PNG" and any(";16" in t[3] for t in getattr(image, "tile", ())))
    )


def deep_to_bytes(image: Image.Image, value_range: ValueRange | None) -> Image.Image:
    """A deep image in 8 bits, by `value_range` or the depth and polarity that its file declares."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if values.ndim == 3:  # Of 16-bit colour, Pillow keeps only the high bytes.
        colour = [band != "A" for band in image.getbands()]
        scaled = _scaled(values * np.uint16(257), (0, 65535), value_range)
        return Image.frombytes(image.mode, image.size, np.where(colour, scaled, values).tobytes())
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    signed = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == _SIGNED
    if image.mode == "F":
        declared = (0, 1)
    elif bits == 32:
        # Programs store 16-bit pictures in their ordinary 32-bit integers.
        values = values if signed else values.view(np.uint32)
        declared = (0, 65535 if signed or values.max() <= 65535 else 2**32 - 1)
    elif signed:
        values = values.view(np.int8) if bits == 8 else values
        declared = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    else:
        declared = (0, 2**bits - 1)
    pixels = _scaled(values, declared, value_range)
    inverted = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO
    return Image.fromarray(255 - pixels if inverted else pixels)


def is_flat(pixels: np.ndarray) -> bool:
    """Whether 8-bit pixels, but for a few hot ones, span almost none of the scale."""
    colour = pixels[..., :3] if pixels.ndim == 3 else pixels
    low, high = np.quantile(colour, (0.001, 0.999), method="nearest")
    return int(high) - int(low) <= _FLAT_SPAN


def warn_if_flat(flat: int, total: int) -> None:
    """`flat` of a set's `total` images were scaled to 8 bits and came out flat."""
    if 2 * flat > total:
        warnings.warn(
            "Most of these images are almost flat once scaled to 8 bits, as when 12-bit values "
            "are stored in 16 bits. Give the values of black and white when you train, as in "
            "--set 'data.value_range=[0, 4095]'",
            DataWarning,
            stacklevel=3,
        )
