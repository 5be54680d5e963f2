"""From images, as cameras save them and programs hold them, to square 8-bit pixels.

A file, the PIL image opened from it and the array of its pixels all give the same result. That is
why a large JPEG is decoded whole, and not at the reduced scale that its decoder offers.
"""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from bayes_avu.core.preprocessing import PixelCrop
from bayes_avu.data.image_files import (
    FORMAT_NAMES,
    MAX_PIXELS,
    Picture,
    ValueRange,
    array_to_bytes,
    is_flat,
    read_file,
    read_opened,
    warn_if_flat,
)
from bayes_avu.data.names import expanded, some
from bayes_avu.errors import DataWarning, SkippedImageWarning, UnreadableImageError, warn

# Tiny files take less time to decode than threads take to hand them over.
_LEAST_BYTES_FOR_THREADS = 16_384
_MOST_THREADS = 8
# A PIL image reads its file on first use, and several threads may have been given the same one.
_LOADING = threading.Lock()

Item = str | bytes | os.PathLike[str] | Image.Image | np.ndarray | Tensor


def _from_array(item: np.ndarray | Tensor, value_range: ValueRange | None) -> Picture:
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
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return Picture(image, None if values.dtype == np.uint8 else is_flat(pixels))


def _picture(item: Item, value_range: ValueRange | None) -> Picture:
    if isinstance(item, str | os.PathLike):
        return read_file(expanded(item), value_range)
    if isinstance(item, bytes | bytearray):
        return read_file(bytes(item), value_range)
    if isinstance(item, Image.Image):
        with _LOADING:
            return read_opened(item, value_range)
    if isinstance(item, np.ndarray | Tensor):
        return _from_array(item, value_range)
    raise ValueError(f"it is a {type(item).__name__}, not a path, bytes, a PIL image or an array")


def _name(item: Item, position: int) -> str:
    if isinstance(item, str | os.PathLike):
        return os.fsencode(item).decode(errors="backslashreplace")
    file = getattr(item, "filename", None)
    return f"the image at position {position}" + (f" ({file})" if file else "")


def _cause(error: Exception) -> str:
    """Why an image cannot be read. On a damaged file, the parsers raise nearly any kind."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than {MAX_PIXELS:,} pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        return f"it is damaged, or none of {FORMAT_NAMES}"
    return getattr(error, "strerror", None) or str(error) or "it is damaged or closed"


def _opaque(image: Image.Image, channels: int) -> Image.Image:
    """RGB or grey, with transparency on white."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "RGB" if channels == 3 else "L"
    return image if image.mode == mode else image.convert(mode)


def upright_image(item: Item, value_range: ValueRange | None = None) -> Image.Image:
    """An image as the network sees it before resizing: upright, opaque, 8-bit RGB."""
    try:
        return _opaque(_picture(item, value_range).image, 3)
    except Exception as error:
        raise UnreadableImageError(f"cannot read {_name(item, 0)}: {_cause(error)}") from error


def _to_square(
    image: Image.Image,
    channels: int,
    side: int,
    interpolation: str = "bilinear",
    squash: bool = False,
    crop: PixelCrop | None = None,
) -> np.ndarray:
    """`[side, side, channel]` uint8 of an 8-bit image's central square, or of all of it."""
    image = _opaque(image, channels)
    kernel = Image.Resampling[interpolation.upper()]
    if squash or image.size == (side, side):
        image = image.resize((side, side), kernel)
    elif crop:
        (width, left), (height, top) = (crop.window(n, min(image.size), side) for n in image.size)
        image = image.resize((width, height), kernel).crop((left, top, left + side, top + side))
    else:
        image = ImageOps.fit(image, (side, side), kernel)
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
    *,
    first_position: int = 0,
    causes: dict | None = None,
    **resizing: Any,
) -> tuple[np.ndarray, list[int]]:
    """`[image, side, side, channel]` uint8 of the readable items, and their places in `items`.

    Args:
        items: Paths, PIL images, and arrays or tensors with their channels first, last or absent.
            Each is turned upright, and none is changed. A file gives its first frame.
        value_range: The values of black and white in images of more than 8 bits.
        first_position: What errors call the first item, when `items` is part of a longer list.
        causes: Takes the path of each unreadable file and why it is so, in place of any complaint.
        **resizing: `interpolation`; `squash`, to resize the whole picture and not its central
            square; and `crop`, to place that square as a backbone's library does.
    """

    def read(item: Item) -> tuple[np.ndarray, bool | None, str] | str:
        try:
            image, flat, unseen = _picture(item, value_range)
            return _to_square(image, channels, side, **resizing), flat, unseen
        except Exception as error:
            return _cause(error)

    if len(items) > 1 and _worth_threads(items[0]):
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            results = list(pool.map(read, items))
    else:
        results = list(map(read, items))
    readable = {}
    for position, result in enumerate(results):
        if not isinstance(result, str):
            readable[position] = result
        elif causes is not None:
            causes[items[position]] = result
        else:
            problem = f"cannot read {_name(items[position], first_position + position)}: {result}"
            if not skip_unreadable:
                raise UnreadableImageError(f"{problem}. Remove it, or pass --skip-unreadable")
            warn(f"{problem}. Skipped", SkippedImageWarning)
    warn_if_flat([flat for _, flat, _ in readable.values() if flat is not None])
    if partial := [f"{_name(items[i], i)} ({rest})" for i, (*_, rest) in readable.items() if rest]:
        warn(
            f"only the first picture is used in {len(partial):,} files: {some(partial)}. Save "
            "what the model should see as a file of its own",
            DataWarning,
        )
    pixels = np.array([square for square, *_ in readable.values()], dtype=np.uint8)
    return pixels.reshape(-1, side, side, channels), list(readable)
