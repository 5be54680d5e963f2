"""Accuracy and proper scoring rules of the mean prediction."""

from bayes_avu.core.outcomes import require_labels
from bayes_avu.core.prediction import Scored


def accuracy(prediction: Scored) -> float:
    """Share of examples whose most probable class is the label."""
    return prediction.outcomes.correct.double().mean().item()


def nll(prediction: Scored) -> float:
    """Mean of −ln p̄(label), in nats: minus the held-out log predictive density."""
    return -require_labels(prediction.outcomes.log_likelihood).double().mean().item()


def brier(prediction: Scored) -> float:
    """Mean squared distance of p̄ from the one-hot label, summed over classes: 0 to 2."""
    return require_labels(prediction.outcomes.squared_error).double().mean().item()
