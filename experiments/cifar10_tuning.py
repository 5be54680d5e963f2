"""Score settings for the CIFAR-10 study on validation images, under 4 of the 16 corruptions.

Each trial is one argument, such as "method=svi-avuc avuc.beta=3", and adds a row to
cifar10_tuning.csv. Its figures are those after the adaptive temperature. No test image and no
out-of-distribution image is predicted.
"""

import argparse
import time

from study.answers import ValidationAnswers
from study.figures import CALIBRATIONS, Calibrated, posterior_figures, rounded
from study.protocol import (
    TRACKS,
    add_rows,
    common_parser,
    read_rows,
    require_checkpoint,
    track_settings,
)

from bayes_avu import runs

CHEAPER = {"prediction.draws": 4, "evaluation.shift_limit": 500}


def run_trial(options: argparse.Namespace, trial: str) -> None:
    table, identity = options.results / "cifar10_tuning.csv", (options.track, trial)
    if identity in {(row["track"], row["trial"]) for row in read_rows(table)}:
        return
    started, device = time.process_time(), options.device
    folder = options.work / "tuning" / options.track / trial.replace(" ", ",")
    settings = track_settings(options, options.track, CHEAPER, *trial.split())
    run = runs.train(set=settings, out=folder, device=device)
    answers = ValidationAnswers(run, device)
    fits = (CALIBRATIONS[name](answers.halves[0], answers.perturbed) for name in (None, "adaptive"))
    raw, row = (Calibrated.of(answers, fit).figures() for fit in fits)
    row |= {f"uncalibrated_{name}": raw[name] for name in ("ece", "shift_ece")}
    row |= posterior_figures(answers) | {"minutes": round((time.process_time() - started) / 60, 1)}
    named = {"track": options.track, "trial": trial}
    add_rows(table, [named | rounded(row)], tuple(named), options.work)


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("track", choices=TRACKS)
    parser.add_argument("trials", nargs="+", help="each a quoted list of KEY=VALUE")
    options = parser.parse_args()
    require_checkpoint(parser, options, [options.track])
    for trial in options.trials:
        run_trial(options, trial)


if __name__ == "__main__":
    main()
