"""The controlled CIFAR-10 study: every method at one budget and augmentation, over three seeds.

Each finished run adds its rows to the CSV files, and rows that are there are not made again. So it
resumes on any machine, and several copies with different --tracks or --seeds can run side by side.
"""

import argparse
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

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
    track_recipe,
)
from scipy.optimize import brentq
from shared_warmup import train_sharing_warmup

from bayes_avu import Calibration, fit_deferral, fit_threshold, metrics
from bayes_avu._support.runtime import choose_device
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.evaluation.job import evaluate, read_evaluation
from bayes_avu.workflow.evaluation.summary import mean_score
from bayes_avu.workflow.store.fitted import Fitted
from bayes_avu.workflow.store.outcomes import read_outcomes
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.reuse import reuse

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


def ece_if_calibrated(outcomes: Outcomes) -> float:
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
            changes = {"method": name, "seed": seed, "evaluation.ood": [self.options.ood]}
            changes |= ABLATIONS.get(name, {})
            recipe = track_recipe(self.options, self.track, changes)
            train_sharing_warmup(recipe, folder.path, device, self.options.work / "warm-ups")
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

    def record(self, folder: RunFolder, name: str, seed: int, cpu_minutes: float) -> None:
        record, sets = folder.read_record(), read_evaluation(folder)["sets"]
        own = record.recipe.method
        unseen = [entry for entry in sets if entry["set"] not in TUNING_CORRUPTIONS]
        shifted = [read_outcomes(folder.path / e["outcomes"]) for e in sets if e["kind"] == "shift"]
        # The run's own method comes last, since its row marks the run as done.
        for method in [own] if name in ABLATIONS else reversed(record.fitted):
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
                column: mean_score(sets, method, *source) for column, source in FIGURES.items()
            }
            for figure in ("accuracy", "ece", "uce"):
                figures[f"untuned_shift_{figure}"] = mean_score(unseen, method, "shift", figure)
            figures["chance_shift_ece"] = fmean(ece_if_calibrated(s[method]) for s in shifted)
            figures["temperature"] = record.fitted[method].calibration.temperature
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
        folder = self.trained(name, seed)
        if name == "svi":
            self.match_confidence(folder, seed)
        evaluate(folder.path, choose_device(self.options.device))
        self.record(folder, name, seed, (time.process_time() - started) / 60)


def main() -> None:
    parser, runs = common_parser(__doc__), (*MAIN_RUNS, *ABLATIONS)
    parser.add_argument("--ood", required=True, help="CIFAR-100 test images")
    parser.add_argument("--tracks", nargs="+", choices=TRACKS, default=list(TRACKS))
    parser.add_argument("--methods", nargs="+", choices=runs, default=runs)
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    options = parser.parse_args()
    require_checkpoint(parser, options, options.tracks)
    for track in options.tracks:
        for seed in options.seeds:
            for name in options.methods:
                Study(options, track).run(name, seed)


if __name__ == "__main__":
    main()
