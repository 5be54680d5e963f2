import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bayes_avu import Preprocessing
from bayes_avu.data.decoding import decode_many, upright_image
from bayes_avu.data.images import Images
from bayes_avu.errors import DataWarning, SkippedImageWarning, UnreadableImageError


def decode(item, channels, side):
    return decode_many([item], channels, side)[0][0]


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


@pytest.mark.parametrize(
    "suffix", ["avif", "heic", "jp2", "j2k", "tga", "dib", "pcx", "mpo", "jxl"]
)
def test_other_formats_are_read(tmp_path, suffix):
    path, picture = tmp_path / f"a.{suffix}", Image.new("RGB", (16, 16), (200, 100, 50))
    if suffix == "jxl":
        path.write_bytes(imagecodecs.jpegxl_encode(np.array(picture), lossless=True))
    elif suffix == "mpo":  # As Ultra HDR's gain map, the second picture is nothing to warn of.
        picture.save(path, save_all=True, append_images=[Image.new("L", (8, 8))])
    else:
        picture.save(path)
    assert np.abs(decode(path, 3, 8) - [200, 100, 50]).max() <= 3


def test_a_phones_photo_is_turned_once(tmp_path):
    upright = np.repeat([[0] * 16 + [255] * 16], 16, 0).astype(np.uint8)
    heif = pillow_heif.from_bytes("L", (16, 32), np.rot90(upright).tobytes())
    (exif := Image.Exif())[274] = 6
    heif.save(tmp_path / "a.heic", exif=exif.tobytes(), quality=95)
    found = np.array(upright_image(tmp_path / "a.heic").convert("L"))
    assert np.abs(found - upright.astype(int)).mean() < 2


def as_tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def as_pnm(values, white):
    kind = b"P6" if values.ndim == 3 else b"P5"
    return b"%s 8 8 %d\n" % (kind, white) + values.astype(">u2").tobytes()


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3)])
def test_the_same_stored_values_give_the_same_pixels_in_every_format(tmp_path, shape):
    values = np.random.default_rng(0).integers(0, 4096, shape, np.uint16)
    files = [
        imagecodecs.png_encode(values),
        imagecodecs.jpeg2k_encode(values, reversible=True, bitspersample=12),
        imagecodecs.jpegxl_encode(values, lossless=True),
        *(as_pnm(values, white) for white in (4095, 65535)),
        as_tiff(values, compression="lzw", byteorder=">", bigtiff=True),
        as_tiff(values, tile=(16, 16), compression="zstd"),
    ]
    kind = {"photometric": "rgb" if len(shape) == 3 else "minisblack"}
    files += [as_tiff(values.astype(dtype), **kind) for dtype in ("i2", "u4", "i8", "f4", "f8")]
    if len(shape) == 3:
        files.append(as_tiff(values.transpose(2, 0, 1), planarconfig="separate", **kind))
        files.append(as_tiff(values, photometric="minisblack", planarconfig="contig"))
    expected = np.atleast_3d(values * (255 / 4095)).round()
    for index, content in enumerate(files):
        (path := tmp_path / "deep").write_bytes(content)
        assert (decode_many([path], 3, 8, value_range=(0, 4095))[0] == expected).all(), index


@pytest.mark.parametrize("write", [as_tiff, imagecodecs.png_encode])
def test_deep_colour_without_a_range_gives_what_pillow_gives(tmp_path, write):
    (path := tmp_path / "deep").write_bytes(write(noise(8, 8, 6).view(np.uint16)))
    with Image.open(path) as opened:
        assert np.array_equal(decode(path, 3, 8), np.array(opened))


@pytest.mark.parametrize("mode", ["1", "P", "LA", "CMYK", "YCbCr", "LAB"])
def test_a_tiff_of_any_colour_model_gives_what_pillow_gives(tmp_path, mode):
    Image.fromarray(noise(8, 8, 3)).convert(mode).save(tmp_path / "a.tif", compression="tiff_lzw")
    with Image.open(tmp_path / "a.tif") as opened:
        assert np.array_equal(decode(tmp_path / "a.tif", 3, 8), decode(opened.copy(), 3, 8))


@pytest.mark.parametrize("hot", [70_000, 2**32 - 1])
def test_a_hot_pixel_does_not_change_the_scale_in_silence(tmp_path, hot):
    values = noise(8, 8) * np.uint32(257)
    values[0, 0] = hot
    (tmp_path / "a.tif").write_bytes(as_tiff(values))
    with pytest.raises(UnreadableImageError, match="outside 0 to 65535.*value_range"):
        decode(tmp_path / "a.tif", 1, 8)


def animation(frames):
    first, *others = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), "PNG", save_all=True, append_images=others)
    return file.getvalue()


@pytest.mark.parametrize(
    ("write", "rest"),
    [
        (as_tiff, "4 more pages"),
        (lambda frames: as_tiff(frames, imagej=True, truncate=True), "4 more pages"),
        (lambda frames: as_tiff(frames, planarconfig="separate"), "4 more bands"),
        (animation, "4 more frames"),
    ],
)
def test_what_else_a_file_holds_is_named(tmp_path, write, rest):
    (tmp_path / "many").write_bytes(write(frames := noise(5, 8, 8)))
    with pytest.warns(DataWarning, match=rf"many \({rest}\)"):
        assert np.array_equal(decode(tmp_path / "many", 1, 8)[..., 0], frames[0])


@pytest.mark.parametrize("below", [0, 1])
def test_a_tiffs_thumbnail_is_passed_over(tmp_path, below):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(noise(2, 2), subfiletype=1, subifds=below)
        file.write(noise(8, 8))
    assert np.array_equal(decode(tmp_path / "a.tif", 1, 8)[..., 0], noise(8, 8))


def test_a_ring_of_pages_ends(tmp_path):
    content = tiff(noise(8, 8), bits=8)
    (tmp_path / "a.tif").write_bytes(content[:-4] + content[4:8])
    assert np.array_equal(decode(tmp_path / "a.tif", 1, 8)[..., 0], noise(8, 8))


def test_a_name_that_starts_with_a_tilde_is_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(noise(8, 8, 3)).save("~scan1.png")
    assert np.array_equal(decode("~scan1.png", 3, 8), noise(8, 8, 3))


def test_the_whole_picture_keeps_its_edges():
    strip = np.zeros((1, 16, 48, 1), np.uint8)
    strip[:, :, :6] = 255
    images, cropping = Images(strip, np.array(["a"])), Preprocessing(8, [0], [1], 0.8)
    assert not images.pixels(**cropping.decoding).any()
    whole = cropping.whole()
    assert (whole(images.decoded(**whole.decoding).pixels(**whole.decoding))[..., 0] > 0.8).all()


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


@given(
    st.integers(5, 40),
    st.integers(5, 40),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from([{}, {"squash": True}, {"rounding": "down"}, {"rounding": "even"}]),
)
def test_preprocessing_resizes_a_tensor_as_decoding_resizes_a_file(height, width, kernel, way):
    preprocessing = Preprocessing(4, [0] * 3, [1] * 3, 0.4, interpolation=kernel, **way)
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
