import colorsys

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image
from torch.nn.functional import interpolate

from bayes_avu import CORRUPTIONS, corrupt
from bayes_avu.data.augmentation import Augmentation
from bayes_avu.data.names import LEVELS

PHOTO = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 255


def photo(height, width):
    return interpolate(PHOTO, (height, width), mode="area")


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_any_size_grey_or_colour_seeded_and_in_range(name):
    for images in (photo(32, 32), photo(9, 14)[:, :1], photo(70, 90), photo(1, 1), 0 * photo(8, 8)):
        for level in LEVELS:
            result = corrupt(images, name, level, seed=1)
            assert result.shape == images.shape
            assert 0 <= result.min() <= result.max() <= 1
        assert torch.equal(result, corrupt(images, name, 5, seed=1))
    assert corrupt((photo(8, 8) * 255).byte(), name, 1).dtype == torch.uint8


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_every_level_changes_the_image_and_the_last_more_than_the_first(name):
    images = photo(32, 32).expand(16, -1, -1, -1)
    changes = [(corrupt(images, name, level) - images).abs().mean() for level in LEVELS]
    assert min(changes) > 1e-4
    # The elastic transform trades a large affine map for a local one as the level rises.
    assert changes[-1] > changes[0] or name == "elastic_transform"


@pytest.mark.parametrize(("side", "sigma"), [(32, 0.04), (224, 0.08)])
def test_small_images_get_cifars_constants_and_each_its_own_noise(side, sigma):
    result = corrupt(torch.full((8, 3, side, side), 0.5), "gaussian_noise", 1)
    assert result.std().item() == pytest.approx(sigma, rel=0.02)
    assert not torch.equal(result[0], result[1])


def test_blur_matches_scipy():
    images = photo(32, 40)
    expected = gaussian_filter(images.numpy(), (0, 0, 1, 1))
    np.testing.assert_allclose(corrupt(images, "gaussian_blur", 5).numpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("brightness", lambda h, s, v: (h, s, min(1, v + 0.3))),
        ("saturate", lambda h, s, v: (h, min(1, 2.5 * s + 0.2), v)),
    ],
)
def test_colour_changes_match_hsv(name, change):
    colours = torch.cat([torch.rand(30, 3), torch.zeros(1, 3), torch.full((1, 3), 0.5)])
    expected = [
        colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*rgb))) for rgb in colours.tolist()
    ]
    torch.testing.assert_close(
        corrupt(colours[..., None, None], name, 5).squeeze(), torch.tensor(expected)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((photo(8, 8), "snow", 1), "one of"),
        ((photo(8, 8), "fog", 0), "1 to 5"),
        ((photo(8, 8) - 1, "fog", 1), "before standardising"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        corrupt(*arguments)


def test_augmentation_shifts_and_mirrors_and_is_heavy_on_its_share_alone():
    images = (photo(8, 8) * 255).byte().expand(200, -1, -1, -1)
    padded = torch.nn.functional.pad(images[0] / 255, [1] * 4)
    shifts = [padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    allowed = torch.stack(shifts + [shift.flip(-1) for shift in shifts])
    result = Augmentation(8, heavy_share=0.25)(images, torch.Generator().manual_seed(0))
    matches = (result[:, None] == allowed).flatten(2).all(-1)
    assert not matches[:50].any()
    assert matches[50:].any(1).all()
    assert matches[50:].any(0).all()
    assert Augmentation(6)(images, torch.Generator()).shape == (200, 3, 6, 6)
