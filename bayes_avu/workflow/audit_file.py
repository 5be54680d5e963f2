"""Metrics, AvUTS and deferral for predictions that another framework made."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bayes_avu._support.runtime import current_versions
from bayes_avu._support.seeding import seeded_generator
from bayes_avu._support.tensor_files import describe, read_npz
from bayes_avu.core.checks import as_inputs
from bayes_avu.core.prediction import Prediction
from bayes_avu.errors import CalibrationWarning, warn
from bayes_avu.metrics import nll
from bayes_avu.posthoc.temperature import DEFAULT_BOUNDS, search
from bayes_avu.workflow.config.methods import Posthoc
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.evaluation import scores_of
from bayes_avu.workflow.pipeline.finalize import fit_method
from bayes_avu.workflow.report.page import Report, write_report
from bayes_avu.workflow.report.results import MethodResults, Provenance
from bayes_avu.workflow.run import Fitted
from bayes_avu.workflow.store.cases import HeldOut
from bayes_avu.workflow.summary import summary_table

_POSTHOC: dict[str, Posthoc | None] = {
    "uncalibrated": None,
    "temp-scaling": "nll",
    "avuts": "avuts",
}
_SCORE_KEYS = ("logits", "probs", "probabilities")
_PREFIXES = ("", "test_", "val_", "shifted_", "ood_")
_FEWEST_EXAMPLES = 8
# How far, in nats, a stored 0 may have been below the smallest probability that was kept.
_DEPTHS = (1, 2, 3, 4.5, 6, 8, 11)
# What zeros may take from a row that sums to 1, so that its confidence stays as it was stored.
_MOST_TAKEN = 0.004
_SLACK = 0.02


@dataclass(frozen=True, repr=False)
class Audit:
    """What one call of `audit` found.

    Attributes:
        methods: The `.calibration` and `.deferral` that each method fitted.
        sets: Each set's `scores` by method, as in `Run.sets`.
    """

    methods: dict[str, Fitted]
    sets: list[dict[str, Any]]
    report: Report

    def __repr__(self) -> str:
        lines = [summary_table([self.sets]), ""]
        for name, fitted in self.methods.items():
            rule = fitted.deferral
            accepts = f"{rule.uncertainty} ≤ {rule.threshold:.6g}" if rule.coverage else "nothing"
            lines.append(f"{name}: temperature {fitted.calibration.describe(4)}; accept {accepts}")
        return "\n".join([*lines, "", str(self.report)])


def _labels(array: np.ndarray) -> np.ndarray:
    """Other frameworks often keep one-hot rows. `Prediction` checks all else."""
    if array.ndim != 2 or array.shape[1] == 1:
        return array
    if not (((array == 1).sum(1) == 1).all() and np.count_nonzero(array) == len(array)):
        raise ValueError("labels must be class indices, or one-hot rows")
    return array.argmax(1)


def _restored(stored: np.ndarray, depth: float) -> np.ndarray:
    """`[draw?, example, class]` probabilities that were rounded, cut to the top few, or scaled.

    A 0 there means "too small to keep". Read as impossible, one mistake would set the temperature.
    Zeros share what their row lacks, and get at least `depth` nats less than what was kept.
    """
    if stored.ndim < 2 or not stored.size or not (stored >= 0).all():
        return stored  # `Prediction` says what is wrong with it.
    total = np.quantile(stored.sum(-1), 0.9)
    scale = next((full for full in (100, 255) if 0.6 < total / full < 1.1), 1)
    probs = stored / np.float32(scale)
    kept = stored > 0
    counts = kept.sum(-1, keepdims=True)
    lacking = 1 - probs.sum(-1, keepdims=True)
    zeros = probs.shape[-1] - counts
    smallest = probs.min(-1, keepdims=True, initial=1, where=kept)
    step = smallest.min()
    slack = _SLACK + counts * min(step, 0.1) / 2
    if (lacking < -slack).any() or (lacking > zeros * smallest + slack).any():
        return stored
    is_cut = (counts == counts.max()).mean() > 0.5
    ceiling = np.where(is_cut & (counts == counts.max()), smallest, step)
    least = np.minimum(ceiling * math.exp(-depth), _MOST_TAKEN / zeros.clip(1))
    probs = np.where(kept, probs, np.maximum(lacking / zeros.clip(1), least).astype(np.float32))
    return probs / probs.sum(-1, keepdims=True)


def _prediction(arrays: dict[str, np.ndarray], prefix: str, depth: float) -> Prediction | None:
    key = next((prefix + name for name in _SCORE_KEYS if prefix + name in arrays), None)
    if key is None:
        return None
    # Shifted examples may be copies of the test examples, and share their labels and groups.
    owners = [prefix, "test_", ""] if prefix == "shifted_" else [prefix]
    owner = next((owner for owner in owners if f"{owner}labels" in arrays), None)
    if owner is None and prefix != "ood_":
        raise ValueError(f"{key} needs {prefix}labels")
    try:
        scores = as_inputs(arrays[key]).float()
        labels = None if prefix == "ood_" else _labels(arrays[f"{owner}labels"])
        groups = arrays.get(f"{owner}groups")
        if groups is not None:
            groups = np.unique(groups, return_inverse=True)[1]
        if key.endswith("logits"):
            return Prediction(scores, labels, groups=groups)
        return Prediction.from_probs(_restored(scores.numpy(), depth), labels).with_groups(groups)
    except ValueError as error:
        raise ValueError(f"in {key}, {error}") from error


def _random_half(prediction: Prediction) -> torch.Tensor:
    """`[example]` booleans. A group stays on one side."""
    groups = torch.arange(len(prediction)) if prediction.groups is None else prediction.groups
    names = groups.unique()
    if len(names) < _FEWEST_EXAMPLES / 2:
        raise ValueError(f"an audit needs at least {_FEWEST_EXAMPLES} examples, or groups of them")
    order = torch.randperm(len(names), generator=seeded_generator("audit"))
    return torch.isin(groups, names[order[: len(names) // 2]])


def _splits(
    arrays: dict[str, np.ndarray], depth: float
) -> tuple[dict[str, Prediction], torch.Tensor]:
    """The sets by role, and each test example's place in the file."""
    whole, test, validation, shifted, ood = (_prediction(arrays, p, depth) for p in _PREFIXES)
    test = test or whole
    if test is None:
        raise ValueError(
            "an audit needs logits or probs, and labels; or the same with test_ before"
        )
    places = torch.arange(len(test))
    if validation is None:
        fitting = _random_half(test)
        places = places[~fitting]
        # Shifted copies of the examples that fit the temperature are no test data.
        if shifted is not None and len(shifted) == len(test):
            shifted = shifted[places]
        validation = test[fitting]
        test = test[places]
    elif test.groups is not None and validation.groups is None:
        raise ValueError("the test examples have groups, so a bound needs val_groups too")
    half = _random_half(validation)
    sets = {"calibration": validation[half], "deferral": validation[~half], "clean": test}
    sets |= {kind: part for kind, part in (("shift", shifted), ("ood", ood)) if part}
    if len({(part.num_draws, part.num_classes) for part in sets.values()}) > 1:
        raise ValueError("all sets need the same numbers of draws and classes")
    if len(arrays.get("class_names", range(test.num_classes))) != test.num_classes:
        raise ValueError(f"class_names needs {test.num_classes} names")
    return sets, places


def _least_nll(prediction: Prediction) -> float:
    return nll(prediction.scaled(search(lambda t: nll(prediction.scaled(t)), DEFAULT_BOUNDS)))


def _has_zeros(arrays: dict[str, np.ndarray]) -> bool:
    keys = [p + k for p in _PREFIXES for k in _SCORE_KEYS[1:] if f"{p}logits" not in arrays]
    return any((arrays[key] == 0).any() for key in keys if key in arrays)


def audit_file(path: Path, settings: CalibrationSettings, page: Path) -> Audit:
    arrays = read_npz(path)
    try:
        has_zeros = _has_zeros(arrays)
        depth = 0.0
        if has_zeros:
            # The file cannot tell how small its zeros were, but the temperature's examples can.
            depth = min(_DEPTHS, key=lambda d: _least_nll(_splits(arrays, d)[0]["calibration"]))
        sets, places = _splits(arrays, depth)
    except ValueError as error:
        raise ValueError(f"{error}. {path} holds {describe(arrays)}") from error
    fitting = (sets.pop("calibration"), sets.pop("deferral"))
    test = sets["clean"]
    names = arrays.get("class_names", np.arange(test.num_classes)).astype(str).tolist()
    facts = {
        "Data": describe(arrays),
        "Examples": f"{len(fitting[0]):,} to fit temperatures, {len(fitting[1]):,} to fit "
        f"deferral rules, {len(test):,} to test; split at random",
        "Versions": ", ".join(f"{name} {number}" for name, number in current_versions().items()),
    }
    if has_zeros:
        facts["Zeros"] = (
            "Some probabilities are 0, as after rounding or a cut to the top few. They were given "
            "small values, so the NLL and the temperatures are estimates. Logits give exact ones."
        )
    origin = Provenance(path.name, names, facts)
    origin.thumbnails = {i: (f"example {place}", None) for i, place in enumerate(places.tolist())}

    results = []
    scores = [dict[str, Any](kind=kind, scores={}) for kind in sets]
    for method, posthoc in _POSTHOC.items():
        fitted = fit_method(HeldOut.split(*fitting), posthoc, settings, names)
        for note in fitted.notes:
            warn(f"{method}: {note}", CalibrationWarning)
        outcomes = {kind: fitted.calibration.apply(part).outcomes for kind, part in sets.items()}
        for entry in scores:
            clean = None if entry["kind"] == "clean" else outcomes["clean"]
            entry["scores"][method] = scores_of(outcomes[entry["kind"]], fitted, clean)
        shifted = {("shifted", 1): outcomes["shift"]} if "shift" in sets else {}
        ood = {"ood": outcomes["ood"]} if "ood" in sets else {}
        results.append(MethodResults(method, origin, fitted, outcomes["clean"], shifted, ood))
    methods = {result.label: result.fitted for result in results}
    return Audit(methods, scores, write_report(results, page))
