"""What the report concludes: whether the risk bound held on each set, and which method to use."""

from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.workflow.report.results import EXCEEDED, HELD, UNCLEAR, Check, MethodResults

# A low ECE can be bought with accuracy, so only methods this close to the best compete.
ACCURACY_MARGIN = 0.01
_MOST_CLASSES = 20


def checks(results: MethodResults) -> dict[str, list[Check]]:
    """By kind of set. A corruption's levels are pooled."""
    levels: dict[str, list[Outcomes]] = {}
    for (name, _), outcomes in results.shifted.items():
        levels.setdefault(name, []).append(outcomes)
    return {
        "clean": [results.check("clean test data", results.clean)],
        "natural": [results.check(*named) for named in results.natural_shifts.items()],
        "corrupted": [results.check(name, *versions) for name, versions in levels.items()],
        "ood": [results.check(*named) for named in results.ood.items()],
    }


def _on_one(check: Check) -> str:
    conclusions = {
        HELD: " The bound held.",
        EXCEEDED: " The bound was exceeded.",
        UNCLEAR: " Those are too few to tell whether the bound held.",
    }
    return f"On {check.name} {check}.{conclusions.get(check.verdict, '')}"


def on_bound(results: MethodResults) -> str:
    rule = results.fitted.deferral
    bound = results.risk_bound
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


def _on_shift(results: MethodResults, by_kind: dict[str, list[Check]]) -> str:
    shifts = list(map(_on_one, by_kind["natural"]))
    if results.shifted:
        shifts.append(f"Under corruption {results.check('', *results.shifted.values())}.")
    corruptions = by_kind["corrupted"]
    exceeded = [check.name for check in corruptions if check.verdict == EXCEEDED]
    if exceeded:
        shifts.append(f"The bound was exceeded on {', '.join(exceeded)}.")
    held = sum(check.verdict == HELD for check in corruptions)
    if held:
        shifts.append(f"It held on {held} of {len(corruptions)} corruptions.")
    shifts += [f"Of the out-of-distribution {check.name} {check}." for check in by_kind["ood"]]
    if not shifts:
        return "No shift was tried."
    return " ".join(["No bound covers shift, so this is only measured.", *shifts])


def class_rows(results: MethodResults) -> list[dict]:
    """What the rule did with each class of the clean data. Of many, those with the most misses."""
    outcomes = results.clean
    rule = results.fitted.deferral
    labels = require_labels(outcomes.labels)
    accepted = rule.accept(outcomes)
    wrong = accepted & ~outcomes.correct
    rows: list[dict] = []
    for label, name in enumerate(results.origin.class_names):
        actual = labels == label
        predicted = outcomes.predicted == label
        members = {
            "examples": actual,
            "deferred": actual & ~accepted,
            "missed": actual & wrong,
            "accepted_as": predicted & accepted,
            "wrongly": predicted & wrong,
        }
        counts = {key: int(chosen.sum()) for key, chosen in members.items()}
        rows.append(counts | {"name": name, "bounded": label in rule.per_class})
    return sorted(sorted(rows, key=lambda row: -row["missed"])[:_MOST_CLASSES], key=rows.index)


def _arena(methods: list[MethodResults]) -> str:
    return "shift" if all(method.shifted for method in methods) else "clean"


def _accuracy(method: MethodResults) -> float:
    return method.scores["clean"]["accuracy"].value


def _ece(method: MethodResults, arena: str = "clean") -> float:
    return method.scores[arena]["ece"].value


def contenders(methods: list[MethodResults]) -> list[MethodResults]:
    """Those that are nearly the most accurate, best calibrated first."""
    least = max(map(_accuracy, methods)) - ACCURACY_MARGIN - 1e-6
    near = [method for method in methods if _accuracy(method) >= least]
    return sorted(near, key=lambda method: round(_ece(method, _arena(methods)), 6))


def featured(methods: list[MethodResults]) -> MethodResults:
    """The method that opens the report: the one that a run uses, and of several runs the best."""
    return contenders([method for method in methods if method.bound_in_words] or methods)[0]


def _choice(methods: list[MethodResults]) -> str:
    pick, *others = contenders(methods)
    arena = _arena(methods)
    scores = pick.scores[arena]
    where = "under shift" if arena == "shift" else "on clean data"
    figures = f"{scores['ece'].value:.1%} {where}, at {scores['accuracy'].value:.1%} accuracy"
    if len(methods) == 1:
        return f"{pick.label} has a calibration error (ECE) of {figures}."
    if not others:
        runner_up = max(m.scores["clean"]["accuracy"].high for m in methods if m is not pick)
        if runner_up < pick.scores["clean"]["accuracy"].low:
            lead = f"Use {pick.label} here: it is clearly the most accurate on clean data."
        else:
            lead = f"{pick.label} is the most accurate on clean data, but that is within the noise."
        return f"{lead} Its calibration error (ECE) is {figures}."
    second = others[0].scores[arena]
    lead = "No method is clearly best: the intervals overlap."
    if second["ece"].low > scores["ece"].high:
        lead = f"Use {pick.label} here."
    return (
        f"{lead} Of the methods within a point of the best clean accuracy, {pick.label} has the "
        f"lowest calibration error (ECE): {figures}. Next is {others[0].label}, with "
        f"{second['ece'].value:.1%} at {second['accuracy'].value:.1%} accuracy."
    )


def _cost(methods: list[MethodResults]) -> str:
    pick = contenders(methods)[0]
    text = (
        f"On {len(pick.clean):,} clean test examples {pick.label} is {_accuracy(pick):.1%} "
        f"accurate, with an ECE of {_ece(pick):.1%}."
    )
    best = max(methods, key=_accuracy)
    lost = _accuracy(best) - _accuracy(pick)
    if lost >= 0.0005:
        text += f" That is {100 * lost:.1f} points of accuracy less than {best.label}."
    elif len(methods) > 1:
        text += " No method here is more accurate."
    best = min(methods, key=_ece)
    if _ece(pick) - _ece(best) >= 0.0005:
        text += (
            f" The best calibrated there is {best.label}, with {_ece(best):.1%} at "
            f"{_accuracy(best):.1%} accuracy."
        )
    return text


def _test_data(method: MethodResults) -> tuple:
    labels = require_labels(method.clean.labels).tolist()
    return labels, method.origin.class_names, method.shifted.keys()


def sentences(methods: list[MethodResults]) -> dict[str, str]:
    """The conclusions in words, by topic."""
    results = featured(methods)
    text = {}
    if any(_test_data(method) != _test_data(results) for method in methods):
        text["warning"] = "These runs were tested on different data, so compare them with care."
    by_kind = checks(results)
    return text | {
        "bound": f"{results.label}: {on_bound(results)} {_on_one(by_kind['clean'][0])}",
        "shift": _on_shift(results, by_kind),
        "choice": _choice(methods),
        "cost": _cost(methods),
    }
