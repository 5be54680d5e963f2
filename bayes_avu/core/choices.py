"""The choices and defaults that the library and recipes share. It imports no torch."""

from typing import Literal

Variant = Literal["paper", "stop_gradient", "soft", "area", "balanced"]
Uncertainty = Literal["entropy", "mutual_information"]
Objective = Literal["paper", "counts", "balanced"]
BatchNormMode = Literal["per_draw", "shared"]
DEFAULT_BETA = 1.0
DEFAULT_VARIANT: Variant = "balanced"
DEFAULT_WARMUP_PASSES = 2
DEFAULT_KL_WEIGHT = 0.1
DEFAULT_PRIOR_SCALE = 1.0
DEFAULT_INIT_SCALE = 0.01
DEFAULT_MOPED_DELTA = 0.03
DEFAULT_DRAWS = 32
DEFAULT_MEMORY_MB = 2048
