"""The choices and defaults that the library and recipes share. It imports no torch."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

Variant = Literal["paper", "stop_gradient", "soft", "area", "balanced"]
Uncertainty = Literal["entropy", "mutual_information"]
DeferralScore = Literal["entropy", "min_entropy", "mutual_information"]
Objective = Literal["paper", "counts", "balanced"]
BatchNormMode = Literal["per_draw", "shared"]
# Written into each binary result, by which a later command knows that it may replace the file.
MAKER = "bayes-avu"
DEFAULT_BETA = 1.0
DEFAULT_VARIANT: Variant = "balanced"
DEFAULT_WARMUP_PASSES = 2
DEFAULT_KL_WEIGHT = 0.1
DEFAULT_PRIOR_SCALE = 1.0
DEFAULT_INIT_SCALE = 0.01
DEFAULT_MOPED_DELTA = 0.03
DEFAULT_DRAWS = 32
DEFAULT_GATE = 0.01
DEFAULT_CAUTIOUS = 0.85  # On corrupted validation images, accepting fewer was no safer.
DEFAULT_FALSE_ALARM = 0.01
DEFAULT_MEMORY_MB = 2048


def did_you_mean(given: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, with its leading full stop; or nothing."""
    near = get_close_matches(str(given).lower(), list(choices), 1, cutoff=0.5)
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
