"""Noise that is independent from pixel to pixel."""

import torch
from torch import Tensor

from bayes_avu.data.corruptions.filters import Canvas


def gaussian_noise(canvas: Canvas, sigma: float) -> Tensor:
    return canvas.pixels + sigma * canvas.normal()


def shot_noise(canvas: Canvas, photons: float) -> Tensor:
    return torch.poisson(canvas.pixels * photons, canvas.generator) / photons


def impulse_noise(canvas: Canvas, share: float) -> Tensor:
    chance = canvas.uniform()
    return torch.where(chance < share, (chance < share / 2).float(), canvas.pixels)


def speckle_noise(canvas: Canvas, sigma: float) -> Tensor:
    return canvas.pixels * (1 + sigma * canvas.normal())
