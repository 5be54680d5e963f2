"""The commands' options. The command line and the keywords of `runs` both read this one table."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from bayes_avu.core.choices import check_choice, check_share, did_you_mean
from bayes_avu.workflow.config.methods import METHODS


class Option(NamedTuple):
    """An option, such as `max_risk`, which the command line spells `--max-risk`.

    Attributes:
        commands: The names of those that take it.
        kind: Of its value. A `bool` is a switch, and a `list` may be given several times.
        key: The recipe key that it stands for. Without one, it is a parameter of the command's
            function in `runs`, and has its default there.
    """

    name: str
    commands: str
    kind: type
    help: str
    key: str | None = None
    required: bool = False


OPTIONS = [
    Option("out", "train update", Path, "The new run's folder.", required=True),
    Option("out", "compare", Path, "Gets a folder for each run.", required=True),
    Option("out", "predict", Path, "The CSV file.", required=True),
    Option("out", "export", Path, "The .onnx file.", required=True),
    Option("out", "review", Path, "The job's folder. The same one resumes.", required=True),
    Option("out", "demo", Path, "By default bayes-avu-demo."),
    Option("out", "report", Path, "By default RUN/report.html, or report.html for several."),
    Option("out", "audit", Path, "By default FILE's name with .html, in this folder."),
    Option("out", "monitor", Path, "The plot. By default beside the state, as .png."),
    # The data and the model
    Option(
        "data",
        "train compare evaluate",
        str,
        "Class folders, a .csv or .npz file, or a name such as cifar10.",
        "data.path",
    ),
    Option("data", "update", Path, "Class folders, or a CSV with answers.", required=True),
    Option("images", "update", Path, "Where the CSV's paths start, if the run cannot tell."),
    Option("images", "export", Path, "To check the graph on. By default the run's own."),
    Option("size", "train compare review", int, "The side of the images, in pixels.", "data.size"),
    Option(
        "skip_unreadable",
        "train compare evaluate update predict monitor",
        bool,
        "Warn of an unreadable image, and go on.",
        "data.skip_unreadable",
    ),
    Option(
        "model",
        "train compare review",
        str,
        "One of ours (resnet20), of torchvision or of the hub, or a folder.",
        "model.name",
    ),
    Option(
        "pretrained",
        "train compare review",
        str,
        "Weights: a safetensors file, or a hub or torchvision name.",
        "model.pretrained",
    ),
    # Training
    Option("method", "train", str, f"{', '.join(METHODS)}.", "method"),
    Option("methods", "compare", str, "Joined by commas. By default the paper's ten."),
    Option("epochs", "train compare", int, "Passes over the images.", "training.epochs"),
    Option("seed", "train compare", int, "Of training.", "seed"),
    Option(
        "from_",
        "train",
        list,
        "Calibrate a finished run anew, without training. Several vanilla runs make an ensemble.",
    ),
    Option("checkpoint_seconds", "train", float, "Between checkpoints. By default 60."),
    # The rule
    Option(
        "max_risk",
        "train update audit",
        float,
        "The error rate allowed among accepted cases.",
        "calibration.max_risk",
    ),
    Option(
        "max_miss",
        "train update",
        list,
        "CLASS=RATE: the most of it that may be accepted as something else. Repeatable.",
        "calibration.max_miss",
    ),
    Option(
        "review_budget",
        "train update audit",
        float,
        "In its place, the share of cases to defer.",
        "calibration.review_budget",
    ),
    Option("confidence", "audit", float, "Of the risk bound.", "calibration.confidence"),
    Option(
        "per_class",
        "train update",
        list,
        "A class to bound on its own, or all. Repeatable.",
        "calibration.per_class",
    ),
    Option(
        "candidates",
        "train update",
        float,
        "List classes that hold the right one this often.",
        "calibration.candidates",
    ),
    # Evaluation
    Option(
        "ood", "evaluate compare", list, "Foreign images, as --data. Repeatable.", "evaluation.ood"
    ),
    Option(
        "shifted",
        "evaluate compare",
        list,
        "Your own labelled shift, as --data. Repeatable.",
        "evaluation.shifted",
    ),
    Option(
        "corrupted_data",
        "evaluate compare",
        str,
        "A CIFAR-10-C or ImageNet-C folder.",
        "evaluation.corrupted_data",
    ),
    Option(
        "corruptions",
        "evaluate",
        str,
        "Some of the 16, joined by commas; or none.",
        "evaluation.corruptions",
    ),
    Option("limit", "evaluate", int, "Use at most this many images a set.", "evaluation.limit"),
    Option(
        "shift_limit", "evaluate", int, "The same, for corrupted sets.", "evaluation.shift_limit"
    ),
    # Deciding
    Option("draws", "evaluate predict", int, "Posterior draws for each image.", "prediction.draws"),
    Option("max_memory_mb", "predict", int, "For draws and layers.", "prediction.max_memory_mb"),
    Option("sequential", "predict", bool, "Stop drawing once a decision is settled."),
    Option("adapt", "predict", bool, "After a drift, fit BatchNorm to these images."),
    Option("bom", "predict", bool, "Mark the file as UTF-8, which Excel needs."),
    Option("reviewed", "monitor", Path, "A CSV of random, checked cases, to bound the errors."),
    Option("all_reviewed", "monitor", bool, "Its rows without an answer were checked too."),
    Option("all_reviewed", "update", bool, "All of a period's images were checked."),
    Option("state", "monitor", Path, "Kept between calls. By default RUN/monitor.json."),
    Option("reset", "monitor serve", bool, "Forget earlier calls, and so clear the alarm."),
    Option("int8", "export", bool, "Smaller and faster. Refits novelty and the rule."),
    Option("port", "serve", int, "By default 8000. 0 takes a free one."),
    Option("host", "serve", str, "By default loopback. Any other address needs a token."),
    Option("token", "serve", str, "That clients must send. By default BAYES_AVU_TOKEN."),
    Option("keep", "serve", Path, "A folder for the deferred images, and a random sample of all."),
    Option("state", "serve", Path, "The alarm's, kept across restarts. By default RUN/serve.json."),
    # Reviewing
    Option("run", "review", Path, "A run whose model and classes to start from."),
    Option("classes", "review", str, "Joined by commas. More can be added in the page."),
    Option("max_error", "review", float, "The share of all labels that may be wrong: 0.05."),
    Option("per_class", "review", list, "CLASS=RATE: a further bound, on that label. Repeatable."),
    Option("port", "review", int, "By default a free one."),
    Option("no_browser", "review", bool, "Only print the page's address."),
    Option("seed", "review", int, "Of the spot checks. By default random."),
    # Computing
    Option("precision", "train", str, "fp32 or bf16.", "training.precision"),
    Option("precision", "evaluate predict", str, "fp32 or bf16.", "evaluation.precision"),
    Option(
        "device",
        "demo train evaluate compare predict monitor update review serve",
        str,
        "auto, cuda, cuda:N, mps or cpu.",
    ),
    Option(
        "set",
        "demo train evaluate compare audit update review",
        list,
        "KEY=VALUE, for any recipe key. Repeatable.",
    ),
]


def options_of(command: str) -> dict[str, Option]:
    return {option.name: option for option in OPTIONS if command in option.commands.split()}


def _plain(value: Any) -> Any:
    """As a TOML file would hold it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def names_in(names: str | Iterable[str]) -> list[str]:
    return names.replace(",", " ").split() if isinstance(names, str) else list(names)


def _recipe_value(option: Option, value: Any) -> Any:
    if option.name == "corruptions":
        return [name for name in names_in(value) if name != "none"]
    if option.kind is list and isinstance(value, str):
        value = [value]
    if option.name == "max_miss":
        return shares_by_class("max_miss", value)
    return True if option.name == "per_class" and value == ["all"] else value


def overrides_from(
    command: str, keywords: Mapping[str, Any], keyed: Mapping[str, Any]
) -> dict[str, Any]:
    """Values under dotted keys, from a command's options and from what `--set` gave."""
    options = options_of(command)
    keys = {name: option.key for name, option in options.items() if option.key}
    overrides = {key: _plain(value) for key, value in keyed.items()}
    for name, value in keywords.items():
        if name not in keys:
            raise ValueError(f"{command} has no option {name}{did_you_mean(name, options)}")
        if value is not None:
            overrides[keys[name]] = _recipe_value(options[name], _plain(value))
    asks_risk = any(
        overrides.get(f"calibration.{key}") for key in ("max_risk", "max_miss", "per_class")
    )
    whole_recipe = "format_version" in overrides  # As `runs.settings` gives it, with both keys.
    if asks_risk and not whole_recipe:
        # A budget wins over a risk, so asking for a risk clears the recipe's budgets.
        overrides.setdefault("calibration.fallback_budget")
        if overrides.setdefault("calibration.review_budget"):
            raise ValueError("give either a maximum risk or a review budget")
    if overrides.get("calibration.review_budget"):
        overrides |= {"calibration.per_class": False, "calibration.max_miss": {}}
    return overrides


def check_device(name: object) -> None:
    check_choice("the device", str(name).partition(":")[0], ("auto", "cuda", "mps", "cpu"))


def as_share(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        value = float(value)
    check_share(name, value)
    return value


def shares_by_class(name: str, bounds: Mapping[str, Any] | str | Iterable[str]) -> dict[str, float]:
    """From a mapping, or from texts such as `good=0.01`."""
    if not isinstance(bounds, Mapping):
        texts = [bounds] if isinstance(bounds, str) else list(bounds)
        for text in texts:
            if "=" not in str(text):
                raise ValueError(f"{name} needs a class and its bound, such as {text}=0.01")
        bounds = dict(text.rsplit("=", 1) for text in texts)
    return {str(label): as_share(f"the bound of {label}", share) for label, share in bounds.items()}
