"""A new run that has learned from reviewed cases too."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bayes_avu.core.choices import did_you_mean
from bayes_avu.workflow.config.recipe import DEFAULT_MAX_RISK, ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.decision_table import inherit_predicted
from bayes_avu.workflow.pipeline.finalize import class_indices, write_run
from bayes_avu.workflow.pipeline.new_cases import NewCases, Start, learn
from bayes_avu.workflow.reviewed import Reviewed, read_reviewed
from bayes_avu.workflow.store.answers import Answer
from bayes_avu.workflow.store.identity import digest
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder

_FEWEST_OF_A_NEW_CLASS = 3


def _recipe(parent: RunRecord, overrides: Mapping[str, Any]) -> ResolvedRecipe:
    if fixed := [key for key in overrides if not key.startswith(("calibration.", "data.skip_"))]:
        raise ValueError(f"{fixed[0]} was settled in training; update takes calibration keys")
    settings = parent.recipe.calibration
    asked = settings.per_class or settings.max_risk != DEFAULT_MAX_RISK
    # A risk that was asked for, or that the run has kept to, is not traded for a budget.
    strict = {"calibration.fallback_budget": None} if asked or parent.own.deferral.max_risk else {}
    return changed(parent.recipe, strict | dict(overrides))


def _new_cases(reviewed: Reviewed, known: list[str]) -> NewCases:
    images = reviewed.images
    assert images.labels is not None
    names = images.class_names or known
    for label in range(len(known), len(names)):
        if (count := int((images.labels == label).sum())) < _FEWEST_OF_A_NEW_CLASS:
            raise ValueError(
                f"the run lacks the class {names[label]!r}, and {count} images are too few to add "
                f"it; give at least {_FEWEST_OF_A_NEW_CLASS}{did_you_mean(names[label], known)}"
            )
    chances = np.where(reviewed.chosen == "random", 1.0, 0.0)
    return NewCases(images, names, chances, bool(reviewed.confirmed.all()))


def _answers(reviewed: Reviewed, new: NewCases) -> list[Answer]:
    assert new.images.labels is not None
    columns = (
        new.images.checksums(),
        new.images.labels,
        reviewed.chosen,
        new.chances,
        reviewed.confirmed,
    )
    return [
        Answer(checksum, new.class_names[label], str(chosen), float(chance) or None)  # type: ignore[arg-type]
        for checksum, label, chosen, chance, confirmed in zip(*columns, strict=True)
        if confirmed
    ]


def _finished(folder: RunFolder, key: str, source: str) -> RunRecord | None:
    """The result of this very command, if `folder` holds it."""
    if not folder.record_file.exists():
        folder.check_free()
        return None
    record = folder.read_record()
    last = record.updates[-1] if record.updates else {}
    # Format 2 made its key from other things, so there the same command is known by its source.
    if last.get("key") != key and not (record.updated_on_hard_cases and last["data"] == source):
        raise ValueError(f"{folder.path} holds another run; choose another --out")
    if not record.fitted:
        return None
    folder.load_model(record)
    return record


def update(
    run: Path,
    data: Path,
    out: Path,
    device: torch.device,
    overrides: Mapping[str, Any],
    *,
    root: Path | None = None,
    all_reviewed: bool = False,
) -> RunRecord:
    """Retrain the head, and refit novelty, the calibration and the rule. `run` is left as it was.

    Args:
        root: Where a table's paths start.
        all_reviewed: A person checked every image of some folder or period, or a random choice.
    """
    parent, folder = RunFolder(run), RunFolder(out)
    start = Start.of_run(parent, device)
    recipe, advice = (
        _recipe(start.record, overrides),
        "Name the folder where its paths start with --images",
    )
    reviewed = read_reviewed(data, parent, start.model, root, all_reviewed, advice)
    new = _new_cases(reviewed, start.record.class_names)
    class_indices(recipe.calibration.per_class, new.class_names)
    given = [new.images.fingerprint(), new.images.checksums(), all_reviewed, overrides]
    key, source = digest([start.record.run_id, *given]), str(data.resolve())
    with folder.locked():
        if done := _finished(folder, key, source):
            return done
        record, model, evidence = learn(start, new, recipe)
        record.updates[-1] |= {"key": key, "data": source}
        folder.begin(replace(record, fitted={}), parent.read_membership(start.record))
        folder.copy_answers(parent)
        inherit_predicted(folder, parent)
        folder.answers.append(_answers(reviewed, new))
        write_run(folder, record, model, evidence)
    return record
