"""Ordinary networks that can decide: one network, a deep ensemble, or MC dropout."""

from bayes_avu.prediction.classifier import Classifier
from bayes_avu.prediction.draws import Networks


class Ensemble(Networks, Classifier):
    """Ordinary networks, each of which gives one draw. They are held, not copied.

    Args:
        members: One or more networks that return `[example, class]` logits.
        dropout: Keep their dropout layers on at prediction (MC dropout), and take `num_samples`
            draws. A draw's masks are the same for every example.
    """
