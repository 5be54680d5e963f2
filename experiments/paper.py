"""The CIFAR-10 protocol of Krishnan and Tickoo (NeurIPS 2020), beside their published figures.

It trains SVI and SVI-AvUC with the recipe `cifar10-paper` on all 50,000 training images. 2,000 test
images fit the temperatures, and the other 8,000 are scored. Run it again to resume. Two copies with
one --methods each can run side by side.
"""

import argparse
import csv
from functools import partial
from pathlib import Path
from typing import Any

from bayes_avu import fit_avuts, fit_temperature, runs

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
PERCENTAGES = {
    "accuracy": ("accuracy", "clean"),
    "ece": ("ece", "clean"),
    "uce": ("uce", "clean"),
    "shift_accuracy": ("accuracy", "shift"),
    "shift_ece": ("ece", "shift"),
    "shift_uce": ("uce", "shift"),
    "ood_auroc": ("entropy_auroc", "ood"),
}


def scaled_schedule(epochs: int) -> dict[str, Any]:
    """The paper's schedule, squeezed into `epochs`. The learning rate falls at whole epochs."""
    paper = runs.settings(RECIPE)
    share = epochs / paper["training.epochs"]
    return {
        "training.epochs": epochs,
        "training.milestones": [max(1, round(at * share)) for at in paper["training.milestones"]],
        "avuc.refit_epochs": paper["avuc.refit_epochs"] * share,
    }


def train_and_score(method: str, options: argparse.Namespace) -> None:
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
    run = runs.train(RECIPE, set=settings, out=options.out / method, device=options.device)
    for name, fit in TEMPERATURES.items():
        # No figure here depends on the deferral rule.
        run.add_method(name, fit(run.validation), run.methods[method].deferral)
    runs.evaluate(run, device=options.device)


def rows_of(run: runs.Run) -> list[dict[str, Any]]:
    method, epochs, rows = run.settings["method"], run.settings["training.epochs"], []
    for temperature, name in {"none": method, **{name: name for name in TEMPERATURES}}.items():
        row = {"method": method, "epochs": epochs, "fit": temperature}
        row["temperature"] = round(run.methods[name].calibration.temperature, 2)
        for column, (metric, kind) in PERCENTAGES.items():
            row[column] = round(100 * run.score(metric, kind, name), 2)
        rows.append(row | {"published_svhn_auroc": PUBLISHED_AUROC.get((method, temperature), "")})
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
            train_and_score(method, options)
    except ValueError as error:
        parser.error(str(error))

    scored = [options.out / name for name in METHODS]
    rows = [r for p in scored if (p / "evaluation.json").exists() for r in rows_of(runs.open(p))]
    with (options.out / "paper.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    print((options.out / "paper.csv").read_text())


if __name__ == "__main__":
    main()
