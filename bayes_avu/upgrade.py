"""Turns what an earlier format stored into the newest, in memory. Nothing else knows an old format.

Every JSON and safetensors file passes through `upgrade` as it is read. No file is rewritten, so a
run's folder can hold files of several versions. What an old format did not record stays missing.
It imports no torch, since recipes are read before that is loaded.
"""

import json
from pathlib import Path
from typing import Any

Content = dict[str, Any]

# By recipe format, the defaults that the next format changed.
_OLD_DEFAULTS: dict[int, dict[str, Content]] = {
    1: {"calibration": {"gate": 0.0}, "prediction": {"antithetic": False}},
    2: {
        "data": {"whole_picture": False},
        "prediction": {"views": False},
        "calibration": {"cautious": 1.0, "min_entropy": False},
    },
    3: {"posterior": {"prior_scale": 1.0, "init_scale": 0.01}, "avuc": {"variant": "balanced"}},
}


def upgraded_recipe(recipe: Content) -> Content:
    """A nested recipe that spells out the defaults of its time."""
    version = recipe.get("format_version")
    if version not in (1, 2, 3):
        return recipe
    recipe = recipe | {"format_version": version + 1}
    if version == 1:
        recipe.setdefault("method", "svi-avuc")
    if version == 3:
        recipe.setdefault("method", "svi-avuc" if recipe.get("avuc") else "svi-adaptive")
    for name, defaults in _OLD_DEFAULTS[version].items():
        if isinstance(recipe.setdefault(name, {}), dict):  # Validation refuses anything else.
            recipe[name] = defaults | recipe[name]
    return upgraded_recipe(recipe)


def _drop_unearned_bounds(run: Content, fits: Content) -> None:
    """Format 2's `update` fitted its rule on the reviewed cases alone, which earns no bound."""
    if run["updates"] and "at_random" not in run["updates"][-1]:
        for fit in fits.values():
            fit["deferral"]["risk_bound"] = None


def _upgrade_run(run: Content) -> None:
    """It goes by the content: release 0.3 stamped an old record as format 3 when it rewrote it."""
    run["recipe"] = upgraded_recipe(run["recipe"])
    run["recipe"]["training"].setdefault("head_factor", 1.0)
    run.setdefault("updates", [])
    _drop_unearned_bounds(run, run["fitted"])


def _run_beside(path: Path) -> Content:
    record_file = path.with_name("run.json")
    try:
        run = json.loads(record_file.read_bytes())
        _upgrade_run(run)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{record_file} is damaged, and {path.name} needs it") from error
    return run


def _upgrade_model(header: Content, path: Path) -> None:
    """Format 1 left the draws' settings to its run, and format 2 whether its bound holds."""
    header.setdefault("sampling", {})
    record_file = path.with_name("run.json")
    if not record_file.is_file() or b"bayes-avu run" not in record_file.read_bytes():
        return
    run = _run_beside(path)
    fit = run["fitted"].get(run["recipe"]["method"])
    calibration = header["calibration"]
    if not (fit and calibration and fit["calibration"]["threshold"] == calibration["threshold"]):
        return  # The model of another run lies in this folder.
    _drop_unearned_bounds(run, {"model": header})
    if not header["sampling"]:
        prediction = run["recipe"]["prediction"]
        header["sampling"] = {
            name: prediction[name] for name in ("batchnorm", "antithetic", "max_memory_mb")
        }
        header["sampling"]["num_samples"] = prediction["draws"]


def _upgrade_held_out(header: Content, tensors: Content, run: Content) -> None:
    """Formats 1 and 2 left it to the run to say what each answer is for."""
    every = tensors["labels"].new_ones(len(tensors["labels"])).bool()
    header |= {"views": 1, "novelty_limit": None, "widest": None}
    if run["updates"] and run["fitted"]:
        tensors |= {"calibrates": every, "certifies": ~every, "vetoes": every}
        rule = run["fitted"][run["recipe"]["method"]]["deferral"]
        header["novelty_limit"] = rule["novelty_limit"]
    elif run["updates"] or run["recipe"]["model"].get("frozen"):
        tensors |= {"calibrates": every, "certifies": every}
    else:
        first = every.cumsum(0) <= run["split_sizes"]["calibration"]
        tensors |= {"calibrates": first, "certifies": ~first}


def upgrade(path: Path, kind: str, version: int, content: Content, tensors: Content) -> None:
    """Change in place what was read from `path`: a JSON file's content, or a header and tensors."""
    if kind == "run":
        _upgrade_run(content)
    elif kind == "evaluation":
        _drop_unearned_bounds(_run_beside(path), content["fitted"])
    elif kind == "monitor state" and content["monitor"] and "batches" not in content["monitor"]:
        monitor = content["monitor"]
        monitor["batches"] = [0, monitor["seen"]]
        if not any(monitor["recent_groups"]):
            monitor["recent_groups"] = [-1] * len(monitor["recent_groups"])
    elif kind == "model" and version < 4:
        content["task"] = {}
        posterior = content.get("posterior")
        if posterior:
            posterior["prior_scales"] = dict.fromkeys(posterior["names"], posterior["prior_scale"])
        if version < 3:
            _upgrade_model(content, path)
    elif kind == "review job":
        content.pop("choose_by", None)
    elif kind == "validation logits" and version < 3:
        _upgrade_held_out(content, tensors, _run_beside(path))
