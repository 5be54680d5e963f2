"""One temperature for all inputs."""

import math
import zlib
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.prediction import Prediction


def logit_checksum(prediction: Prediction) -> int:
    return zlib.crc32(prediction.logits[0].contiguous().numpy().data)


@dataclass(frozen=True)
class Calibration:
    """A fitted temperature.

    Attributes:
        temperature: Each draw's logits are divided by it, before the softmax and the mean.
        threshold: `fit_threshold` of the calibrated validation predictions, in nats.
        uncertainty: The uncertainty that `threshold` applies to.
        objective: What chose the temperature.
        fitted_on: A checksum of the validation logits, by which `fit_deferral` notices reuse.
    """

    temperature: float
    threshold: float
    uncertainty: Uncertainty = "entropy"
    objective: str = "none"
    fitted_on: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be positive and finite; got {self.temperature}")

    @property
    def fingerprint(self) -> Hashable:
        return self.temperature

    def describe(self, digits: int = 2) -> str:
        return f"{self.temperature:.{digits}f}"

    def temperatures(self, layer_novelty: Tensor | None) -> Tensor | float:
        """What `[draw, example, class]` logits are divided by."""
        return self.temperature

    def apply(self, prediction: Prediction) -> Prediction:
        """A new, calibrated prediction."""
        return prediction.with_logits(
            prediction.logits / self.temperatures(prediction.novelty_by_layer),
            fitted_temperature=self.fitted_on == logit_checksum(prediction),
        )
