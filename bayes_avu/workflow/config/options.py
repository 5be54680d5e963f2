"""The commands' options, which are also the keywords of `runs`. Each stands for a recipe key."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from bayes_avu.core.choices import check_choice, did_you_mean

_KEYS = {
    "data": "data.path",
    "size": "data.size",
    "skip_unreadable": "data.skip_unreadable",
    "model": "model.name",
    "pretrained": "model.pretrained",
    "method": "method",
    "seed": "seed",
    "epochs": "training.epochs",
    "draws": "prediction.draws",
    "max_memory_mb": "prediction.max_memory_mb",
    "max_risk": "calibration.max_risk",
    "review_budget": "calibration.review_budget",
    "confidence": "calibration.confidence",
    "per_class": "calibration.per_class",
    "candidates": "calibration.candidates",
    "ood": "evaluation.ood",
    "shifted": "evaluation.shifted",
    "limit": "evaluation.limit",
    "shift_limit": "evaluation.shift_limit",
    "corruptions": "evaluation.corruptions",
    "corrupted_data": "evaluation.corrupted_data",
}
_RULE = ("max_risk", "review_budget", "per_class", "candidates")
_START = ("data", "size", "model", "pretrained", "epochs", "seed", "skip_unreadable")
_SETS = ("ood", "shifted", "corrupted_data")
OPTIONS = {
    "train": (*_START, "method", *_RULE),
    "evaluate": (*_SETS, "corruptions", "limit", "shift_limit", "draws", "data", "skip_unreadable"),
    "compare": (*_START, *_SETS),
    "update": (*_RULE, "skip_unreadable"),
    "predict": ("draws", "max_memory_mb"),
    "review": ("model", "pretrained", "size"),
    "audit": ("max_risk", "review_budget", "confidence"),
}
_PRECISION_KEYS = {"train": "training.precision", "evaluate": "evaluation.precision"}


def _plain(value: Any) -> Any:
    """As a TOML file would hold it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def names_in(given: str | Iterable[str]) -> list[str]:
    return given.replace(",", " ").split() if isinstance(given, str) else list(given)


def _value(option: str, given: Any) -> Any:
    value = _plain(given)
    if option == "corruptions":
        return [name for name in names_in(value) if name != "none"]
    if option in ("ood", "shifted", "per_class") and isinstance(value, str):
        value = [value]
    return True if option == "per_class" and value == ["all"] else value


def overrides_from(
    command: str, options: Mapping[str, Any], keyed: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Values under dotted keys, from a command's options and from what `--set` gave."""
    keys = {option: _KEYS[option] for option in OPTIONS[command]}
    if command in _PRECISION_KEYS:
        keys["precision"] = _PRECISION_KEYS[command]
    overrides = {key: _plain(value) for key, value in (keyed or {}).items()}
    for option, given in options.items():
        if option not in keys:
            near = did_you_mean(option, [*keys, "out", "set", "device"])
            raise ValueError(f"{command} has no option {option}{near}")
        if given is not None:
            overrides[keys[option]] = _value(option, given)
    # A budget wins over a risk, so asking for a risk must clear the recipe's budget.
    asks_risk = "calibration.max_risk" in overrides or overrides.get("calibration.per_class")
    whole_recipe = "format_version" in overrides  # As `runs.settings` gives it, with both keys.
    if asks_risk and not whole_recipe and overrides.setdefault("calibration.review_budget"):
        raise ValueError("give either a maximum risk or a review budget")
    if asks_risk and not whole_recipe:  # It is never traded for a budget unasked.
        overrides.setdefault("calibration.fallback_budget")
    if overrides.get("calibration.review_budget"):
        overrides["calibration.per_class"] = False
    return overrides


def check_device(name: object) -> None:
    check_choice("the device", str(name).partition(":")[0], ("auto", "cuda", "mps", "cpu"))
