"""Segmentation with a Bayesian U-Net, beside a plain one. The picture shows where it is unsure.

With no --data, it marks clothes and accessories in noisy Fashion-MNIST images.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from study.tasks import Pair, cut, garments
from torch import Tensor, nn

from bayes_avu import AvUCElbo, BayesianClassifier, fit_avuts, metrics, models, plots, predict

LEARNING_RATE = 0.01
CROP = 64
SCORES = (metrics.dice, metrics.iou, metrics.error_auroc, metrics.pavpu, metrics.ece, metrics.nll)


def read(file: Path) -> Pair:
    """Grey `images` and `masks`, each `[image, height, width]`."""
    with np.load(file) as arrays:
        x, y = torch.tensor(arrays["images"]).float()[:, None], torch.tensor(arrays["masks"])
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return ((x - x.mean()) / x.std())[order], y[order].long()


def crops(x: Tensor, y: Tensor, steps: int, seed: int) -> Iterator[Pair]:
    generator = torch.Generator().manual_seed(seed)
    side = min(CROP, *y.shape[1:])
    images, masks = (each.unfold(-2, side, 1).unfold(-2, side, 1) for each in (x, y))
    for _ in range(steps):
        row, top, left = (
            torch.randint(size, (8,), generator=generator) for size in masks.shape[:3]
        )
        yield images[row, :, top, left], masks[row, top, left]


def train_bayesian(net: nn.Module, train: Pair, steps: int, seed: int) -> BayesianClassifier:
    pixels = train[1].numel()
    crop = min(CROP, *train[1].shape[1:])
    bnn = BayesianClassifier(net, dataset_size=pixels // crop**2, class_axis=1)
    cycle = {"max_lr": LEARNING_RATE, "total_steps": steps}
    schedule = pyro.optim.OneCycleLR({"optimizer": torch.optim.Adam, "optim_args": {}, **cycle})
    svi = pyro.infer.SVI(bnn.model, bnn.guide, schedule, AvUCElbo())
    for x, y in crops(*train, steps, seed):
        svi.step(x, y)
        schedule.step()
    return bnn


def train_plain(net: nn.Module, train: Pair, steps: int, seed: int) -> nn.Module:
    optimizer = torch.optim.Adam(net.to(memory_format=torch.channels_last).parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=steps)
    for x, y in crops(*train, steps, seed):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
        schedule.step()
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an .npz file with grey images, and masks")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, default="segmentation.png")
    options = parser.parse_args()
    x, y = read(options.data) if options.data else garments(500)
    train, validation, test = cut(x, y, *(int(share * len(x)) for share in (0.6, 0.1, 0.3)))
    rows = []
    for seed in range(options.seeds):
        for name, fit in (("plain", train_plain), ("Bayesian", train_bayesian)):
            pyro.set_rng_seed(seed)
            model = fit(models.UNet(int(y.max()) + 1, in_channels=1), train, options.steps, seed)
            calibration = fit_avuts(predict(model, validation, num_samples=8, class_axis=1))
            maps = predict(model, test, num_samples=8, class_axis=1, calibration=calibration)
            rows.append({"model": name} | {score.__name__: 100 * score(maps) for score in SCORES})
    print(pd.DataFrame(rows).groupby("model").agg(["mean", "sem"]).round(2).T.unstack().to_string())
    plots.segmentation(maps, test[0], count=3).savefig(options.out, dpi=80)


if __name__ == "__main__":
    main()
