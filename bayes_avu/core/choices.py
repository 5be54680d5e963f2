"""The choices and defaults that the library and recipes share. It imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib.util import find_spec
from numbers import Real
from typing import Any, Literal, Self, get_args

Variant = Literal["paper", "stop_gradient", "soft", "area", "balanced", "errors"]
Uncertainty = Literal["entropy", "mutual_information"]
DeferralScore = Literal["entropy", "min_entropy", "mutual_information"]
Objective = Literal["paper", "counts", "balanced"]
BatchNormMode = Literal["per_draw", "shared"]
# Written into each binary result, by which a later command knows that it may replace the file.
MAKER = "bayes-avu"
DEFAULT_BETA = 1.0
DEFAULT_VARIANT: Variant = "errors"
DEFAULT_WARMUP_PASSES = 2
DEFAULT_KL_WEIGHT = 0.1
DEFAULT_MOPED_DELTA = 0.03
DEFAULT_DRAWS = 32
DEFAULT_GATE = 0.01
DEFAULT_CAUTIOUS = 0.85  # On corrupted validation images, accepting fewer was no safer.
DEFAULT_FALSE_ALARM = 0.01
DEFAULT_MEMORY_MB = 2048


def did_you_mean(typed: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, with its leading full stop; or nothing."""
    near = get_close_matches(str(typed).lower(), list(choices), 1, cutoff=0.5)
    return f". Did you mean {near[0]}?" if near else ""


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise ValueError(
            f"{name} must be one of {', '.join(choices)}; got {value!r}"
            + did_you_mean(value, choices)
        )


def check_count(name: str, value: int) -> None:
    if not (value >= 1 and value % 1 == 0):
        raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}")


UNCHANGED = "unchanged"
VIEWS = {
    UNCHANGED: (False, 0, 0),
    "flip": (True, 0, 0),
    "shift": (False, 1, 1),
    "shift_back": (False, -1, -1),
    "flip_shift": (True, -1, -1),
}
"""For each name: whether it flips left and right, and its shift's direction in rows and columns."""


def views_from(*, flip: bool, crop: bool) -> tuple[str, ...]:
    """The `Sampling.views` for a network that was trained with these augmentations."""
    if flip:
        return ("flip", "shift", "flip_shift") if crop else ("flip",)
    return ("shift", "shift_back") if crop else ()


@dataclass(frozen=True)
class Sampling:
    """A model's own defaults for the arguments of `predict` that have these names.

    A calibration and a deferral rule fit the draws that they were fitted on, so a model file keeps
    all three together.

    Attributes:
        views: What draws see in turn, after the image itself: any of `flip`, `shift`, `shift_back`
            and `flip_shift`. Name only changes that the network was trained with.
    """

    num_samples: int = DEFAULT_DRAWS
    seed: int = 0
    batchnorm: BatchNormMode = "per_draw"
    antithetic: bool = False
    max_memory_mb: int = DEFAULT_MEMORY_MB
    views: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.views, str) or not isinstance(self.views, Iterable):
            raise ValueError(f"views is a list of names, such as ['flip']; got {self.views!r}")
        object.__setattr__(self, "views", tuple(self.views))  # Files hold lists.
        for view in self.views:
            check_choice("views", view, VIEWS)
        check_count("num_samples", self.num_samples)
        check_count("max_memory_mb", self.max_memory_mb)
        check_choice("batchnorm", self.batchnorm, get_args(BatchNormMode))

    def but(self, **changes: Any) -> Self:
        """These settings, with each given one that is not `None` in its place."""
        return replace(
            self, **{name: value for name, value in changes.items() if value is not None}
        )


def check_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} is a share between 0 and 1, such as 0.05; got {value!r}")


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise ValueError(f'this needs {module}: pip install "bayes-avu[{extra}]"')
