"""How much a rule for 3% errors accepts on CIFAR-10, and what it lets through under shift.

It fine-tunes a plain and a Bayesian network for each seed, and stores their logits. Every rule is
scored from those. It shares both with cifar10_study.py, and predicts only what is missing.
"""

import argparse
from statistics import fmean
from typing import Any

import torch
from study.answers import CLEAN, Answers, OtherShifts, Place, ValidationAnswers
from study.deferral_scores import deferral_scores, scored
from study.figures import CALIBRATIONS, best_coverage, effect, rounded, rule_for
from study.protocol import SEEDS, Row, add_rows, common_parser, require_checkpoint, track_settings
from torch import Tensor

from bayes_avu import Calibration, Prediction, find_drift, metrics, runs

RESAMPLES = 50
# Each adds one part to the last: whether it has views, and the arguments of `fit_deferral`.
RULES: dict[str, tuple[bool, dict[str, Any]]] = {
    "sequence": (False, {"cautious": 1}),
    "views": (True, {"cautious": 1}),
    "min-entropy": (True, {"cautious": 1, "uncertainty": "min_entropy"}),
    "default": (True, {"uncertainty": "min_entropy"}),
    "cautious-entropy": (True, {}),
}


def without_views(prediction: Prediction) -> Prediction:
    """The draws that saw the image as it is."""
    logits, layers = prediction.logits[:: prediction.views], prediction.layer_novelty
    return Prediction(logits, prediction.labels, layer_novelty=layers)


def drift_when_mixed(reference: Prediction, outcomes: Any) -> Tensor:
    """The clean images are stored class by class. They are judged mixed, as the other sets are."""
    order = torch.randperm(len(outcomes), generator=torch.Generator().manual_seed(0))
    return find_drift(reference, outcomes[order])[order.argsort()]


def pooled(sets: dict[Place, Any], accepted: dict[Place, Tensor], prefix: str) -> Row:
    each = list(sets.values())
    whole, taken = each[0].concatenate(each), torch.cat([accepted[place] for place in sets])
    means = {f"{prefix}{m.__name__}": fmean(map(m, each)) for m in (metrics.accuracy, metrics.ece)}
    return means | effect(taken, whole, prefix)


def score_rules(
    answers: Answers, other: OtherShifts, posthoc: str | None
) -> dict[str, tuple[Row, list[Row]]]:
    """For each of `RULES`: its figures, and those of each set."""
    groups = {"": {CLEAN: answers.clean}, "shift_": answers.shifted, "other_": other.shifted}
    found = {}
    for views in (False, True):
        seen = (lambda prediction: prediction) if views else without_views
        fit = CALIBRATIONS[posthoc](seen(answers.halves[0]), seen(answers.perturbed))
        held_out, reference = (fit.apply(seen(p)) for p in (answers.halves[1], answers.validation))
        sets = {at: fit.apply(seen(p)).outcomes for g in groups.values() for at, p in g.items()}
        drifted = {place: drift_when_mixed(reference, outcomes) for place, outcomes in sets.items()}
        for name in (name for name in RULES if RULES[name][0] == views):
            rule, row = rule_for(held_out, **RULES[name][1]), {}
            accepted = {place: rule.accept(sets[place], drifted[place]) for place in sets}
            for prefix, group in groups.items():
                row |= pooled({place: sets[place] for place in group}, accepted, prefix)
                row[f"{prefix}drifted"] = fmean(drifted[at].double().mean().item() for at in group)
            places = [{"corruption": shift, "level": level} for shift, level in sets]
            effects = [effect(accepted[place], sets[place], "") for place in sets]
            found[name] = row, [place | e for place, e in zip(places, effects, strict=True)]
    return found


def score_scores(answers: ValidationAnswers, fit: Calibration) -> dict[str, Row]:
    """On validation images alone. The share accepted is a mean over rules fitted on resamples."""
    fitting, held_out = map(fit.apply, answers.halves)
    shifted, rows = fit.apply(Prediction.concatenate(list(answers.shifted.values()))), {}
    for name, score in deferral_scores(fitting, fit.apply(answers.perturbed)).items():
        clean, count = scored(held_out, score), len(held_out)
        resamples = torch.randint(count, (RESAMPLES, count), generator=torch.manual_seed(0))
        rows[name] = {
            "accepted": fmean(rule_for(clean[cases]).coverage for cases in resamples),
            "error_auroc": metrics.error_auroc(clean),
            "shift_coverage": best_coverage(scored(shifted, score)),
            "shift_error_auroc": metrics.error_auroc(scored(shifted, score)),
        }
    return rows


def add_run(options: argparse.Namespace, network: str, seed: int) -> None:
    changes = {"method": network, "seed": seed}
    settings, work = track_settings(options, options.track, changes), options.work
    folder = work / options.track / f"{network}-{seed}"
    run = runs.train(set=settings, out=folder, device=options.device)
    answers, other = Answers(run, options.device), OtherShifts(run, options.device)

    def add(table: str, rows: list[Row], *identity: str) -> None:
        rows = [{"seed": seed} | rounded(row) for row in rows]
        add_rows(options.results / f"cifar10_{table}.csv", rows, (*identity, "seed"), work)

    for method, parts in runs.METHODS.items():
        if parts.trained_as == network and parts.posthoc in ("nll", "adaptive"):
            rules = score_rules(answers, other, parts.posthoc)
            rows = [{"method": method, "rule": name} | row for name, (row, _) in rules.items()]
            add("deferral", rows, "method", "rule")
            rows = [{"method": method} | row for row in rules["default"][1]]
            add("sets", rows, "method", "corruption", "level")
    fit = CALIBRATIONS["adaptive"](answers.halves[0], answers.perturbed)
    scores = score_scores(ValidationAnswers(run, options.device), fit)
    rows = [{"method": f"{network}-adaptive", "score": name} | row for name, row in scores.items()]
    add("scores", rows, "method", "score")


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--track", choices=("pretrained", "scratch"), default="pretrained")
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    options = parser.parse_args()
    require_checkpoint(parser, options, [options.track])
    for seed in options.seeds:
        for network in ("vanilla", "svi"):
            add_run(options, network, seed)


if __name__ == "__main__":
    main()
