"""The layers that put a linear head on any network's features."""

import torch
from torch import Tensor, nn

_LEADING_AXES = 10


class StandardisedLinear(nn.Linear):
    """A linear layer on features that are centred, scaled and turned onto their principal axes.

    Weights on correlated features are correlated too, which no mean-field posterior can express.
    On these axes they are nearly independent. Axes beyond the leading ones are shrunk by their
    own deviation: they hold mostly noise, and a round prior would put most of its weight there.
    """

    centre: Tensor
    projection: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("projection", torch.eye(in_features))

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """From `[example, feature]`, which then have a length of about 1."""
        centre, variance = features.double().mean(0), features.double().var(0, correction=0)
        # Averaged with the variance of all, so that a nearly dead feature stays small.
        deviation = ((variance + variance.mean()) / 2 * len(variance)).sqrt().clamp_min(1e-6)
        scaled = (features - centre) / deviation
        strengths, axes = (part.flip(-1) for part in torch.linalg.eigh(scaled.T @ scaled))
        strengths = strengths + strengths.mean().clamp_min(1e-12)
        leading = min(max(self.out_features, _LEADING_AXES), len(strengths))
        axes = axes * strengths.clamp_max(strengths[leading - 1]).sqrt()
        length = (scaled @ axes).square().sum(1).mean().sqrt().clamp_min(1e-6)
        self.centre.copy_(centre)
        self.projection.copy_(axes / deviation[:, None] / length)

    def standardise(self, features: Tensor) -> Tensor:
        return (features - self.centre) @ self.projection

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.standardise(features))


class HeadedNetwork(nn.Module):
    """Another library's `body`, from images to `[example, feature]`, and a linear `head`.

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


@torch.no_grad()
def take_last_layer(classifier: nn.Module, x: Tensor) -> nn.Linear:
    """Remove the layer that makes the logits, so that `classifier` gives `[example, feature]`.

    Where no one linear layer makes them, as when two heads are averaged, the classifier stays
    whole and the identity is returned: its logits then serve as the features.
    """
    classes = classifier(x).shape[1]
    marks = torch.arange(1.0, classes + 1).expand(len(x), -1)
    for name, layer in reversed(list(classifier.named_modules())):
        if isinstance(layer, nn.Linear) and layer.out_features == classes:
            with layer.register_forward_hook(
                lambda _, __, output: torch.zeros_like(output) + marks
            ):
                is_last = classifier(x).equal(marks)
            if is_last:
                classifier.set_submodule(name, nn.Identity())
                return layer
            break
    identity = nn.Linear(classes, classes, bias=False)
    nn.init.eye_(identity.weight)
    return identity
