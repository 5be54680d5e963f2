"""What the report shows of each method, gathered from run folders."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.posthoc.deferral import stated_risk
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe_files import as_toml
from bayes_avu.workflow.evaluation.summary import is_own_shift
from bayes_avu.workflow.store.gallery import read_thumbnails
from bayes_avu.workflow.store.outcomes import read_outcomes
from bayes_avu.workflow.store.record import Fitted, RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder


@dataclass(eq=False)
class Origin:
    """Where some methods' results come from: one run, or one audited file.

    Attributes:
        facts: How they were made, as headings and sentences.
        earns_bounds: Whether cases that were chosen at random fitted its rules.
        thumbnails: For some clean examples, by index, the name and `[channel, side, side]`.
    """

    title: str
    class_names: list[str]
    facts: dict[str, str]
    recipe: str = ""
    history: list[dict[str, Any]] = field(default_factory=list)
    thumbnails: Mapping[int, tuple[str, Tensor | None]] = field(default_factory=dict)
    earns_bounds: bool = True


@dataclass(eq=False)
class MethodResults:
    """
    Attributes:
        label: The method's name, and in brackets its run if several have this method.
        shifted: By corruption and level.
        natural_shifts: The user's labelled shifted sets, by name.
        ood: Out-of-distribution sets, by name.
        in_use: Whether it is the method of its run's model file.
        bound_in_words: What its run says of its risk bound, if it is in use.
    """

    label: str
    origin: Origin
    fitted: Fitted
    clean: Outcomes
    shifted: dict[tuple[str, int], Outcomes] = field(default_factory=dict)
    ood: dict[str, Outcomes] = field(default_factory=dict)
    natural_shifts: dict[str, Outcomes] = field(default_factory=dict)
    in_use: bool = False
    bound_in_words: str = ""

    @property
    def risk_bound(self) -> float | None:
        rule = self.fitted.deferral
        return stated_risk(rule) if rule.coverage and self.origin.earns_bounds else None

    @cached_property
    def all_shifted(self) -> Outcomes | None:
        return Outcomes.concatenate(list(self.shifted.values())) if self.shifted else None

    @cached_property
    def all_ood(self) -> Outcomes | None:
        return Outcomes.concatenate(list(self.ood.values())) if self.ood else None


def _facts(record: RunRecord, evaluation: dict[str, Any]) -> dict[str, str]:
    recipe, sizes, sets = record.recipe, record.split_sizes, evaluation["sets"]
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
    seconds = sum(row["seconds"] for row in record.history)
    facts = {
        "Data": f"{Path(recipe.data.path or '').name}: {len(record.class_names)} classes; "
        f"{sizes['train']:,} images to train{fitting}, {sets[0]['examples']:,} to test",
        "Training": f"{name} {start}, {recipe.training.epochs} epochs, seed "
        f"{recipe.seed}; {seconds / 60:.1f} minutes on {record.trained_on}",
    }
    if record.updates:
        learned = (f"{u['reviewed']:,} cases of {Path(u['data']).name}" for u in record.updates)
        facts["Updated on"] = ", then ".join(learned)
    if METHODS[recipe.method].network in ("bayesian", "dropout"):
        facts["Draws"] = str(evaluation["prediction"]["draws"])
    if posterior := record.describe_posterior():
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
    facts["Versions"] = ", ".join(f"{name} {number}" for name, number in record.versions.items())
    return facts


def _read_run(folder: RunFolder, evaluation: dict[str, Any]) -> dict[str, MethodResults]:
    record, sets = folder.read_finished_record(), evaluation["sets"]
    clean = read_outcomes(folder.path / sets[0]["outcomes"])
    origin = Origin(
        folder.path.resolve().name,
        record.class_names,
        _facts(record, evaluation),
        as_toml(record.recipe),
        record.history,
        read_thumbnails(folder.thumbnails_file, clean.values(), sets[0]["outcomes"]),
        not record.updated_on_hard_cases,
    )
    results = {
        name: MethodResults(name, origin, fit, clean[name]) for name, fit in record.fitted.items()
    }
    results[record.recipe.method].in_use = True
    results[record.recipe.method].bound_in_words = record.describe_bound()
    for entry in sets[1:]:
        for name, outcomes in read_outcomes(folder.path / entry["outcomes"]).items():
            if is_own_shift(entry):
                results[name].natural_shifts[entry["set"]] = outcomes
            elif entry["kind"] == "shift":
                results[name].shifted[entry["set"], entry["level"]] = outcomes
            else:
                results[name].ood[entry["set"]] = outcomes
    return results


def gather(runs: Sequence[str | Path]) -> list[MethodResults]:
    """Every method of every run. What two runs share, by `train --from`, appears once."""
    found: dict[tuple, MethodResults] = {}
    for folder in map(RunFolder, runs):
        evaluation = folder.read_evaluation()
        stored = tuple(entry["outcomes"] for entry in evaluation["sets"])
        for name, results in _read_run(folder, evaluation).items():
            kept = found.setdefault((name, stored, results.fitted.deferral), results)
            kept.in_use |= results.in_use
            kept.bound_in_words = kept.bound_in_words or results.bound_in_words
    order = {name: place for place, name in enumerate(METHODS)}
    gathered = sorted(found.values(), key=lambda results: order.get(results.label, len(order)))
    repeats, numbers = Counter(results.label for results in gathered), Counter[str]()
    for results in gathered:
        if repeats[results.label] > 1:
            label = f"{results.label} ({results.origin.title})"
            numbers[label] += 1
            results.label = label if numbers[label] == 1 else f"{label} {numbers[label]}"
    return gathered
