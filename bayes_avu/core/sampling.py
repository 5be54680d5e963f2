"""How a model's draws are made."""

from dataclasses import dataclass, replace
from typing import Any, Self, get_args

from bayes_avu.core.choices import (
    DEFAULT_DRAWS,
    DEFAULT_MEMORY_MB,
    BatchNormMode,
    check_choice,
    check_count,
)


@dataclass(frozen=True)
class Sampling:
    """A model's own defaults for the arguments of `predict` that have these names.

    A calibration and a deferral rule fit the draws that they were fitted on, so a model file keeps
    all three together.
    """

    num_samples: int = DEFAULT_DRAWS
    seed: int = 0
    batchnorm: BatchNormMode = "per_draw"
    antithetic: bool = False
    max_memory_mb: int = DEFAULT_MEMORY_MB

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples)
        check_count("max_memory_mb", self.max_memory_mb)
        check_choice("batchnorm", self.batchnorm, get_args(BatchNormMode))

    def but(self, **given: Any) -> Self:
        """These settings, with each given one that is not `None` in its place."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})
