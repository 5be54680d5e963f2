"""The libraries of backbones. Each has one module, `from_<library>.py`."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from torch import Tensor

from bayes_avu.core.choices import check_choice
from bayes_avu.core.preprocessing import Preprocessing

LIBRARIES = ("torchvision", "timm", "transformers")

Config = dict[str, Any]
Weights = Mapping[str, Tensor]


class Description(NamedTuple):
    """A pretrained model. `name` and `config` build it again with no files and no network.

    Attributes:
        labels: The classes of its last layer, if its files name them.
        inexact: What the library does to an image that `preprocessing` only comes near.
    """

    name: str
    config: Config
    preprocessing: Preprocessing
    labels: tuple[str, ...] = ()
    inexact: str | None = None


def library(name: str) -> Any:
    """Its module, which has two functions.

    `describe(name, weights)` gives the `Description` of the model that the user named, without
    fetching its weights.

    `network(name, config, size, classes, weights)` goes from `[example, channel, size, size]` to
    `[example, classes]`, or to features for 0 classes. Its `name` and `config` come from files that
    anyone may have written.
    """
    check_choice("the model's library", name, LIBRARIES)
    if find_spec(name) is None:
        raise ValueError(f'this model needs {name}: pip install "bayes-avu[{name}]"')
    return import_module(f"bayes_avu.models.from_{name}")
