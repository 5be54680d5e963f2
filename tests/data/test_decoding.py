import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bayes_avu import Preprocessing
from bayes_avu.data.decoding import decode, decode_many
from bayes_avu.data.images import Images
from bayes_avu.errors import DataWarning, SkippedImageWarning, UnreadableImageError


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


# How a camera stores an upright picture under each orientation of the EXIF standard.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def tiff(grey, orientation=1, *, bits, kind="u", white_is_zero=False):
    """A grey TIFF written by hand, since Pillow writes few depths."""
    share = (255 - grey if white_is_zero else grey) / 255
    values = share if kind == "f" else (share * (2**bits - 1)).round()
    values = values - 2 ** (bits - 1) if kind == "i" else values
    if bits == 12:
        digits = values.astype(int)[..., None] >> np.arange(11, -1, -1) & 1
        data = np.packbits(digits.reshape(len(grey), -1), axis=1).tobytes()
    else:
        data = values.astype(f"<{kind}{bits // 8}").tobytes()
    tags = {256: grey.shape[1], 257: len(grey), 258: bits, 259: 1, 262: int(not white_is_zero)}
    tags |= {273: 8, 274: orientation, 278: len(grey), 279: len(data), 339: " uif".index(kind)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return header + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def saved(pixels, orientation, form, mode=None, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    Image.fromarray(pixels).convert(mode).save(file, form, exif=exif, **options)
    return file.getvalue()


GREY_WRITERS = [
    lambda a, o: saved(a * np.uint16(257), o, "PNG"),
    lambda a, o: saved(a * np.int32(257), o, "TIFF"),
    lambda a, o: saved(a, o, "PNG", "LA"),
    lambda a, o: saved(a, o, "PNG", "P"),
    lambda a, o: saved(a, o, "PNG", "RGB"),
    *(lambda a, o, bits=bits: tiff(a, o, bits=bits) for bits in (8, 12, 16, 32)),
    *(lambda a, o, bits=bits: tiff(a, o, bits=bits, kind="i") for bits in (8, 16)),
    *(lambda a, o, bits=bits: tiff(a, o, bits=bits, white_is_zero=True) for bits in (8, 16)),
    lambda a, o: tiff(a, o, bits=32, kind="f"),
    lambda a, o: tiff(a, o, bits=32, kind="f", white_is_zero=True),
]
COLOUR_WRITERS = [
    lambda a, o: saved(a, o, "PNG", "RGBA"),
    lambda a, o: saved(a, o, "WEBP", lossless=True),
    lambda a, o: saved(a, o, "TIFF", "RGBA"),
    lambda a, o: saved(a, o, "TIFF", compression="tiff_lzw"),
]


@settings(max_examples=20)
@given(st.integers(5, 20), st.integers(5, 20), st.sampled_from(list(STORED)), st.integers(0, 99))
def test_a_picture_saved_in_any_lossless_way_gives_the_same_pixels(
    tmp_path_factory, height, width, orientation, seed
):
    path = tmp_path_factory.getbasetemp() / "lossless"
    colour = noise(height, width, 3, seed=seed)
    for picture, writers in ((colour, COLOUR_WRITERS), (colour[..., 0], GREY_WRITERS)):
        for index, write in enumerate(writers):
            path.write_bytes(write(STORED[orientation](picture), orientation))
            with Image.open(path) as opened:
                found, _ = decode_many([path, opened, opened], 3, 8)
            assert (found == decode(picture, 3, 8)).all(), index


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_every_form_of_a_large_turned_jpeg_gives_the_files_pixels(tmp_path, interpolation):
    path = tmp_path / "a.jpg"
    path.write_bytes(saved(noise(200, 301, 3), 6, "JPEG"))
    with Image.open(path) as opened, Image.open(path) as other:
        upright = np.rot90(np.array(other), -1).copy()
        items = [path, str(path), opened, other.convert("RGB"), upright, upright / 255]
        items += [upright.transpose(2, 0, 1), torch.tensor(upright).permute(2, 0, 1)]
        found, places = decode_many(items, 3, 8, interpolation=interpolation)
        assert (opened.size, opened.getexif()[274]) == ((301, 200), 6)
    box = (0, 50.5, 200, 250.5)
    expected = Image.fromarray(upright).resize((8, 8), Image.Resampling[interpolation.upper()], box)
    assert places == list(range(8))
    assert (found == np.array(expected)).all()


def test_a_tag_of_the_wrong_type_does_not_stop_a_photo_from_being_turned(tmp_path):
    tags = struct.pack("<HHIIHHI4s", 274, 3, 1, 6, 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(noise(8, 8, 3)).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as stored:
        assert np.array_equal(decode(tmp_path / "a.jpg", 3, 8), np.rot90(np.array(stored), -1))


def test_avif_is_read(tmp_path):
    Image.new("RGB", (16, 16), (200, 100, 50)).save(tmp_path / "a.avif")
    assert np.abs(decode(tmp_path / "a.avif", 3, 8) - [200, 100, 50]).max() <= 3


@pytest.mark.parametrize(("dtype", "white"), [(np.int32, 255), (np.uint16, 4080)])
def test_values_that_fill_little_of_their_depth_warn_until_the_range_is_given(
    tmp_path, dtype, white
):
    grey = noise(8, 8)
    Image.fromarray(grey * dtype(white // 255)).save(tmp_path / "a.tif")
    images = Images(np.array([tmp_path / "a.tif"]), np.array(["a.tif"]))
    with pytest.warns(DataWarning, match="data.value_range"):
        images.decoded(1, 8)
    decoding = Preprocessing(8, [0], [1], value_range=[0, white]).decoding
    assert np.array_equal(images.decoded(**decoding).pixels(**decoding)[0, 0], grey)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("nowhere.png", "nowhere.png: No such file"),
        (np.zeros((8, 8, 8), np.uint8), r"position 11: .*\[8, 8, 8\]"),
        (np.full((8, 8), 3.0), "position 11: .* from 3 to 3"),
        (np.full((8, 8), np.nan), "position 11: .*NaN"),
        (Image.new("L", (0, 0)), "position 11: it has no pixels"),
        (None, "position 11: it is a NoneType"),
    ],
)
def test_an_unreadable_item_is_named(item, message):
    with pytest.raises(UnreadableImageError, match=message):
        decode_many([noise(8, 8), item], 3, 8, first_position=10)
    with pytest.warns(SkippedImageWarning):
        assert decode_many([item, noise(8, 8)], 3, 8, skip_unreadable=True)[1] == [1]


@given(st.integers(5, 40), st.integers(5, 40), st.sampled_from(["bilinear", "bicubic"]))
def test_preprocessing_resizes_a_tensor_as_decoding_resizes_a_file(height, width, interpolation):
    preprocessing = Preprocessing(4, [0] * 3, [1] * 3, 0.4, interpolation=interpolation)
    image = torch.tensor(noise(1, 3, height, width))
    expected = torch.tensor(decode_many(image, **preprocessing.decoding)[0]).permute(0, 3, 1, 2)
    assert torch.equal(preprocessing(expected), expected[..., 3:7, 3:7] / 255)
    for form in (image, image / 255):
        assert (preprocessing(form) - preprocessing(expected)).abs().max() < 2.01 / 255


def test_checksums_follow_the_content_and_not_the_name(tmp_path):
    for name, seed in (("a.png", 0), ("b.png", 0), ("c.png", 1)):
        Image.fromarray(noise(8, 8, seed=seed)).save(tmp_path / name)
    files = Images(np.array(sorted(tmp_path.iterdir())), np.array(list("abc")))
    for a, b, c in (files.checksums(), files.decoded(1, 8).checksums()):
        assert a == b != c
