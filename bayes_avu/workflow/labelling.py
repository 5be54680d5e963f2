"""Streaming a folder of images through a run's model into a CSV file."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from bayes_avu._support.files import replacing
from bayes_avu._support.progress import progress_bar
from bayes_avu._support.runtime import autocast
from bayes_avu._support.spreadsheet import as_text
from bayes_avu.data.folders import walk_images
from bayes_avu.data.images import as_tensor, decode_many
from bayes_avu.inference.base import Classifier
from bayes_avu.prediction.sequential import predict_sequential
from bayes_avu.storage import load
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.preparation import IMAGES_PER_BATCH, predict_pixels

COLUMNS = ("path", "label", "confidence", "entropy", "mutual_information", "decision")


def _rows(model: Classifier, pixels: Tensor, recipe: Recipe, sequential: bool) -> Iterator[list]:
    """Each image's cells after its path."""
    calibration, rule, names = model.calibration, model.deferral, model.class_names
    assert calibration and rule and names and model.preprocessing  # noqa: PT018
    if sequential:
        answers = predict_sequential(
            model,
            model.preprocessing(pixels),
            threshold=rule,
            calibration=calibration,
            max_samples=recipe.prediction.draws,
            **recipe.prediction.options(),
        )
        accept, draws = answers.accept, answers.draws_used.tolist()
        figures = (answers.confidence, answers.entropy, answers.mutual_information)
        predicted = answers.predicted
    else:
        outcomes = calibration.apply(predict_pixels(model, pixels, recipe)).outcomes
        accept, draws = rule.accept(outcomes), [outcomes.num_draws] * len(pixels)
        figures = (outcomes.confidence, outcomes.entropy, outcomes.mutual_information)
        predicted = outcomes.predicted
    for index, count in enumerate(draws):
        confidence, entropy, information = (f"{values[index]:.6f}" for values in figures)
        label, decision = names[predicted[index]], "accept" if accept[index] else "defer"
        cells = [as_text(label), confidence, entropy, information if count > 1 else "", decision]
        yield [*cells, count] if sequential else cells


def label_images(
    run: str | Path,
    images: Path,
    out: Path,
    device: torch.device,
    *,
    overrides: dict | None = None,
    sequential: bool = False,
    skip_unreadable: bool = False,
    precision: str = "fp32",
    byte_order_mark: bool = False,
) -> tuple[int, int]:
    """Write a row for each image below `images`. Returns the numbers of rows and of deferrals."""
    folder = RunFolder(run)
    recipe = changed(folder.read_finished_record().recipe, overrides or {})
    model = load(folder.model_file).to(device)
    assert model.preprocessing is not None
    channels, side = model.preprocessing.channels, model.preprocessing.decoded_size
    root = images if images.is_dir() else images.parent
    paths = walk_images(images) if images.is_dir() else iter([images])

    written = deferred = 0
    encoding = "utf-8-sig" if byte_order_mark else "utf-8"
    with (
        replacing(out) as scratch,
        scratch.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
        progress_bar("Predicting", None, "image") as bar,
        autocast(device, precision),
    ):
        writer = csv.writer(file)
        writer.writerow([*COLUMNS, "draws"] if sequential else COLUMNS)
        while batch := list(islice(paths, IMAGES_PER_BATCH)):
            pixels, readable = decode_many(batch, channels, side, skip_unreadable)
            rows = _rows(model, as_tensor(pixels), recipe, sequential) if readable else []
            for index, row in zip(readable, rows, strict=True):
                writer.writerow([as_text(batch[index].relative_to(root).as_posix()), *row])
                written, deferred = written + 1, deferred + (row[4] == "defer")
            bar.update(len(batch))
        if not written:
            raise ValueError(f"{images} holds no readable images")
    return written, deferred
