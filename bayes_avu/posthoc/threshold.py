"""The uncertainty that separates certain from uncertain examples."""

from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.prediction import Scored
from bayes_avu.metrics.certainty import midpoint_threshold


def fit_threshold(prediction: Scored, *, uncertainty: Uncertainty = "entropy") -> float:
    """Halfway between the mean uncertainty of the accurate and of the inaccurate examples.

    Args:
        prediction: Labelled validation data, with both right and wrong predictions.
        uncertainty: `entropy` or `mutual_information`.

    Returns:
        The threshold in nats.
    """
    return midpoint_threshold(prediction, uncertainty)
