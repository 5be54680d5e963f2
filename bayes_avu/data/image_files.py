"""From an image file to an upright 8-bit picture, through each format's own library.

Pillow reads what it can without loss. It cuts deep colour to 8 bits and rescales some deep grey,
so those values come from tifffile and imagecodecs. Values of any depth become 8 bits on one scale
for all images, and not by their content.
"""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
import pillow_heif
import tifffile
from PIL import ExifTags, Image, TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from bayes_avu.errors import DataWarning, warn

pillow_heif.register_heif_opener()

MAX_PIXELS = 80_000_000
# Formats that Pillow decodes itself. Others, such as EPS, would start another program.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF", "JPEG2000")
# These have no signature, so other files can pass for them.
_KNOWN_BY_SUFFIX = {".tga": "TGA", ".dib": "DIB", ".pcx": "PCX"}
FORMAT_NAMES = "JPEG, PNG, TIFF, HEIC, AVIF, WebP, JPEG 2000, JPEG XL, BMP, GIF, PNM, TGA, PCX"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_JPEG_2000_HEADER = b"\xff\x4f\xff\x51"
_JPEG_2000_DEPTH_OFFSET = 42
_ALPHA_MODES: dict[int, str] = {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ValueRange = tuple[float, float]

# A 12-bit picture that is scaled as a 16-bit one spans this many of the 255 levels.
_FLAT_SPAN = 16
_WHITE_16 = 2**16 - 1
_WHITE_32 = 2**32 - 1


class Picture(NamedTuple):
    """An upright 8-bit image.

    Attributes:
        flat: Whether scaling to 8 bits left it almost flat. `None` if it needed no scaling.
        unseen: What else its file holds, such as `"2 more frames"`.
    """

    image: Image.Image
    flat: bool | None = None
    unseen: str = ""

    def turned(self, orientation: int) -> "Picture":
        # ImageOps.exif_transpose also writes the tags back, which fails on many cameras' odd ones.
        turn = _TURNS.get(orientation)
        return self if turn is None else self._replace(image=self.image.transpose(turn))


def _scaled(values: np.ndarray, declared: ValueRange, value_range: ValueRange | None) -> np.ndarray:
    """uint8 of the same shape. Values beyond a `value_range` are clipped."""
    low, high = value_range or declared
    lowest = values.min()
    highest = values.max()
    if np.isnan(lowest):
        raise ValueError("some of its values are NaN")
    if value_range is None and not low <= lowest <= highest <= high:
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
    kind = values.dtype.kind
    if kind == "b":
        return values * np.uint8(255)
    white = 1 if kind == "f" else _WHITE_16 if (kind, values.itemsize) == ("u", 2) else 255
    return _scaled(values, (0, white), value_range)


def _declared_range(values: np.ndarray, bits: int) -> ValueRange:
    """Black and white, for a file's samples of that many bits."""
    _check_numbers(values)
    kind = values.dtype.kind
    if kind == "f":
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
        warn(
            "Most of the images of more than 8 bits are almost flat once scaled, as when 12-bit "
            f"values are stored in 16 bits. {advice}",
            DataWarning,
        )


def _check_size(width: int, height: int, bands: int = 1) -> None:
    if width * height * max(1, bands // 4) > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not width * height:
        raise ValueError("it has no pixels")


def _more(count: int, things: str) -> str:
    return f"{count:,} more {things}" if count > 0 else ""


def _from_samples(
    values: np.ndarray,
    bits: int,
    value_range: ValueRange | None,
    mode: str | None = None,
    white_is_zero: bool = False,
) -> Picture:
    """`values` are `[height, width]` or `[height, width, sample]`, as the file stores them."""
    values = np.atleast_3d(values)
    mode = mode or ("L", "LA", "RGB", "RGBA")[values.shape[2] - 1]
    deep = bits > 8 or values.dtype.kind == "i"
    colours = len(mode.rstrip("Aa"))
    if values.dtype == np.uint8 and bits == 8:
        pixels = values
    elif values.dtype == np.uint16 and bits == 16 and len(mode) > 1 and value_range is None:
        pixels = (values >> 8).astype(np.uint8)  # As Pillow gives it, to a program that opens it.
    else:
        declared = _declared_range(values, bits)
        pixels = _scaled(values, declared, value_range if deep else None)
        if colours < len(mode):
            pixels[..., -1] = _scaled(values[..., -1], declared, declared)
    if white_is_zero:
        pixels = np.dstack([255 - pixels[..., :colours], pixels[..., colours:]])
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    return Picture(image.convert(mode.upper()), is_flat(pixels) if deep else None)


def _from_tiff_page(page: tifffile.TiffPage, value_range: ValueRange | None) -> Picture:
    planes, depth, height, width, samples = page.shaped
    values = page.asarray(squeeze=False, maxworkers=1)[:, 0].transpose(1, 2, 0, 3)
    values = values.reshape(height, width, planes * samples)
    kind = page.photometric
    bits = int(np.max(page.bitspersample))
    extras = page.extrasamples
    if isinstance(page.bitspersample, tuple):  # tifffile widens the likes of 5, 6 and 5 bits.
        bits = 8 * values.itemsize
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        # Some programs write bytes into the palette's 16 bits.
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        values = np.dstack([palette[values[..., 0].astype(int)].astype(np.uint8), values[..., 1:]])
        values = values.astype(np.uint8)
        bits = 8
    grey = kind in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
    # Scientific programs store colour as three bands of grey.
    grey = grey and (values.shape[2] != 3 or any(extras))
    mode = "CMYK" if kind == PHOTOMETRIC.SEPARATED else "L" if grey else "RGB"
    if values.shape[2] < len(mode):
        raise ValueError(f"it has {values.shape[2]} bands, too few for {mode}")
    if values.shape[2] > len(mode) and mode != "CMYK":
        alpha = extras[0] if extras else EXTRASAMPLE.UNASSALPHA
        mode += _ALPHA_MODES.get(alpha, "")
    inverted = kind == PHOTOMETRIC.MINISWHITE
    picture = _from_samples(values[..., : len(mode)], bits, value_range, mode, inverted)
    unseen = _more(values.shape[2] - len(mode), "bands") or _more(depth - 1, "slices")
    return picture._replace(unseen=unseen).turned(page.tags.valueof("Orientation", 1))


def _pages(chain: Iterable[tifffile.TiffPage | tifffile.TiffFrame]) -> list[tifffile.TiffPage]:
    pages = dict[int, tifffile.TiffPage]()
    for page in chain:
        if page.offset in pages:  # A damaged file's pages may form a ring.
            break
        pages[page.offset] = page.aspage()
    return list(pages.values())


def _read_tiff(file: IO[bytes], value_range: ValueRange | None, index: int | None) -> Picture:
    with tifffile.TiffFile(file, name="image") as tiff:
        pages = _pages(tiff.pages)
        if not pages:
            raise ValueError("it is cut short, or holds no picture")
        if pages[0].is_reduced:  # A thumbnail may stand first, with the picture below it.
            pages += _pages(pages[0].pages or ())
        full = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
        count = max(len(full), (tiff.imagej_metadata or {}).get("images", 1))
        page = full[0] if index is None else pages[index]
        _check_size(page.imagewidth, page.imagelength * page.imagedepth, page.samplesperpixel)
        if page.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
            raise ValueError("it holds a sensor's raw values; develop it first")
        # tifffile converts no colours, but for those of JPEG.
        plain = page.photometric <= PHOTOMETRIC.SEPARATED or page.compression == COMPRESSION.JPEG
        if plain and page.compression != COMPRESSION.OJPEG:
            picture = _from_tiff_page(page, value_range)
        else:
            file.seek(0)
            (image := Image.open(file, formats=["TIFF"])).seek(pages.index(page))
            picture = _from_pillow(image, value_range)
    return picture._replace(unseen=_more(count - 1, "pages") or picture.unseen)


def _content(file: IO[bytes], start: int = 0) -> bytes:
    file.seek(start)
    return file.read()


def _bits(image: Image.Image) -> int:
    usual = {"I": 32, "F": 32}.get(image.mode, 16 if image.mode.startswith("I;") else 8)
    return getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (usual,))[0]


def _load(image: Image.Image) -> None:
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        image.load()
        return
    # If it knows the name, Pillow maps a plain TIFF file to memory, and garbles a turned one.
    name = image.filename
    image.filename = ""
    try:
        image.load()
    finally:
        image.filename = name


def _deep_samples(image: Image.Image, value_range: ValueRange | None) -> Picture | None:
    """The picture of a file that is not yet loaded, if Pillow would change its values."""
    tiles = getattr(image, "tile", None)
    if not tiles or not (file := getattr(image, "fp", None)):
        return None
    codec, _, start, arguments = tiles[0]
    colour = len(image.getbands()) > 1
    if image.format == "TIFF" and colour and _bits(image) > 8:
        file.seek(0)
        return _read_tiff(file, value_range, image.tell())
    lossy = colour or "transparency" in image.info
    if image.format == "PNG" and ";16" in arguments and lossy and not image.tell():
        picture = _from_samples(imagecodecs.png_decode(_content(file)), 16, value_range)
        # The tags may follow the pixels, so asking `image` for them would load it.
        return picture.turned(Image.open(file).getexif().get(ExifTags.Base.Orientation, 1))
    if image.format == "JPEG2000":
        content = _content(file)
        depth = content[content.index(_JPEG_2000_HEADER) + _JPEG_2000_DEPTH_OFFSET]
        bits = (depth & 0x7F) + 1
        if bits > 8:
            return _from_samples(imagecodecs.jpeg2k_decode(content), bits, value_range)
    stretched = codec in ("ppm", "ppm_plain") and image.mode != "1" and arguments[-1] > 255
    if stretched and (value_range or colour):
        shape = (image.height, image.width, len(image.getbands()))
        content = _content(file, start)
        if codec == "ppm":
            values = np.frombuffer(content, ">u2", int(np.prod(shape)))
        else:
            values = np.array(re.sub(rb"#.*", b"", content).split(), np.uint16)
        pixels = _scaled(values.reshape(shape), (0, arguments[-1]), value_range)
        return _from_samples(pixels, 8, None)._replace(flat=is_flat(pixels))
    return None


def _from_pillow(image: Image.Image, value_range: ValueRange | None) -> Picture:
    _load(image)
    tags = getattr(image, "tag_v2", {})
    bits = _bits(image)
    signed = tags.get(ExifTags.Base.SampleFormat, (1,))[0] == tifffile.SAMPLEFORMAT.INT
    picture = Picture(image)
    if image.mode[0] in "IF" or signed:
        values = np.asarray(image)
        if image.mode != "F" and tags and values.itemsize * 8 == bits:  # Modes mix up the signs.
            values = values.view(values.dtype.str.replace(*("ui" if signed else "iu")))
        inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == PHOTOMETRIC.MINISWHITE
        picture = _from_samples(values, bits, value_range, white_is_zero=inverted and bits > 8)
    elif bits == 16 and value_range and image.mode in ("RGB", "RGBA"):
        picture = _from_samples(np.asarray(image) * np.uint16(257), bits, value_range)
    return picture.turned(image.getexif().get(ExifTags.Base.Orientation, 1))


def read_opened(image: Image.Image, value_range: ValueRange | None) -> Picture:
    """A PIL image's current frame. If it is not yet loaded, it gives what its file gives."""
    _check_size(*image.size)
    return _deep_samples(image, value_range) or _from_pillow(image, value_range)


def _other_frames(image: Image.Image) -> int:
    if image.format != "MPO":
        return getattr(image, "n_frames", 1) - 1
    # A phone adds previews and gain maps, which show nothing new. A stereo camera adds views.
    entries = getattr(image, "mpinfo", {}).get(0xB002, [])[1:]
    return sum(entry["Attribute"]["MPType"].startswith("Multi-Frame") for entry in entries)


def read_file(source: Path | bytes, value_range: ValueRange | None) -> Picture:
    """The first frame of a file, or of its content, whatever its extension says."""
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        opening = file.read(12)
        if not opening:
            raise ValueError("it is empty")
        file.seek(0)
        if opening.startswith(_TIFF):
            return _read_tiff(file, value_range, None)
        if opening.startswith(_JPEG_XL):
            values = imagecodecs.jpegxl_decode(file.read(), index=0)
            _check_size(*values.shape[:2])
            return _from_samples(values, 8 * values.itemsize, value_range)
        unsigned = _KNOWN_BY_SUFFIX.get(getattr(source, "suffix", "").lower())
        image = Image.open(file, formats=_PILLOW_FORMATS + ((unsigned,) if unsigned else ()))
        unseen = _more(_other_frames(image), "frames")
        return read_opened(image, value_range)._replace(unseen=unseen)


def looks_like_image(path: Path) -> bool:
    """Whether it begins as a file of a format that can be read."""
    try:
        with path.open("rb") as file:
            if not file.read(12).startswith((*_TIFF, _JPEG_XL[1])):
                Image.open(file, formats=_PILLOW_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return True
    except Exception:  # On other files, Pillow's parsers raise nearly any kind.
        return False
    return True
