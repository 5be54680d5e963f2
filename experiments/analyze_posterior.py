"""Export a saved model's posterior to netCDF for ArviZ, and plot what it learned.

It reads a folder that svi_avuc.py wrote, a run's folder, or any file that `bayes_avu.save` wrote.
"""

import argparse
import sys
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from bayes_avu import BayesianClassifier, load, metrics, predict, read_images, runs, to_arviz

POSTERIOR, PRIOR = "#332288", "#999999"
SHOWN_IMAGES, SHOWN_CLASSES, SHOWN_TENSORS = 8, 4, 6
# A run halves its validation images, and this half fitted no temperature.
RUN_SPLITS = {"train": "train", "val": "deferral", "test": "test"}


def signal_to_noise(bnn: BayesianClassifier) -> Figure:
    means, scales = bnn.means(), bnn.scales()
    ratios = [(means[name].abs() / scales[name]).flatten().float().numpy() for name in means]
    figure = Figure((7, 1.5 + 0.25 * len(ratios)), layout="constrained")
    ax = figure.subplots()
    style = {"whis": (5, 95), "sym": "", "medianprops": {"color": POSTERIOR}}
    ax.boxplot(ratios, tick_labels=list(means), orientation="horizontal", **style)
    ax.axvline(1, color=PRIOR, linestyle="dashed")
    ax.set(xscale="log", xlabel="|mean| / standard deviation: quartiles, and 5 to 95%")
    ax.invert_yaxis()
    figure.suptitle("Signal-to-noise ratio; below 1, a weight's sign is unsure")
    return figure


def prior_against_posterior(data: Any, names: list[str]) -> Figure:
    """`names` are the Bayesian tensors. A few are shown, from first to last."""
    names = [name for name in names if not name.endswith("bias")] or names
    shown = np.unique(np.linspace(0, len(names) - 1, SHOWN_TENSORS).round().astype(int))
    columns, rows = min(3, len(shown)), (len(shown) + 2) // 3
    figure = Figure((2 + 2.7 * columns, 1 + 2.3 * rows), layout="constrained")
    for place, name in enumerate(names[index] for index in shown):
        ax = figure.add_subplot(rows, columns, place + 1, title=name, yscale="log")
        for group, colour in (("prior", PRIOR), ("posterior", POSTERIOR)):
            values = data[group][name].values.ravel()
            # Each has its own bins, without the far tails: one may be a hundred times as wide.
            shares, edges = np.histogram(values, 40, np.quantile(values, [0.002, 0.998]))
            density = shares / len(values) / np.diff(edges)
            ax.stairs(density, edges, fill=True, color=colour, alpha=0.65, label=group)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("Weight, pooled over a layer's draws")
    figure.supylabel("Density")
    return figure


def least_certain(data: Any, pixels: Tensor, split: str) -> Figure:
    """`pixels` is uint8 `[example, channel, size, size]`."""
    probs = data.posterior_predictive["probs"].values
    probs = probs.reshape(-1, *probs.shape[2:])
    names = data.posterior_predictive["class"].values
    chosen = np.argsort(-data.uncertainty["entropy"].values)[:SHOWN_IMAGES]
    figure = Figure((10, 7), layout="constrained")
    grid = figure.add_gridspec(SHOWN_IMAGES // 2, 4, width_ratios=[1, 2, 1, 2])
    for place, example in enumerate(chosen):
        picture, ax = (figure.add_subplot(grid[2 * place + side]) for side in (0, 1))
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
    figure.suptitle(
        f"The least certain {split} images: mean class probability, and 90% of {len(probs)} draws"
    )
    return figure


def model_files(path: Path) -> list[Path]:
    if not path.is_dir() or (path / "run.json").exists():
        return [path]
    if not (files := sorted(path.glob("*.safetensors"))):
        raise ValueError(f"{path} holds no model; give a run, a model file, or svi_avuc.py's --out")
    return files


def images_for(
    bnn: BayesianClassifier, path: Path, options: argparse.Namespace
) -> tuple[Tensor, Tensor] | None:
    """uint8 `[image, channel, size, size]` and `[image]` labels, or `None` if none are known."""
    folder = path if path.is_dir() else path.parent
    if not options.data and bnn.run_id and (folder / "run.json").exists():
        return runs.open(folder).images(RUN_SPLITS[options.split], options.images)
    if not options.data and not (folder / "data.npz").exists():
        return None
    if bnn.preprocessing is None:
        if not options.data:
            return None
        raise ValueError(f"{path} cannot read images; save it with preprocessing=, or drop --data")
    source = options.data or folder / "data.npz"
    splits = read_images(source, bnn.preprocessing)
    if len(splits) > 1 and options.split not in splits:
        raise ValueError(
            f"{source} has no {options.split} images; use --split {' or '.join(splits)}"
        )
    pixels, labels, names, _ = splits.get(options.split, splits["train"])
    if bnn.class_names is not None:
        if unknown := set(names) - set(bnn.class_names):
            raise ValueError(f"the model has no class {min(unknown)!r}; it has {bnn.class_names}")
        labels = torch.tensor([bnn.class_names.index(name) for name in names])[labels]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return pixels[order[: options.images]], labels[order[: options.images]]


@torch.no_grad()
def analyze(path: Path, out: Path, options: argparse.Namespace) -> None:
    bnn = load(path, net=resolve_name(options.net)() if options.net else None)
    if not isinstance(bnn, BayesianClassifier):
        raise ValueError(f"{path} has no posterior; use a Bayesian model, such as an svi run's")
    export = {"bnn": bnn, "select": "*", "max_weights": options.max_weights}
    figures = {"signal_to_noise": signal_to_noise(bnn)}
    if (images := images_for(bnn, path, options)) is None:
        data = to_arviz(**export, num_samples=options.draws)
        print(f"{path}: weights only. Give --data for its predictions too.")
    else:
        pixels, labels = images
        prediction = predict(bnn, (bnn.preprocessing(pixels), labels), num_samples=options.draws)
        if bnn.calibration is not None:
            prediction = bnn.calibration.apply(prediction)
        data = to_arviz(prediction, **export)
        figures["least_certain"] = least_certain(data, pixels, options.split)
        scores = f"accuracy {metrics.accuracy(prediction):.1%}, NLL {metrics.nll(prediction):.3f}"
        if prediction.num_draws > 1:
            scores += f", mutual information {prediction.mutual_information.mean():.3f} nats"
        print(f"{path}, {len(labels)} {options.split} images: {scores}")
    figures["prior_against_posterior"] = prior_against_posterior(data, list(bnn.bayesian_names))

    out.mkdir(parents=True, exist_ok=True)
    data.to_netcdf(str(out / "posterior.nc"))
    for name, figure in figures.items():
        for suffix in ("png", "pdf"):
            figure.savefig(out / f"{name}.{suffix}")
    print(f"Wrote posterior.nc and {len(figures)} plots to {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a folder or a model file")
    parser.add_argument("--data", help="labelled images; by default those kept with the model")
    parser.add_argument("--split", choices=RUN_SPLITS, default="test")
    parser.add_argument("--draws", type=int, help="by default the model's own number")
    parser.add_argument("--images", type=int, default=500, help="the most to predict")
    parser.add_argument("--max-weights", type=int, default=10_000, help="to export for each draw")
    parser.add_argument("--net", help="MODULE:NAME, whose call builds a network of your own")
    parser.add_argument("--out", type=Path, help="by default `posterior`, beside the model")
    options = parser.parse_args()
    options.images = max(1, options.images)
    if options.net:
        sys.path.append(str(Path.cwd()))
    try:
        for path in (files := model_files(options.path)):
            out = options.out or (path if path.is_dir() else path.parent) / "posterior"
            alone = path.is_dir() or (options.out and len(files) == 1)
            analyze(path, out if alone else out / path.stem, options)
    except (ValueError, OSError, ImportError) as error:
        raise SystemExit(f"Error: {error}") from error


if __name__ == "__main__":
    main()
