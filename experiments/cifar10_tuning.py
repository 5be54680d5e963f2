"""Score settings for the CIFAR-10 study on validation images, under 4 of the 16 corruptions.

Each trial is one argument, such as "method=svi-avuc avuc.beta=3", and adds a row to
cifar10_tuning.csv. No test image and no foreign image is predicted.
"""

import argparse
import itertools
import time

import torch
from cifar10_protocol import (
    TRACKS,
    TUNING_CORRUPTIONS,
    add_rows,
    common_parser,
    read_rows,
    require_checkpoint,
    track_settings,
)
from shared_warmup import train_sharing_warmup

from bayes_avu import Prediction, corrupt, fit_avuts, metrics, predict, runs

DRAWS = 4
SCORES = {"accuracy": metrics.accuracy, "ece": metrics.ece, "uce": metrics.uce}


def shifted_validation(run: runs.Run, device: str) -> list[Prediction]:
    """One prediction for each tuning corruption and level, each on its own sample of images."""
    usual = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model, limit = (
        run.model.to(usual if device == "auto" else device),
        run.settings["evaluation.shift_limit"],
    )
    pixels, labels = map(torch.cat, zip(*map(run.images, ("calibration", "deferral")), strict=True))
    shuffler, predictions = torch.Generator().manual_seed(0), []
    for name, level in itertools.product(TUNING_CORRUPTIONS, range(1, 6)):
        chosen = torch.randperm(len(labels), generator=shuffler)[:limit]
        inputs = model.preprocessing(corrupt(pixels[chosen], name, level))
        predictions.append(predict(model, (inputs, labels[chosen])))
    return predictions


def scores(clean: Prediction, shifted: list[Prediction]) -> dict[str, float]:
    row = {name: score(clean) for name, score in SCORES.items()}
    row["confidence"] = clean.confidence.mean().item()
    for name, score in (SCORES | {"error_auroc": metrics.error_auroc}).items():
        row[f"shift_{name}"] = sum(map(score, shifted)) / len(shifted)
    avuts = fit_avuts(clean)
    row["avuts_ece"] = metrics.ece(avuts.apply(clean))
    row["avuts_shift_ece"] = sum(metrics.ece(avuts.apply(each)) for each in shifted) / len(shifted)
    return {name: round(value, 4) for name, value in row.items()}


def run_trial(options: argparse.Namespace, trial: str) -> None:
    table, identity = options.results / "cifar10_tuning.csv", (options.track, trial)
    if identity in {(row["track"], row["trial"]) for row in read_rows(table)}:
        return
    started, device = time.monotonic(), options.device
    folder = options.work / "tuning" / options.track / trial.replace(" ", ",")
    settings = track_settings(options, options.track, {"prediction.draws": DRAWS}, *trial.split())
    run = train_sharing_warmup(settings, folder, device, options.work / "warm-ups")
    row = scores(run.validation, shifted_validation(run, device))
    row["minutes"] = round((time.monotonic() - started) / 60, 1)
    named = {"track": options.track, "trial": trial}
    add_rows(table, [named | row], tuple(named), options.work)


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
