import io
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance
from sklearn.datasets import load_digits

from bayes_avu.data.copies import copy_groups, thumbnails
from bayes_avu.data.images import Images
from bayes_avu.data.splits import fold_numbers, joined_groups, make_splits


def small(pictures):
    decoded = [p.convert("RGB").resize((48, 48), Image.BILINEAR) for p in pictures]
    return thumbnails(np.stack(decoded).transpose(0, 3, 1, 2))


def picture(values):
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def scenes(count, random):
    return [picture(random.normal(120, 45, (5, 5, 3))).resize((32, 32)) for _ in range(count)]


def resaved(image, random):
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


CHANGES = {
    "exact": lambda image, random: image,
    "turned": lambda image, random: image.transpose(random.integers(7)),
    "resaved": resaved,
    "noisy": lambda image, random: picture(random.normal(np.asarray(image), 5)),
    "brightened": lambda image, random: ImageEnhance.Brightness(image).enhance(1.2),
    "shrunk": lambda image, random: image.resize((26, 26)),
}


@pytest.fixture(scope="module")
def clothes():
    with np.load(files("bayes_avu.data.sample") / "fashion-mnist.npz") as arrays:
        return [picture(values) for values in arrays["test_images"][:400]]


def test_changed_copies_join_their_originals_among_look_alikes(clothes):
    random = np.random.default_rng(0)
    changes = [change for change in CHANGES.values() for _ in range(20)]
    changed = [change(image, random) for change, image in zip(changes, clothes, strict=False)]
    groups = copy_groups(small(clothes + changed))
    assert len(set(groups[:400])) >= 0.98 * 400
    assert ((groups[:120] == groups[400:]).reshape(6, 20).sum(1) >= 19).all()


@pytest.mark.parametrize(("originals", "each"), [(30, 8), (5, 40)])
def test_every_picture_may_have_many_copies(originals, each):
    random = np.random.default_rng(0)
    pictures = [
        CHANGES["noisy"](CHANGES[change](CHANGES["turned"](scene, random), random), random)
        for scene in scenes(originals, random)
        for change in random.choice(list(CHANGES), each)
    ]
    assert copy_groups(small(pictures)).tolist() == np.arange(originals).repeat(each).tolist()


def test_the_approximate_search_finds_the_copies_among_many():
    random = np.random.default_rng(0)
    originals = scenes(1500, random)
    changed = [CHANGES["noisy"](image.rotate(90), random) for image in originals[:50]]
    assert copy_groups(small(originals + changed)).tolist() == [*range(1500), *range(50)]


def test_digits_are_no_copies():
    digits = load_digits().images[:500]
    groups = copy_groups(small([picture(15 * digit) for digit in digits]), digits.reshape(500, -1))
    assert len(set(groups)) >= 0.98 * 500


@pytest.mark.parametrize("side", [8, 16, 96])
def test_flat_noisy_pictures_are_no_copies_though_their_features_are_alike(side):
    random = np.random.default_rng(0)
    colours = 110 + 40 * np.eye(3)[np.arange(90) % 3] + random.normal(0, 8, (90, 3))
    pictures = [picture(random.normal(colour, 15, (side, side, 3))) for colour in colours]
    assert copy_groups(small(pictures), colours).tolist() == list(range(90))


def test_one_shape_in_another_colour_is_no_copy():
    random = np.random.default_rng(0)
    shapes = [np.asarray(scene)[..., :1] for scene in scenes(20, random)]
    pictures = [picture(shape * colour) for shape in shapes for colour in np.eye(3)]
    assert len(set(copy_groups(small(pictures)))) == 60


def test_what_a_whole_class_looks_like_is_no_copy():
    random = np.random.default_rng(0)
    pictures = [CHANGES["noisy"](scene, random) for scene in scenes(6, random) for _ in range(15)]
    assert len(set(copy_groups(small(pictures), labels=np.arange(6).repeat(15)))) == 90


def test_features_show_crops():
    random = np.random.default_rng(0)
    originals = scenes(40, random)
    crops = [image.crop((3, 1, 31, 29)) for image in originals[:10]]
    features = random.normal(size=(40, 100))
    features = np.vstack([features, features[:10] + random.normal(0, 0.4, (10, 100))])
    assert copy_groups(small(originals + crops), features).tolist() == [*range(40), *range(10)]


@given(st.lists(st.integers(0, 3), max_size=6), st.sampled_from([1, 3]), st.integers(1, 20))
def test_blank_frames_of_any_size_are_copies_only_if_equal(greys, channels, side):
    pixels = np.array(greys, np.uint8).reshape(-1, 1, 1, 1) * np.ones((channels, side, side), "u1")
    expected = [list(dict.fromkeys(greys)).index(grey) for grey in greys]
    assert copy_groups(thumbnails(pixels)).tolist() == expected


def numbered(count, grouped):
    pixels = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1)
    images = Images.from_pixels("train", pixels, np.arange(count) % 3)
    return replace(images, groups=(np.arange(count) // 2).astype(str)) if grouped else images


@given(st.integers(0, 99), st.booleans())
def test_splits_and_folds_keep_copies_and_groups_whole(seed, grouped):
    images, pictures = numbered(200, grouped), np.arange(200)
    pictures[:60] = np.random.default_rng(seed).integers(60, 200, 60)
    splits = make_splits({"train": images}, validation=0.3, test=0.2, seed=seed, copies=pictures)
    homes = np.empty(200, int)
    for number, split in enumerate(splits):
        homes[split.items.ravel()] = number
    assert np.bincount(homes) == pytest.approx([100, 30, 30, 40], abs=8)
    groups = joined_groups(images.groups, pictures) if grouped else pictures
    for parts in (homes, fold_numbers(replace(images, groups=groups), 5, seed)):
        assert (parts == parts[pictures]).all()
        assert not grouped or (parts[::2] == parts[1::2]).all()


@given(st.integers(0, 99), st.booleans())
def test_without_copies_the_splits_are_the_same(seed, grouped):
    images, pictures = numbered(90, grouped), np.random.default_rng(seed).permutation(90)
    plain, told = (
        make_splits({"train": images}, validation=0.3, test=0.2, seed=seed, copies=numbers)
        for numbers in (None, pictures)
    )
    assert [s.names.tolist() for s in plain] == [s.names.tolist() for s in told]
