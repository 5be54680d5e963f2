"""The options of `review`, until it takes them from `group.command`."""

from collections.abc import Callable
from typing import Any

import click

from bayes_avu.cli.group import PATH

__all__ = ["PATH"]

device = click.option("--device", default="auto")
set_keys = click.option("--set", multiple=True)


def of(_command: str) -> Callable[[Any], Any]:
    size = click.option("--size", type=int)
    return lambda call: click.option("--model")(click.option("--pretrained")(size(call)))
