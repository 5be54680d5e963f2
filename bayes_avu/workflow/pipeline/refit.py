"""The one way from labelled cases to a model that decides.

Training, `--from`, `update`, a review and the 8-bit export each make a `Draft`, and `refit` it.
`docs/guarantees.md` says what each kind of case may be used for.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.seeding import digest, weights_digest
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.copies import copy_groups
from bayes_avu.data.images import Images
from bayes_avu.deploy.classifier import BayesianClassifier
from bayes_avu.errors import CalibrationWarning, warn
from bayes_avu.posthoc.bounds import exact_interval
from bayes_avu.posthoc.deferral import gate_limit
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.storage import save
from bayes_avu.storage.posterior import write_reference_beside
from bayes_avu.workflow.config.methods import METHODS, sharing_training_with
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.features import Backbone, count_views
from bayes_avu.workflow.pipeline.finalize import alarm_reference, fit_method, without_labels
from bayes_avu.workflow.pipeline.head import Head, with_rows
from bayes_avu.workflow.run import Fitted, Run
from bayes_avu.workflow.store.cases import NO_DOMAIN, Cases, HeldOut, Learned, Membership

# Some of the usual images are unfamiliar by chance, and all of those are among the deferred ones.
_LEAST_UNFAMILIAR_SHARE = 0.2
# A rule that suits a new domain may be so narrow that the old domains lose most of their use.
_LEAST_COVERAGE_KEPT = 0.5


@dataclass
class Draft:
    """A run in memory. `refit` changes it in place, and nothing is on disk until `write`.

    Attributes:
        held: The answers that its policy is fitted on. The certifying ones are those of `cases`.
        cases: What it keeps of its labelled images, if it can be updated without them.
    """

    run: Run
    model: Any
    membership: Membership = field(default_factory=Membership)
    learned: Learned = field(default_factory=Learned)
    held: Any = None
    cases: Cases | None = None

    @classmethod
    def read(cls, finished: Run, **changes: Any) -> Self:
        """Each of the run's files is checked to be its own.

        Args:
            **changes: Of its record. A draft that is to be written needs its own `path`.
        """
        return cls(
            replace(finished, **changes),
            finished.load_model(),
            finished.read_membership(),
            finished.read_learned(),
            finished.read_held_out(),
            finished.read_cases(),
        )

    def begin(self) -> None:
        """Mark the folder as this run's, and as unfinished."""
        replace(self.run, fitted={}).begin(self.membership)

    def write(self) -> None:
        """The record is written last: it is what marks a run as finished."""
        run = self.run
        model = self.model
        run.run_id = model.run_id = digest(
            [weights_digest(model), asdict(run.own), asdict(model.sampling), run.class_names]
        )
        self.held.write(run.validation_file, run.run_id)
        self.learned.write(run.learned_file, run.run_id)
        run.kept = [run.learned_file.name]
        if self.cases is not None:
            self.cases.write(run.cases_file, run.run_id)
            run.kept.append(run.cases_file.name)
        run.write_history(run.history)
        save(run.model_file, model, include_reference=False)
        if isinstance(model, BayesianClassifier):
            write_reference_beside(run.model_file, model)
        run.write_record()
        run.checkpoint_file.unlink(missing_ok=True)
        for note in run.own.notes:
            warn(f"{run.recipe.method}: {note}", CalibrationWarning)

    def fit(self, held: HeldOut, method: str | None = None) -> Fitted:
        """What a method, by default the run's own, would make of these answers."""
        recipe = self.run.recipe
        posthoc = METHODS[method or recipe.method].posthoc
        return fit_method(held, posthoc, recipe.calibration, self.run.class_names)


def cases_of(draft: Draft, images: Images, at_random: Tensor) -> Cases:
    """The readable ones of these images, as cases for the head to learn from.

    Args:
        at_random: `[image]` booleans, from `random_sample`.
    """
    model = draft.model
    run = draft.run
    backbone = Backbone(model)
    # The images of an update are too few, and too unusual, to show what each class is like.
    num_classes = 0 if run.updates else len(run.class_names)
    read, features, moments = backbone.features(
        images, run.recipe.data.skip_unreadable, num_classes
    )
    model.class_moments = moments or model.class_moments
    features = backbone.in_each_draw(read, features)
    readable = set(read.names)
    at_random = at_random[[name in readable for name in images.names]]
    if draft.cases is None or draft.cases.fixed_domains:  # Some learned images are no cases.
        at_random &= ~draft.learned.knows(features.checksums, features.thumbnails, read.groups)
    cases = Cases.of(features, read, learns=True, calibrates=at_random, certifies=at_random)
    if model.novelty is not None:
        domain = torch.full_like(cases.domain, NO_DOMAIN)
        return replace(cases, domain=domain, fixed_domains=len(model.novelty.domains))
    model.novelty = Novelty(backbone.extractor.watched, ())
    if METHODS[run.recipe.method].adaptive and not run.updates:
        return replace(cases, perturbed=backbone.perturbed(read, features))
    return cases


def refit(draft: Draft, cases: Cases | None = None, unfamiliar: Tensor | None = None) -> None:
    """Fit each method that shares the run's training, and give the model its own method's policy.

    Args:
        cases: The draft's own cases, and then new ones. The head and novelty first learn from
            them, and `draft.held` becomes their cross-fitted answers. Else it is used as it is.
        unfamiliar: `[example]` booleans: the new cases that the model's gate has stopped.
    """
    model = draft.model
    run = draft.run
    if cases is not None:
        _cross_fit(draft, cases, unfamiliar)
    method = run.recipe.method
    # A rule to stay within is on the scale of one calibration, and says nothing of the others.
    methods = [method] if draft.held.within else sharing_training_with(method)
    run.fitted = {name: draft.fit(draft.held, name) for name in methods}
    model.policy = run.own.policy
    outcomes = run.own.calibration.apply(draft.held.answers).outcomes
    if not run.updates:
        model.validation = model.novelty and alarm_reference(outcomes)
    elif cases is not None:
        model.validation = _reference_of_domains(draft.cases, outcomes, model.validation)
    if isinstance(model, BayesianClassifier):
        run.mutual_information = draft.held.answers.mutual_information.mean().item()


def count_outcomes(answers: Prediction, fitted: Fitted) -> dict[str, int]:
    outcomes = fitted.calibration.apply(answers).outcomes
    accepted = fitted.deferral.accept(outcomes)
    return {
        "examples": len(outcomes),
        "right": int(outcomes.correct.sum()),
        "accepted": int(accepted.sum()),
        "errors": int((accepted & ~outcomes.correct).sum()),
    }


def _exceeds_bounds(answers: Prediction, fitted: Fitted) -> bool:
    """Whether these cases clearly show more errors, or more misses, than the rule allows."""
    counts = count_outcomes(answers, fitted)
    trials = [(counts["errors"], counts["accepted"], fitted.deferral.max_risk or 1)]
    for label, rate in fitted.deferral.max_miss.items():
        members = answers.labels == label
        if members.any():
            counts = count_outcomes(answers[members], fitted)
            trials.append((counts["errors"], counts["examples"], rate))
    return any(exact_interval(errors, total)[0] > bound for errors, total, bound in trials)


def _grow(model: BayesianClassifier, head: Head, num_classes: int) -> None:
    head.grow(num_classes)
    if model.class_moments is not None:
        layers = {
            name: torch.stack([with_rows(moment, num_classes) for moment in moments])
            for name, moments in model.class_moments.layers.items()
        }
        model.class_moments = ClassMoments(layers)
    if model.validation is not None:
        model.validation = replace(model.validation, num_classes=num_classes)


def _cross_fit(draft: Draft, cases: Cases, unfamiliar: Tensor | None) -> None:
    """Give the draft its new head, novelty, cases and held-out answers."""
    model = draft.model
    run = draft.run
    old = draft.cases
    features = cases.features
    is_new = torch.arange(len(cases)) >= len(old or ())
    copies = copy_groups(features.thumbnails, features.head_inputs[0], cases.labels)
    counts_once = held_out.first_of_each(copies)
    groups = held_out.group_numbers(cases.groups, features.checksums, copies)
    cases = replace(cases, certifies=cases.certifies & (counts_once | ~is_new))
    cases = held_out.in_folds(cases, groups, run.recipe)

    head = Head.of(model)
    if run.fitted and (old is None or not old.learns.any()):
        head.take_posterior_as_prior()  # It learned from images that are not among the cases.
    model.class_names = run.class_names
    _grow(model, head, len(run.class_names))
    sets = [features] if cases.perturbed is None else [features, cases.perturbed]
    logits, history = held_out.cross_fit_head(model, head, cases, run.recipe, sets)
    run.history = run.history or history
    fixed = Novelty(model.novelty.watched, model.novelty.domains[: cases.fixed_domains])

    def answered(cases: Cases, must_suit: Tensor) -> tuple[Novelty, HeldOut]:
        descriptors = [part.descriptors for part in sets]
        novelty, layers = held_out.cross_fit_novelty(fixed, cases.domain, cases.fold, descriptors)
        parts = (
            Prediction(part, cases.labels, layer_novelty=by_layer, views=count_views(model))
            for part, by_layer in zip(logits, layers, strict=True)
        )
        answers = next(parts).with_groups(groups if (cases.groups != "").any() else None)
        held = HeldOut(answers, cases.calibrates, cases.certifies, must_suit, next(parts, None))
        return novelty, _beside_earlier_fit(held, cases, run)

    novelty, held = answered(cases, torch.zeros_like(is_new))
    enough = max(held_out.FEWEST_CASES, _LEAST_UNFAMILIAR_SHARE * int(is_new.sum()))
    if unfamiliar is not None and (unfamiliar & counts_once).sum() >= enough:
        # They become a new domain only if a useful rule suits them too.
        number = max(int(cases.domain.max()) + 1, cases.fixed_domains)
        domain = cases.domain.masked_fill(unfamiliar, number)
        wider_cases = replace(cases, domain=domain, calibrates=cases.calibrates | unfamiliar)
        must_suit = unfamiliar & counts_once
        if (must_suit & cases.certifies).sum() >= held_out.FEWEST_CASES:
            # These show the new kind fairly. The others are its hard cases.
            must_suit &= cases.certifies
        wider_novelty, wider = answered(wider_cases, must_suit)
        least_coverage = _LEAST_COVERAGE_KEPT * draft.fit(held).deferral.coverage
        if not run.recipe.calibration.gate or draft.fit(wider).deferral.coverage > least_coverage:
            cases = wider_cases
            novelty = wider_novelty
            held = wider

    sample = cases.certifies & is_new
    if old is not None and sample.any():
        # Many old cases must not outvote new ones which show that the rule's risk is exceeded.
        fitted = draft.fit(held)
        if _exceeds_bounds(held.answers[sample], fitted):
            held = replace(held, must_suit=sample | held.must_suit)

    model.novelty = novelty
    draft.cases = cases
    draft.held = held
    was_learned = np.isin(features.checksums, list(draft.learned.checksums))
    taught = cases.learns.numpy() & ~was_learned
    draft.learned = draft.learned.plus(features.checksums[taught], features.thumbnails[taught])


def _beside_earlier_fit(held: HeldOut, cases: Cases, run: Run) -> HeldOut:
    """With what an update takes from the run's earlier fit, and a gate that suits each domain."""
    if not held.calibrates.any():
        held = replace(held, calibrates=~held.calibrates)
    if not run.updates:
        return held
    gate = run.recipe.calibration.gate
    domains = [number for number in cases.domain.unique() if number != NO_DOMAIN]
    limits = [gate_limit(held.answers.outcomes[cases.domain == number], gate) for number in domains]
    if run.fitted:
        held = replace(held, earlier=run.own.calibration)
    if cases.lacks_first_domain:
        rule = run.own.deferral
        held = replace(held, calibrates=torch.zeros_like(held.calibrates), within=rule)
        limits.append(rule.novelty_limit if gate else None)
    limit = max((limit for limit in limits if limit is not None), default=None)
    return replace(held, novelty_limit=limit)


def _reference_of_domains(cases: Any, outcomes: Outcomes, earlier: Outcomes | None) -> Outcomes:
    """The alarm's reference after an update, from all cases' outcomes and the earlier reference."""
    familiar = cases.domain != NO_DOMAIN
    if earlier is not None and not familiar.any():
        return earlier
    outcomes = outcomes[familiar]
    domain = cases.domain[familiar]
    if earlier is not None and cases.lacks_first_domain:
        domain = torch.cat([domain.new_zeros(len(earlier)), domain])
        # The earlier reference has no groups, and parts that are joined need the same columns.
        outcomes = Outcomes.concatenate([earlier, replace(without_labels(outcomes), groups=None)])
    return alarm_reference(outcomes, domain)
