"""What a library of backbones must offer. Each has one module, `from_<library>.py`."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor, nn

from bayes_avu.core.choices import check_choice
from bayes_avu.core.preprocessing import Preprocessing

LIBRARIES = ("torchvision", "timm", "transformers")

Config = dict[str, Any]


class Description(NamedTuple):
    """A pretrained model. `name` and `config` build it again with no files and no network."""

    name: str
    config: Config
    preprocessing: Preprocessing


class Library(Protocol):
    def describe(self, name: str, weights: Any) -> Description:
        """Of the model that the user named, without fetching its weights."""

    def body(
        self, name: str, config: Config, size: int, weights: Mapping[str, Tensor] | None
    ) -> nn.Module:
        """From `[example, channel, size, size]` to `[example, feature]`.

        `name` and `config` come from files that anyone may have written.
        """


def library(name: str) -> Library:
    check_choice("the model's library", name, LIBRARIES)
    if find_spec(name) is None:
        raise ValueError(f'this model needs {name}: pip install "bayes-avu[{name}]"')
    return cast(Library, import_module(f"bayes_avu.models.from_{name}"))
