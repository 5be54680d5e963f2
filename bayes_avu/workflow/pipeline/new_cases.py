"""Adding a person's answers to a run's cases. `docs/guarantees.md` says what each may be used for.

Reviewed cases are mostly the hard ones, so they say little about the risk of the rest. They teach
the head. The rule is fitted again on the cases that were chosen at random, old and new.
"""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor

from bayes_avu._support.seeding import derive_seed
from bayes_avu._support.versions import current_versions
from bayes_avu.core.choices import DEFAULT_GATE
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.images import Images
from bayes_avu.errors import DataWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.posthoc.bounds import exact_interval
from bayes_avu.posthoc.deferral import gate_limit
from bayes_avu.posthoc.novelty import Novelty, Tap
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.pipeline import head as heads
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.features import Backbone, count_views
from bayes_avu.workflow.pipeline.finalize import alarm_reference, finalize, fit_method
from bayes_avu.workflow.pipeline.held_out import FEWEST_CASES, Evidence
from bayes_avu.workflow.store.cases import NO_DOMAIN, Cases, Learned
from bayes_avu.workflow.store.held_out import HeldOut
from bayes_avu.workflow.store.record import Fitted, RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder

# Some of the usual images are unfamiliar by chance, and all of those are among the deferred ones.
_LEAST_UNFAMILIAR_SHARE = 0.2
# A rule that suits a new domain may be so narrow that the old domains lose most of their use.
_LEAST_COVERAGE_KEPT = 0.5
_WORSE_BY_CHANCE = 0.01
_NEVER = -1e4  # The logit of a class that a model does not have.


@dataclass(frozen=True)
class Start:
    """What new cases are added to: a finished run, or an untrained head on a frozen backbone.

    Attributes:
        model: It is changed in place.
        held: The run's held-out answers. The certifying ones are those of `cases`, in order.
        tested: The checksums of its test images, which stay apart.
    """

    model: BayesianClassifier
    record: RunRecord
    cases: Cases | None = None
    held: HeldOut | None = None
    learned: Learned = field(default_factory=Learned)
    tested: frozenset[str] = frozenset()

    @classmethod
    def of_run(cls, folder: RunFolder, device: torch.device) -> Self:
        record = folder.read_finished_record()
        model = folder.load_model(record)
        if not isinstance(model, BayesianClassifier) or not heads.has_bayesian_head(model):
            raise ValueError(
                f"update trains the posterior of the last layer, and this {record.recipe.method} "
                "run has none. Train with a Bayesian method, or train again on the old and the new "
                "images together"
            )
        if model.novelty is None or model.validation is None:
            raise folder.lacks_novelty()
        kept = folder.read_cases(record), folder.read_held_out(), folder.read_learned(record)
        return cls(
            model.to(device), record, *kept, folder.read_membership(record).checksums("test")
        )


class NewCases(NamedTuple):
    """A person's answers.

    Attributes:
        images: With labels that count `class_names`.
        class_names: The run's, in their order, and then any new ones.
        chances: `[image]`: with which each was chosen, where every image of its folder or period
            had some chance. Otherwise 0.
        confirmed: False if some labels may be the model's own, which nobody has looked at.
    """

    images: Images
    class_names: list[str]
    chances: np.ndarray
    confirmed: bool = True


def random_sample(checksums: np.ndarray, chances: np.ndarray) -> Tensor:
    """`[image]` booleans. Likelier images are thinned, so that all had the least of the chances."""
    coins = np.array([derive_seed("thinning", checksum) / 2**56 for checksum in checksums])
    least = chances[chances > 0].min(initial=1)
    return torch.from_numpy((chances > 0) & (coins * chances < least))


def _unknown(start: Start, new: NewCases) -> tuple[np.ndarray, Cases | None, int]:
    """The places of the new images; the old cases, and how many of those were corrected."""
    assert new.images.labels is not None
    old, places, corrected = start.cases, dict[str, int](), 0
    rows = {} if old is None else {own: row for row, own in enumerate(old.features.checksums)}
    old = old and replace(old, labels=old.labels.clone())
    for place, checksum in enumerate(new.images.checksums()):
        if old is not None and checksum in rows:
            corrected += int(old.labels[rows[checksum]] != new.images.labels[place])
            old.labels[rows[checksum]] = int(new.images.labels[place])
        elif checksum not in start.learned.checksums and checksum not in start.tested:
            places.setdefault(checksum, place)
    known = len(new.images) - len(places) - corrected
    left_out = (
        f"{known:,} that the run has already learned from, keeps for testing, or was given twice"
    )
    if len(places) + corrected < FEWEST_CASES:
        raise ValueError(
            f"an update needs at least {FEWEST_CASES} new reviewed images, and these are "
            f"{len(places) + corrected}" + (f", beside {left_out}" if known else "")
        )
    if known > 0:
        warnings.warn(f"of the reviewed images, {left_out} are left out", DataWarning, stacklevel=2)
    return np.array(list(places.values()), int), old, corrected


def _figures(answers: Prediction, fitted: Fitted) -> dict[str, int]:
    outcomes = fitted.calibration.apply(answers).outcomes
    accepted = fitted.deferral.accept(outcomes)
    counts = {
        "right": outcomes.correct,
        "accepted": accepted,
        "errors": accepted & ~outcomes.correct,
    }
    return {"examples": len(outcomes)} | {name: int(flags.sum()) for name, flags in counts.items()}


def _padded(answers: Prediction, labels: Tensor, num_classes: int) -> Prediction:
    logits = torch.nn.functional.pad(
        answers.logits, (0, num_classes - answers.num_classes), value=_NEVER
    )
    return answers.with_logits(logits).with_labels(labels)


def _refuse_if_worse(before: Prediction, after: Prediction) -> None:
    """McNemar's exact test, on the run's earlier held-out cases."""
    then, now = before.outcomes.correct, after.outcomes.correct
    lost, won = int((then & ~now).sum()), int((now & ~then).sum())
    if binom.sf(lost - 1, lost + won, 0.5) < _WORSE_BY_CHANCE:
        raise ValueError(
            f"the updated model is worse on the run's held-out cases: it gets {int(now.sum()):,} "
            f"of {len(now):,} right, and the run {int(then.sum()):,}. Nothing is written. Check "
            "the reviewed labels, or train again on the old and the new images together"
        )


def _refuse_if_uncertified(parent: RunRecord, record: RunRecord) -> None:
    same_request = record.recipe.calibration.max_risk == parent.own.deferral.max_risk
    same_request &= record.recipe.calibration.per_class == parent.recipe.calibration.per_class
    if same_request and parent.risk_bound is not None and not record.own.deferral.coverage:
        raise ValueError(
            "the updated model is worse on the run's held-out cases: they no longer certify its "
            "rule. Nothing is written. Go on with the run, and update it when more are reviewed"
        )


@dataclass(frozen=True, eq=False)
class _Update:
    """All cases, the old ones first, with the head's held-out logits. `record` is the new run's."""

    start: Start
    record: RunRecord
    taps: tuple[Tap, ...]
    cases: Cases
    is_new: Tensor
    logits: Tensor
    vetoes: Tensor

    @property
    def recipe(self) -> ResolvedRecipe:
        return self.record.recipe

    @property
    def lacks_first_cases(self) -> bool:
        """Whether the images that earned the run its rule are not among the cases."""
        return self.cases.fixed_domains > 0 and not (self.cases.domain == 0).any()

    @cached_property
    def _cross_fitted(self) -> tuple[Novelty, list[Tensor]]:
        cases, earlier = self.cases, self.start.model.novelty
        fixed = Novelty(self.taps, earlier.domains[: cases.fixed_domains] if earlier else ())
        return held_out.cross_fit_novelty(
            fixed, cases.domain, cases.fold, [cases.features.descriptors]
        )

    @property
    def novelty(self) -> Novelty:
        return self._cross_fitted[0]

    @cached_property
    def held(self) -> HeldOut:
        cases, parent, gate = self.cases, self.start.record, self.recipe.calibration.gate
        answers = Prediction(
            self.logits,
            cases.labels,
            layer_novelty=self._cross_fitted[1][0],
            views=count_views(self.start.model),
        )
        domains = [number for number in cases.domain.unique() if number != NO_DOMAIN]
        limits = [gate_limit(answers.outcomes[cases.domain == number], gate) for number in domains]
        held = HeldOut(answers, cases.calibrates, cases.certifies, self.vetoes)
        if parent.fitted:
            held = replace(held, earlier=parent.own.calibration)
        if self.lacks_first_cases:
            held = replace(
                held, calibrates=torch.zeros_like(self.vetoes), widest=parent.own.deferral
            )
            limits.append(parent.own.deferral.novelty_limit if gate else None)
        elif not cases.calibrates.any():
            held = replace(held, calibrates=torch.ones_like(self.vetoes))
        limit = max((limit for limit in limits if limit is not None), default=None)
        return replace(held, novelty_limit=limit)

    @cached_property
    def fitted(self) -> Fitted:
        posthoc = METHODS[self.recipe.method].posthoc
        return fit_method(self.held, posthoc, self.recipe.calibration, self.record.class_names)

    def reference(self, outcomes: Outcomes, earlier: Outcomes | None) -> Outcomes:
        """For the alarm, from all cases' outcomes and the reference of the run that it updates."""
        familiar = self.cases.domain != NO_DOMAIN
        if earlier is not None and not familiar.any():
            return earlier
        outcomes, domain = outcomes[familiar], self.cases.domain[familiar]
        if earlier is None or not self.lacks_first_cases:
            return alarm_reference(outcomes, domain)
        unlabelled = replace(outcomes, labels=None, log_likelihood=None, squared_error=None)
        domain = torch.cat([domain.new_zeros(len(earlier)), domain])
        return alarm_reference(Outcomes.concatenate([earlier, unlabelled]), domain)


def _unfamiliar(model: BayesianClassifier, answers: Prediction) -> Tensor:
    assert model.validation is not None
    limit = model.policy.rule.novelty_limit or gate_limit(model.validation, DEFAULT_GATE)
    assert answers.novelty is not None
    return answers.novelty > (torch.inf if limit is None else limit)


def _as_cases(start: Start, new: NewCases, backbone: Backbone, skip: bool) -> tuple[Images, Cases]:
    """The readable ones of these images, and their cases."""
    images, features, _ = backbone.features(new.images, skip)
    features, novelty = backbone.in_each_draw(images, features), start.model.novelty
    chances = dict(zip(new.images.names, new.chances, strict=True))
    at_random = random_sample(features.checksums, np.array([chances[n] for n in images.names]))
    if start.cases is None or start.cases.fixed_domains:  # Some learned images are no cases.
        at_random &= ~start.learned.knows(features.checksums, features.thumbnails)
    roles = {"learns": True, "calibrates": at_random, "certifies": at_random}
    domain = 0 if novelty is None else NO_DOMAIN
    cases = Cases.of(features, images.labels, images.groups, domain=domain, **roles)
    return images, replace(cases, fixed_domains=0 if novelty is None else len(novelty.domains))


def _with_old_classes(cases: Cases, old_classes: int, added: list[str]) -> Cases:
    """Only examples of the old classes can keep a new one from taking theirs."""
    cases = replace(cases, learns=cases.learns | cases.calibrates)
    if not (cases.labels[cases.learns] < old_classes).any():
        raise ValueError(
            f"to add {added[0]} to this run, give some images of its other classes too"
        )
    return cases


def _admitted(update: _Update, unfamiliar: Tensor, counts_once: Tensor, new: NewCases) -> _Update:
    """Unfamiliar images become a new domain only if they are many, and a useful rule suits them."""
    cases, settings, vetoes = update.cases, update.recipe.calibration, unfamiliar & counts_once
    enough = max(FEWEST_CASES, _LEAST_UNFAMILIAR_SHARE * int(update.is_new.sum()))
    if vetoes.sum() < enough or not (
        new.confirmed or settings.review_budget or settings.fallback_budget
    ):
        return update
    number = max(int(cases.domain.max()) + 1, cases.fixed_domains)
    domain, calibrates = cases.domain.masked_fill(unfamiliar, number), cases.calibrates | unfamiliar
    wider = replace(
        update, cases=replace(cases, domain=domain, calibrates=calibrates), vetoes=vetoes
    )
    if not settings.gate:
        return wider
    with_them, without = (each.fitted.deferral.coverage for each in (wider, update))
    return wider if with_them > _LEAST_COVERAGE_KEPT * without else update


def _heeding_new_sample(update: _Update) -> _Update:
    """Many old cases must not outvote new ones which show that the rule's risk is exceeded."""
    if not (sample := update.cases.certifies & update.is_new).any():
        return update
    figures = _figures(update.held.answers[sample], update.fitted)
    least_risk = exact_interval(figures["errors"], figures["accepted"])[0]
    exceeded = least_risk > (update.fitted.deferral.max_risk or 1)
    return replace(update, vetoes=update.vetoes | sample) if exceeded else update


def learn(
    start: Start, new: NewCases, recipe: ResolvedRecipe, refuse_worse: bool = True
) -> tuple[RunRecord, BayesianClassifier, Evidence]:
    """A finalized model that has learned from the new cases too, ready for `write_run`.

    The record's last entry of `updates` says what was learned, and what was measured.
    """
    model, parent, num_classes = start.model, start.record, len(new.class_names)
    places, old, corrected = _unknown(start, new)
    backbone, cases, images, before = Backbone(model), old, new.images[places], None
    if len(images):
        fresh = new._replace(images=images, chances=new.chances[places])
        images, added = _as_cases(start, fresh, backbone, recipe.data.skip_unreadable)
        cases = added if old is None else old.followed_by(added)
        if parent.fitted:
            before = _padded(heads.answers_from(model, added.features), added.labels, num_classes)
    assert cases is not None
    is_new = torch.arange(len(cases)) >= len(cases) - len(images)
    counts_once = held_out.first_of_each(copies := held_out.copies_among(cases))
    cases = replace(cases, certifies=cases.certifies & (counts_once | ~is_new))
    unfamiliar = torch.zeros_like(is_new)
    if before is not None:
        unfamiliar[is_new] = _unfamiliar(model, before)

    if added_classes := new.class_names[len(parent.class_names) :]:
        cases = _with_old_classes(cases, len(parent.class_names), added_classes)
    if parent.fitted and (old is None or not old.learns.any()):
        model = heads.with_posterior_as_prior(model)
    heads.add_classes(model, new.class_names)
    cases = held_out.in_folds(cases, copies, recipe)
    (logits,), history = held_out.cross_fit_head(model, cases, recipe, [cases.features])

    record = replace(parent, recipe=recipe, class_names=new.class_names, reused=[])
    record.scale_growth = None  # It told of the first training.
    record.versions, record.history = current_versions(), parent.history or history
    vetoes, taps = torch.zeros_like(is_new), backbone.extractor.taps
    update = _Update(start, record, taps, cases, is_new, logits, vetoes)
    update = _heeding_new_sample(_admitted(update, unfamiliar, counts_once, new))
    cases, held, earlier_reference = update.cases, update.held, model.validation
    compared = {} if before is None else {"reviewed cases": (before, held.answers[is_new])}
    if start.held is not None and old is not None and old.certifies.any():
        now = held.answers[cases.certifies & ~is_new]
        then = _padded(
            start.held.answers[start.held.certifies], old.labels[old.certifies], num_classes
        )
        compared["earlier held-out cases"] = then, now
        if refuse_worse:
            _refuse_if_worse(then, now)

    model.novelty = update.novelty
    finalize(record, model, held)
    if refuse_worse and not update.vetoes.any():
        _refuse_if_uncertified(parent, record)
    model.validation = update.reference(
        record.own.calibration.apply(held.answers).outcomes, earlier_reference
    )
    facts = {
        "images": len(new.images),
        "reviewed": len(images) + corrected,
        "at_random": int((cases.certifies & is_new).sum()),
        "unfamiliar": int(unfamiliar.sum()),
        "admitted": int((unfamiliar & (cases.domain != NO_DOMAIN)).sum()),
        "added_classes": added_classes,
        "scores": {
            name: {"before": _figures(then, parent.own), "after": _figures(now, record.own)}
            for name, (then, now) in compared.items()
        },
    }
    record.updates = [*parent.updates, facts]
    taught = cases.features[
        cases.learns
        & ~torch.from_numpy(np.isin(cases.features.checksums, list(start.learned.checksums)))
    ]
    return (
        record,
        model,
        Evidence(held, start.learned.plus(taught.checksums, taught.thumbnails), cases),
    )
