"""From images, as cameras save them and programs hold them, to square 8-bit pixels.

A file, the PIL image opened from it and the array of its pixels all give the same result. That is
why a large JPEG is decoded whole, and not at the reduced scale that its decoder offers.
"""

import os
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from torch import Tensor

from bayes_avu.data.depth import (
    ValueRange,
    array_to_bytes,
    deep_to_bytes,
    is_deep,
    is_flat,
    warn_if_flat,
)
from bayes_avu.errors import SkippedImageWarning, UnreadableImageError

MAX_PIXELS = 80_000_000
# Formats that Pillow decodes itself. Others, such as EPS, would start another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Tiny files take less time to decode than threads take to hand them over.
_LEAST_BYTES_FOR_THREADS = 16_384
_MOST_THREADS = 8
# A PIL image reads its file on first use, and several threads may have been given the same one.
_LOADING = threading.Lock()

Item = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


class _Picture(NamedTuple):
    """An upright 8-bit image, and whether scaling to 8 bits left it almost flat."""

    image: Image.Image
    flat: bool


def _load(image: Image.Image) -> None:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        image.load()
        return
    # If it knows the name, Pillow maps a plain TIFF file to memory, and garbles a turned one.
    name, image.filename = image.filename, ""
    try:
        image.load()
    finally:
        image.filename = name


def _from_pil(image: Image.Image, value_range: ValueRange | None) -> _Picture:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    deep = is_deep(image)
    _load(image)
    # ImageOps.exif_transpose also writes the tags back, which fails on many cameras' odd ones.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if deep:
        image = deep_to_bytes(image, value_range)
    flat = deep and is_flat(np.asarray(image))
    return _Picture(image if turn is None else image.transpose(turn), flat)


def _from_array(item: np.ndarray | Tensor, value_range: ValueRange | None) -> _Picture:
    values = item.numpy(force=True) if isinstance(item, Tensor) else item
    if values.ndim == 2:
        values = values[..., None]
    # Where both ends could be the channels, each library's own order holds.
    elif values.ndim == 3 and len(values) <= 4 and (values.shape[2] > 4 or values is not item):
        values = values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[2] > 4 or not values.size:
        raise ValueError(
            "an array must be [height, width], or have up to 4 channels first or last; "
            f"this is {list(item.shape)}"
        )
    pixels = array_to_bytes(values, value_range)
    return _Picture(as_pil(pixels), values.dtype != np.uint8 and is_flat(pixels))


def _picture(item: Item, value_range: ValueRange | None) -> _Picture:
    if isinstance(item, str | os.PathLike):
        with Path(item).expanduser().open("rb") as file:
            return _from_pil(Image.open(file, formats=_FORMATS), value_range)
    if isinstance(item, Image.Image):
        with _LOADING:
            return _from_pil(item, value_range)
    if isinstance(item, np.ndarray | Tensor):
        return _from_array(item, value_range)
    raise ValueError(f"it is a {type(item).__name__}, not a path, a PIL image or an array")


def _unreadable(item: Item, position: int, error: Exception) -> UnreadableImageError:
    name = f"the image at position {position}"
    if isinstance(item, str | os.PathLike):
        name = os.fsencode(item).decode(errors="backslashreplace")
    elif file := getattr(item, "filename", None):
        name += f" ({file})"
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        cause = f"it has more than {MAX_PIXELS:,} pixels"
    elif isinstance(error, Image.UnidentifiedImageError):
        cause = f"it is none of {', '.join(_FORMATS)}"
    else:
        cause = getattr(error, "strerror", None) or str(error) or "it is damaged or closed"
    return UnreadableImageError(f"cannot read {name}: {cause}")


def as_pil(pixels: np.ndarray) -> Image.Image:
    """From uint8 `[height, width, channel]`."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _opaque(image: Image.Image, channels: int) -> Image.Image:
    """RGB or grey, with transparency on white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


def upright_image(
    item: Item, value_range: ValueRange | None = None, channels: int = 3
) -> Image.Image:
    """An image as the network sees it before resizing: upright, opaque, 8-bit RGB or grey."""
    try:
        return _opaque(_picture(item, value_range).image, channels)
    except MemoryError:
        raise
    except Exception as error:
        raise _unreadable(item, 0, error) from error


def to_square(
    image: Image.Image,
    channels: int,
    side: int,
    interpolation: str = "bilinear",
    squash: bool = False,
) -> np.ndarray:
    """`[side, side, channel]` uint8 of an 8-bit image's central square, or of all of it."""
    image = _opaque(image, channels)
    if image.size != (side, side):
        resize = Image.Image.resize if squash else ImageOps.fit
        image = resize(image, (side, side), Image.Resampling[interpolation.upper()])
    return np.asarray(image).reshape(side, side, channels)


def _worth_threads(item: Item) -> bool:
    return (
        isinstance(item, str | os.PathLike)
        and os.path.isfile(item)
        and os.path.getsize(item) >= _LEAST_BYTES_FOR_THREADS
    )


def decode_many(
    items: Sequence[Item] | np.ndarray | Tensor,
    channels: int,
    side: int,
    skip_unreadable: bool = False,
    value_range: ValueRange | None = None,
    interpolation: str = "bilinear",
    squash: bool = False,
    *,
    first_position: int = 0,
) -> tuple[np.ndarray, list[int]]:
    """`[image, side, side, channel]` uint8 of the readable items, and their places in `items`.

    Args:
        items: Paths, PIL images, and arrays or tensors with their channels first, last or absent.
            Each is turned upright, and none is changed. A file gives its first frame.
        value_range: The values of black and white in images of more than 8 bits.
        squash: Resize the whole picture, and not its central square.
        first_position: What errors call the first item, when `items` is part of a longer list.
    """

    def read(position: int) -> tuple[np.ndarray, bool] | UnreadableImageError:
        try:
            image, flat = _picture(items[position], value_range)
            return to_square(image, channels, side, interpolation, squash), flat
        except MemoryError:
            raise
        except Exception as error:  # On a damaged file, Pillow's parsers raise nearly any kind.
            return _unreadable(items[position], first_position + position, error)

    if len(items) > 1 and _worth_threads(items[0]):
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            results = list(pool.map(read, range(len(items))))
    else:
        results = list(map(read, range(len(items))))
    readable = {}
    for position, result in enumerate(results):
        if not isinstance(result, UnreadableImageError):
            readable[position] = result
        elif skip_unreadable:
            warnings.warn(f"{result}. Skipped", SkippedImageWarning, stacklevel=2)
        else:
            raise UnreadableImageError(f"{result}. Remove it, or pass --skip-unreadable")
    warn_if_flat(sum(flat for _, flat in readable.values()), len(readable))
    pixels = np.array([square for square, _ in readable.values()], dtype=np.uint8)
    return pixels.reshape(-1, side, side, channels), list(readable)


def decode(item: Item, channels: int, side: int) -> np.ndarray:
    """`[side, side, channel]` uint8 of one image."""
    return decode_many([item], channels, side)[0][0]
