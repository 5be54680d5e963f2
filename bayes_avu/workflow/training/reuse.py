"""New runs from finished ones, without training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bayes_avu._support.runtime import rank, wait_for_all_ranks
from bayes_avu.core.choices import DEFAULT_GATE
from bayes_avu.deploy.classifier import Ensemble
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.paths import check_run
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import changed, recipe_differences
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.finalize import bounded_classes
from bayes_avu.workflow.pipeline.refit import Draft, refit
from bayes_avu.workflow.run import Run, locked
from bayes_avu.workflow.store.cases import HeldOut
from bayes_avu.workflow.training.job import answer_validation, learn_familiar

_AFTER_TRAINING = ("method", "prediction.", "calibration.")


def _needs_new_answers(recipe: Recipe, parent: Run) -> bool:
    old = parent.recipe
    same_fit = (recipe.method, recipe.calibration.uncertainty) == (
        old.method,
        old.calibration.uncertainty,
    )
    return recipe.prediction != old.prediction or (METHODS[recipe.method].adaptive and not same_fit)


def _check_reusable(recipe: Recipe, parents: Sequence[Run]) -> None:
    trained_as = {METHODS[parent.recipe.method].trained_as for parent in parents}
    if len(parents) > 1:
        members = {METHODS[name] for name in trained_as}
        plain = all(member.network == "plain" and not member.avuc for member in members)
        if METHODS[recipe.method].network != "ensemble" or not plain:
            raise ValueError(
                "several --from runs make an ensemble of vanilla runs, and nothing else"
            )
        if len({parent.recipe.seed for parent in parents}) < len(parents):
            raise ValueError("the members of an ensemble need different seeds")
    elif trained_as != {METHODS[recipe.method].trained_as}:
        served = [name for name, method in METHODS.items() if method.trained_as in trained_as]
        raise ValueError(
            f"{recipe.method} cannot reuse a {parents[0].recipe.method} run, which serves "
            f"{', '.join(served)}"
        )
    ignored = _AFTER_TRAINING + (("seed", "model.ensemble_size") if len(parents) > 1 else ())
    for parent in parents:
        if differences := recipe_differences(parent.recipe, recipe, ignored):
            raise ValueError(f"--from reuses finished training, but {differences}")
        if parent.data_fingerprint != parents[0].data_fingerprint:
            raise ValueError("the --from runs were trained on different images")
    if parents[0].cross_fitted and _needs_new_answers(recipe, parents[0]):
        raise ValueError(
            "a cross-fitted run keeps no images apart to predict again, so --from cannot change "
            "its draws or fit an adaptive temperature; train it anew with those settings"
        )


def _stored_answers(parents: Sequence[Draft], recipe: Recipe) -> HeldOut:
    """The first parent's, with the draws of all."""
    held = parents[0].held
    parent = parents[0].run
    cases = parents[0].cases
    if held.within is not None and recipe.method != parent.recipe.method:
        raise ValueError(
            f"{parent.path} keeps no random cases to fit {recipe.method} on; train it anew"
        )
    answers = held.answers.with_logits(torch.cat([part.held.answers.logits for part in parents]))
    if answers.groups is None and cases is not None and (cases.groups != "").any():
        checksums = cases.features.checksums
        answers = answers.with_groups(held_out.group_numbers(cases.groups, checksums, checksums))
    held = replace(held, answers=answers)
    if not recipe.calibration.gate:
        held = replace(held, novelty_limit=None)
    if METHODS[recipe.method].adaptive or held.within is not None:
        held = replace(held, earlier=parent.own.calibration)
    return held


def reuse(
    runs: Sequence[str | Path], overrides: dict, out: str | Path, device: torch.device
) -> Run:
    """A new run from finished ones, without training: another calibration, or their ensemble."""
    out = Path(out)
    parents = [Run.finished(check_run(run).resolve()) for run in runs]
    joined = {"method": "ensemble", "model.ensemble_size": len(runs)} if len(runs) > 1 else {}
    recipe = changed(parents[0].recipe, joined | overrides)
    _check_reusable(recipe, parents)
    drafts = [Draft.read(parent) for parent in parents]
    model = drafts[0].model
    if METHODS[recipe.method].adaptive and model.novelty is None:
        recipe = changed(recipe, {"calibration.gate": DEFAULT_GATE} | overrides)
    bounded_classes(recipe.calibration, parents[0].class_names)
    reused = [str(parent.path) for parent in parents]
    history = [
        row | {"member": row["member"] + member}
        for member, parent in enumerate(parents)
        for row in parent.history
    ]
    with locked(out):
        run = Run.resumed(out, recipe, reused)
        if run is not None and run.fitted:
            run.load_model()
            return run
        run = replace(
            parents[0], path=out, recipe=recipe, reused=reused, history=history, run_id=None
        )
        if len(drafts) > 1:
            novelty = model.novelty
            model = Ensemble(net for draft in drafts for net in draft.model.members)
            model.class_names = run.class_names
            model.preprocessing = run.preprocessing
            model.novelty = novelty
        model.sampling = recipe.sampling()
        draft = replace(drafts[0], run=run, model=model)
        lacks_novelty = model.novelty is None and recipe.calibration.gate > 0
        anew = _needs_new_answers(recipe, parents[0]) or lacks_novelty
        if not anew:
            draft.held = _stored_answers(drafts, recipe)
        draft.begin()
        if rank() == 0:
            if anew:
                if model.to(device).novelty is None:
                    learn_familiar(model, run.split("train", held_out.NOVELTY_IMAGES))
                answer_validation(
                    draft, run.split("calibration"), run.split("deferral"), run.source
                )
            refit(draft)
            if run.updates:
                run.copy_answers(parents[0])
            draft.write()
        wait_for_all_ranks()
    return Run(out)
