"""The options that stand for recipe keys, with their help."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.options import OPTIONS

PATH = click.Path(path_type=Path, readable=False)

_FLAGS: dict[str, dict[str, Any]] = {
    "data": {"help": "Class folders, a .csv or .npz file, or a name such as cifar10."},
    "size": {"type": int, "help": "The side of the images, in pixels."},
    "skip_unreadable": {"is_flag": True, "help": "Warn of an unreadable image, and go on."},
    "model": {"help": "One of ours (resnet20), of torchvision or of the hub, or a folder."},
    "pretrained": {"help": "Weights: a safetensors file, or a hub or torchvision name."},
    "method": {"metavar": "NAME", "help": ", ".join(METHODS) + "."},
    "epochs": {"type": int},
    "seed": {"type": int},
    "draws": {"type": int, "help": "Posterior draws for each image."},
    "max_memory_mb": {"type": int, "help": "For draws and layers."},
    "max_risk": {"type": float, "help": "The error rate allowed among accepted cases."},
    "review_budget": {"type": float, "help": "In its place, the share of cases to defer."},
    "confidence": {"type": float, "help": "Of the risk bound."},
    "per_class": {"multiple": True, "help": "A class to bound on its own, or all. Repeatable."},
    "candidates": {"type": float, "help": "List classes that hold the right one this often."},
    "ood": {"multiple": True, "help": "Foreign images, as --data. Repeatable."},
    "shifted": {"multiple": True, "help": "Your own labelled shift, as --data. Repeatable."},
    "limit": {"type": int, "help": "Use at most this many images a set."},
    "shift_limit": {"type": int, "help": "The same, for corrupted sets."},
    "corruptions": {"metavar": "A,B,...", "help": "Some of the 16, or none."},
    "corrupted_data": {"help": "A CIFAR-10-C or ImageNet-C folder."},
}

device = click.option("--device", default="auto", help="auto, cuda, cuda:N, mps or cpu.")
precision = click.option("--precision", type=click.Choice(["fp32", "bf16"]))
skip_unreadable = click.option("--skip-unreadable", **_FLAGS["skip_unreadable"])
set_keys = click.option(
    "--set", multiple=True, metavar="KEY=VALUE", help="Any recipe key. Repeatable."
)


def _none_if_empty(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
    return None if value == () else value


def of(command: str) -> Callable[[Callable], Callable]:
    def decorate(function: Callable) -> Callable:
        for name in reversed(OPTIONS[command]):
            flag = f"--{name.replace('_', '-')}"
            function = click.option(flag, default=None, callback=_none_if_empty, **_FLAGS[name])(
                function
            )
        return function

    return decorate
