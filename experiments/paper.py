"""The CIFAR-10 comparison of Krishnan and Tickoo (NeurIPS 2020), beside their published figures.

It trains SVI and SVI-AvUC with the recipe `cifar10-paper` on all 50,000 training images; or with
--checkpoint, scores a ResNet-20 that bayesian-torch saved. 2,000 test images fit the temperatures,
and the other 8,000 are scored. Run it again to resume.
"""

import argparse
import warnings
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from safetensors.torch import load_file

from bayes_avu import (
    CORRUPTIONS,
    Preprocessing,
    corrupt,
    fit_avuts,
    fit_temperature,
    from_bayesian_torch,
    metrics,
    models,
    predict,
    read_images,
    runs,
)
from bayes_avu.errors import TemperatureBoundWarning

RECIPE = "cifar10-paper"
METHODS = ("svi", "svi-avuc")
PREPROCESSING = Preprocessing(32, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TEMPERATURES = {
    "NLL": fit_temperature,
    "paper's AvUTS": partial(fit_avuts, objective="paper"),
    "our AvUTS": fit_avuts,
}
# In percent, for CIFAR-10 against SVHN.
PUBLISHED_AUROC = {
    ("svi", "none"): 93.94,
    ("svi", "NLL"): 90.81,
    ("svi", "paper's AvUTS"): 93.79,
    ("svi-avuc", "none"): 99.35,
}
FIGURES = (metrics.accuracy, metrics.ece, metrics.uce)


def scaled_schedule(epochs: int) -> dict[str, Any]:
    """The paper's schedule, squeezed into `epochs`. The learning rate falls at whole epochs."""
    paper = runs.settings(RECIPE)
    share = epochs / paper["training.epochs"]
    return {
        "training.epochs": epochs,
        "training.milestones": [max(1, round(at * share)) for at in paper["training.milestones"]],
        "avuc.refit_epochs": paper["avuc.refit_epochs"] * share,
    }


def trained(method: str, options: argparse.Namespace) -> Any:
    settings = scaled_schedule(options.epochs) | {
        "method": method,
        "seed": options.seed,
        "data.path": options.data,
        "data.cut_from": "test",
        "data.validation": 0.2,
        "model.pretrained": options.pretrained,
        "posterior.moped_delta": options.moped_delta,
        "prediction.draws": options.draws,
        "prediction.views": False,
        "calibration.gate": 0,
    }
    return runs.train(RECIPE, set=settings, out=options.out / method, device=options.device).model


def published(file: Path) -> Any:
    bnn = from_bayesian_torch(models.resnet20(), load_file(file), dataset_size=50_000)
    bnn.preprocessing = PREPROCESSING
    return bnn


def rows_of(method: str, model: Any, options: argparse.Namespace) -> list[dict[str, Any]]:
    """One for each temperature, in percent."""

    def answer(pixels: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        return predict(model, (model.preprocessing(pixels), labels), num_samples=options.draws)

    pixels, labels, *_ = read_images(options.data, model.preprocessing)["test"]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, test = order.tensor_split([len(order) // 5])
    validation = answer(pixels[held_out], labels[held_out])
    clean = answer(pixels[test], labels[test])
    samples = cycle(test.split(options.shift_limit))
    by_level: dict[int, list] = {level: [] for level in range(1, 6)}
    for level, name in product(by_level, CORRUPTIONS):
        rows = next(samples)
        by_level[level].append(answer(corrupt(pixels[rows], name, level), labels[rows]))
    shifted = [parts[0].concatenate(parts) for parts in by_level.values()]
    foreign = answer(list(read_images(options.ood, model.preprocessing).values())[-1].pixels)

    with warnings.catch_warnings(action="ignore", category=TemperatureBoundWarning):
        calibrations = {name: fit(validation) for name, fit in TEMPERATURES.items()}
    table = []
    for name, calibration in {"none": None, **calibrations}.items():
        apply = calibration.apply if calibration else lambda prediction: prediction
        figures = {metric.__name__: metric(apply(clean)) for metric in FIGURES}
        for metric in FIGURES:
            figures[f"shift_{metric.__name__}"] = fmean(metric(apply(each)) for each in shifted)
        figures["ood_auroc"] = metrics.detection_scores(apply(clean), apply(foreign)).auroc
        row = {"method": method, "fit": name, "T": round(getattr(calibration, "temperature", 1), 2)}
        row |= {column: round(100 * figure, 2) for column, figure in figures.items()}
        table.append(row | {"published_svhn_auroc": PUBLISHED_AUROC.get((method, name))})
    return table


def main() -> None:
    paper = runs.settings(RECIPE)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="class folders; by default, downloaded")
    parser.add_argument("--ood", default="svhn", help="out-of-distribution images, as --data")
    parser.add_argument("--pretrained", help="the published ResNet-20, where the authors start")
    parser.add_argument("--moped-delta", type=float, default=0.2, help="with --pretrained")
    parser.add_argument("--checkpoint", type=Path, help="bayesian-torch's, as a safetensors file")
    parser.add_argument("--epochs", type=int, default=paper["training.epochs"])
    parser.add_argument("--draws", type=int, default=paper["prediction.draws"])
    parser.add_argument("--shift-limit", type=int, default=8000, help="images per corrupted set")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default="runs/paper")
    options = parser.parse_args()
    usual = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    try:
        for method in [options.checkpoint.stem] if options.checkpoint else options.methods:
            model = (
                published(options.checkpoint) if options.checkpoint else trained(method, options)
            )
            model.to(usual if options.device == "auto" else options.device)
            rows += rows_of(method, model, options)
            pd.DataFrame(rows).to_csv(options.out / "paper.csv", index=False)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
