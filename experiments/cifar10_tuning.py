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
    track_recipe,
)
from shared_warmup import train_sharing_warmup

from bayes_avu import Prediction, fit_avuts, load, metrics
from bayes_avu._support.runtime import choose_device
from bayes_avu.data.corruptions import LEVELS, corrupt
from bayes_avu.data.sources import open_source
from bayes_avu.workflow.config.recipe_files import parse_overrides
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.preparation import pixels_of, predict_pixels, recorded_split

DRAWS = 4
SCORES = {"accuracy": metrics.accuracy, "ece": metrics.ece, "uce": metrics.uce}


def shifted_validation(folder: RunFolder, device: torch.device) -> list[Prediction]:
    """One prediction for each tuning corruption and level, each on its own sample of images."""
    record, splits = folder.read_record(), folder.read_splits()
    recipe, model = record.recipe, load(folder.model_file).to(device)
    source = open_source(str(recipe.data.path), recipe.data.download_folder)
    images = recorded_split(
        source, splits["calibration"] + splits["deferral"], record.preprocessing
    )
    pixels, labels = pixels_of(images, record.preprocessing), torch.tensor(images.labels)
    shuffler, predictions = torch.Generator().manual_seed(0), []
    for name, level in itertools.product(TUNING_CORRUPTIONS, LEVELS):
        chosen = torch.randperm(len(images), generator=shuffler)[: recipe.evaluation.shift_limit]
        logits = predict_pixels(model, corrupt(pixels[chosen], name, level), recipe).logits
        predictions.append(Prediction(logits, labels[chosen]))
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
    started, device = time.monotonic(), choose_device(options.device)
    changes = {"prediction.draws": DRAWS} | parse_overrides(trial.split())
    folder = RunFolder(options.work / "tuning" / options.track / trial.replace(" ", ","))
    recipe = track_recipe(options, options.track, changes)
    train_sharing_warmup(recipe, folder.path, device, options.work / "warm-ups")
    row = scores(folder.read_validation(), shifted_validation(folder, device))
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
