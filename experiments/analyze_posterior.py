"""Export a Bayesian run to netCDF for ArviZ, and plot what its posterior learned."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from bayes_avu import BayesianClassifier, predict, runs, to_arviz

POSTERIOR, PRIOR = "#332288", "#999999"
SHOWN_IMAGES, SHOWN_CLASSES = 8, 4


def signal_to_noise(bnn: BayesianClassifier) -> Figure:
    means, scales = bnn.means(), bnn.scales()
    ratios = [(means[name].abs() / scales[name]).flatten().numpy() for name in means]
    figure = Figure((7, 1.5 + 0.25 * len(ratios)), layout="constrained")
    ax = figure.subplots()
    ax.boxplot(ratios, tick_labels=list(means), orientation="horizontal", whis=(5, 95), sym="")
    ax.axvline(1, color=PRIOR, linestyle="dashed")
    ax.set(xscale="log", xlabel="|mean| / standard deviation: quartiles, and 5 to 95%")
    ax.set_title("Signal-to-noise ratio; below 1, a weight's sign is unsure")
    ax.invert_yaxis()
    return figure


def prior_against_posterior(data: Any) -> Figure:
    names = [name for name in data.posterior.data_vars if name.endswith("weight")]
    names = [names[int(i)] for i in np.unique(np.linspace(0, len(names) - 1, 6).round())]
    figure = Figure((10, 5.5), layout="constrained")
    for index, name in enumerate(names):
        ax = figure.add_subplot(2, 3, index + 1, title=name, yscale="log")
        draws = {group: data[group][name].values.ravel() for group in ("prior", "posterior")}
        edges = np.histogram_bin_edges(np.concatenate(list(draws.values())), 61)
        for (group, values), colour in zip(draws.items(), (PRIOR, POSTERIOR), strict=True):
            ax.hist(values, edges, density=True, color=colour, alpha=0.65, label=group)
    figure.axes[0].legend(frameon=False)
    figure.supxlabel("Weight, pooled over a layer's draws")
    figure.supylabel("Density")
    return figure


def least_certain(data: Any, pixels: Tensor) -> Figure:
    probs, names = (
        data.posterior_predictive["probs"].values[0],
        data.posterior_predictive["class"].values,
    )
    chosen = np.argsort(-data.uncertainty["entropy"].values)[:SHOWN_IMAGES]
    figure = Figure((10, 7), layout="constrained")
    grid = figure.subplots(SHOWN_IMAGES // 2, 4, width_ratios=[1, 2, 1, 2]).reshape(-1, 2)
    for example, (picture, ax) in zip(chosen, grid, strict=False):
        picture.imshow(pixels[example].permute(1, 2, 0).numpy(), cmap="gray", vmin=0, vmax=255)
        label = names[data.observed_data["label"].values[example]]
        picture.set_title(f"labelled {label}", fontsize=9, parse_math=False)
        picture.set_axis_off()
        top = probs[:, example].mean(0).argsort()[-SHOWN_CLASSES:]
        draws, rows = probs[:, example, top], range(len(top))
        ax.hlines(rows, *np.quantile(draws, [0.05, 0.95], axis=0), color=POSTERIOR)
        ax.plot(draws.mean(0), rows, "o", color=POSTERIOR)
        ax.set_yticks(rows, names[top], parse_math=False)
        ax.set(xlim=(0, 1), ylim=(-0.5, len(top) - 0.5))
    figure.suptitle("The least certain test images: mean class probability, and 90% of the draws")
    return figure


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, help="by default RUN/posterior")
    parser.add_argument("--images", type=int, default=500, help="test images to predict")
    parser.add_argument("--max-weights", type=int, default=10_000, help="to export for each draw")
    arguments = parser.parse_args()

    try:
        run = runs.open(arguments.run)
        if not isinstance(bnn := run.model, BayesianClassifier):
            method = run.settings["method"]
            raise ValueError(f"a {method} run has no posterior; use an svi or svi-avuc run")
        pixels, labels = run.images("test", max(1, arguments.images))
        prediction = bnn.calibration.apply(predict(bnn, (bnn.preprocessing(pixels), labels)))
        data = to_arviz(prediction, bnn=bnn, select="*", max_weights=arguments.max_weights)
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error

    out = arguments.out or arguments.run / "posterior"
    out.mkdir(parents=True, exist_ok=True)
    data.to_netcdf(str(out / "posterior.nc"))
    signal_to_noise(bnn).savefig(out / "signal_to_noise.png")
    prior_against_posterior(data).savefig(out / "prior_against_posterior.png")
    least_certain(data, pixels).savefig(out / "least_certain.png")
    print(f"Wrote posterior.nc and three plots to {out}")


if __name__ == "__main__":
    main()
