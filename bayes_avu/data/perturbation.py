"""Perturbed copies of validation images, which show a calibration how errors grow with novelty."""

import itertools

import torch
from torch import Tensor

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.data.corruptions import LEVELS, corrupt

# One of each family. The other twelve corruptions stay unseen, so that scores on them are fair.
PERTURBATIONS = ("speckle_noise", "gaussian_blur", "contrast", "spatter")


def perturb(images: Tensor, *, seed: int = 0) -> Tensor:
    """A copy of each image under noise, blur, lost contrast or spatter, at one of five strengths.

    The twenty combinations are dealt out evenly. The same call gives the same result, so give each
    batch, and each further copy, its own seed.

    Args:
        images: `[image, 1 or 3, height, width]`, as uint8 or as floats in [0, 1].
        seed: Picks each image's perturbation, and its noise.

    Returns:
        Images of the same shape, type and device.
    """
    if images.ndim != 4 or images.numel() == 0:
        raise ValueError(
            f"images must be [image, 1 or 3 channels, height, width]; got {tuple(images.shape)}"
        )
    kinds = list(itertools.product(PERTURBATIONS, LEVELS))
    generator = seeded_generator(seed, "perturb")
    order, dealt = (
        torch.randperm(count, generator=generator, device="cpu").tolist()
        for count in (len(images), len(kinds))
    )
    result = torch.empty_like(images)
    for turn, kind in enumerate(dealt[: len(images)]):
        chosen = order[turn :: len(kinds)]
        result[chosen] = corrupt(images[chosen], *kinds[kind], seed=seed)
    return result
