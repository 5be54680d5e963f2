"""The controlled CIFAR-10 study: every method at one budget and augmentation, over three seeds.

Each finished run adds its rows to the CSV files, and rows that are there are not made again. So it
resumes on any machine, and several copies with different --tracks or --seeds can run side by side.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from study.answers import Answers
from study.figures import CALIBRATIONS, Calibrated, posterior_figures, rounded
from study.held_out import HELD_OUT_FITS
from study.protocol import (
    SEEDS,
    TRACKS,
    Row,
    add_rows,
    common_parser,
    read_rows,
    require_checkpoint,
    seeds_of,
    track_settings,
)
from study.variants import ADAPTED, MAIN_RUNS, REPORTED, VARIANTS

from bayes_avu import metrics, runs


def label_of(name: str, calibration: str | None) -> str:
    """A method's own name if it has one, and otherwise `run+calibration`."""
    for label, method in runs.METHODS.items():
        if (method.trained_as, method.posthoc) == (name, calibration):
            return label
    return name if calibration is None else f"{name}+{calibration}"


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

    def trained(self, name: str, seed: int) -> runs.Run:
        folder, device = self.options.work / self.track / f"{name}-{seed}", self.options.device
        if name == "ensemble":
            members = [self.trained("vanilla", each) for each in SEEDS]
            return runs.train(from_=members, out=folder, device=device)
        if name == "svi-avuc-shared-batchnorm":
            parent = self.trained("svi-avuc", seed)
            return runs.train(from_=parent, set=VARIANTS[name], out=folder, device=device)
        changes = {"method": name, "seed": seed} | VARIANTS.get(name, {})
        settings = track_settings(self.options, self.track, changes)
        return runs.train(set=settings, out=folder, device=device)

    def add(self, label: str, seed: int, final: Calibrated, facts: Row) -> None:
        identity: Row = {"track": self.track, "method": label, "seed": seed}
        work, row = self.options.work, final.figures()
        row["set_size"] = len(next(iter(final.shifted.values())))
        add_rows(self.table(label), [identity | rounded(row | facts)], tuple(identity), work)

    def score(self, answers: Answers, name: str, seed: int, kind: str | None, cost: Row) -> None:
        label = label_of(name, kind)
        fit = (CALIBRATIONS | HELD_OUT_FITS)[kind](answers.halves[0], answers.perturbed)
        final, facts = Calibrated.of(answers, fit), posterior_figures(answers) | cost
        facts["temperature"] = fit.temperature
        if label in ADAPTED:
            self.add(f"{label}+adapt", seed, Calibrated(answers.adapted(fit)), facts)
        outside = fit.apply(answers.out_of_distribution(self.options.ood))
        facts["ood_auroc"] = metrics.detection_scores(final.clean, outside).auroc
        self.add(label, seed, final, facts)

    def run(self, name: str, seed: int) -> None:
        # The run's own row comes last, since it holds the time of all.
        kinds = [*(HELD_OUT_FITS if name == "svi" else ()), *reversed(CALIBRATIONS)]
        kinds = [kind for kind in kinds if not self.is_done(label_of(name, kind), seed)]
        if seed not in seeds_of(self.track, name) or not kinds:
            return
        started = time.process_time()
        answers = Answers(self.trained(name, seed), self.options.device)
        for kind in kinds:
            cost: dict[str, Any] = {"cpu_minutes": 0}
            if kind is None:
                cost["cpu_minutes"] = round((time.process_time() - started) / 60, 1)
            self.score(answers, name, seed, kind, cost)


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--ood", required=True, help="CIFAR-100 test images")
    parser.add_argument("--tracks", nargs="+", choices=TRACKS, default=list(REPORTED))
    parser.add_argument(
        "--methods", nargs="+", choices=(*MAIN_RUNS, *VARIANTS), help="by default, those reported"
    )
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    options = parser.parse_args()
    require_checkpoint(parser, options, options.tracks)
    for track in options.tracks:
        for seed in options.seeds:
            for name in options.methods or REPORTED.get(track, MAIN_RUNS):
                Study(options, track).run(name, seed)


if __name__ == "__main__":
    main()
