"""From held-out answers to a policy, and to the files of a finished run."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bayes_avu.core.choices import check_choice
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.errors import CalibrationWarning, DeferralWarning, PosteriorWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.metrics.certainty import require_both_outcomes
from bayes_avu.posthoc.bounds import DEFER_ALL, risk_bound
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.candidates import fit_sets
from bayes_avu.posthoc.deferral import DeferralRule, fit_deferral
from bayes_avu.posthoc.drift import MOST_REFERENCES
from bayes_avu.posthoc.temperature import fit_avuts, fit_temperature, fit_threshold
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.storage import save
from bayes_avu.storage.posterior import write_reference_beside
from bayes_avu.workflow.config.methods import METHODS, Posthoc, sharing_training_with
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.pipeline.held_out import Evidence
from bayes_avu.workflow.store.held_out import HeldOut
from bayes_avu.workflow.store.identity import digest, weights_digest
from bayes_avu.workflow.store.record import Fitted, RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder

# Of the predictive entropy. Scales that never left a pretrained start give about half of this.
LEAST_INFORMATION_SHARE = 0.02
# With a weaker bound than this, nothing shows that accepted cases are even mostly right.
_WEAKEST_FALLBACK = 0.5


def class_indices(per_class: bool | list[str], class_names: list[str]) -> bool | list[int]:
    if isinstance(per_class, bool):
        return per_class
    for name in per_class:
        check_choice("each of calibration.per_class", name, class_names)
    return [class_names.index(name) for name in per_class]


def _calibration(
    held: HeldOut, posthoc: Posthoc | None, settings: CalibrationSettings
) -> Calibration:
    unfittable = not held.calibrates.any() or (posthoc == "adaptive" and held.perturbed is None)
    if unfittable and held.earlier is not None:
        return held.earlier
    data, uncertainty = held.answers[held.calibrates], settings.uncertainty
    try:
        require_both_outcomes(data, "a temperature or a threshold")
    except ValueError as error:
        # Hours of training must not be lost to this.
        kept = held.earlier or Calibration(1.0, math.log(data.num_classes) / 2, uncertainty)
        message = f"{error}. Until then the temperature is {kept.describe()}."
        warnings.warn(message, CalibrationWarning, stacklevel=2)
        return kept
    if posthoc is None:
        return Calibration(1.0, fit_threshold(data, uncertainty=uncertainty), uncertainty)
    fits: dict[Posthoc, Any] = {
        "nll": fit_temperature,
        "avuts": partial(fit_avuts, objective=settings.objective),
        "adaptive": partial(fit_avuts, shifted=held.perturbed),
    }
    return fits[posthoc](data, uncertainty=uncertainty)


class _RuleFit:
    """Rules on calibrated answers. Only the certifying cases ever give one a bound."""

    def __init__(
        self,
        outcomes: Outcomes,
        held: HeldOut,
        settings: CalibrationSettings,
        class_names: list[str],
    ) -> None:
        self.outcomes, self.held, self.settings = outcomes, held, settings
        self.vetoes = torch.zeros_like(held.certifies) if held.vetoes is None else held.vetoes
        self.per_class = class_indices(settings.per_class, class_names)
        self.fit: Any = partial(
            fit_deferral,
            uncertainty=settings.score,
            gate=settings.gate,
            cautious=settings.cautious,
            novelty_limit=held.novelty_limit,
            class_names=class_names,
        )

    def _unproven(self, rule: DeferralRule) -> DeferralRule:
        limit = self.held.novelty_limit or rule.novelty_limit
        return replace(rule, risk_bound=None, novelty_limit=limit)

    def deferring_all(self) -> DeferralRule:
        settings = self.settings
        asked = (settings.confidence, int(self.held.certifies.sum()), settings.max_risk)
        return DeferralRule(DEFER_ALL, settings.score, 0.0, None, *asked)

    def for_risk(self, confidence: float) -> DeferralRule:
        asked = {"max_risk": self.settings.max_risk, "confidence": confidence}
        fit: Any = partial(self.fit, per_class=self.per_class, **asked)
        widest = self.held.widest
        if self.vetoes.any():
            widest = fit(self.outcomes[self.vetoes], within=widest)
        if self.held.certifies.any():
            return fit(self.outcomes[self.held.certifies], within=widest)
        if widest is not None and (widest.max_risk or 1) <= self.settings.max_risk:
            return self._unproven(widest)
        warnings.warn(
            f"no labelled case was chosen at random, so none can certify a risk of "
            f"{self.settings.max_risk:.1%}, and the rule defers every case. Label all of some "
            "period's images, and update with --all-reviewed.",
            DeferralWarning,
            stacklevel=2,
        )
        return self.deferring_all()

    def for_budget(self, budget: float, confidence: float) -> DeferralRule:
        held, pool = self.held, self.held.certifies | self.vetoes
        if not pool.any() and held.widest is not None:
            return self._unproven(held.widest)
        outcomes = self.outcomes[pool] if pool.any() else self.outcomes
        rule = self.fit(outcomes, review_budget=budget, confidence=confidence, within=held.widest)
        if not held.certifies.any():
            return self._unproven(rule)
        sample = self.outcomes[held.certifies]
        wrong = ~sample.correct[rule.accept(sample)]
        return replace(rule, risk_bound=risk_bound(int(wrong.sum()), len(wrong), 1 - confidence))

    def as_asked(self) -> DeferralRule:
        settings = self.settings
        if settings.review_budget:
            return self.for_budget(settings.review_budget, settings.confidence)
        if not settings.fallback_budget:
            return self.for_risk(settings.confidence)
        # The data chooses between two bounds, so they share the chance of failure.
        each = (1 + settings.confidence) / 2
        with warnings.catch_warnings(record=True) as caught:
            rule = self.for_risk(each)
        notes = [warning.message for warning in caught]
        if not rule.coverage:
            fallback = self.for_budget(settings.fallback_budget, each)
            if (fallback.risk_bound or 0) <= _WEAKEST_FALLBACK:
                rule, notes = fallback, [DeferralWarning(self._fallback_note(fallback, notes))]
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return replace(rule, confidence=settings.confidence)

    def _fallback_note(self, rule: DeferralRule, notes: Sequence[Warning | str]) -> str:
        settings, examples = self.settings, int(self.held.certifies.sum())
        sentences = [f"{examples} examples cannot certify a risk of {settings.max_risk:.1%}."]
        if more := max((getattr(note, "more_labels", None) or 0 for note in notes), default=0):
            sentences.append(f"About {more:,} more would do.")
        sentences.append(f"The rule defers the least sure {settings.fallback_budget:.0%} instead.")
        if rule.risk_bound is not None:
            sentences.append(f"What they do support is a risk of at most {rule.risk_bound:.1%}.")
        return " ".join([*sentences, "With --max-risk, what cannot be certified is deferred."])


def fit_method(
    held: HeldOut, posthoc: Posthoc | None, settings: CalibrationSettings, class_names: list[str]
) -> Fitted:
    """Warnings are kept as notes, for the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calibration = _calibration(held, posthoc, settings)
        calibrated, sets = calibration.apply(held.answers), None
        rule = _RuleFit(calibrated.outcomes, held, settings, class_names).as_asked()
        if settings.candidates:
            sample = calibrated[held.certifies] if held.certifies.any() else calibrated
            sets = fit_sets(sample, settings.candidates)
    return Fitted(calibration, rule, list(dict.fromkeys(str(w.message) for w in caught)), sets)


def alarm_reference(outcomes: Outcomes, domain: Tensor | None = None) -> Outcomes:
    """At most as many as the alarm uses, without labels.

    With an `[example]` domain, each rank takes the highest novelty of any domain at that rank. So
    no one of them, alone, sets off the alarm.
    """
    assert outcomes.novelty is not None
    novelty = outcomes.novelty.clone()
    if domain is not None and len(domain.unique()) > 1:
        each = [outcomes.novelty[domain == number] for number in domain.unique()]
        for number, values in zip(domain.unique(), each, strict=True):
            ranks = (values.argsort().argsort() + 0.5) / len(values)
            novelty[domain == number] = torch.stack([v.quantile(ranks) for v in each]).amax(0)
    unlabelled = replace(
        outcomes, novelty=novelty, labels=None, log_likelihood=None, squared_error=None
    )
    return unlabelled[:: math.ceil(len(outcomes) / MOST_REFERENCES)]


def finalize(record: RunRecord, model: Classifier, held: HeldOut) -> None:
    """Fit each method that shares the run's training, and give the model the run's own policy."""
    recipe = record.recipe
    # A rule to stay within is on the scale of one calibration, and says nothing of the others.
    methods = [recipe.method] if held.widest else sharing_training_with(recipe.method)
    record.fitted = {
        name: fit_method(held, METHODS[name].posthoc, recipe.calibration, record.class_names)
        for name in methods
    }
    model.policy = record.own.policy
    if model.novelty is not None:
        model.validation = alarm_reference(record.own.calibration.apply(held.answers).outcomes)
    if isinstance(model, BayesianClassifier):
        record.mutual_information = held.answers.mutual_information.mean().item()


def _warn_if_one_network(answers: Prediction) -> None:
    information, entropy = answers.mutual_information.mean(), answers.entropy.mean()
    if information < LEAST_INFORMATION_SHARE * entropy:
        warnings.warn(
            f"the draws are in effect one network: their mutual information is {information:.2g} "
            f"nats, {information / entropy:.1%} of the entropy. The answers are sound, but a "
            "plain network would do as well. A higher training.scale_learning_rate widens the "
            "posterior",
            PosteriorWarning,
            stacklevel=4,
        )


def write_run(folder: RunFolder, record: RunRecord, model: Classifier, evidence: Evidence) -> None:
    """The record is written last: it is what marks a run as finished."""
    made_of = [
        weights_digest(model),
        asdict(record.own),
        asdict(model.sampling),
        record.class_names,
    ]
    record.run_id = model.run_id = digest(made_of)
    files = (folder.validation_file, folder.learned_file, folder.cases_file)
    for part, file in zip(evidence, files, strict=True):
        if part is not None:
            part.write(file, record.run_id)
    record.kept = [
        file.name for part, file in zip(evidence[1:], files[1:], strict=True) if part is not None
    ]
    folder.write_history(record.history)
    save(folder.model_file, model, include_reference=False)
    if isinstance(model, BayesianClassifier):
        write_reference_beside(folder.model_file, model)
    folder.write_record(record)
    folder.checkpoint_file.unlink(missing_ok=True)
    for note in record.own.notes:
        warnings.warn(f"{record.recipe.method}: {note}", CalibrationWarning, stacklevel=3)
    # A head alone trains until it has settled, so a narrow posterior is then the right one.
    if isinstance(model, BayesianClassifier) and not (record.recipe.model.frozen or record.updates):
        _warn_if_one_network(evidence.held.answers)
