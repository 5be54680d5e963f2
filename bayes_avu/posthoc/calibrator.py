"""What every calibration offers, so that no other code depends on its kind."""

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from torch import Tensor

from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.prediction import Prediction
from bayes_avu.posthoc.adaptive import AdaptiveCalibration
from bayes_avu.posthoc.calibration import Calibration


class Calibrator(Protocol):
    """A frozen dataclass of plain numbers, which files store as `dataclasses.asdict` gives it."""

    @property
    def threshold(self) -> float:
        """`fit_threshold` of the calibrated validation predictions, in nats."""

    @property
    def uncertainty(self) -> Uncertainty:
        """The uncertainty that `threshold` applies to."""

    @property
    def objective(self) -> str:
        """What it was fitted to minimise."""

    @property
    def fingerprint(self) -> Hashable:
        """Equal for two calibrators only if `apply` gives the same logits."""

    def temperatures(self, layer_novelty: Tensor | None) -> Tensor | float:
        """What `apply` divides the logits by: a number or `[example, 1]`, in plain operations."""

    def apply(self, prediction: Prediction) -> Prediction:
        """A new, calibrated prediction."""

    def describe(self, digits: int = 2) -> str:
        """Its temperature, for people to read."""


def calibrator_from(fields: Mapping[str, Any]) -> Calibrator:
    """The calibrator that a file stored as these fields."""
    return (AdaptiveCalibration if "slopes" in fields else Calibration)(**fields)
