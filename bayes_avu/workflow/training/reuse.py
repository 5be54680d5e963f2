"""New runs from finished ones, without training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bayes_avu._support.ranks import rank
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.core.choices import DEFAULT_GATE
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.paths import check_run
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import changed, recipe_differences
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.finalize import class_indices
from bayes_avu.workflow.pipeline.refit import Draft, refit
from bayes_avu.workflow.store.held_out import HeldOut
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.store.run_images import RunImages
from bayes_avu.workflow.training.job import answer_validation, learn_familiar

_AFTER_TRAINING = ("method", "prediction.", "calibration.")


def _needs_new_answers(recipe: Recipe, parent: RunRecord) -> bool:
    old = parent.recipe
    same_fit = (recipe.method, recipe.calibration.uncertainty) == (
        old.method,
        old.calibration.uncertainty,
    )
    return recipe.prediction != old.prediction or (METHODS[recipe.method].adaptive and not same_fit)


def _check_reusable(recipe: Recipe, records: Sequence[RunRecord]) -> None:
    trained_as = {METHODS[record.recipe.method].trained_as for record in records}
    if len(records) > 1:
        members = {METHODS[name] for name in trained_as}
        plain = all(member.network == "plain" and not member.avuc for member in members)
        if METHODS[recipe.method].network != "ensemble" or not plain:
            raise ValueError(
                "several --from runs make an ensemble of vanilla runs, and nothing else"
            )
        if len({record.recipe.seed for record in records}) < len(records):
            raise ValueError("the members of an ensemble need different seeds")
    elif trained_as != {METHODS[recipe.method].trained_as}:
        served = [name for name, method in METHODS.items() if method.trained_as in trained_as]
        raise ValueError(
            f"{recipe.method} cannot reuse a {records[0].recipe.method} run, which serves "
            f"{', '.join(served)}"
        )
    ignored = _AFTER_TRAINING + (("seed", "model.ensemble_size") if len(records) > 1 else ())
    for record in records:
        if differences := recipe_differences(record.recipe, recipe, ignored):
            raise ValueError(f"--from reuses finished training, but {differences}")
        if record.data_fingerprint != records[0].data_fingerprint:
            raise ValueError("the --from runs were trained on different images")
    if records[0].cross_fitted and _needs_new_answers(recipe, records[0]):
        raise ValueError(
            "a cross-fitted run keeps no images apart to predict again, so --from cannot change "
            "its draws or fit an adaptive temperature; train it anew with those settings"
        )


def _stored_answers(parents: Sequence[Draft], recipe: Recipe, path: Path) -> HeldOut:
    """The first parent's, with the draws of all."""
    held, record, cases = parents[0].held, parents[0].record, parents[0].cases
    if held.widest is not None and recipe.method != record.recipe.method:
        raise ValueError(f"{path} keeps no random cases to fit {recipe.method} on; train it anew")
    answers = held.answers.with_logits(torch.cat([part.held.answers.logits for part in parents]))
    if answers.groups is None and cases is not None and (cases.groups != "").any():
        checksums = cases.features.checksums
        answers = answers.with_groups(held_out.group_numbers(cases.groups, checksums, checksums))
    held = replace(held, answers=answers)
    if not recipe.calibration.gate:
        held = replace(held, novelty_limit=None)
    if METHODS[recipe.method].adaptive or held.widest is not None:
        held = replace(held, earlier=record.own.calibration)
    return held


def reuse(
    runs: Sequence[str | Path], overrides: dict, out: str | Path, device: torch.device
) -> RunRecord:
    """A new run from finished ones, without training: another calibration, or their ensemble."""
    folder, parents = RunFolder(out), [RunFolder(check_run(run).resolve()) for run in runs]
    records = [parent.read_finished_record() for parent in parents]
    joined = {"method": "ensemble", "model.ensemble_size": len(runs)} if len(runs) > 1 else {}
    recipe = changed(records[0].recipe, joined | overrides)
    if METHODS[recipe.method].adaptive and recipe.format_version == 1:
        recipe = changed(recipe, {"calibration.gate": DEFAULT_GATE} | overrides)
    _check_reusable(recipe, records)
    class_indices(recipe.calibration.per_class, records[0].class_names)
    reused = [str(parent.path) for parent in parents]
    with folder.locked():
        record = folder.resumed_record(recipe, reused)
        if record is not None and record.fitted:
            folder.load_model(record)
            return record
        record = replace(records[0], recipe=recipe, reused=reused, fitted={}, run_id=None)
        record.history = [
            row | {"member": row["member"] + member}
            for member, parent in enumerate(records)
            for row in parent.history
        ]
        drafts = [Draft.read(parent) for parent in parents]
        model = first = drafts[0].model
        if len(drafts) > 1:
            model = Ensemble(net for draft in drafts for net in draft.model.members)
            model.class_names, model.preprocessing = record.class_names, record.preprocessing
            model.novelty = first.novelty
        model.sampling = recipe.sampling()
        draft = replace(drafts[0], record=record, model=model)
        lacks_novelty = model.novelty is None and recipe.calibration.gate > 0
        anew = _needs_new_answers(recipe, records[0]) or lacks_novelty
        if not anew:
            draft.held = _stored_answers(drafts, recipe, parents[0].path)
        draft.begin(folder)
        if rank() == 0:
            if anew:
                images = RunImages(folder, record)
                if model.to(device).novelty is None:
                    learn_familiar(model, images.split("train", held_out.NOVELTY_IMAGES))
                validation = images.split("calibration"), images.split("deferral")
                answer_validation(draft, *validation, images.source)
            refit(draft)
            if record.updates:
                folder.copy_answers(parents[0])
            draft.write(folder)
        wait_for_all_ranks()
    return folder.read_record()
