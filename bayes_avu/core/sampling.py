"""How a model's draws are made."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

from bayes_avu.core.choices import (
    DEFAULT_DRAWS,
    DEFAULT_MEMORY_MB,
    BatchNormMode,
    check_choice,
    check_count,
)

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

    def but(self, **given: Any) -> Self:
        """These settings, with each given one that is not `None` in its place."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})
