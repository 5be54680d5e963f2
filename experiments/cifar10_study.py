"""The controlled CIFAR-10 study: every method at one budget and augmentation, over three seeds.

Each finished run adds its rows to the CSV files, and rows that are there are not made again. So it
resumes on any machine, and several copies with different --methods can run side by side.
"""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from scipy.optimize import brentq

from bayes_avu import Calibration, fit_deferral, fit_threshold
from bayes_avu.workflow.evaluation import evaluate, read_evaluation
from bayes_avu.workflow.methods import METHODS
from bayes_avu.workflow.recipe_files import parse_overrides, read_recipe
from bayes_avu.workflow.reuse import reuse
from bayes_avu.workflow.run_folder import Fitted, RunFolder, write_table
from bayes_avu.workflow.runtime import choose_device
from bayes_avu.workflow.summary import mean_score
from bayes_avu.workflow.training import train

SEEDS = (0, 1, 2)
# Settings were chosen on validation images with these alone. The other 12 are reported apart.
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "contrast", "spatter")

COMMON = {
    "augmentation.heavy_share": 0.25,
    "avuc.beta": 3.0,
    "avuc.threshold": 1.6,
    "prediction.draws": 16,
    "evaluation.shift_limit": 200,
}
TRACKS = {
    # The published network saw every training image, so validation data comes from the test split.
    "pretrained": {
        "model.name": "resnet20",
        "training.epochs": 2,
        "data.cut_from": "test",
        "data.validation": 0.2,
    },
    "scratch": {"model.name": "resnet8", "training.epochs": 10},
}
ABLATIONS = {
    "svi-light-augmentation": {"method": "svi", "augmentation.heavy_share": 0.0},
    "svi-avuc-shared-batchnorm": {"method": "svi-avuc", "prediction.batchnorm": "shared"},
    "svi-avuc-paper-settings": {
        "method": "svi-avuc",
        "avuc.variant": "paper",
        "avuc.threshold": 1.0,
        "avuc.refit_epochs": 6,
        "posterior.kl_weight": 0.0,
        "posterior.init_scale": 0.126928,
        "posterior.moped_delta": 0.5,
        "prediction.batchnorm": "shared",
    },
}
MATCHED = "svi-matched-confidence"
TRAINED = ("svi-avuc", "svi", "vanilla", "vanilla-avuc", "dropout", "ensemble", *ABLATIONS)

# Each column's kind of set and figure.
FIGURES = {
    **{name: ("clean", name) for name in ("accuracy", "ece", "uce", "nll")},
    **{f"shift_{name}": ("shift", name) for name in ("accuracy", "ece", "uce", "nll")},
    "error_auroc": ("shift", "error_auroc"),
    "ood_auroc": ("ood", "entropy_auroc"),
    "clean_error_auroc": ("clean", "error_auroc"),
    "confidence": ("clean", "mean_confidence"),
}


def read_rows(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@dataclass
class Study:
    options: argparse.Namespace
    track: str

    def table(self, method: str) -> Path:
        return self.options.results / (
            "cifar10.csv" if method in METHODS else "cifar10_ablations.csv"
        )

    def is_done(self, method: str, seed: int) -> bool:
        done = {(r["track"], r["method"], r["seed"]) for r in read_rows(self.table(method))}
        return (self.track, method, str(seed)) in done

    def folder(self, name: str, seed: int) -> RunFolder:
        return RunFolder(self.options.work / self.track / f"{name}-{seed}")

    def trained(self, name: str, seed: int) -> RunFolder:
        folder, device = self.folder(name, seed), choose_device(self.options.device)
        if name == "ensemble":
            reuse([self.trained("vanilla", each).path for each in SEEDS], {}, folder.path, device)
        elif name == "svi-avuc-shared-batchnorm":
            reuse([self.trained("svi-avuc", seed).path], ABLATIONS[name], folder.path, device)
        else:
            keys = COMMON | TRACKS[self.track] | ABLATIONS.get(name, {"method": name})
            keys |= {
                "seed": seed,
                "data.path": self.options.data,
                "evaluation.ood": [self.options.ood],
            }
            if self.track == "pretrained":
                keys["model.pretrained"] = self.options.checkpoint
            train(read_recipe(None, keys | self.options.overrides), folder.path, device)
        return folder

    def match_confidence(self, svi: RunFolder, seed: int) -> None:
        """Add the temperature that makes SVI as confident as SVI-AvUC on validation images."""
        rival = self.folder("svi-avuc", seed)
        if not rival.validation_file.exists():
            rival = self.trained("svi-avuc", seed)
        record, logits = svi.read_record(), svi.read_validation()
        target = rival.read_validation().confidence.mean().item()
        temperature = brentq(
            lambda t: Calibration(t, 0).apply(logits).confidence.mean().item() - target, 0.01, 100
        )
        matched = Calibration(temperature, 0).apply(logits)
        calibration = Calibration(temperature, fit_threshold(matched))
        record.fitted[MATCHED] = Fitted(calibration, fit_deferral(matched, review_budget=0.1), [])
        svi.write_record(record)

    def add(self, path: Path, rows: list[dict[str, Any]]) -> None:
        def key(row: dict[str, Any]) -> tuple[str, ...]:
            return tuple(
                str(row.get(k)) for k in ("track", "method", "seed", "corruption", "level")
            )

        with FileLock(self.options.work / "results.lock"):
            merged = {key(row): row for row in read_rows(path) + rows}
            write_table(path, [merged[k] for k in sorted(merged)], list(rows[0]))

    def record(self, folder: RunFolder, name: str, seed: int) -> None:
        record, sets = folder.read_record(), read_evaluation(folder)["sets"]
        unseen = [entry for entry in sets if entry["set"] not in TUNING_CORRUPTIONS]
        # The run's own method comes last, since its row marks the run as done.
        for method in [record.recipe.method] if name in ABLATIONS else reversed(record.fitted):
            label = name if name in ABLATIONS else method
            identity = {"track": self.track, "method": label, "seed": seed}
            each_set = [
                identity
                | {"corruption": entry["set"], "level": entry["level"]}
                | {k: round(entry["scores"][method][k], 4) for k in ("accuracy", "ece", "uce")}
                for entry in sets
                if entry["kind"] != "ood"
            ]
            figures = {
                column: mean_score(sets, method, *source) for column, source in FIGURES.items()
            }
            for figure in ("accuracy", "ece", "uce"):
                figures[f"untuned_shift_{figure}"] = mean_score(unseen, method, "shift", figure)
            figures["temperature"] = record.fitted[method].calibration.temperature
            rounded = {column: value and round(value, 5) for column, value in figures.items()}
            self.add(self.options.results / "cifar10_sets.csv", each_set)
            self.add(self.table(label), [identity | rounded])

    def run(self, name: str, seed: int) -> None:
        left_out = self.track == "pretrained" and name in ("dropout", "ensemble")
        if left_out or (name == "ensemble" and seed != SEEDS[0]) or self.is_done(name, seed):
            return
        folder = self.trained(name, seed)
        if name == "svi":
            self.match_confidence(folder, seed)
        evaluate(folder.path, choose_device(self.options.device))
        self.record(folder, name, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="CIFAR-10")
    parser.add_argument("--ood", required=True, help="CIFAR-100 test images")
    parser.add_argument("--checkpoint", help="the published ResNet-20, as safetensors")
    parser.add_argument("--work", type=Path, default="runs/cifar10-study")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--tracks", nargs="+", choices=TRACKS, default=list(TRACKS))
    parser.add_argument("--methods", nargs="+", choices=TRAINED, default=TRAINED)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE; use other --results")
    options = parser.parse_args()
    if "pretrained" in options.tracks and not options.checkpoint:
        parser.error("the pretrained track needs --checkpoint")
    options.overrides = parse_overrides(options.set)
    for track in options.tracks:
        for seed in options.seeds:
            for name in options.methods:
                Study(options, track).run(name, seed)


if __name__ == "__main__":
    main()
