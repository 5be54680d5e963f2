"""Streaming a folder of images through a run's model into a CSV file."""

import csv
from pathlib import Path
from typing import NamedTuple

import torch

from bayes_avu._support.files import replacing
from bayes_avu._support.progress import progress_bar
from bayes_avu._support.runtime import autocast
from bayes_avu._support.spreadsheet import as_text
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.posthoc.drift import DriftMonitor
from bayes_avu.prediction.classifier import decide_in_batches
from bayes_avu.prediction.decisions import Decisions, cell_text
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.reviewed import remember_folder
from bayes_avu.workflow.store.run_folder import RunFolder


class Labelled(NamedTuple):
    images: int
    deferred: int
    drifted: bool


def _rows(answers: Decisions, alone: Path | None) -> list[tuple[str, ...]]:
    """`alone` is the one file that was given in place of a folder."""
    columns = answers.to_dict() | ({"path": [alone.name]} if alone else {})
    cells = (
        [as_text(cell) if isinstance(cell, str) else cell_text(cell) for cell in column]
        for column in columns.values()
    )
    return list(zip(*cells, strict=True))


def label_images(
    run: str | Path,
    images: Path,
    out: Path,
    device: torch.device,
    *,
    overrides: dict | None = None,
    precision: str = "fp32",
    byte_order_mark: bool = False,
    **options: bool,
) -> Labelled:
    """Write a row for each image below `images`. `options` are the switches of `decide`."""
    folder, overrides = RunFolder(run), overrides or {}
    record = folder.read_finished_record()
    changed(record.recipe, overrides)  # Refuses values out of range.
    model = folder.load_model(record).to(device)
    batches = decide_in_batches(
        model,
        images,
        num_samples=overrides.get("prediction.draws"),
        max_memory_mb=overrides.get("prediction.max_memory_mb"),
        **options,
    )
    seen, deferred, alone = list[Outcomes](), 0, None if images.is_dir() else images
    encoding = "utf-8-sig" if byte_order_mark else "utf-8"
    with (
        replacing(out, share=True) as scratch,
        scratch.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
        progress_bar("Predicting", None, "image") as bar,
        autocast(device, precision),
    ):
        writer = csv.writer(file)
        for answers in batches:
            if not seen:
                writer.writerow(answers.columns)
            writer.writerows(_rows(answers, alone))
            seen.append(answers.outcomes)
            deferred += int((~answers.accept).sum())
            bar.update(len(answers))
        if not seen:
            raise ValueError(f"{images} holds no readable images")
    remember_folder(folder, images.parent if alone else images)
    whole = Outcomes.concatenate(seen)
    drifted = model.validation is not None and DriftMonitor(model.validation).update(whole)
    return Labelled(len(whole), deferred, drifted)
