"""What the report concludes: whether the risk bound held on each set, and which method to use."""

from dataclasses import dataclass, replace

import torch

from bayes_avu import metrics
from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.posthoc.bounds import exact_interval
from bayes_avu.workflow.report.estimates import Estimate, Row
from bayes_avu.workflow.report.results import MethodResults

HELD, EXCEEDED, UNCLEAR = "held", "exceeded", "too few cases to tell"
NOTHING_ACCEPTED, NO_VERDICT = "nothing accepted", "–"
# A low ECE can be bought with accuracy, so only methods this close to the best compete.
ACCURACY_MARGIN = 0.01
_MOST_CLASSES = 20


@dataclass(frozen=True)
class Check:
    """One set under the rule.

    Attributes:
        errors: Among the `accepted`, or `None` without labels.
        independent: How many the accepted cases count as, where they repeat the same images.
    """

    name: str
    examples: int
    accepted: int
    errors: int | None
    bound: float | None
    accuracy: float | None = None
    ece: float | None = None
    independent: int | None = None

    @property
    def risk(self) -> Estimate | None:
        if self.errors is None or not self.accepted:
            return None
        share, count = self.errors / self.accepted, self.independent or self.accepted
        return Estimate(share, *exact_interval(share * count, count))  # type: ignore[arg-type]

    @property
    def verdict(self) -> str:
        """It needs the risk's whole interval on one side of the bound."""
        if self.errors is None or self.bound is None:
            return NO_VERDICT
        if (risk := self.risk) is None:
            return NOTHING_ACCEPTED
        if risk.high <= self.bound:
            return HELD
        return EXCEEDED if risk.low > self.bound else UNCLEAR

    def __str__(self) -> str:
        text = f"it accepted {self.accepted:,} of {self.examples:,}"
        if risk := self.risk:
            text += f", and {self.errors:,} of those were wrong ({risk.value:.1%})"
        return text


def check(name: str, results: MethodResults, *versions: Outcomes) -> Check:
    """Several `versions` of the same images are pooled, and count as the largest of them."""
    rule, outcomes = results.fitted.deferral, Outcomes.concatenate(list(versions))
    accepted = rule.accept(outcomes)
    found = Check(name, len(outcomes), int(accepted.sum()), None, results.risk_bound)
    if outcomes.labels is None:
        return found
    return replace(
        found,
        errors=int((accepted & ~outcomes.correct).sum()),
        accuracy=metrics.accuracy(outcomes),
        ece=metrics.ece(outcomes),
        independent=max(int(part.sum()) for part in accepted.split(list(map(len, versions)))),
    )


def checks(results: MethodResults) -> dict[str, list[Check]]:
    """By kind of set. A corruption's levels are pooled."""
    levels: dict[str, list[Outcomes]] = {}
    for (name, _), outcomes in results.shifted.items():
        levels.setdefault(name, []).append(outcomes)
    return {
        "clean": [check("clean test data", results, results.clean)],
        "natural": [check(name, results, found) for name, found in results.natural_shifts.items()],
        "corrupted": [check(name, results, *versions) for name, versions in levels.items()],
        "ood": [check(name, results, found) for name, found in results.ood.items()],
    }


def _on_one(found: Check) -> str:
    conclusions = {
        HELD: " The bound held.",
        EXCEEDED: " The bound was exceeded.",
        UNCLEAR: " Those are too few to tell whether the bound held.",
    }
    return f"On {found.name} {found}.{conclusions.get(found.verdict, '')}"


def _on_corruptions(results: MethodResults, found: list[Check]) -> str:
    text = f"Under corruption {check('', results, *results.shifted.values())}."
    if exceeded := [each.name for each in found if each.verdict == EXCEEDED]:
        text += f" The bound was exceeded on {', '.join(exceeded)}."
    if held := sum(each.verdict == HELD for each in found):
        text += f" It held on {held} of {len(found)} corruptions."
    return text


def on_bound(results: MethodResults) -> str:
    rule, bound = results.fitted.deferral, results.risk_bound
    if not rule.coverage and rule.max_risk is not None:
        return (
            f"Its rule defers every case: {rule.examples:,} validation examples could not certify "
            f"a risk of {rule.max_risk:.1%}. Use more of them, a higher risk, or a review budget."
        )
    if results.bound_in_words:
        return results.bound_in_words
    if bound is None:
        return "It states no bound on its errors."
    return (
        f"On cases like the validation data, at most {bound:.1%} of the accepted ones are wrong, "
        f"with {rule.confidence:.0%} confidence."
    )


def on_shift(results: MethodResults, found: dict[str, list[Check]]) -> str:
    shifts = list(map(_on_one, found["natural"]))
    if found["corrupted"]:
        shifts.append(_on_corruptions(results, found["corrupted"]))
    shifts += [f"Of the out-of-distribution {each.name} {each}." for each in found["ood"]]
    if not shifts:
        return "No shift was tried."
    return " ".join(["No bound covers shift, so this is only measured.", *shifts])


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
        name: torch.bincount(chosen, minlength=outcomes.num_classes)
        for name, chosen in members.items()
    }
    shown = counts["missed"].argsort(descending=True, stable=True)[:_MOST_CLASSES].sort().values
    return [
        {"name": results.origin.class_names[label], "bounded": label in rule.per_class}
        | {name: int(chosen[label]) for name, chosen in counts.items()}
        for label in shown.tolist()
    ]


def _arena(rows: list[Row]) -> str:
    return "shift" if all(row.shift for row in rows) else "clean"


def _contenders(rows: list[Row]) -> list[Row]:
    best, arena = max(row.clean["accuracy"].value for row in rows), _arena(rows)
    near = [row for row in rows if row.clean["accuracy"].value >= best - ACCURACY_MARGIN - 1e-6]
    return sorted(near, key=lambda row: round(getattr(row, arena)["ece"].value, 6))


def recommended(rows: list[Row]) -> Row:
    return _contenders(rows)[0]


def featured(rows: list[Row]) -> MethodResults:
    """The method that opens the report: the one that a run uses, and of several runs the best."""
    return recommended([row for row in rows if row.results.in_use] or rows).results


def _choice(rows: list[Row]) -> str:
    (pick, *others), arena = _contenders(rows), _arena(rows)
    scores, where = getattr(pick, arena), "under shift" if arena == "shift" else "on clean data"
    figures = f"{scores['ece'].value:.1%} {where}, at {scores['accuracy'].value:.1%} accuracy"
    if len(rows) == 1:
        return f"{pick.label} has a calibration error (ECE) of {figures}."
    if not others:
        runner_up = sorted(row.clean["accuracy"].high for row in rows if row is not pick)[-1]
        if runner_up < pick.clean["accuracy"].low:
            lead = f"Use {pick.label} here: it is clearly the most accurate on clean data."
        else:
            lead = f"{pick.label} is the most accurate on clean data, but that is within the noise."
        return f"{lead} Its calibration error (ECE) is {figures}."
    second = getattr(others[0], arena)
    clear = second["ece"].low > scores["ece"].high
    lead = (
        f"Use {pick.label} here." if clear else "No method is clearly best: the intervals overlap."
    )
    return (
        f"{lead} Of the methods within a point of the best clean accuracy, {pick.label} has the "
        f"lowest calibration error (ECE): {figures}. Next is {others[0].label}, with "
        f"{second['ece'].value:.1%} at {second['accuracy'].value:.1%} accuracy."
    )


def _cost(pick: Row, rows: list[Row]) -> str:
    accuracy, ece = pick.clean["accuracy"].value, pick.clean["ece"].value
    text = (
        f"On {len(pick.results.clean):,} clean test examples {pick.label} is {accuracy:.1%} "
        f"accurate, with an ECE of {ece:.1%}."
    )
    best = max(rows, key=lambda row: row.clean["accuracy"].value)
    if (lost := best.clean["accuracy"].value - accuracy) >= 0.0005:
        text += f" That is {100 * lost:.1f} points of accuracy less than {best.label}."
    elif len(rows) > 1:
        text += " No method here is more accurate."
    best = min(rows, key=lambda row: row.clean["ece"].value)
    if ece - best.clean["ece"].value >= 0.0005:
        text += (
            f" The best calibrated there is {best.label}, with {best.clean['ece'].value:.1%} at "
            f"{best.clean['accuracy'].value:.1%} accuracy."
        )
    return text


def _same_test_data(one: Row, other: Row) -> bool:
    first, second = one.results, other.results
    return (
        torch.equal(require_labels(first.clean.labels), require_labels(second.clean.labels))
        and first.origin.class_names == second.origin.class_names
        and first.shifted.keys() == second.shifted.keys()
    )


def sentences(rows: list[Row]) -> dict[str, str]:
    """The conclusions in words, by topic."""
    results, text = featured(rows), {}
    if not all(_same_test_data(rows[0], row) for row in rows):
        text["warning"] = "These runs were tested on different data, so compare them with care."
    found = checks(results)
    return text | {
        "bound": f"{results.label}: {on_bound(results)} {_on_one(found['clean'][0])}",
        "shift": on_shift(results, found),
        "choice": _choice(rows),
        "cost": _cost(recommended(rows), rows),
    }
