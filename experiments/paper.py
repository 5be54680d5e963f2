"""The CIFAR-10 protocol of Krishnan and Tickoo (NeurIPS 2020), beside their published figures.

It trains SVI and SVI-AvUC with the recipe `cifar10-paper` on all 50,000 training images. 2,000 test
images fit the temperatures, and the other 8,000 are scored. Run it again to resume. Two copies with
one --methods each can run side by side.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from study.answers import Answers, Place
from study.protocol import add_rows

from bayes_avu import fit_avuts, fit_temperature, metrics, runs

RECIPE = "cifar10-paper"
METHODS = ("svi", "svi-avuc")
TEMPERATURES = {
    "NLL": fit_temperature,
    "AvUTS": partial(fit_avuts, objective="paper"),
    "balanced AvUTS": partial(fit_avuts, objective="balanced"),
}
# In percent, for CIFAR-10 against SVHN.
PUBLISHED_AUROC = {
    ("svi", "none"): 93.94,
    ("svi", "NLL"): 90.81,
    ("svi", "AvUTS"): 93.79,
    ("svi-avuc", "none"): 99.35,
}
FIGURES = {"accuracy": metrics.accuracy, "ece": metrics.ece, "uce": metrics.uce}


class PaperAnswers(Answers):
    """On test images, under every corruption."""

    def places(self) -> Iterator[Place]:
        settings = self.run.settings
        return product(settings["evaluation.corruptions"], settings["evaluation.levels"])


def scaled_schedule(epochs: int) -> dict[str, Any]:
    """The paper's schedule, squeezed into `epochs`. The learning rate falls at whole epochs."""
    paper = runs.settings(RECIPE)
    share = epochs / paper["training.epochs"]
    return {
        "training.epochs": epochs,
        "training.milestones": [max(1, round(at * share)) for at in paper["training.milestones"]],
        "avuc.refit_epochs": paper["avuc.refit_epochs"] * share,
    }


def trained(method: str, options: argparse.Namespace) -> runs.Run:
    settings = scaled_schedule(options.epochs) | {
        "method": method,
        "seed": options.seed,
        "data.path": options.data,
        "data.cut_from": "test",
        "data.validation": 0.2,
        "prediction.draws": options.draws,
        "calibration.gate": 0,
        "evaluation.ood": [options.ood],
        "evaluation.shift_limit": options.shift_limit,
    }
    return runs.train(RECIPE, set=settings, out=options.out / method, device=options.device)


def rows_of(run: runs.Run, device: str) -> list[dict[str, Any]]:
    """One for each temperature, in percent. The run's folder keeps what was predicted."""
    method = run.settings["method"]
    answers = PaperAnswers(run, device)
    foreign = answers.out_of_distribution(run.settings["evaluation.ood"][0])
    calibrations = {"none": run.methods[method].calibration}
    calibrations |= {name: fit(run.validation) for name, fit in TEMPERATURES.items()}
    rows = []
    for name, calibration in calibrations.items():
        clean = calibration.apply(answers.clean)
        shifted = [calibration.apply(each).outcomes for each in answers.shifted.values()]
        figures = {column: metric(clean) for column, metric in FIGURES.items()}
        for column, metric in FIGURES.items():
            figures[f"shift_{column}"] = fmean(map(metric, shifted))
        figures["ood_auroc"] = metrics.detection_scores(clean, calibration.apply(foreign)).auroc
        row = {"method": method, "epochs": run.settings["training.epochs"], "fit": name}
        row["temperature"] = round(calibration.temperature, 2)
        row |= {column: round(100 * figure, 2) for column, figure in figures.items()}
        rows.append(row | {"published_svhn_auroc": PUBLISHED_AUROC.get((method, name), "")})
    return rows


def main() -> None:
    paper = runs.settings(RECIPE)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="class folders; by default, downloaded")
    parser.add_argument("--ood", default="svhn", help="out-of-distribution images")
    parser.add_argument("--epochs", type=int, default=paper["training.epochs"])
    parser.add_argument("--draws", type=int, default=paper["prediction.draws"])
    parser.add_argument("--shift-limit", type=int, default=8000, help="images per corrupted set")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, default="runs/paper")
    options = parser.parse_args()
    try:
        for method in options.methods:
            rows = rows_of(trained(method, options), options.device)
            add_rows(options.out / "paper.csv", rows, ("method", "fit"), options.out)
    except ValueError as error:
        parser.error(str(error))
    print((options.out / "paper.csv").read_text())


if __name__ == "__main__":
    main()
