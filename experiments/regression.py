"""Regression with intervals. With no --data, it draws a curve whose noise grows, with a gap in it.

With --data, it scores one hidden layer of 50 on standard splits. That file holds NAME_x, NAME_y and
NAME_test_rows, as [split, row], for each data set.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import torch
from study.tasks import two_layers
from torch import Tensor, nn

from bayes_avu import AvUCElbo, BayesianRegressor, fit_temperature, metrics, predict


def fit(net: nn.Module, x: Tensor, y: Tensor, steps: int, **options: bool) -> BayesianRegressor:
    regressor = BayesianRegressor(net, dataset_size=len(x), **options)
    cycle = {"max_lr": 0.03, "total_steps": steps}
    schedule = pyro.optim.OneCycleLR({"optimizer": torch.optim.Adam, "optim_args": {}, **cycle})
    svi = pyro.infer.SVI(regressor.model, regressor.guide, schedule, AvUCElbo())
    for _ in range(steps):
        rows = torch.randperm(len(x))[:256]
        svi.step(x[rows], y[rows])
        schedule.step()
    return regressor


def score_split(x: Tensor, y: Tensor, test: np.ndarray, steps: int) -> dict[str, float]:
    """In the targets' own units. A tenth of the training rows choose the noise, and calibrate."""
    others = torch.tensor(np.setdiff1d(range(len(x)), test))
    validation, train = others[torch.randperm(len(others))].tensor_split([len(others) // 10])
    unit = y[train].std()
    x = (x - x[train].mean(0)) / x[train].std(0)
    y = (y - y[train].mean()) / unit
    candidates = []
    for heteroscedastic in (False, True):
        net = two_layers(x.shape[1], 50, 1 + heteroscedastic)
        regressor = fit(net, x[train], y[train], steps, heteroscedastic=heteroscedastic)
        held_out = predict(regressor, (x[validation], y[validation]), num_samples=100)
        regressor.calibration = fit_temperature(held_out)
        candidates.append((metrics.nll(regressor.calibration.apply(held_out)), regressor))
    _, best = min(candidates, key=lambda candidate: candidate[0])
    answer = predict(best, (x[test], y[test]), num_samples=100, calibration=best.calibration)
    low, high = answer.interval(0.9)
    return {
        "log-likelihood": -metrics.nll(answer) - unit.log().item(),
        "RMSE": metrics.rmse(answer) * unit.item(),
        "within the 90% interval": ((low <= y[test]) & (y[test] <= high)).float().mean().item(),
        "heteroscedastic": float(best is regressor),
    }


def score_splits(file: Path, steps: int) -> None:
    with np.load(file) as arrays:
        for name in (key.removesuffix("_x") for key in arrays if key.endswith("_x")):
            x, y = (torch.tensor(arrays[f"{name}_{part}"]).float() for part in "xy")
            rows = [
                score_split(x, y.flatten(), split, steps) for split in arrays[f"{name}_test_rows"]
            ]
            print(f"{name}\n{pd.DataFrame(rows).agg(['mean', 'sem']).round(3)}", flush=True)


def draw_curve(out: Path, steps: int) -> None:
    x = torch.cat([torch.rand(60) * 1.5 - 2, torch.rand(60) * 1.5 + 0.5])[:, None]
    y = (2 * x).sin() + 0.08 * (x + 2.5) * torch.randn_like(x)
    regressor = fit(two_layers(1, 50, 2), x, y, steps, heteroscedastic=True)
    grid = torch.linspace(-3, 3, 200)
    answer = predict(regressor, grid[:, None], num_samples=200)
    _, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
    ax.fill_between(grid, *answer.interval(0.9), color="#88CCEE", alpha=0.5, label="90% interval")
    doubt = 1.645 * answer.epistemic_std
    band = answer.mean - doubt, answer.mean + doubt
    ax.fill_between(grid, *band, color="#332288", alpha=0.3, label="doubt about the weights alone")
    ax.plot(grid, answer.mean, color="#332288", label="mean")
    ax.plot(x, y, ".", color="black", markersize=4, label="training data")
    ax.set(xlabel="x", ylabel="y", xlim=(-3, 3), ylim=(-3, 3))
    ax.legend(frameon=False, loc="upper center", ncols=2)
    plt.savefig(out, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--out", type=Path, default="regression.png")
    options = parser.parse_args()
    pyro.set_rng_seed(0)
    if options.data:
        score_splits(options.data, options.steps)
    else:
        draw_curve(options.out, options.steps)


if __name__ == "__main__":
    main()
