"""What recipes and runs of earlier formats meant. No other file knows their rules."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_avu.workflow.config.recipe import Recipe

FORMAT_1_METHOD = "svi-avuc"
# By the format that changed it, the default that a key had before.
_EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    2: {"calibration.gate": 0.0, "prediction.antithetic": False},
    3: {
        "data.whole_picture": False,
        "prediction.views": False,
        "calibration.cautious": 1.0,
        "calibration.min_entropy": False,
    },
}
# By the format that changed it, what an unchanged command now asks for, beside the new defaults.
_NOW_IMPLIED: dict[int, dict[str, Any]] = {
    2: {
        "training.scale_learning_rate": None,
        "posterior.moped_select": ["fc"],  # This and the next are in the recipe imagenet-paper.
        "posterior.init_scale": 0.0001234,
    },
    3: {"calibration.fallback_budget": None},
}
_NOW_IN_DEMO: dict[int, dict[str, Any]] = {
    2: {"training.epochs": 4, "prediction.draws": 4},
    3: {"method": "svi-avuc"},
}


def _since(version: object, table: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    later = [own for changed, own in table.items() if version in range(1, changed)]
    return {key: value for entries in reversed(later) for key, value in entries.items()}


def earlier_defaults(version: object) -> dict[str, Any]:
    """Under dotted keys, the values of what a recipe of this format leaves out."""
    return _since(version, _EARLIER_DEFAULTS) | (
        {"method": FORMAT_1_METHOD} if version == 1 else {}
    )


def filled_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's resolved recipe, of which format 1 could leave the head's factor out."""
    return {**stored, "training": {"head_factor": 1.0} | stored["training"]}


def kept_on_resuming(asked: Recipe, record_file: Path) -> dict[str, Any]:
    """The settings that an earlier release's run keeps, where its command names no others."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # Training names any damage.
        content = json.loads(record_file.read_bytes())["recipe"]
        version, usual, now = content["format_version"], Recipe().settings(), asked.settings()
        stored = dict.fromkeys(now) | earlier_defaults(version)
        for name, section in content.items():
            if isinstance(section, dict):
                stored |= {f"{name}.{key}": value for key, value in section.items()}
            else:
                stored[name] = section
        implied = {key: usual[key] for key in _since(version, _EARLIER_DEFAULTS)}
        implied |= _since(version, _NOW_IMPLIED)
        if stored["data.path"] == "fashion-mnist-sample":
            implied |= _since(version, _NOW_IN_DEMO)
        kept = {key: stored[key] for key, value in implied.items() if now[key] == value}
        if version == 1 and "method" not in asked.model_fields_set:
            kept["method"] = FORMAT_1_METHOD
        return kept | {"format_version": version} if version < usual["format_version"] else {}
    return {}
