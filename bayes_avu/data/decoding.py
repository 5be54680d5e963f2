"""From image files, as cameras and people save them, to square 8-bit pixels."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from bayes_avu.errors import UnreadableImageError

MAX_PIXELS = 80_000_000
# Formats that Pillow decodes itself. Others, such as EPS, would start another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    if not (image.mode == "F" or image.mode.startswith("I")):
        return image
    full_scale = 1 if image.mode == "F" else 65535
    values = np.asarray(image, dtype=np.float32)
    if not 0 <= values.min() <= values.max() <= full_scale:
        raise ValueError(f"its values lie outside 0 to {full_scale}")
    return Image.fromarray((values * (255 / full_scale)).round().astype(np.uint8))


def to_square(image: Image.Image, channels: int, side: int) -> np.ndarray:
    """`[side, side, channel]` uint8: the central square, with transparency on white."""
    image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if channels == 3 else "L")
    if image.size != (side, side):
        image = ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(side, side, channels)


def decode(path: Path, channels: int, side: int) -> np.ndarray:
    """`to_square` of a file's first frame, turned upright."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (4 * side, 4 * side))
            ImageOps.exif_transpose(image, in_place=True)
            return to_square(image, channels, side)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        limit = f"it has more than {MAX_PIXELS:,} pixels"
        raise UnreadableImageError(f"cannot read {path}: {limit}") from error
    except Image.UnidentifiedImageError as error:
        formats = f"it is none of {', '.join(_FORMATS)}"
        raise UnreadableImageError(f"cannot read {path}: {formats}") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImageError(f"cannot read {path}: {error}") from error
