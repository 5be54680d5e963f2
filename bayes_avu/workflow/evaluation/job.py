"""Evaluating a run on clean, shifted and foreign data, one stored set at a time."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from bayes_avu._support import files
from bayes_avu._support.progress import progress_bar
from bayes_avu._support.ranks import rank, world_size
from bayes_avu._support.runtime import autocast, wait_for_all_ranks
from bayes_avu._support.seeding import derive_seed
from bayes_avu._support.spreadsheet import as_text
from bayes_avu._support.versions import current_versions
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.posthoc.policy import find_drift
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.paths import with_locations
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.evaluation.scoring import scores_of
from bayes_avu.workflow.evaluation.sets import EvaluationSet, evaluation_sets
from bayes_avu.workflow.pipeline.features import predict_pixels
from bayes_avu.workflow.store.gallery import write_thumbnails
from bayes_avu.workflow.store.identity import weights_digest
from bayes_avu.workflow.store.outcomes import is_whole, read_outcomes, write_outcomes
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import EVALUATION_FORMAT, RunFolder, write_table

TIDY_COLUMNS = ("method", "seed", "kind", "set", "level", "examples", "metric", "value")

_ADJUSTABLE = ("evaluation.", "prediction.", "data.path", "data.skip_", "data.download_")


def _outcome_file(
    data: EvaluationSet, weights: str, record: RunRecord, recipe: Recipe, novelty: bool
) -> str:
    temperatures = {name: fit.calibration.fingerprint for name, fit in record.fitted.items()}
    drawing = (recipe.prediction.draws, recipe.prediction.batchnorm, recipe.evaluation.precision)
    # Left out where they do not apply, so that the files of format 1 keep their names.
    flags = {"antithetic": recipe.prediction.antithetic, "novelty": novelty}
    later = [*(name for name, applies in flags.items() if applies), *recipe.sampling().views]
    key = derive_seed(
        weights, str(temperatures), *drawing, data.fingerprint, data.generated, *later
    )
    name = f"{data.name}-{data.level}" if data.level else data.kind
    return f"outcomes/{name}-{key:014x}.safetensors"


def _take_from_reused_runs(folder: RunFolder, record: RunRecord, file: str) -> None:
    for parent in record.reused:
        if not is_whole(folder.path / file) and is_whole(stored := Path(parent, file)):
            files.write_bytes(folder.path / file, stored.read_bytes())


def _with_drift(
    by_method: dict[str, Outcomes], model: Classifier, recipe: Recipe
) -> dict[str, Outcomes]:
    """Each set is judged as `predict` would judge it. All methods share its novelty."""
    if model.validation is None or recipe.calibration.cautious == 1:
        return by_method
    drifted = find_drift(model.validation, by_method[recipe.method])
    return {method: replace(outcomes, drifted=drifted) for method, outcomes in by_method.items()}


def _write_results(
    folder: RunFolder, record: RunRecord, recipe: Recipe, weights: str, sets: list[dict[str, Any]]
) -> None:
    clean = read_outcomes(folder.path / sets[0]["outcomes"])
    rows = []
    for entry in sets:
        by_method = read_outcomes(folder.path / entry["outcomes"])
        entry["scores"] = {
            method: scores_of(by_method[method], fit, None if entry is sets[0] else clean[method])
            for method, fit in record.fitted.items()
        }
        place = (
            recipe.seed,
            entry["kind"],
            as_text(entry["set"]),
            entry["level"],
            entry["examples"],
        )
        rows += [
            dict(zip(TIDY_COLUMNS, (method, *place, metric, value), strict=True))
            for method, scores in entry["scores"].items()
            for metric, value in scores.items()
        ]
    write_table(folder.path / "evaluation.csv", rows, TIDY_COLUMNS)
    content = {
        "method": recipe.method,
        "run": record.run_id,
        "weights": weights,
        "corruptions": "published" if recipe.evaluation.corrupted_data else "generated",
        "prediction": recipe.prediction.model_dump(),
        "evaluation": recipe.evaluation.model_dump(),
        "versions": current_versions(),
        "fitted": {method: asdict(fit) for method, fit in record.fitted.items()},
        "sets": sets,
    }
    files.write_json(folder.evaluation_file, *EVALUATION_FORMAT, content)


def read_evaluation(folder: RunFolder) -> dict[str, Any]:
    return folder.read_evaluation()


def evaluate(
    run: str | Path, device: torch.device, overrides: Mapping[str, Any] | None = None
) -> None:
    """Write `evaluation.json` and `evaluation.csv`, for every method that shares the run's weights.

    Sets that are already stored are not predicted again. Ranks take turns with the others.
    """
    folder, overrides = RunFolder(run), overrides or {}
    record = folder.read_finished_record()
    recipe = with_locations(changed(record.recipe, overrides))
    if fixed := [key for key in overrides if not key.startswith(_ADJUSTABLE)]:
        raise ValueError(f"{fixed[0]} was settled in training; change it with train --from")
    with folder.locked():
        model = folder.load_model(record).to(device)
        test, sets = evaluation_sets(folder, record, recipe)
        weights = weights_digest(model)
        names = [
            _outcome_file(data, weights, record, recipe, model.novelty is not None) for data in sets
        ]
        # Two foreign sources may hold the same images, and so share a file.
        own = list(dict(zip(names, sets, strict=True)).items())[rank() :: world_size()]
        for name, _ in own:
            _take_from_reused_runs(folder, record, name)
        pending = [(name, data) for name, data in own if not is_whole(folder.path / name)]

        total = sum(data.size for _, data in own)
        done = total - sum(data.size for _, data in pending)
        with progress_bar(f"Evaluating {recipe.method}", total, "image", done) as bar:
            for name, data in pending:
                parts: dict[str, list[Outcomes]] = {method: [] for method in record.fitted}
                for pixels, labels in data.batches(device):
                    with autocast(device, recipe.evaluation.precision):
                        raw = predict_pixels(model, pixels, recipe).with_labels(labels)
                    for method, fit in record.fitted.items():
                        parts[method].append(fit.calibration.apply(raw).outcomes)
                    bar.update(len(pixels))
                joined = {method: Outcomes.concatenate(each) for method, each in parts.items()}
                write_outcomes(folder.path / name, _with_drift(joined, model, recipe))

        wait_for_all_ranks()
        if rank() == 0:
            clean = read_outcomes(folder.path / names[0]).values()
            write_thumbnails(folder.thumbnails_file, test, clean, record.preprocessing, names[0])
            entries = [
                {"kind": s.kind, "set": s.name, "level": s.level, "examples": s.size, "outcomes": n}
                for s, n in zip(sets, names, strict=True)
            ]
            _write_results(folder, record, recipe, weights, entries)
        wait_for_all_ranks()
