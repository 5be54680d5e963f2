"""Ordinary networks as sources of draws: one network, a deep ensemble, or MC dropout."""

from collections.abc import Iterable

from torch import nn

from bayes_avu.core.sampling import Sampling
from bayes_avu.networks.copies import private_copy
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.prediction.draws import Draws, plain_networks
from bayes_avu.prediction.ensemble_draws import DROPOUTS, EnsembleDraws


class Ensemble(Classifier):
    """Ordinary networks, each of which gives one draw. They are held, not copied.

    Args:
        members: One or more networks that return `[example, class]` logits.
        dropout: Keep their dropout layers on at prediction (MC dropout), and take `num_samples`
            draws. A draw's masks are the same for every example.
    """

    def __init__(self, members: Iterable[nn.Module], *, dropout: bool = False) -> None:
        super().__init__()
        self.members, self.dropout = plain_networks(list(members)), dropout
        if dropout and not any(isinstance(layer, DROPOUTS) for layer in self.modules()):
            raise ValueError("dropout=True needs networks with nn.Dropout layers")

    def draws(self, sampling: Sampling, fast: bool = True) -> Draws:
        return EnsembleDraws(self.members, sampling, self.dropout)

    def mean_network(self) -> nn.Module:
        return private_copy(self.members[0])
