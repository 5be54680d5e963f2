import json
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support import write_folder

from bayes_avu.data import images as images_module
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.folders import walk_images
from bayes_avu.data.sources import open_foreign, open_labelled, open_source
from bayes_avu.errors import DataWarning, SkippedImageWarning, UnreadableImageError

COLOUR = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
GREY = COLOUR[..., 0]


def decode(item, channels, side):
    return decode_many([item], channels, side)[0][0]


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(path, "PNG", exif=exif)


def as_palette(path):
    picture = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    picture.putpalette(COLOUR.tobytes())
    picture.save(path, "PNG")


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (rotated, COLOUR),
        (as_palette, COLOUR),
        (lambda path: Image.fromarray(COLOUR).convert("RGBA").save(path, "PNG"), COLOUR),
        (lambda path: Image.new("RGBA", (8, 8)).save(path, "PNG"), 255),
        (lambda path: Image.fromarray(COLOUR).convert("CMYK").save(path, "TIFF"), COLOUR),
        (lambda path: Image.fromarray(GREY).save(path, "BMP"), GREY[..., None]),
        (lambda path: Image.fromarray(GREY * np.uint16(257)).save(path, "PNG"), GREY[..., None]),
        (lambda path: Image.fromarray(GREY * np.uint16(257)).save(path, "TIFF"), GREY[..., None]),
        (
            lambda path: Image.fromarray(np.pad(COLOUR, ((0, 0), (3, 3), (0, 0)))).save(
                path, "PNG"
            ),
            COLOUR,
        ),
        (lambda path: Image.new("RGB", (300, 170), (128,) * 3).save(path, "JPEG"), 128),
    ],
)
def test_images_as_people_save_them_give_the_clean_pixels(tmp_path, write, expected):
    write(tmp_path / "image.png")
    assert np.array_equal(
        decode(tmp_path / "image.png", 3, 8), np.broadcast_to(expected, (8, 8, 3))
    )


@pytest.mark.parametrize("side", [9_200, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = write_folder(tmp_path, {"huge.png": COLOUR}) / "huge.png"
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UnreadableImageError, match="huge.png.*80,000,000 pixels"):
        decode(path, 3, 8)


def test_a_messy_folder_reads_as_the_clean_one(tmp_path):
    names = [
        "train/café/a.png",
        "train/café/b.png",
        "train/猫/a.png",
        "test/猫/a.png",
        "val/café/a.png",
    ]
    pictures = {name: COLOUR + index for index, name in enumerate(names)}
    clean = open_source(str(write_folder(tmp_path / "clean", pictures)))

    messy = {
        name.replace("a.png", "a.PNG").replace("val/", "Valid/"): p for name, p in pictures.items()
    }
    messy = {
        unicodedata.normalize("NFD", n) if n.startswith("train") else n: p for n, p in messy.items()
    }
    junk = ["train/.ipynb_checkpoints/a.png", "train/__MACOSX/a.png", "train/猫/@eaDir/a.png"]
    root = write_folder(tmp_path / "messy", messy | dict.fromkeys(junk, COLOUR))
    for name in ("train/猫/._a.jpg", "train/猫/Thumbs.db", "train/.DS_Store", "train/猫/notes.txt"):
        (root / name).write_bytes(b"junk")
    (root / "train/empty").mkdir()
    (root / "train/猫/loop").symlink_to(root / "train/猫")
    found = open_source(str(root))

    assert found.class_names == clean.class_names == ["café", "猫"]
    assert found.splits["test"].labels.tolist() == [1]
    for split, expected in clean.splits.items():
        assert torch.equal(found.splits[split].pixels(3, 8), expected.pixels(3, 8))
        assert np.array_equal(found.splits[split].labels, expected.labels)
    assert open_foreign(str(root)).names.tolist() == ["test/猫/a.PNG"]


@pytest.mark.parametrize("memory", [2**31, 0])
def test_an_unreadable_image_is_named_or_skipped_whether_or_not_the_set_streams(
    tmp_path, monkeypatch, memory
):
    monkeypatch.setattr(images_module, "IN_MEMORY_BYTES", memory)
    root = write_folder(tmp_path, {"a/1.png": COLOUR, "a/2.png": COLOUR, "b/3.png": COLOUR + 1})
    (root / "a/2.png").write_bytes((root / "a/2.png").read_bytes()[:90])
    listed = open_source(str(root)).splits["train"]
    with pytest.raises(UnreadableImageError, match="2.png.*--skip-unreadable"):
        listed.decoded(3, 8)
    with pytest.warns(SkippedImageWarning, match="2.png"):
        kept = listed.decoded(3, 8, skip_unreadable=True)
    assert (kept.on_disk, kept.labels.tolist()) == (not memory, [0, 1])
    assert np.array_equal(kept.pixels(3, 8).permute(0, 2, 3, 1).numpy(), [COLOUR, COLOUR + 1])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/1.png"], "at least two classes; found a"),
        (["train/a/1.png", "train/b/1.png", "test/c/1.png"], "training data lacks: c"),
        (["train/1.png", "test/1.png"], "train needs a folder of images for each"),
        (["val/a/1.png", "val/b/1.png", "test/a/1.png"], "none called train"),
    ],
)
def test_a_wrong_layout_is_named(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        open_source(str(write_folder(tmp_path, dict.fromkeys(names, COLOUR))))


def tree(root, *folders):
    """One image in each folder."""
    return str(write_folder(root, {f"{folder}/1.png": COLOUR for folder in folders}))


def classes_by_split(source):
    return {s: [source.class_names[i] for i in found.labels] for s, found in source.splits.items()}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training/{}", "Testing/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("training_set/{}", "test_set/{}"),
        ("Train Data/{}", "TestData/{}"),
        ("unpacked/train2017/{}", "unpacked/test2017/{}"),
        ("train/{}/day", "test/{}/day"),
        ("{}/train", "{}/test"),
    ],
)
def test_splits_are_told_from_classes(tmp_path, train, test):
    root = tree(tmp_path, train.format("bus"), train.format("car"), test.format("car"))
    assert classes_by_split(open_source(root)) == {"train": ["bus", "car"], "test": ["car"]}
    if not test.startswith("{}"):
        assert open_labelled(root, ["bus", "car"], "test").labels.tolist() == [1]
    assert sorted(open_labelled(root, ["bus", "car"], None).labels) == [0, 1, 1]


@pytest.mark.parametrize("names", [["bus", "train"], ["flask", "test tube", "toy train"]])
def test_a_class_may_have_a_splits_name(tmp_path, names):
    root = tree(tmp_path / "flat", *names)
    assert classes_by_split(open_source(root)) == {"train": names}
    split = tree(tmp_path / "split", *(f"{s}/{name}" for s in ("train", "test") for name in names))
    assert classes_by_split(open_source(split)) == {"train": names, "test": names}
    for data in (root, split):
        assert open_labelled(data, names, "test").labels.tolist() == list(range(len(names)))


def test_folders_that_may_be_splits_or_classes_get_a_warning(tmp_path):
    with pytest.warns(DataWarning, match="classes are taken to be uno, zwei.*cat, dog.*splits"):
        open_source(tree(tmp_path, "uno/cat", "uno/dog", "zwei/cat", "zwei/dog"))


def test_images_beside_the_splits_are_counted(tmp_path):
    with pytest.warns(SkippedImageWarning, match="2 images lie in no split.*extra.*train_old"):
        open_source(tree(tmp_path, "train/a", "train/b", "train_old/a", "extra"))


def test_files_are_known_by_content_and_those_left_out_are_named(tmp_path):
    for name in ("a.jpg_large", "b", ".c.png", "d.nef"):
        Image.fromarray(COLOUR).save(tmp_path / name, "TIFF" if name == "d.nef" else "JPEG")
    for name in ("e.mov", "f.mov", "notes.txt", ".DS_Store"):
        (tmp_path / name).write_bytes(b"other")
    with pytest.warns(SkippedImageWarning, match=r"4 files \(2 .mov.*c.png.*d.nef.*e.mov.*f.mov$"):
        assert [path.name for path in walk_images(tmp_path)] == ["a.jpg_large", "b"]


def test_one_class_spelt_two_ways_is_one_class_but_not_for_an_earlier_run(tmp_path):
    root = tree(tmp_path, "train/big cat", "train/big_cat", "train/dog", "test/DOG")
    with pytest.warns(DataWarning, match="'big cat' and 'big_cat'"):
        found = classes_by_split(open_source(root))
    assert found == {"train": ["big cat", "big cat", "dog"], "test": ["dog"]}
    known = ["big cat", "big_cat", "dog"]
    assert open_source(root, known=known).class_names == known


@pytest.mark.parametrize("folders", [("Dog", "ant"), ("week1/Dog", "week2/dog", "week2/ant")])
def test_a_new_class_is_refused_or_numbered_last(tmp_path, folders):
    root = tree(tmp_path, *folders)
    with pytest.raises(ValueError, match="lacks: ant"):
        open_labelled(root, ["cat", "dog"], None)
    found = open_labelled(root, ["cat", "dog"], None, new_classes=True)
    assert found.class_names == ["cat", "dog", "ant"]
    assert found.labels.tolist() == [1] * (len(folders) - 1) + [2]


def as_output(folder, name="job.json"):
    (folder / name).write_text(json.dumps({"format": "bayes-avu review job"}, indent=1))


def test_our_own_output_and_the_bins_of_systems_hold_no_photos(tmp_path):
    bins = ["$RECYCLE.BIN", "#recycle", "a/@eaDir", "@Recycle", ".Trash-1000", "b/#snapshot"]
    root = tree(tmp_path, "a", "b", "b/print", "job/classes/a", "a/run", *bins)
    as_output(tmp_path / "job")
    as_output(tmp_path / "a/run", "run.json")
    (tmp_path / "b/print/job.json").write_text('{"printer": 3}')
    photos = ["a/1.png", "b/1.png", "b/print/1.png"]
    assert list(walk_images(tmp_path)) == [tmp_path / name for name in photos]
    assert open_source(root).splits["train"].names.tolist() == photos
    assert open_labelled(root, ["a", "b"], None).names.tolist() == photos
    assert len(list(walk_images(tmp_path / "job"))) == 1


@pytest.mark.parametrize("guesses", ["model-guesses/", ""], ids=["set apart", "only in the table"])
def test_a_reviews_class_folders_give_no_guess_and_no_random_case(tmp_path, guesses):
    tree(tmp_path / "classes", "a/mon", "b/tue", f"b/{guesses}wed")
    rows = ["path,label,source", "mon/1.png,a,person", "tue/1.png,b,person", "wed/1.png,b,model"]
    if not guesses:
        (tmp_path / "labels.csv").write_text("\n".join(rows))
    for root in (str(tmp_path), str(tmp_path / "classes")):
        with pytest.warns(SkippedImageWarning, match="1 images .* guess.*wed"):
            trained = open_source(root).splits["train"]
        with pytest.warns(SkippedImageWarning, match="1 images .* guess.*wed"):
            given = open_labelled(root, ["a", "b"], None)
        for images in (trained, given):
            assert [path.parent.name for path in images.items] == ["mon", "tue"]
            assert images.chances.tolist() == [0, 0]


@pytest.mark.parametrize("done", [False, True])
def test_class_folders_without_a_guess_are_ordinary_data_once_the_job_is_done(tmp_path, done):
    root = tree(tmp_path / "classes", "a/mon", "b/tue")
    as_output(tmp_path)
    with pytest.raises(ValueError, match="no such file.*labels.csv"):
        open_source(root)
    (tmp_path / "labels.csv").write_text(
        "path,label,source\nmon/1.png,a,person\ntue/1.png,b,person"
    )
    (tmp_path / "statement.json").write_text(json.dumps({"done": done, "by_model": 0}))
    assert (open_source(root).splits["train"].chances is None) == done
