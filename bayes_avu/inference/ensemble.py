"""Ordinary networks as sources of draws: one network, a deep ensemble, or MC dropout."""

from collections.abc import Iterable

from torch import nn

from bayes_avu.inference.base import Classifier

CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
DROPOUTS = (nn.Dropout, *CHANNEL_DROPOUTS)


class Ensemble(Classifier):
    """Ordinary networks, each of which gives one draw. They are held, not copied.

    Args:
        members: One or more networks that return `[example, class]` logits.
        dropout: Keep their dropout layers on at prediction (MC dropout), and take `num_samples`
            draws. A draw's masks are the same for every example.
    """

    def __init__(self, members: Iterable[nn.Module], *, dropout: bool = False) -> None:
        super().__init__()
        self.members, self.dropout = nn.ModuleList(members), dropout
        if not self.members:
            raise ValueError("an ensemble needs at least one network")
        if any(isinstance(member, Classifier) for member in self.members):
            raise ValueError("the members of an ensemble must be ordinary networks")
        if dropout and not any(isinstance(layer, DROPOUTS) for layer in self.modules()):
            raise ValueError("dropout=True needs networks with nn.Dropout layers")
