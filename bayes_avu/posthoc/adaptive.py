"""A temperature for each input, from its novelty. The logits alone do not show a shift."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bayes_avu.core.avuc import avuc_from_scores, score_batch
from bayes_avu.core.outcomes import require_labels
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.uncertainty import log_mean_probabilities, log_probabilities
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.threshold import fit_threshold

# The weight of the squared slopes, each for a unit of its layer's spread, beside the summed NLL.
RIDGE = 10.0
# Chosen on validation images, leaving out one perturbation at a time: more raised the risk.
AVUC_WEIGHT = 0.1
# A familiar input may be made this much surer than one temperature would make it.
_MOST_SHARPENING = 2.0
_STRANGE_QUANTILE = 0.99
_MOST_LOGITS = 2**22


@dataclass(frozen=True)
class AdaptiveCalibration(Calibration):
    """ln T is linear in the layers' novelties, within bounds.

    Attributes:
        temperature: That of an input with the usual novelty.
        centre: The usual novelty at each layer.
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


class _Part:
    """One half of the objective: the clean examples, or the shifted ones."""

    def __init__(self, prediction: Prediction, name: str) -> None:
        if (layers := prediction.novelty_by_layer) is None:
            raise ValueError(
                f"a temperature for each input needs novelty, and {name} has none. Call "
                "fit_novelty, and then predict(..., novelty=)"
            )
        draws = max(2, _MOST_LOGITS // prediction.logits[0].numel())
        # Finite, so that a class with probability 0 has a gradient.
        self.logits = log_probabilities(prediction.logits[:draws]).clamp_min(-1e4).double()
        self.labels, self.layers = require_labels(prediction.labels).clone(), layers.double()

    def cost(self, log_temperature: Tensor, term: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        logits = self.logits / log_temperature.exp()[:, None]
        own = log_mean_probabilities(log_probabilities(logits)).gather(1, self.labels[:, None])
        return term(logits, self.labels) - own.clamp_min(-100).mean()


def _minimise(cost: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    values = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([values], max_iter=60, line_search_fn="strong_wolfe")

    def step() -> Tensor:
        optimizer.zero_grad()
        (value := cost(values)).backward()
        return value.detach()

    optimizer.step(step)
    return values.detach()


@torch.inference_mode(False)
@torch.enable_grad()
def fit_adaptive(
    clean: Prediction,
    shifted: Prediction,
    plain: Calibration,
    bounds: tuple[float, float],
    variant: str | None,
) -> AdaptiveCalibration:
    """Minimise the NLL, and then with `variant` the NLL plus that AvUC term.

    The clean and the shifted examples each have half of the weight.

    Args:
        plain: The one temperature that suits `clean`.
    """
    parts = [_Part(clean, "the validation prediction"), _Part(shifted, "the shifted prediction")]
    if len({(part.logits.shape[-1], part.layers.shape[1]) for part in parts}) > 1:
        raise ValueError("the two predictions need the same classes and the same novelty")
    centre = parts[0].layers.mean(0)
    spread = torch.cat([part.layers for part in parts]).std(0).clamp_min(1e-3)
    low, high = max(bounds[0], plain.temperature / _MOST_SHARPENING), bounds[1]

    def cost(values: Tensor, threshold: float | None = None) -> Tensor:
        def term(logits: Tensor, labels: Tensor) -> Tensor:
            if variant is None or threshold is None:
                return logits.new_zeros(())
            scores = score_batch(logits, labels, plain.uncertainty)
            return AVUC_WEIGHT * avuc_from_scores(scores, threshold, variant)

        total = RIDGE * values[1:].square().sum() / len(clean)
        for part in parts:
            linear = values[0] + (part.layers - centre) / spread @ values[1:]
            total = total + part.cost(linear.clamp(math.log(low), math.log(high)), term) / 2
        return total

    def calibration(values: Tensor) -> AdaptiveCalibration:
        usual = min(max(values[0].exp().item(), low), high)
        return AdaptiveCalibration(
            usual,
            plain.threshold,
            plain.uncertainty,
            variant or "nll",
            plain.fitted_on,
            centre=tuple(centre.tolist()),
            slopes=tuple((values[1:] / spread).tolist()),
            bounds=(low, high),
            strange=parts[0].layers.mean(1).quantile(_STRANGE_QUANTILE).item(),
            strange_floor=max(1.0, plain.temperature, usual),
        )

    def threshold_of(fit: Calibration, data: Prediction) -> float:
        return fit_threshold(fit.apply(data), uncertainty=plain.uncertainty)

    start = torch.cat([centre.new_tensor([math.log(plain.temperature)]), 0 * centre])
    values = _minimise(cost, start)
    if variant is not None:
        threshold = threshold_of(calibration(values), clean)
        values = _minimise(lambda trial: cost(trial, threshold), values)
    fit = calibration(values)
    return replace(fit, threshold=threshold_of(fit, clean))
