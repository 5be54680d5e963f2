"""How far a run's posterior moved, and whether its draws differ at all."""

import math
import warnings

import torch

from bayes_avu.core.prediction import Prediction
from bayes_avu.errors import PosteriorWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.prediction.classifier import Classifier

# Of the predictive entropy. Scales that never left a pretrained start give about half of this.
LEAST_INFORMATION_SHARE = 0.02


@torch.no_grad()
def typical_scale(model: Classifier) -> float | None:
    """The geometric mean of the posterior's scales, if there is a posterior."""
    if not isinstance(model, BayesianClassifier):
        return None
    scales = model.scales().values()
    total = sum(scale.cpu().double().log().sum().item() for scale in scales)
    return math.exp(total / sum(scale.numel() for scale in scales))


def scale_growth(model: Classifier, first_scale: float | None) -> float | None:
    now = typical_scale(model)
    return None if now is None or first_scale is None else now / first_scale


def warn_if_one_network(held_out: Prediction) -> None:
    information, entropy = held_out.mutual_information.mean(), held_out.entropy.mean()
    if information < LEAST_INFORMATION_SHARE * entropy:
        warnings.warn(
            f"the draws are in effect one network: their mutual information is {information:.2g} "
            f"nats, {information / entropy:.1%} of the entropy. The answers are sound, but a "
            "plain network would do as well. A higher training.scale_learning_rate widens the "
            "posterior",
            PosteriorWarning,
            stacklevel=4,
        )
