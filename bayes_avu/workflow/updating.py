"""A new run that has learned from reviewed cases, with the old posterior as its prior."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bayes_avu._support.progress import progress_bar
from bayes_avu._support.versions import current_versions
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.images import Images
from bayes_avu.data.splits import fold_numbers
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.posthoc.deferral import gate_limit
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.draws import draws_of
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.reviewed import read_reviewed
from bayes_avu.workflow.store.fitted import Fitted
from bayes_avu.workflow.store.identity import digest
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.store.run_images import RunImages
from bayes_avu.workflow.training import finishing, lifecycle
from bayes_avu.workflow.training.calibrating import HeldOut
from bayes_avu.workflow.training.cross_fitting import FEWEST_IMAGES, Described, cross_fit, widened
from bayes_avu.workflow.training.head import HeadTraining, head_alone, head_inputs, put_head
from bayes_avu.workflow.training.passes import head_name, survey_images
from bayes_avu.workflow.training.resolving import class_indices

_HEAD_SETTINGS = {"training.epochs": 300, "training.batch_size": 1024, "avuc.warmup_epochs": None}
# Steps are measured in the posterior's own width, so that one rate suits any head.
_RATE_PER_SCALE = 0.1
_EARLIER_TEST_IMAGES = 200


def _describe(model: BayesianClassifier, images: Images, perturbed: bool = False) -> Described:
    """Where layers below the head are Bayesian, each draw has its own features."""
    assert model.novelty is not None
    assert model.preprocessing is not None
    sampler, head = draws_of(model), f"{head_name(model.net)}."
    head_only = all(name.startswith(head) for name in model.bayesian_names)
    draws = range(0 if head_only else sampler.num_draws)
    with progress_bar("Computing features", (1 + len(draws)) * len(images), "image") as bar:
        settings = (images, model.preprocessing, bar.update)
        options: dict[str, Any] = {"taps": model.novelty.taps, "perturbed": perturbed}
        mean = survey_images(sampler.mean_network(), *settings, **options)
        each = [survey_images(sampler.network(d), *settings, **options).features for d in draws]
    features = head_inputs(model, torch.stack(each or [mean.features]))
    return Described(features, mean.descriptors, torch.tensor(images.labels))


def _figures(answers: Prediction, fitted: Fitted) -> dict[str, int]:
    outcomes = fitted.calibration.apply(answers).outcomes
    accepted = fitted.deferral.accept(outcomes)
    counts = {
        "right": outcomes.correct,
        "accepted": accepted,
        "errors": accepted & ~outcomes.correct,
    }
    return {"examples": len(outcomes)} | {name: int(own.sum()) for name, own in counts.items()}


def _checked(images: Images, before: Outcomes) -> Tensor:
    """In `predict`'s CSV, nobody may have looked at an accepted row whose label still stands."""
    if "decision" not in images.columns:
        return torch.ones(len(images), dtype=torch.bool)
    return torch.tensor(images.columns["decision"] != "accept") | ~before.correct


def _gate(answers: Prediction, parent: RunRecord, share: float) -> float | None:
    """Wide enough for the new images, and no narrower than it was for the old ones."""
    limit = gate_limit(answers.outcomes, share)
    return limit and max(limit, parent.own.deferral.novelty_limit or limit)


def _alarm_reference(new: Outcomes, old: Outcomes) -> Outcomes:
    """Each rank takes the higher of the two novelties, so neither domain sets off the alarm."""
    assert new.novelty is not None
    assert old.novelty is not None
    ranks = (new.novelty.argsort().argsort() + 0.5) / len(new)
    return replace(new, novelty=new.novelty.maximum(old.novelty.quantile(ranks)))


def _earlier_test(folder: RunFolder, record: RunRecord) -> Images | None:
    try:
        return RunImages(folder, record).split("test", _EARLIER_TEST_IMAGES)
    except (ValueError, OSError):  # The old photos are not needed; they only add a comparison.
        return None


def _updatable(
    folder: RunFolder, record: RunRecord
) -> tuple[BayesianClassifier, Novelty, Outcomes]:
    if not isinstance(model := folder.load_model(record), BayesianClassifier):
        raise ValueError(
            f"update makes the posterior the prior, and a {record.recipe.method} run has none. "
            "Train with a Bayesian method, or train again on the old and the new images together"
        )
    if model.novelty is None or model.validation is None:
        raise folder.lacks_novelty()
    return model, model.novelty, model.validation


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
    """Retrain the head on `data`, and refit novelty, the calibration and the rule. `run` is kept.

    Args:
        root: Where a table's paths start.
        all_reviewed: A person checked every row of `predict`'s CSV, the accepted ones too.
    """
    old_folder, folder = RunFolder(run), RunFolder(out)
    parent = old_folder.read_finished_record()
    if fixed := [key for key in overrides if not key.startswith(("calibration.", "data.skip_"))]:
        raise ValueError(f"{fixed[0]} was settled in training; update takes calibration keys")
    recipe = changed(parent.recipe, overrides)
    class_indices(recipe.calibration.per_class, parent.class_names)
    old, old_novelty, old_reference = _updatable(old_folder, parent)
    old_head, sampling = head_alone(old.to(device)), old.sampling
    images = read_reviewed(data, old_folder, old, root)
    key = digest([parent.run_id, images.fingerprint(), images.checksums(), all_reviewed, overrides])
    with folder.locked():
        if folder.record_file.exists():
            if not (done := folder.read_record()).updates or done.updates[-1]["key"] != key:
                raise ValueError(f"{out} holds another run; choose another --out")
            if done.fitted:
                folder.load_model(done)
                return done
        else:
            lifecycle.check_free(folder)
        decoding = parent.preprocessing.decoding
        images = images.decoded(skip_unreadable=recipe.data.skip_unreadable, **decoding)
        views = [seen := _describe(old, images)]
        before = seen.answers(old_head, old_novelty, sampling)
        checked = _checked(images, parent.own.calibration.apply(before).outcomes) | all_reviewed
        if (count := int(checked.sum())) < FEWEST_IMAGES:
            raise ValueError(
                f"an update needs at least {FEWEST_IMAGES} reviewed images, and {data} has {count}"
                + ". If its accepted rows were checked too, pass --all-reviewed"
                * (count < len(seen))
            )
        if METHODS[recipe.method].adaptive:
            views.append(_describe(old, images, perturbed=True))
        width = old_head.scales()["weight"].mean().item()
        training = HeadTraining(changed(recipe, _HEAD_SETTINGS), (_RATE_PER_SCALE * width, 0.05))

        def learn(chosen: Tensor) -> tuple[BayesianClassifier, Novelty]:
            head, own = old_head.posterior_as_prior(dataset_size=count), seen[chosen & checked]
            if len(own):
                training.fit(head, own.features, own.labels)
            return head, widened(old_novelty, seen.descriptors, chosen)

        folds = torch.tensor(fold_numbers(images, recipe.data.folds, recipe.data.split_seed))
        head, novelty, (after, *perturbed) = cross_fit(learn, folds, views, sampling)
        model = old.posterior_as_prior(dataset_size=count)
        put_head(model, head)
        model.novelty, model.class_moments = novelty, old.class_moments

        record = replace(parent, recipe=recipe, reused=[], versions=current_versions())
        limit, reviewed = _gate(after, parent, recipe.calibration.gate), after[checked]
        shaken = perturbed[0][checked] if perturbed else None
        held = HeldOut(reviewed, reviewed, shaken, limit, parent.own.calibration)
        finishing.calibrate(record, model, held)
        unlabelled = record.own.calibration.apply(after.with_labels(None)).outcomes
        model.validation = _alarm_reference(finishing.as_reference(unlabelled), old_reference)

        compared = {"reviewed cases": (before[checked], reviewed)}
        if (test := _earlier_test(old_folder, parent)) is not None:
            own = _describe(old, test)
            pair = (
                own.answers(old_head, old_novelty, sampling),
                own.answers(head, novelty, sampling),
            )
            compared["earlier test images"] = pair
        scores = {
            name: {"before": _figures(then, parent.own), "after": _figures(now, record.own)}
            for name, (then, now) in compared.items()
        }
        facts = {"key": key, "data": str(data.resolve()), "images": len(seen), "reviewed": count}
        record.updates = [*parent.updates, facts | {"scores": scores}]
        lifecycle.record_start(
            folder, replace(record, fitted={}), old_folder.read_membership(parent)
        )
        finishing.store(folder, record, model, held)
    return record
