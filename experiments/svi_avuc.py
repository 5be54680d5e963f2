"""Train a Bayesian ResNet with stock pyro.infer.SVI, with and without the AvUC term.

`train` is the loop to copy. With --out, analyze_posterior.py can read the result.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from torch import Tensor
from tqdm import tqdm

from bayes_avu import (
    AvUCElbo,
    BayesianClassifier,
    Preprocessing,
    Sampling,
    fit_avuts,
    metrics,
    models,
    predict,
    read_images,
    save,
)

BATCH_SIZE = 128
LEARNING_RATE = 0.01
SAMPLE = "fashion-mnist-sample"
SCORES = {"accuracy": metrics.accuracy, "ECE": metrics.ece, "UCE": metrics.uce}

Splits = dict[str, tuple[Tensor, Tensor]]
"""For `train`, `val` and `test`: uint8 `[image, 3, size, size]` pixels and `[image]` labels."""


def train(
    net: torch.nn.Module, x: Tensor, y: Tensor, beta: float, epochs: int
) -> BayesianClassifier:
    """`x` is `[example, 3, size, size]`, standardised, and `y` is `[example]`."""
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH_SIZE)]
    batches = [rows for rows in batches if len(rows) > 1]  # BatchNorm needs two examples.

    # The default kl_weight of 0.1 tempers the posterior; 1 is the exact ELBO.
    bnn = BayesianClassifier(net, dataset_size=len(x))
    # The warm-up learns the threshold. The default one would outlast a short run.
    elbo = AvUCElbo(beta, warmup_steps=len(batches) // 3)
    one_cycle = {"max_lr": LEARNING_RATE, "total_steps": len(batches)}
    schedule = pyro.optim.OneCycleLR({"optimizer": torch.optim.Adam, "optim_args": {}, **one_cycle})
    svi = pyro.infer.SVI(bnn.model, bnn.guide, schedule, elbo)

    applied = False
    for rows in tqdm(batches, f"β = {beta:g}", unit="step", disable=None):
        flipped = torch.rand(len(rows), 1, 1, 1) < 0.5
        svi.step(torch.where(flipped, x[rows].flip(-1), x[rows]), y[rows])
        schedule.step()
        applied |= elbo.terms.avuc > 0
    if beta and not applied:
        print("The AvUC term never applied: its warm-up did not end. Add epochs.", file=sys.stderr)
    return bnn


def read_splits(data: str, preprocessing: Preprocessing) -> tuple[Splits, list[str]]:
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
    return splits | {"train": (pixels[rest], labels[rest])}, given["train"].class_names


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
    """Scores on the test images: a row for each seed and method, with and without AvUTS."""
    preprocessing = Preprocessing(options.size, mean=(0.5,) * 3, std=(0.25,) * 3)
    splits, class_names = read_splits(options.data, preprocessing)
    inputs = {name: (preprocessing(pixels), labels) for name, (pixels, labels) in splits.items()}
    architecture = models.Architecture(options.model, len(class_names))
    if options.out:
        start_folder(options, splits, class_names)

    rows, betas = [], {"SVI": 0.0, "SVI-AvUC": options.beta} if options.beta else {"SVI": 0.0}
    for seed in options.seeds:
        for method, beta in betas.items():
            pyro.set_rng_seed(seed)
            bnn = train(models.build_network(architecture), *inputs["train"], beta, options.epochs)
            bnn.sampling = Sampling(num_samples=options.draws)
            validation, test = predict(bnn, inputs["val"]), predict(bnn, inputs["test"])
            results = {method: (1.0, test)}
            try:
                bnn.calibration = avuts = fit_avuts(validation)
                results[f"{method} + AvUTS"] = avuts.temperature, avuts.apply(test)
            except ValueError as error:  # It needs both right and wrong answers.
                print(f"{method}, seed {seed}, has no AvUTS: {error}", file=sys.stderr)
            for name, (temperature, result) in results.items():
                scores = {column: score(result) for column, score in SCORES.items()}
                rows.append({"method": name, "seed": seed, "T": temperature, **scores})
            if options.out:
                file = options.out / f"{method.lower()}-{seed}.safetensors"
                save(file, bnn, class_names=class_names, preprocessing=preprocessing)
                pd.DataFrame(rows).to_csv(options.out / "results.csv", index=False)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=SAMPLE, help="class folders, a table, .npz or a name")
    parser.add_argument("--model", default="resnet8", choices=models.ARCHITECTURES)
    parser.add_argument("--size", type=int, default=32, help="in pixels; 16 with no --data")
    parser.add_argument("--beta", type=float, default=1.0, help="the weight of the AvUC term")
    parser.add_argument("--epochs", type=int, default=6, help="4 with no --data")
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, help="a folder for the models, images and scores")
    if parser.parse_args().data == SAMPLE:
        parser.set_defaults(size=16, epochs=4)
    options = parser.parse_args()
    if min(options.epochs, options.draws, options.size) < 1 or not 0 <= options.beta < np.inf:
        parser.error("--epochs, --draws and --size must be at least 1, and --beta at least 0")
    try:
        results = compare(options)
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error

    print(f"{'':18}{'T':>5}" + "".join(f"{column:>14}" for column in SCORES))
    for method, rows in results.groupby("method", sort=False):
        cells = [f"{rows[column].mean():.2%}" for column in SCORES]
        if len(rows) > 1:
            cells = [f"{rows[c].mean():.2%}±{100 * rows[c].std():.2f}" for c in SCORES]
        print(f"{method:18}{rows['T'].mean():5.2f}" + "".join(f"{cell:>14}" for cell in cells))
    if len(options.seeds) > 1:
        print("Means ± standard deviations over the seeds.")


if __name__ == "__main__":
    main()
