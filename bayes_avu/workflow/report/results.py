"""What the report shows of each method, with 95% intervals over the test examples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.outcomes import Outcomes, require_labels
from bayes_avu.metrics import accuracy, assign_bins, normalised_entropy
from bayes_avu.posthoc.bounds import exact_interval
from bayes_avu.posthoc.deferral import stated_risk
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe_files import as_toml
from bayes_avu.workflow.run import Fitted, Run
from bayes_avu.workflow.store.outcomes import read_thumbnails
from bayes_avu.workflow.summary import is_own_shift

RESAMPLES = 400
_BINS = 15
HELD = "held"
EXCEEDED = "exceeded"
UNCLEAR = "too few cases to tell"
NOTHING_ACCEPTED = "nothing accepted"
NO_VERDICT = "–"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@lru_cache(maxsize=4)
def _weights(examples: int, stream: str) -> Tensor:
    """`[1 + resample, example]`, each row summing to 1. The first is the data as it is.

    Sets of one size share their resamples, since corrupted sets repeat the same images.
    """
    picks = torch.randint(examples, (RESAMPLES, examples), generator=seeded_generator(stream))
    counts = torch.zeros(picks.shape).scatter_add_(1, picks, torch.ones(picks.shape))
    return torch.cat([torch.ones(1, examples), counts]) / examples


def _estimate(figures: Tensor) -> Estimate:
    """Resampling inflates binned errors, so the percentiles are moved back by that bias."""
    value = figures[0]
    resampled = figures[1:]
    shares = torch.tensor([0.025, 0.975], dtype=figures.dtype)
    low, high = (resampled.nanquantile(shares) + value - resampled.nanmean()).clamp_min(0).tolist()
    return Estimate(value.item(), low, high)


def _binned_gaps(claimed: Tensor, happened: Tensor) -> Tensor:
    return one_hot(assign_bins(claimed, _BINS), _BINS) * (claimed - happened.float())[:, None]


def _resampled_scores(outcomes: Outcomes) -> Tensor:
    correct = outcomes.correct
    columns = [
        correct[:, None],
        -require_labels(outcomes.log_likelihood)[:, None],
        _binned_gaps(outcomes.confidence, correct),
        _binned_gaps(normalised_entropy(outcomes), ~correct),
    ]
    means = _weights(len(outcomes), "test") @ torch.cat(columns, 1).float()
    return torch.cat([means[:, :2], means[:, 2:].unflatten(1, (2, _BINS)).abs().sum(-1)], 1)


def score_estimates(sets: Sequence[Outcomes]) -> dict[str, Estimate]:
    """Accuracy, NLL, ECE and UCE, each as the mean over `sets`."""
    means = torch.stack([_resampled_scores(outcomes) for outcomes in sets]).mean(0).double()
    estimates = dict(zip(("accuracy", "nll", "ece", "uce"), map(_estimate, means.T), strict=True))
    # Resampling 60 right answers of 60 gives an interval of no width. Corrupted sets repeat the
    # same images, so together they count as one set.
    value = fmean(map(accuracy, sets))
    count = len(sets[0])
    low, high = exact_interval(round(value * count), count)
    if len(sets) > 1 and 0 < value < 1:
        low = estimates["accuracy"].low
        high = min(estimates["accuracy"].high, 1.0)
    return estimates | {"accuracy": Estimate(value, low, high)}


def _auroc(low: Tensor, low_weights: Tensor, high: Tensor, high_weights: Tensor) -> Estimate:
    """The weighted chance that one of `high` exceeds one of `low`, with ties counting half."""
    ordered, order = low.sort()
    cumulative = torch.nn.functional.pad(low_weights[:, order].cumsum(1), (1, 0))
    below, up_to = (
        cumulative[:, torch.searchsorted(ordered, high, right=r)] for r in (False, True)
    )
    wins = ((below + up_to) * high_weights).sum(1) / 2
    value, least, most = _estimate(wins / (cumulative[:, -1] * high_weights.sum(1)))
    return Estimate(value, least, min(most, 1.0))


def error_auroc(outcomes: Outcomes) -> Estimate | None:
    right = outcomes.correct
    weights = _weights(len(outcomes), "test")
    if right.all() or not right.any():
        return None
    entropy = outcomes.entropy
    return _auroc(entropy[right], weights[:, right], entropy[~right], weights[:, ~right])


def detection_auroc(inside: Outcomes, outside: Outcomes) -> Estimate:
    inside_weights = _weights(len(inside), "test")
    outside_weights = _weights(len(outside), "ood")
    return _auroc(inside.entropy, inside_weights, outside.entropy, outside_weights)


@dataclass(frozen=True)
class Check:
    """One set under the rule.

    Attributes:
        errors: Among the `accepted`, or `None` without labels.
        independent: How many the accepted cases count as, where they repeat the same images.
    """

    name: str
    outcomes: Outcomes
    accepted: int
    errors: int | None
    bound: float | None
    independent: int

    @property
    def risk(self) -> Estimate | None:
        if self.errors is None or not self.accepted:
            return None
        share = self.errors / self.accepted
        return Estimate(share, *exact_interval(share * self.independent, self.independent))  # type: ignore[arg-type]

    @property
    def verdict(self) -> str:
        """It needs the risk's whole interval on one side of the bound."""
        if self.errors is None or self.bound is None:
            return NO_VERDICT
        risk = self.risk
        if risk is None:
            return NOTHING_ACCEPTED
        if risk.high <= self.bound:
            return HELD
        return EXCEEDED if risk.low > self.bound else UNCLEAR

    def __str__(self) -> str:
        text = f"it accepted {self.accepted:,} of {len(self.outcomes):,}"
        if risk := self.risk:
            text += f", and {self.errors:,} of those were wrong ({risk.value:.1%})"
        return text


@dataclass(eq=False)
class Provenance:
    """Where some methods' results come from: one run, or one audited file.

    Attributes:
        facts: How they were made, as headings and sentences.
        thumbnails: For some clean examples, by index, the name and `[channel, side, side]`.
    """

    title: str
    class_names: list[str]
    facts: dict[str, str]
    recipe: str = ""
    history: list[dict[str, Any]] = field(default_factory=list)
    thumbnails: Mapping[int, tuple[str, Tensor | None]] = field(default_factory=dict)


@dataclass(eq=False)
class MethodResults:
    """
    Attributes:
        label: The method's name, and in brackets its run if several have this method.
        shifted: By corruption and level.
        natural_shifts: The user's labelled shifted sets, by name.
        ood: Out-of-distribution sets, by name.
        bound_in_words: What its run says of its risk bound, if it is that run's own method.
    """

    label: str
    origin: Provenance
    fitted: Fitted
    clean: Outcomes
    shifted: dict[tuple[str, int], Outcomes] = field(default_factory=dict)
    ood: dict[str, Outcomes] = field(default_factory=dict)
    natural_shifts: dict[str, Outcomes] = field(default_factory=dict)
    bound_in_words: str = ""

    @property
    def risk_bound(self) -> float | None:
        return stated_risk(self.fitted.deferral)

    @cached_property
    def scores(self) -> dict[str, dict[str, Estimate]]:
        """Accuracy, NLL, ECE and UCE: on `clean` data, and under `shift` if there is any."""
        shift = score_estimates(list(self.shifted.values())) if self.shifted else {}
        return {"clean": score_estimates([self.clean]), "shift": shift}

    def check(self, name: str, *versions: Outcomes) -> Check:
        """Several `versions` of the same images are pooled, and count as the largest of them."""
        if versions[0].groups is not None:
            name += ", one image of each group"
        parts = [version.one_of_each_group() for version in versions]
        outcomes = Outcomes.concatenate(parts)
        accepted = self.fitted.deferral.accept(outcomes)
        errors = None if outcomes.labels is None else int((accepted & ~outcomes.correct).sum())
        independent = max(int(part.sum()) for part in accepted.split(list(map(len, parts))))
        return Check(name, outcomes, int(accepted.sum()), errors, self.risk_bound, independent)

    @cached_property
    def all_shifted(self) -> Outcomes | None:
        return Outcomes.concatenate(list(self.shifted.values())) if self.shifted else None

    @cached_property
    def all_ood(self) -> Outcomes | None:
        return Outcomes.concatenate(list(self.ood.values())) if self.ood else None


def _facts(run: Run, evaluation: dict[str, Any]) -> dict[str, str]:
    recipe = run.recipe
    sizes = run.split_sizes
    sets = evaluation["sets"]
    shifted = [entry for entry in sets if entry["level"]]
    start = "pretrained" if recipe.model.has_weights else "from scratch"
    if recipe.model.pretrained:
        start = f"from {Path(recipe.model.pretrained).name}"
    name = Path(recipe.model.name).name
    fitting = f", {sizes['calibration']:,} to fit temperatures, "
    fitting += f"{sizes['deferral']:,} to fit deferral rules"
    if recipe.model.frozen:
        name += ", frozen,"
        fitting = f" and, held out in {recipe.data.folds} folds, to calibrate"
    seconds = sum(row["seconds"] for row in run.history)
    facts = {
        "Data": f"{Path(recipe.data.path or '').name}: {len(run.class_names)} classes; "
        f"{sizes['train']:,} images to train{fitting}, {sets[0]['examples']:,} to test",
        "Training": f"{name} {start}, {recipe.training.epochs} epochs, seed "
        f"{recipe.seed}; {seconds / 60:.1f} minutes on {run.trained_on}",
    }
    if run.updates:
        learned = (f"{u['reviewed']:,} cases of {Path(u['data']).name}" for u in run.updates)
        facts["Updated on"] = ", then ".join(learned)
    if METHODS[recipe.method].network in ("bayesian", "dropout"):
        facts["Draws"] = str(evaluation["prediction"]["draws"])
    if misses := run.describe_misses():
        facts["The cost of a bound on misses"] = " ".join(misses)
    if posterior := run.describe_posterior():
        facts["Posterior"] = posterior
    if shifted:
        made = {
            "published": "from published files",
            "generated": "generated, which only approximates the published files",
        }
        facts["Shift"] = (
            f"{len(shifted)} corrupted sets of {shifted[0]['examples']:,} images, "
            f"{made[evaluation['corruptions']]}"
        )
    if ood := [f"{e['set']} ({e['examples']:,} images)" for e in sets if e["kind"] == "ood"]:
        facts["OOD data"] = ", ".join(ood)
    facts["Versions"] = ", ".join(f"{name} {number}" for name, number in run.versions.items())
    return facts


def _read_run(run: Run, evaluation: dict[str, Any]) -> dict[str, MethodResults]:
    sets = evaluation["sets"]
    clean = run.outcomes(sets[0])
    origin = Provenance(
        run.path.resolve().name,
        run.class_names,
        _facts(run, evaluation),
        as_toml(run.recipe),
        run.history,
        read_thumbnails(run.thumbnails_file, clean.values(), sets[0]["outcomes"]),
    )
    results = {
        name: MethodResults(name, origin, fit, clean[name]) for name, fit in run.fitted.items()
    }
    results[run.recipe.method].bound_in_words = run.describe_bound()
    for entry in sets[1:]:
        for name, outcomes in run.outcomes(entry).items():
            if is_own_shift(entry):
                results[name].natural_shifts[entry["set"]] = outcomes
            elif entry["kind"] == "shift":
                results[name].shifted[entry["set"], entry["level"]] = outcomes
            else:
                results[name].ood[entry["set"]] = outcomes
    return results


def gather(runs: Sequence[str | Path]) -> list[MethodResults]:
    """Every method of every run. What two runs share, by `train --from`, appears once."""
    distinct: dict[tuple, MethodResults] = {}
    for run in map(Run.finished, runs):
        evaluation = run.read_evaluation()
        stored = tuple(entry["outcomes"] for entry in evaluation["sets"])
        for name, results in _read_run(run, evaluation).items():
            kept = distinct.setdefault((name, stored, results.fitted.deferral), results)
            kept.bound_in_words = kept.bound_in_words or results.bound_in_words
    order = {name: place for place, name in enumerate(METHODS)}
    gathered = sorted(distinct.values(), key=lambda results: order.get(results.label, len(order)))
    repeats = Counter(results.label for results in gathered)
    numbers = Counter[str]()
    for results in gathered:
        if repeats[results.label] > 1:
            label = f"{results.label} ({results.origin.title})"
            numbers[label] += 1
            results.label = label if numbers[label] == 1 else f"{label} {numbers[label]}"
    return gathered
