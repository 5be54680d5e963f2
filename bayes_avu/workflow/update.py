"""A new run that has learned from reviewed cases too.

Reviewed cases are mostly the hard ones, so they say little about the risk of the rest. They teach
the head. The rule is fitted again on the cases that were chosen at random, old and new.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor

from bayes_avu._support.runtime import current_versions
from bayes_avu._support.seeding import digest
from bayes_avu.core.choices import DEFAULT_GATE, did_you_mean
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.images import Images
from bayes_avu.errors import DataWarning, warn
from bayes_avu.posthoc.deferral import gate_limit
from bayes_avu.posthoc.policy import find_drift
from bayes_avu.workflow.config.recipe import DEFAULT_MAX_RISK, ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.decision_table import inherit_predicted, read_reviewed
from bayes_avu.workflow.pipeline.finalize import bounded_classes
from bayes_avu.workflow.pipeline.head import answers_from, has_bayesian_head
from bayes_avu.workflow.pipeline.held_out import FEWEST_CASES, random_sample
from bayes_avu.workflow.pipeline.refit import Draft, cases_of, count_outcomes, refit
from bayes_avu.workflow.run import Run, locked
from bayes_avu.workflow.store.answers import Answer
from bayes_avu.workflow.store.cases import NO_DOMAIN

_FEWEST_OF_A_NEW_CLASS = 3
_WORSE_BY_CHANCE = 0.01
_NEVER = -1e4  # The logit of a class that a model does not have.
_WORSE = "the updated model is worse on the run's held-out cases"


def _take_corrections(draft: Draft, images: Images) -> tuple[Images, int]:
    """Relabel the draft's own cases. Returns the images new to it, and how many changed."""
    assert images.labels is not None
    cases = draft.cases
    tested = draft.membership.checksums("test")
    rows = {} if cases is None else {name: row for row, name in enumerate(cases.features.checksums)}
    places: dict[str, int] = {}
    corrected = 0
    for place, checksum in enumerate(images.checksums()):
        if cases is not None and checksum in rows:
            corrected += int(cases.labels[rows[checksum]] != images.labels[place])
            cases.labels[rows[checksum]] = int(images.labels[place])
        elif checksum not in draft.learned.checksums and checksum not in tested:
            places.setdefault(checksum, place)
    useful = len(places) + corrected
    known = len(images) - useful
    left_out = (
        f"{known:,} that the run has already learned from, keeps for testing, or was given twice"
    )
    if useful < FEWEST_CASES:
        raise ValueError(
            f"an update needs at least {FEWEST_CASES} new reviewed images, and these are {useful}"
            + (f", beside {left_out}" if known else "")
        )
    if known > 0:
        warn(f"of the reviewed images, {left_out} are left out", DataWarning)
    return images[np.array(list(places.values()), int)], corrected


def _padded(answers: Prediction, labels: Tensor, num_classes: int) -> Prediction:
    padding = (0, num_classes - answers.num_classes)
    logits = torch.nn.functional.pad(answers.logits, padding, value=_NEVER)
    return answers.with_logits(logits).with_labels(labels)


def _refuse_if_worse(before: Prediction, after: Prediction) -> None:
    """McNemar's exact test, on the run's earlier held-out cases."""
    then = before.outcomes.correct
    now = after.outcomes.correct
    lost = int((then & ~now).sum())
    won = int((now & ~then).sum())
    if bdtr(won, lost + won, 0.5) < _WORSE_BY_CHANCE:
        raise ValueError(
            f"{_WORSE}: it gets {int(now.sum()):,} of {len(now):,} right, and the run "
            f"{int(then.sum()):,}. Nothing is written. Check the reviewed labels, or train again "
            "on the old and the new images together"
        )


def learn(
    draft: Draft,
    images: Images,
    key: str,
    source: str,
    refuse_worse: bool = False,
    may_admit: bool = True,
) -> None:
    """Refit the draft with a person's answers, and add to its `updates` what that changed.

    Args:
        draft: A finished run, or an untrained head on a frozen backbone.
        images: Their `class_names` are the run's, in order, and then any new ones. Only those with
            one of their `chances` count in the bound.
        key: Names these answers, so that the same command knows its result again.
        source: Where they came from.
        may_admit: Whether unfamiliar images may become familiar.
    """
    model = draft.model
    parent = draft.run
    old = draft.cases
    earlier = draft.held
    num_classes = len(images.class_names)
    added_classes = images.class_names[len(parent.class_names) :]
    facts = {"key": key, "data": source, "images": len(images), "added_classes": added_classes}
    draft.run = replace(
        parent,
        class_names=images.class_names,
        updates=[*parent.updates, facts],
        versions=current_versions(),
        reused=[],
        scale_growth=None,  # It told of the first training.
    )
    new_images, corrected = _take_corrections(draft, images)
    cases: Any = old
    if len(new_images):
        new = cases_of(draft, new_images, random_sample(new_images, [images]))
        cases = new if old is None else old.followed_by(new)
    is_new = torch.arange(len(cases)) >= len(old or ())

    # For each kind of case, the run's answers before the update, and the cases' rows.
    compared: dict[str, tuple[Prediction, Tensor]] = {}
    unfamiliar = torch.zeros_like(is_new)
    if parent.fitted and is_new.any():
        before = _padded(answers_from(model, new.features), new.labels, num_classes)
        compared["reviewed cases"] = before, is_new
        limit = model.policy.rule.novelty_limit or gate_limit(model.validation, DEFAULT_GATE)
        if before.novelty is not None and limit is not None:
            unfamiliar[is_new] = before.novelty > limit
            # A new kind may pass the gate image by image, and show only in a fair sample of it.
            if find_drift(model.validation, before.outcomes[new.certifies]).any():
                unfamiliar = is_new
    if old is not None and old.certifies.any():
        before = _padded(earlier.answers[earlier.certifies], old.labels[old.certifies], num_classes)
        compared["earlier held-out cases"] = before, cases.certifies & ~is_new
    if added_classes:
        # Only examples of the old classes can keep a new one from taking theirs.
        cases = replace(cases, learns=cases.learns | cases.calibrates)
        if not (cases.labels[cases.learns] < len(parent.class_names)).any():
            raise ValueError(
                f"to add {added_classes[0]} to this run, give some images of its other classes too"
            )

    refit(draft, cases, unfamiliar if may_admit else None)
    answers = draft.held.answers
    cases = draft.cases
    if refuse_worse and "earlier held-out cases" in compared:
        _refuse_if_worse(before, answers[cases.certifies & ~is_new])
    facts["reviewed"] = int(is_new.sum()) + corrected
    facts["at_random"] = int((cases.certifies & is_new).sum())
    facts["unfamiliar"] = int(unfamiliar.sum())
    facts["admitted"] = int((unfamiliar & (cases.domain != NO_DOMAIN)).sum())
    facts["scores"] = {
        name: {
            "before": count_outcomes(before, parent.own),
            "after": count_outcomes(answers[rows], draft.run.own),
        }
        for name, (before, rows) in compared.items()
    }


def _recipe(parent: Run, overrides: Mapping[str, Any]) -> ResolvedRecipe:
    for key in overrides:
        if not key.startswith(("calibration.", "data.skip_")):
            raise ValueError(f"{key} was settled in training; update takes calibration keys")
    settings = parent.recipe.calibration
    asked = settings.per_class or settings.max_risk != DEFAULT_MAX_RISK
    # A risk that was asked for, or that the run has kept to, is not traded for a budget.
    strict = {"calibration.fallback_budget": None} if asked or parent.own.deferral.max_risk else {}
    return changed(parent.recipe, strict | dict(overrides))


def _check_new_classes(images: Images, known: list[str]) -> None:
    for label, name in enumerate(images.class_names[len(known) :], len(known)):
        count = np.count_nonzero(images.labels == label)
        if count < _FEWEST_OF_A_NEW_CLASS:
            raise ValueError(
                f"the run lacks the class {name!r}, and {count} images are too few to add it; "
                f"give at least {_FEWEST_OF_A_NEW_CLASS}{did_you_mean(name, known)}"
            )


def _refuse_if_uncertified(parent: Run, draft: Draft) -> None:
    settings = draft.run.recipe.calibration
    earlier = parent.recipe.calibration
    earned = (parent.own.deferral.max_risk, earlier.per_class, earlier.max_miss)
    asked = (settings.max_risk, settings.per_class, settings.max_miss)
    must_hold = parent.risk_bound is not None and earned == asked
    if must_hold and not draft.run.own.deferral.coverage and not draft.held.must_suit.any():
        raise ValueError(
            f"{_WORSE}: they no longer certify its rule. Nothing is written. Go on with the run, "
            "and update it when more are reviewed"
        )


def update(
    run: Path,
    data: Path,
    out: Path,
    device: torch.device,
    overrides: Mapping[str, Any],
    *,
    root: Path | None = None,
    all_reviewed: bool = False,
) -> None:
    """Retrain the head, and refit novelty, the calibration and the rule. `run` is left as it was.

    Args:
        root: Where a table's paths start.
        all_reviewed: A person checked every image of some folder or period, or a random choice.
    """
    parent = Run.finished(run)
    draft = Draft.read(parent, path=out, recipe=_recipe(parent, overrides))
    model = draft.model.to(device)
    if not has_bayesian_head(model):
        raise ValueError(
            f"update trains the posterior of the last layer, and this {parent.recipe.method} run "
            "has none. Train with a Bayesian method, or train again on the old and the new images "
            "together"
        )
    if model.novelty is None or model.validation is None:
        raise parent.lacks_novelty()
    advice = "Name the folder where its paths start with --images"
    reviewed = read_reviewed(data, parent, model, root, all_reviewed, advice)
    images: Any = reviewed.images
    chances = (reviewed.chosen == "random") * (1.0 if images.chances is None else images.chances)
    images = replace(images, class_names=images.class_names or parent.class_names, chances=chances)
    _check_new_classes(images, parent.class_names)
    settings = draft.run.recipe.calibration
    bounded_classes(settings, images.class_names)
    checksums = images.checksums()
    fingerprint = replace(images, chances=None).fingerprint()
    key = digest([parent.run_id, fingerprint, checksums, all_reviewed, overrides])
    with locked(out):
        begun = Run.begun(out)
        if begun and (not begun.updates or begun.updates[-1].get("key") != key):
            raise ValueError(f"{out} holds another run; choose another --out")
        if begun and begun.fitted:
            begun.load_model()
            return
        # Labels that nobody is seen to have checked cannot show that a risk suits new images.
        may_admit = reviewed.confirmed.all() or settings.review_budget or settings.fallback_budget
        learn(draft, images, key, str(data.resolve()), refuse_worse=True, may_admit=bool(may_admit))
        _refuse_if_uncertified(parent, draft)
        draft.begin()
        draft.run.copy_answers(parent)
        inherit_predicted(draft.run, parent)
        rows = zip(
            checksums, images.labels, reviewed.chosen.tolist(), chances.tolist(), strict=True
        )
        draft.run.answers.append(
            [
                Answer(checksum, images.class_names[label], chosen, chance or None)
                for checksum, label, chosen, chance in compress(rows, reviewed.confirmed)
            ]
        )
        draft.write()
