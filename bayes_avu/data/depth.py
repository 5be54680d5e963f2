"""From values of any depth to 8 bits, on one scale for all images and not by their content."""

import warnings
from collections.abc import Sequence

import numpy as np

from bayes_avu.errors import DataWarning

ValueRange = tuple[float, float]

# A 12-bit picture that is scaled as a 16-bit one spans this many of the 255 levels.
_FLAT_SPAN = 16
_WHITE_16, _WHITE_32 = 2**16 - 1, 2**32 - 1


def scaled(values: np.ndarray, declared: ValueRange, given: ValueRange | None) -> np.ndarray:
    """uint8 of the same shape. Values beyond a `given` range are clipped."""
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


def _check_numbers(values: np.ndarray) -> None:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"it holds {values.dtype} values, not real numbers")


def array_to_bytes(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """uint8 of the same shape. White is 1 for floats, 65535 for uint16, 255 for other integers."""
    _check_numbers(values)
    if values.dtype == np.uint8:
        return values
    if (kind := values.dtype.kind) == "b":
        return values * np.uint8(255)
    white = 1 if kind == "f" else _WHITE_16 if (kind, values.itemsize) == ("u", 2) else 255
    return scaled(values, (0, white), value_range)


def declared_range(values: np.ndarray, bits: int) -> ValueRange:
    """Black and white, for a file's samples of that many bits."""
    _check_numbers(values)
    if (kind := values.dtype.kind) == "f":
        return 0, 1
    if bits < 32:
        return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if kind == "i" else (0, 2**bits - 1)
    # Programs store 16-bit pictures in their ordinary integers. One that fills neither 16 bits
    # nor 32, as with a hot pixel, falls outside this range and is refused.
    full = kind == "u" and values.max() >= 2**24 and np.median(values[values > 0]) > _WHITE_16
    return 0, _WHITE_32 if full else _WHITE_16


def is_flat(pixels: np.ndarray) -> bool:
    """Whether 8-bit pixels, but for a few hot ones, span almost none of the scale."""
    colour = pixels[..., : 3 if pixels.shape[2] > 2 else 1] if pixels.ndim == 3 else pixels
    low, high = np.quantile(colour, (0.001, 0.999), method="nearest")
    return int(high) - int(low) <= _FLAT_SPAN


def warn_if_flat(
    flat: Sequence[bool],
    advice: str = "Give the values of black and white when you train, as in "
    "--set 'data.value_range=[0, 4095]'",
) -> None:
    """`flat` says, for each of a set's images that was scaled to 8 bits, whether it came out so."""
    if 2 * sum(flat) > len(flat):
        warnings.warn(
            "Most of the images of more than 8 bits are almost flat once scaled, as when 12-bit "
            f"values are stored in 16 bits. {advice}",
            DataWarning,
            stacklevel=3,
        )
