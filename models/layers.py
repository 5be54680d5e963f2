"""The layers that put a linear head on any network's features."""

import torch
from torch import Tensor, nn


class StandardisedLinear(nn.Linear):
    """A linear layer on `(features − centre) / spread`.

    Folding the two into the weights would tie the bias to them, which no mean-field posterior can
    express.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("spread", torch.ones(in_features))

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.standardise(features))


class HeadedNetwork(nn.Module):
    """Another library's `body`, from images to `[example, feature]`, and a new linear `head`.

    Args:
        channels: Those that `body` takes. A grey image is repeated in each.
    """

    def __init__(
        self, body: nn.Module, channels: int, width: int, num_classes: int, dropout: float
    ) -> None:
        super().__init__()
        self.body, self.channels = body, channels
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.head = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        # Some bodies call `view`, which the channels-last layout breaks.
        features = self.body(x.expand(-1, self.channels, -1, -1).contiguous())
        return self.head(self.dropout(features))
