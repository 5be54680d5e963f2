"""Temperatures, fitted by likelihood or by accuracy versus uncertainty (AvUTS)."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, get_args

import numpy as np
import torch
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from bayes_avu import metrics
from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.avuc import BatchScores, avuc_from_scores, score_batch
from bayes_avu.core.choices import Objective, Uncertainty, check_choice
from bayes_avu.core.outcomes import require_labels
from bayes_avu.core.prediction import Maps, Prediction
from bayes_avu.core.regression import RegressionPrediction
from bayes_avu.core.uncertainty import log_probabilities, pool_views
from bayes_avu.errors import TemperatureBoundWarning, warn
from bayes_avu.metrics import fit_threshold, require_both_outcomes


@dataclass(frozen=True)
class Calibration:
    """A fitted temperature.

    Attributes:
        temperature: Each draw's logits are divided by it, before the softmax and the mean.
        threshold: `fit_threshold` of the calibrated validation predictions, in nats.
        uncertainty: The uncertainty that `threshold` applies to.
        objective: What chose the temperature.
        fitted_on: A checksum of the validation logits, by which `fit_deferral` notices reuse.
        tolerance: In a regression, the error up to which an answer is accurate. There the
            temperature multiplies the deviation.
    """

    temperature: float
    threshold: float
    uncertainty: Uncertainty = "entropy"
    objective: str = "none"
    fitted_on: int | None = None
    tolerance: float | None = field(default=None, kw_only=True)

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

    def apply(self, prediction: Any) -> Any:
        """A new, calibrated prediction of the same kind."""
        if isinstance(prediction, Maps):
            raise ValueError("these maps keep no logits to scale; use predict(..., calibration=)")
        fitted = self.fitted_on == prediction.checksum
        if isinstance(prediction, RegressionPrediction):
            scaled = prediction.scaled(self.temperature).with_tolerance(self.tolerance)
            return replace(scaled, fitted_temperature=fitted)
        divisor = self.temperatures(prediction.novelty_by_layer)
        if isinstance(divisor, Tensor):
            divisor = divisor.view(-1, *[1] * len(prediction.shape))
        return prediction.with_logits(
            prediction.logits / divisor, fitted_temperature=fitted, temperature=self.temperature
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


# The weight of the squared slopes, each for a unit of its layer's spread, beside the summed NLL.
RIDGE = 10.0
# Chosen on validation images, leaving out one perturbation at a time: more raised the risk.
AVUC_WEIGHT = 0.1
# The least temperature, over the one that suits clean inputs. It keeps many of them at one
# temperature, since among them a varying one is only noise in the ranking of errors.
_FLOOR = 1.1
# With a floor to protect the clean inputs, the shifted ones can have most of the weight.
_WEIGHTS = (0.25, 0.75)
_STRANGE_QUANTILE = 0.99
_MOST_LOGITS = 2**22


class _Part:
    """One part of the objective: the clean examples, or the shifted ones."""

    def __init__(self, prediction: Prediction, name: str) -> None:
        layers = getattr(prediction, "novelty_by_layer", None)
        if layers is None:
            raise ValueError(
                f"a temperature for each input needs novelty, and {name} has none. Call "
                "fit_novelty, and then predict(..., novelty=)"
            )
        self.views = views = prediction.views
        draws = views * max(2, _MOST_LOGITS // prediction.logits[:views].numel())
        # Finite, so that a class with probability 0 has a gradient.
        self.logits = log_probabilities(prediction.logits[:draws]).clamp_min(-1e4).double()
        self.labels = require_labels(prediction.labels).clone()
        self.layers = layers.double()

    def cost(self, log_temperature: Tensor, term: Calibration | None) -> Tensor:
        """The NLL, plus the AvUC term with the variant, uncertainty and threshold of `term`."""
        logits = self.logits / log_temperature.exp()[:, None]
        log_mean = pool_views(log_probabilities(logits), self.views)[0]
        nll = -log_mean.gather(1, self.labels[:, None]).clamp_min(-100).mean()
        if term is None:
            return nll
        scored = log_mean if term.uncertainty == "entropy" else logits
        scores = score_batch(scored, self.labels, term.uncertainty)
        return AVUC_WEIGHT * avuc_from_scores(scores, term.threshold, term.objective) + nll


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

    Args:
        plain: The one temperature that suits `clean`.
    """
    parts = [_Part(clean, "the validation prediction"), _Part(shifted, "the shifted prediction")]
    if len({(part.logits.shape[-1], part.layers.shape[1]) for part in parts}) > 1:
        raise ValueError("the two predictions need the same classes and the same novelty")
    centre = parts[0].layers.mean(0)
    spread = torch.cat([part.layers for part in parts]).std(0).clamp_min(1e-3)
    low = min(_FLOOR * plain.temperature, bounds[1])
    high = bounds[1]

    def cost(values: Tensor, term: Calibration | None = None, floor: float = low) -> Tensor:
        total = RIDGE * values[1:].square().sum() / len(clean)
        for part, weight in zip(parts, _WEIGHTS, strict=True):
            linear = values[0] + (part.layers - centre) / spread @ values[1:]
            total = total + weight * part.cost(linear.clamp(math.log(floor), math.log(high)), term)
        return total

    def calibration(values: Tensor) -> AdaptiveCalibration:
        usual = min(max(values[0].exp().item(), low), high)
        slopes = values[1:] / spread
        # The same line, written from the point where it reaches `usual`.
        along = (math.log(usual) - values[0]) / slopes.square().sum().clamp_min(1e-12)
        fit = AdaptiveCalibration(
            usual,
            plain.threshold,
            plain.uncertainty,
            variant or "nll",
            plain.fitted_on,
            centre=tuple((centre + along * slopes).tolist()),
            slopes=tuple(slopes.tolist()),
            bounds=(low, high),
            strange=parts[0].layers.mean(1).quantile(_STRANGE_QUANTILE).item(),
            strange_floor=max(1.0, usual),
        )
        return replace(fit, threshold=fit_threshold(fit.apply(clean), uncertainty=fit.uncertainty))

    start = torch.cat([centre.new_tensor([math.log(plain.temperature)]), 0 * centre])
    # On the floor there is no gradient, so the search begins with a lower one.
    values = _minimise(partial(cost, floor=plain.temperature / 2), start)
    values = _minimise(cost, values)
    if variant is not None:
        values = _minimise(partial(cost, term=calibration(values)), values)
    return calibration(values)


Bounds = tuple[float, float]

DEFAULT_BOUNDS: Bounds = (0.05, 20.0)
# Hard counts and hard gates make the paper's objectives jagged; a grid finds the valley first.
_GRID_POINTS = 41
# One number needs no more than this many logits, of at least so many pixels.
_ENOUGH_LOGITS = 2**19
_FEWEST_PIXELS = 2**13
# The `balanced` objective gains under shift by doubting more than the clean data shows reason to.
# Where errors are rare it would do so without limit.
_MOST_DOUBT = 1.2


def _for_fitting(prediction: Any) -> Any:
    """One answer for each row; and of very many pixels, a random choice."""
    if isinstance(prediction, RegressionPrediction):
        return prediction.with_tolerance()
    flat = prediction.flattened()
    room = max(_FEWEST_PIXELS, _ENOUGH_LOGITS // (flat.num_draws * flat.num_classes))
    if flat is prediction or len(flat) <= room:
        return flat
    return flat[torch.randperm(len(flat), generator=seeded_generator("pixels"))[:room]]


def search(cost: Callable[[float], float], bounds: Bounds, points: int = 2) -> float:
    """The temperature of the least `cost`, near the best of so many `points`."""
    if not 0 < bounds[0] < bounds[1] < math.inf:
        raise ValueError(f"bounds must be (low, high) with 0 < low < high; got {bounds}")
    grid = np.geomspace(*bounds, points)
    costs = list(map(cost, grid))
    best = int(np.argmin(costs))
    refined = minimize_scalar(
        lambda log_temperature: cost(math.exp(log_temperature)),
        bounds=np.log(grid[[max(best - 1, 0), min(best + 1, points - 1)]]),
        method="bounded",
        options={"xatol": 1e-4},
    )
    return math.exp(refined.x) if refined.fun < costs[best] else float(grid[best])


def _finish(
    prediction: Any,
    data: Any,
    temperature: float,
    bounds: Bounds,
    objective: str,
    uncertainty: Uncertainty,
) -> Calibration:
    """`data` is what `_for_fitting` made of `prediction`."""
    for side, bound in zip(("lower", "upper"), bounds, strict=True):
        if math.isclose(temperature, bound, rel_tol=0.02):
            advice = (
                "This objective rewards overconfidence; use objective='balanced'."
                if objective in ("paper", "counts") and side == "lower"
                else "If almost every answer is right, use more validation data. Otherwise check "
                "that the labels match the logits. In Python, bounds=(low, high) widens the range."
            )
            warn(
                f"the {objective} temperature ended at its {side} bound, {bound:g}. {advice}",
                TemperatureBoundWarning,
            )
    threshold = fit_threshold(data.scaled(temperature), uncertainty=uncertainty)
    tolerance = getattr(data, "tolerance", None)
    return Calibration(
        temperature, threshold, uncertainty, objective, prediction.checksum, tolerance=tolerance
    )


def _likelihood_temperature(data: Any, bounds: Bounds) -> float:
    require_both_outcomes(data, "a temperature")
    # A label given probability 0 costs the same at every temperature, and would drown the rest.
    possible = data.outcomes.log_likelihood > -1e29
    data = data if possible.all() else data[possible]
    return search(lambda temperature: metrics.nll(data.scaled(temperature)), bounds, points=5)


def _highest_temperature(data: Any, anchor: float, bound: float) -> float:
    """Where the mean doubt, 1 − confidence, is a fifth above that at `anchor`."""

    @cache
    def doubt(temperature: float) -> float:
        return 1 - data.scaled(temperature).outcomes.confidence.double().mean().item()

    limit = _MOST_DOUBT * doubt(anchor)
    if doubt(bound) <= limit:
        return bound
    return brentq(lambda temperature: doubt(temperature) - limit, anchor, bound, rtol=1e-3)


def fit_temperature(
    prediction: Any,
    *,
    uncertainty: Uncertainty = "entropy",
    bounds: Bounds = DEFAULT_BOUNDS,
    shifted: Prediction | None = None,
) -> Calibration:
    """The temperature, within `bounds`, that minimises the NLL of labelled validation data.

    With `shifted`, it depends on each input's novelty, as in `fit_avuts`.
    """
    data = _for_fitting(prediction)
    temperature = _likelihood_temperature(data, bounds)
    plain = _finish(prediction, data, temperature, bounds, "nll", uncertainty)
    if shifted is None:
        return plain
    return fit_adaptive(data, _for_fitting(shifted), plain, bounds, None)


def _avu_cost(
    prediction: Prediction, objective: str, threshold: float, uncertainty: Uncertainty
) -> float:
    if objective == "counts":
        return -metrics.avu(prediction, threshold, uncertainty=uncertainty)
    outcomes = prediction.outcomes
    accurate = outcomes.correct.double()
    scores = BatchScores(
        outcomes.confidence.double(),
        outcomes.uncertainty(uncertainty).double(),
        accurate,
        1 - accurate,
        outcomes.num_classes,
    )
    return avuc_from_scores(scores, threshold, objective).item()


def fit_avuts(
    prediction: Any,
    *,
    objective: Objective = "balanced",
    uncertainty: Uncertainty = "entropy",
    bounds: Bounds = DEFAULT_BOUNDS,
    shifted: Prediction | None = None,
) -> Calibration:
    """AvU temperature scaling: the temperature that best separates right from wrong answers.

    Args:
        prediction: Labelled validation data, with both right and wrong predictions.
        objective: `paper` minimises the paper's loss and `counts` maximises hard AvU, both at the
            threshold of the unscaled prediction. They tend to sharpen until the model is
            overconfident. `balanced` takes its threshold at the NLL temperature, weighs right and
            wrong answers equally, and doubts at most a fifth more than that temperature does. It
            never goes below it; where it stops there, the result's `objective` is `nll`.
        uncertainty: `entropy` or `mutual_information`.
        bounds: The range of temperatures to search. Ending on one of them warns.
        shifted: A labelled prediction for perturbed copies of the validation images, such as
            `perturb` makes. With it, each input gets its own temperature, from its novelty, fitted
            by the NLL plus the AvUC term. Both predictions need novelty.
    """
    check_choice("objective", objective, get_args(Objective))
    data = _for_fitting(prediction)
    if shifted is not None:
        check_choice("with shifted, objective", objective, ("balanced", "paper"))
        plain = fit_temperature(prediction, uncertainty=uncertainty, bounds=bounds)
        return fit_adaptive(data, _for_fitting(shifted), plain, bounds, objective)
    require_both_outcomes(data, "a temperature")
    anchor = _likelihood_temperature(data, bounds) if objective == "balanced" else 1.0
    threshold = fit_threshold(data.scaled(anchor), uncertainty=uncertainty)

    def cost(temperature: float) -> float:
        return _avu_cost(data.scaled(temperature), objective, threshold, uncertainty)

    if objective != "balanced":
        temperature = search(cost, bounds, _GRID_POINTS)
        return _finish(prediction, data, temperature, bounds, objective, uncertainty)
    highest = _highest_temperature(data, anchor, bounds[1])
    temperature = search(cost, (anchor, highest)) if highest > anchor else anchor
    chosen_by = "balanced" if temperature > anchor * 1.001 else "nll"
    return _finish(prediction, data, temperature, bounds, chosen_by, uncertainty)
