"""The content of `run.json`: how a run was made, and what each of its methods fitted."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bayes_avu._support.versions import current_versions
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule, stated_risk
from bayes_avu.posthoc.policy import Policy
from bayes_avu.workflow.config.recipe import ResolvedRecipe


@dataclass(frozen=True)
class Fitted:
    """What one method fitted on the validation data, and the warnings that this gave."""

    calibration: Calibration
    deferral: DeferralRule
    notes: list[str]
    candidates: CandidateSets | None = None

    @property
    def policy(self) -> Policy:
        return Policy(self.calibration, self.deferral, self.candidates)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Fitted":
        policy = Policy.from_dict(content)
        assert policy.calibration is not None
        return cls(policy.calibration, policy.rule, content["notes"], policy.candidates)


@dataclass
class RunRecord:
    """The content of `run.json`.

    Attributes:
        data_fingerprint: Of the source as it was when the run began.
        reused: The runs whose weights this one took in place of training.
        fitted: For each method that shares this run's training. Empty until the run is finished.
        splits_digest: Of `splits.json`. `None` in a run that began in format 1.
        origin: A digest of the data and of all settings that shape the weights, but for the AvUC
            term's. A checkpoint repeats it. `None` in a run that began in format 1.
        term: Likewise for the term's settings, or `None` for a method without it.
        run_id: Of the finished model, which the run's other files repeat. `None` in format 1.
        updates: What each `update` that led to this run learned from, and what it measured.
        scale_growth: The posterior's scales over those that training began with, as a geometric
            mean. `None` without a posterior, and in a run that finished in format 1.
        mutual_information: Likewise, its mean on the held-out images before any temperature.
        kept: The files that hold its cases, and the images that it has learned from.
    """

    recipe: ResolvedRecipe
    class_names: list[str]
    preprocessing: Preprocessing
    data_fingerprint: list[int]
    split_sizes: dict[str, int]
    versions: dict[str, str] = field(default_factory=current_versions)
    trained_on: str = ""
    reused: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    fitted: dict[str, Fitted] = field(default_factory=dict)
    splits_digest: str | None = None
    origin: str | None = None
    term: str | None = None
    run_id: str | None = None
    updates: list[dict[str, Any]] = field(default_factory=list)
    scale_growth: float | None = None
    mutual_information: float | None = None
    kept: list[str] = field(default_factory=list)

    @property
    def own(self) -> Fitted:
        """What the run's own method fitted, which is what its model file holds."""
        return self.fitted[self.recipe.method]

    def describe_posterior(self) -> str:
        """A sentence, or nothing for a run without a posterior."""
        if self.mutual_information is None:
            return ""
        information = f"The draws' mutual information is {self.mutual_information:.2g} nats."
        if self.scale_growth is None:
            return information
        moved = f"Training made the posterior's scales {self.scale_growth:.3g} times as wide."
        return f"{moved} {information}"

    @property
    def updated_on_hard_cases(self) -> bool:
        """Format 2's `update` fitted its rule on the reviewed cases alone, which earns no bound."""
        return bool(self.updates) and "at_random" not in self.updates[-1]

    @property
    def risk_bound(self) -> float | None:
        """The risk that its rule keeps to, if random cases have earned one."""
        rule = self.own.deferral
        return stated_risk(rule) if rule.coverage and not self.updated_on_hard_cases else None

    def describe_bound(self) -> str:
        rule, bound = self.own.deferral, self.risk_bound
        if not rule.coverage:
            return "Its rule defers every case."
        if bound is None:
            return (
                "No bound on its errors holds: no cases that were chosen at random fitted its rule."
            )
        sentences = [
            f"On cases like the validation data, at most {bound:.1%} of the accepted ones are "
            f"wrong, with {rule.confidence:.0%} confidence."
        ]
        if self.cross_fitted:
            sentences.append("Cross-fitting makes this bound approximate.")
        if any(update.get("admitted") and not update["at_random"] for update in self.updates):
            sentences.append("It does not cover the kinds of image that an update made familiar.")
        return " ".join(sentences)

    @property
    def cross_fitted(self) -> bool:
        """Whether the same images trained and calibrated, each in turn held out."""
        return self.recipe.model.frozen or bool(self.updates)
