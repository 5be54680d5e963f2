"""The controlled CIFAR-10 study: every method at one budget and augmentation, over three seeds.

Each finished run adds its rows to the CSV files, and rows that are there are not made again. So it
resumes on any machine, and several copies with different --tracks or --seeds can run side by side.
"""

import argparse
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from cifar10_protocol import (
    SEEDS,
    TRACKS,
    TUNING_CORRUPTIONS,
    Row,
    add_rows,
    common_parser,
    read_rows,
    require_checkpoint,
    seeds_of,
    track_settings,
)
from scipy.optimize import brentq
from shared_warmup import train_sharing_warmup

from bayes_avu import Calibration, fit_deferral, fit_threshold, metrics, runs

ABLATIONS = {
    "vanilla-light-augmentation": {"method": "vanilla", "augmentation.heavy_share": 0.0},
    "svi-avuc-shared-batchnorm": {"prediction.batchnorm": "shared"},
    "svi-avuc-paper-settings": {
        "method": "svi-avuc",
        "avuc.variant": "paper",
        "avuc.beta": 3.0,
        "avuc.threshold": 1.0,
        "avuc.warmup_epochs": 0,
        "avuc.refit_epochs": 6,
        "posterior.kl_weight": 0.0,
        "posterior.init_scale": 0.126928,
        "posterior.moped_delta": 0.5,
        "training.batch_size": 107,
        "training.learning_rate": 0.001189,
        "training.head_factor": 1,
        "training.schedule": "steps",
        "prediction.batchnorm": "shared",
    },
}
MATCHED = "svi-matched-confidence"
MAIN_RUNS = ("svi-avuc", "svi", "vanilla", "vanilla-avuc", "dropout", "ensemble")
RELABELLINGS = 20

# Each column's kind of set and figure.
FIGURES = {
    **{name: ("clean", name) for name in ("accuracy", "ece", "uce", "nll")},
    **{f"shift_{name}": ("shift", name) for name in ("accuracy", "ece", "uce", "nll")},
    "error_auroc": ("shift", "error_auroc"),
    "ood_auroc": ("ood", "entropy_auroc"),
    "clean_error_auroc": ("clean", "error_auroc"),
    "confidence": ("clean", "mean_confidence"),
}


def ece_if_calibrated(outcomes: Any) -> float:
    """The ECE that chance alone gives: each answer is made right as often as it claims to be."""
    chance = torch.rand(RELABELLINGS, len(outcomes), generator=torch.Generator().manual_seed(0))
    relabelled = outcomes.predicted.where(chance < outcomes.confidence, -1)
    return fmean(metrics.ece(replace(outcomes, labels=labels)) for labels in relabelled)


@dataclass
class Study:
    options: argparse.Namespace
    track: str

    def table(self, method: str) -> Path:
        return self.options.results / (
            "cifar10.csv" if method in runs.METHODS else "cifar10_ablations.csv"
        )

    def is_done(self, method: str, seed: int) -> bool:
        done = {(r["track"], r["method"], r["seed"]) for r in read_rows(self.table(method))}
        return (self.track, method, str(seed)) in done

    def folder(self, name: str, seed: int) -> Path:
        return self.options.work / self.track / f"{name}-{seed}"

    def trained(self, name: str, seed: int) -> runs.Run:
        folder, device = self.folder(name, seed), self.options.device
        if name == "ensemble":
            members = [self.trained("vanilla", each) for each in SEEDS]
            return runs.train(from_=members, out=folder, device=device)
        if name == "svi-avuc-shared-batchnorm":
            parent = self.trained("svi-avuc", seed)
            return runs.train(from_=parent, set=ABLATIONS[name], out=folder, device=device)
        changes = {"method": name, "seed": seed, "evaluation.ood": [self.options.ood]}
        settings = track_settings(self.options, self.track, changes | ABLATIONS.get(name, {}))
        return train_sharing_warmup(settings, folder, device, self.options.work / "warm-ups")

    def match_confidence(self, svi: runs.Run, seed: int) -> None:
        """Add the temperature that makes SVI as confident as SVI-AvUC on validation images."""
        logits, target = svi.validation, self.trained("svi-avuc", seed).validation.confidence.mean()
        temperature = brentq(
            lambda t: float(Calibration(t, 0).apply(logits).confidence.mean() - target), 0.01, 100
        )
        matched = Calibration(temperature, 0).apply(logits)
        calibration = Calibration(temperature, fit_threshold(matched))
        svi.add_method(MATCHED, calibration, fit_deferral(matched, review_budget=0.1))

    def record(self, run: runs.Run, name: str, seed: int, cpu_minutes: float) -> None:
        fitted, sets, own = run.methods, run.sets, run.settings["method"]
        corrupted = [entry for entry in sets if entry["level"]]
        unseen = [entry for entry in corrupted if entry["set"] not in TUNING_CORRUPTIONS]
        shifted = list(map(run.outcomes, corrupted))
        # The run's own method comes last, since its row marks the run as done.
        for method in [own] if name in ABLATIONS else reversed(fitted):
            label = name if name in ABLATIONS else method
            identity: Row = {"track": self.track, "method": label, "seed": seed}
            each_set = [
                identity
                | {"corruption": entry["set"], "level": entry["level"]}
                | {k: round(entry["scores"][method][k], 4) for k in ("accuracy", "ece", "uce")}
                for entry in sets
                if entry["kind"] != "ood"
            ]
            figures = {
                column: run.score(metric, kind, method)
                for column, (kind, metric) in FIGURES.items()
            }
            for figure in ("accuracy", "ece", "uce"):
                values = [entry["scores"][method][figure] for entry in unseen]
                figures[f"untuned_shift_{figure}"] = fmean(values) if values else None
            figures["chance_shift_ece"] = fmean(ece_if_calibrated(s[method]) for s in shifted)
            figures["temperature"] = fitted[method].calibration.temperature
            rounded = {column: value and round(value, 5) for column, value in figures.items()}
            rounded["cpu_minutes"] = round(cpu_minutes, 1) if method == own else 0
            table, work = self.options.results / "cifar10_sets.csv", self.options.work
            add_rows(table, each_set, (*identity, "corruption", "level"), work)
            add_rows(self.table(label), [identity | rounded], tuple(identity), work)

    def run(self, name: str, seed: int) -> None:
        wanted = SEEDS[:1] if name in ABLATIONS else seeds_of(self.track, name)
        if seed not in wanted or self.is_done(name, seed):
            return
        started = time.process_time()
        run = self.trained(name, seed)
        if name == "svi":
            self.match_confidence(run, seed)
        runs.evaluate(run, device=self.options.device)
        self.record(run, name, seed, (time.process_time() - started) / 60)


def main() -> None:
    parser, names = common_parser(__doc__), (*MAIN_RUNS, *ABLATIONS)
    parser.add_argument("--ood", required=True, help="CIFAR-100 test images")
    parser.add_argument("--tracks", nargs="+", choices=TRACKS, default=list(TRACKS))
    parser.add_argument("--methods", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    options = parser.parse_args()
    require_checkpoint(parser, options, options.tracks)
    for track in options.tracks:
        for seed in options.seeds:
            for name in options.methods:
                Study(options, track).run(name, seed)


if __name__ == "__main__":
    main()
