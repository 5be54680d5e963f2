"""Whether the rule kept its promise, on each set."""

from dataclasses import dataclass

import torch

from bayes_avu import metrics
from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.posthoc.bounds import exact_interval
from bayes_avu.posthoc.deferral import DeferralRule, stated_risk
from bayes_avu.workflow.report.bootstrap import Estimate
from bayes_avu.workflow.report.results import MethodResults

HELD, BROKEN, UNCLEAR = "held", "broken", "above it, but within chance"
NOTHING_ACCEPTED = "held: nothing accepted"
_MOST_CLASSES = 20


@dataclass(frozen=True)
class Check:
    """One set under the rule. `errors` are among the `accepted`, or `None` without labels."""

    name: str
    examples: int
    accepted: int
    errors: int | None
    promised: float | None
    accuracy: float | None = None
    ece: float | None = None

    @property
    def risk(self) -> Estimate | None:
        if self.errors is None or not self.accepted:
            return None
        return Estimate(self.errors / self.accepted, *exact_interval(self.errors, self.accepted))

    @property
    def verdict(self) -> str:
        if self.errors is None or self.promised is None:
            return "–"
        if (risk := self.risk) is None:
            return NOTHING_ACCEPTED
        return (
            HELD if risk.value <= self.promised else BROKEN if risk.low > self.promised else UNCLEAR
        )


def _check(name: str, outcomes: Outcomes, rule: DeferralRule) -> Check:
    accepted = rule.accept(outcomes)
    errors = None if outcomes.labels is None else int((accepted & ~outcomes.correct).sum())
    scores = () if errors is None else (metrics.accuracy(outcomes), metrics.ece(outcomes))
    return Check(name, len(outcomes), int(accepted.sum()), errors, stated_risk(rule), *scores)


def checks(results: MethodResults) -> dict[str, list[Check]]:
    """By kind of set. A corruption's levels are pooled."""
    levels: dict[str, list[Outcomes]] = {}
    for (name, _), outcomes in results.shifted.items():
        levels.setdefault(name, []).append(outcomes)
    sets = {
        "clean": {"clean test data": results.clean},
        "own": results.own_shifts,
        "corrupted": {name: Outcomes.concatenate(own) for name, own in levels.items()},
        "foreign": results.foreign,
    }
    rule = results.fitted.deferral
    return {kind: [_check(*pair, rule) for pair in own.items()] for kind, own in sets.items()}


def _counts(check: Check) -> str:
    text = f"it accepted {check.accepted:,} of {check.examples:,}"
    if risk := check.risk:
        text += f", and {check.errors:,} of those were wrong ({risk.value:.1%})"
    return text


def _on_one(check: Check) -> str:
    words = {
        BROKEN: "the promise was broken",
        UNCLEAR: "errors were above the promise, within chance",
    }
    return f"On {check.name} {words.get(check.verdict, 'the promise held')}: {_counts(check)}."


def _on_corruptions(found: list[Check]) -> str:
    examples, accepted, errors = (
        sum(getattr(own, name) for own in found) for name in ("examples", "accepted", "errors")
    )
    text = f"Under corruption {_counts(Check('', examples, accepted, errors, None))}."
    kinds = {
        "It held on": (HELD, NOTHING_ACCEPTED),
        "It was broken on": (BROKEN,),
        "It was exceeded, within chance, on": (UNCLEAR,),
    }
    for words, verdicts in kinds.items():
        if names := [own.name for own in found if own.verdict in verdicts]:
            text += f" {words} {', '.join(names)}."
    return text


def sentences(results: MethodResults) -> list[str]:
    rule, found = results.fitted.deferral, checks(results)
    if (promised := stated_risk(rule)) is None:
        if rule.max_risk is None:
            return [f"{results.label} promises no risk: {_counts(found['clean'][0])}."]
        return [
            f"The rule of {results.label} defers every case: {rule.examples:,} validation examples "
            f"could not certify a risk of {rule.max_risk:.1%}. Use more of them, a higher risk, or "
            "a review budget."
        ]
    text = [
        f"{results.label} promises that at most {promised:.1%} of the cases it accepts are wrong, "
        f"with {rule.confidence:.0%} confidence, on data like its {rule.examples:,} validation "
        f"examples. {_on_one(found['clean'][0])}"
    ]
    shifts = list(map(_on_one, found["own"]))
    if found["corrupted"]:
        shifts.append(_on_corruptions(found["corrupted"]))
    shifts += [f"Of the foreign {own.name} {_counts(own)}." for own in found["foreign"]]
    if shifts:
        return [
            *text,
            " ".join(["The guarantee does not cover shift, so this is only measured.", *shifts]),
        ]
    return [*text, "No shift was tried."]


def class_rows(results: MethodResults) -> list[dict]:
    """What the rule did with each class of the clean data. Of many, those with the most misses."""
    outcomes, rule = results.clean, results.fitted.deferral
    labels, accepted = require_labels(outcomes.labels), rule.accept(outcomes)
    wrong = accepted & ~outcomes.correct
    members = {
        "examples": labels,
        "deferred": labels[~accepted],
        "missed": labels[wrong],
        "accepted_as": outcomes.predicted[accepted],
        "wrongly": outcomes.predicted[wrong],
    }
    counts = {
        name: torch.bincount(own, minlength=outcomes.num_classes) for name, own in members.items()
    }
    shown = counts["missed"].argsort(descending=True, stable=True)[:_MOST_CLASSES].sort().values
    return [
        {"name": results.origin.class_names[label], "bounded": label in rule.per_class}
        | {name: int(own[label]) for name, own in counts.items()}
        for label in shown.tolist()
    ]
