"""Train a Bayesian ResNet with stock pyro.infer.SVI, beside a plain one at the same budget.

`train` is the loop to copy. With --out it draws the paper's figures, as PNG and PDF, and
analyze_posterior.py can read the result.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from study import paper_figures
from torch import Tensor, nn
from tqdm import tqdm

from bayes_avu import (
    AvUCElbo,
    BayesianClassifier,
    Preprocessing,
    Sampling,
    fit_avuts,
    fit_temperature,
    metrics,
    models,
    predict,
    read_images,
    save,
)

BATCH_SIZE = 64
LEARNING_RATE = 0.003
SAMPLE = "fashion-mnist-sample"
SCORES = {"accuracy": metrics.accuracy, "NLL": metrics.nll, "ECE": metrics.ece}

Splits = dict[str, tuple[Tensor, Tensor]]
"""For `train`, `val` and `test`: uint8 `[image, 3, size, size]` pixels and `[image]` labels."""


def batches(x: Tensor, y: Tensor, epochs: int, title: str) -> Iterator[tuple[Tensor, Tensor]]:
    """The same for every method of one seed."""
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for _ in tqdm(range(epochs), title, unit="epoch", disable=None):
        for rows in torch.randperm(len(x), generator=generator).split(BATCH_SIZE):
            if len(rows) > 1:  # BatchNorm needs two examples.
                yield x[rows], y[rows]


def train(net: nn.Module, x: Tensor, y: Tensor, beta: float, epochs: int) -> BayesianClassifier:
    """`x` is `[example, 3, size, size]`, standardised, and `y` is `[example]`."""
    bnn = BayesianClassifier(net, dataset_size=len(x))
    elbo = AvUCElbo(beta)
    svi = pyro.infer.SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": LEARNING_RATE}), elbo)
    for batch in batches(x, y, epochs, f"β = {beta:g}"):
        svi.step(*batch)
    if beta and elbo.threshold is None:
        print("The AvUC term never applied: its warm-up did not end. Add epochs.", file=sys.stderr)
    return bnn


def train_plain(net: nn.Module, x: Tensor, y: Tensor, epochs: int) -> nn.Module:
    optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE, weight_decay=1e-3)
    for images, labels in batches(x, y, epochs, "plain"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net


def read_splits(
    data: str, preprocessing: Preprocessing, limit: int | None
) -> tuple[Splits, list[str]]:
    """Also the class names. A split that the data lacks is cut from its training images."""
    given = read_images(data, preprocessing)
    splits = {name: (images.pixels, images.labels) for name, images in given.items()}
    pixels, labels = splits["train"]
    rest = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for name, share in (("val", 0.1), ("test", 0.2)):
        if name not in splits:
            count = max(2, int(share * len(labels)))
            splits[name], rest = (pixels[rest[:count]], labels[rest[:count]]), rest[count:]
    if len(rest) < 2:
        raise ValueError(f"{len(labels)} images leave too few to train on; add more")
    return splits | {"train": (pixels[rest[:limit]], labels[rest[:limit]])}, given[
        "train"
    ].class_names


def start_folder(options: argparse.Namespace, splits: Splits, class_names: list[str]) -> None:
    """The splits go beside the models, so that an analysis sees the very same images."""
    settings = {k: v for k, v in vars(options).items() if k not in ("seeds", "out")}
    file = options.out / "settings.json"
    if any(options.out.glob("*")) and not (
        file.exists() and json.loads(file.read_text()) == settings
    ):
        raise ValueError(f"{options.out} holds other work; choose another --out")
    options.out.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(settings, indent=2))
    arrays = {"class_names": np.array(class_names)}
    for name, (pixels, labels) in splits.items():
        arrays |= {f"x_{name}": pixels.permute(0, 2, 3, 1).numpy(), f"y_{name}": labels.numpy()}
    np.savez(options.out / "data.npz", **arrays)


def compare(options: argparse.Namespace) -> pd.DataFrame:
    """Scores on the test images: a row for each seed and method, with and without a temperature."""
    preprocessing = Preprocessing(options.size, mean=(0.5,) * 3, std=(0.25,) * 3)
    splits, class_names = read_splits(options.data, preprocessing, options.train_limit)
    inputs = {name: (preprocessing(pixels), labels) for name, (pixels, labels) in splits.items()}
    shifts = paper_figures.shifted_sets(*splits["test"], preprocessing)
    foreign = preprocessing(read_images(options.foreign, preprocessing)["train"].pixels[:500])
    architecture = models.Architecture(options.model, len(class_names))
    if options.out:
        start_folder(options, splits, class_names)

    rows, answers = [], {}
    betas = {"plain": None, "SVI": 0.0} | ({"SVI-AvUC": options.beta} if options.beta else {})
    for seed, (method, beta) in product(options.seeds, betas.items()):
        pyro.set_rng_seed(seed)
        net = models.build_network(architecture)
        if beta is None:
            model = train_plain(net, *inputs["train"], options.epochs)
        else:
            model = train(net, *inputs["train"], beta, options.epochs)
            model.sampling = Sampling(num_samples=options.draws)
        sets = [predict(model, data) for data in (inputs["test"], *shifts, foreign)]
        results = {method: (1.0, sets)}
        name, fit = ("temperature", fit_temperature) if beta is None else ("AvUTS", fit_avuts)
        try:
            model.calibration = fitted = fit(predict(model, inputs["val"]))
            results[f"{method} + {name}"] = fitted.temperature, list(map(fitted.apply, sets))
        except ValueError as error:  # It needs both right and wrong answers.
            print(f"{method}, seed {seed}, has no {name}: {error}", file=sys.stderr)
        for label, (temperature, (clean, *shifted, _)) in results.items():
            row = {"method": label, "seed": seed, "T": temperature}
            for column, score in SCORES.items():
                row[column] = score(clean)
                row[f"shift {column}"] = score(clean.concatenate(shifted))
            rows.append(row)
            answers.setdefault(label, results[label][1])
        if options.out and beta is not None:
            file = options.out / f"{method.lower()}-{seed}.safetensors"
            save(file, model, class_names=class_names, preprocessing=preprocessing)
    if options.out:
        pd.DataFrame(rows).to_csv(options.out / "results.csv", index=False)
        paper_figures.write(answers, options.out)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=SAMPLE, help="class folders, a table, .npz or a name")
    parser.add_argument("--model", default="resnet8", choices=models.ARCHITECTURES)
    parser.add_argument("--size", type=int, default=32, help="in pixels; 16 with no --data")
    parser.add_argument("--beta", type=float, default=1.0, help="the weight of the AvUC term")
    parser.add_argument("--epochs", type=int, default=6, help="30 with no --data")
    parser.add_argument("--train-limit", type=int, help="the most images; 2,000 with no --data")
    parser.add_argument("--foreign", default="digits", help="images of other classes, as --data")
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, help="a folder for the models, images and scores")
    if parser.parse_args().data == SAMPLE:
        parser.set_defaults(size=16, epochs=30, train_limit=2000)
    options = parser.parse_args()
    if min(options.epochs, options.draws, options.size) < 1 or not 0 <= options.beta < np.inf:
        parser.error("--epochs, --draws and --size must be at least 1, and --beta at least 0")
    try:
        results = compare(options)
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error

    by_method = results.drop(columns="seed").groupby("method", sort=False)
    print(by_method.mean().round(3).to_string())
    if len(options.seeds) > 1:
        print(f"\nStandard deviations over the seeds\n{by_method.std().round(3).to_string()}")


if __name__ == "__main__":
    main()
