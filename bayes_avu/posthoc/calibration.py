"""Fitted temperatures: one for all inputs, or one for each from its novelty."""

import math
import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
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
            temperature=self.temperature,
        )


@dataclass(frozen=True)
class AdaptiveCalibration(Calibration):
    """ln T is linear in the layers' novelties, within bounds.

    Attributes:
        temperature: That of an input with the usual novelty.
        centre: Novelties, by layer, at which the line gives `temperature`.
        slopes: The rise of ln T with each layer's novelty.
        bounds: The least and the greatest temperature.
        strange: A novelty that 99% of the clean validation inputs stay below.
        strange_floor: The least temperature from there on. It is at least 1 and at least the usual
            temperature, so a strange input is never made surer.
    """

    centre: tuple[float, ...] = ()
    slopes: tuple[float, ...] = ()
    bounds: tuple[float, float] = (0.05, 20.0)
    strange: float = 0.0
    strange_floor: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("centre", "slopes", "bounds"):  # Files hold lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def fingerprint(self) -> tuple:
        limits = (*self.bounds, self.strange, self.strange_floor)
        return (self.temperature, *self.centre, *self.slopes, *limits)

    def describe(self, digits: int = 2) -> str:
        return f"{self.temperature:.{digits}f}, adaptive"

    def temperatures(self, layer_novelty: Tensor | None) -> Tensor:
        """`[example, 1]`, from `[example, layer]`."""
        if layer_novelty is None:
            raise ValueError(
                "this calibration depends on novelty, and the prediction has none. Use "
                "predict(..., novelty=) as for the data that fitted it"
            )
        if layer_novelty.shape[1] != len(self.slopes):
            raise ValueError(
                f"this calibration was fitted on the novelty of {len(self.slopes)} layers, and the "
                f"prediction has {layer_novelty.shape[1]}"
            )
        centre, slopes = map(layer_novelty.new_tensor, (self.centre, self.slopes))
        rise = ((layer_novelty - centre) * slopes).sum(1, keepdim=True)
        low, high = map(math.log, self.bounds)
        # The floor rises over the last unit before `strange`, so that T has no jump.
        nearness = (layer_novelty.mean(1, keepdim=True) - self.strange + 1).clamp(0, 1)
        floor = low + nearness * (math.log(self.strange_floor) - low)
        return torch.maximum((math.log(self.temperature) + rise).clamp_max(high), floor).exp()


def calibration_from(fields: Mapping[str, Any]) -> Calibration:
    """The calibration that a file stored as these fields."""
    return (AdaptiveCalibration if "slopes" in fields else Calibration)(**fields)
