"""Metrics, AvUTS and deferral for predictions that another framework made."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from bayes_avu._support.seeding import seeded_generator
from bayes_avu._support.tensor_files import describe, read_npz
from bayes_avu._support.versions import current_versions
from bayes_avu.core.prediction import Prediction
from bayes_avu.workflow.config.methods import Posthoc
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.evaluation.scoring import scores_of
from bayes_avu.workflow.pipeline.finalize import fit_method
from bayes_avu.workflow.report.results import MethodResults, Origin
from bayes_avu.workflow.store.held_out import HeldOut

_POSTHOC: dict[str, Posthoc | None] = {
    "uncalibrated": None,
    "temp-scaling": "nll",
    "avuts": "avuts",
}
_SCORE_KEYS = ("logits", "probs", "probabilities")
_PREFIXES = ("", "test_", "val_", "shifted_", "ood_")
_FEWEST_EXAMPLES = 8


def _labels(array: np.ndarray) -> np.ndarray:
    """Columns, one-hot rows and whole floats are how other frameworks often keep labels."""
    if array.ndim == 2 and array.shape[1] > 1:
        if not (((array == 1).sum(1) == 1).all() and np.count_nonzero(array) == len(array)):
            raise ValueError("labels must be class indices, or one-hot rows")
        return array.argmax(1)
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    if array.dtype.kind not in "biuf" or not (array == np.floor(array)).all():
        raise ValueError("labels must be class indices")
    return array.astype(np.int64)


def _prediction(arrays: dict[str, np.ndarray], prefix: str) -> Prediction | None:
    keys = [prefix + key for key in _SCORE_KEYS if prefix + key in arrays]
    if not keys:
        return None
    owners = [prefix, "test_", ""] if prefix == "shifted_" else [prefix]
    labels = [arrays[f"{owner}labels"] for owner in owners if f"{owner}labels" in arrays]
    if not labels and prefix != "ood_":
        raise ValueError(f"{keys[0]} needs {prefix}labels")
    make = Prediction if keys[0].endswith("logits") else Prediction.from_probs
    try:
        if arrays[keys[0]].dtype.kind not in "biuf":
            raise ValueError("the values must be numbers")
        scores = arrays[keys[0]].astype(np.float32, copy=False)
        return make(scores, None if prefix == "ood_" else _labels(labels[0]))
    except ValueError as error:
        raise ValueError(f"in {keys[0]}, {error}") from error


def _shuffled_halves(prediction: Prediction) -> tuple[torch.Tensor, torch.Tensor]:
    if len(prediction) < _FEWEST_EXAMPLES / 2:
        raise ValueError(f"an audit needs at least {_FEWEST_EXAMPLES} examples")
    order = torch.randperm(len(prediction), generator=seeded_generator("audit"))
    return order[: len(order) // 2].sort().values, order[len(order) // 2 :].sort().values


def _splits(arrays: dict[str, np.ndarray]) -> tuple[dict[str, Prediction], torch.Tensor]:
    """The sets by role, and each test example's place in the file."""
    whole, test, validation, shifted, foreign = (_prediction(arrays, p) for p in _PREFIXES)
    test = test or whole
    if test is None:
        raise ValueError(
            "an audit needs logits or probs, and labels; or the same with test_ before"
        )
    places = torch.arange(len(test))
    if validation is None:
        fitting, places = _shuffled_halves(test)
        # Shifted copies of the examples that fit the temperature are no test data.
        if shifted is not None and len(shifted) == len(test):
            shifted = shifted[places]
        validation, test = test[fitting], test[places]
    first, second = _shuffled_halves(validation)
    found = {"calibration": validation[first], "deferral": validation[second], "clean": test}
    found |= {kind: p for kind, p in (("shift", shifted), ("ood", foreign)) if p is not None}
    if len({(p.num_draws, p.num_classes) for p in found.values()}) > 1:
        raise ValueError("all sets need the same numbers of draws and classes")
    if len(arrays.get("class_names", range(test.num_classes))) != test.num_classes:
        raise ValueError(f"class_names needs {test.num_classes} names")
    return found, places


def audit(path: Path, settings: CalibrationSettings) -> tuple[list[MethodResults], list[dict]]:
    """The results for the report, and the scores in the shape of `evaluation.json`'s sets."""
    arrays = read_npz(path)
    try:
        sets, places = _splits(arrays)
    except ValueError as error:
        raise ValueError(f"{error}. {path} holds {describe(arrays)}") from error
    fitting, test = (sets.pop("calibration"), sets.pop("deferral")), sets["clean"]
    names = arrays.get("class_names", np.arange(test.num_classes)).astype(str).tolist()
    facts = {
        "Data": describe(arrays),
        "Examples": f"{len(fitting[0]):,} to fit temperatures, {len(fitting[1]):,} to fit "
        f"deferral rules, {len(test):,} to test; split at random",
        "Versions": ", ".join(f"{name} {number}" for name, number in current_versions().items()),
    }
    origin = Origin(path.name, names, facts)
    origin.thumbnails = {i: (f"example {place}", None) for i, place in enumerate(places.tolist())}

    results, scores = [], [dict[str, Any](kind=kind, scores={}) for kind in sets]
    for method, posthoc in _POSTHOC.items():
        fitted = fit_method(HeldOut.split(*fitting), posthoc, settings, names)
        outcomes = {kind: fitted.calibration.apply(own).outcomes for kind, own in sets.items()}
        for entry in scores:
            clean = None if entry["kind"] == "clean" else outcomes["clean"]
            entry["scores"][method] = scores_of(outcomes[entry["kind"]], fitted, clean)
        shifted = {("shifted", 1): outcomes["shift"]} if "shift" in sets else {}
        foreign = {"ood": outcomes["ood"]} if "ood" in sets else {}
        results.append(MethodResults(method, origin, fitted, outcomes["clean"], shifted, foreign))
    return results, scores
