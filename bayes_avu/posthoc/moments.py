"""What each class's training images look like to each BatchNorm layer."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class ClassMoments:
    """
    Attributes:
        layers: `[2, class, channel]` by the layer's name: the mean and the mean square of its input.
    """

    layers: dict[str, Tensor]

    def at_mix(self, layer: str, mix: Tensor) -> tuple[Tensor, Tensor]:
        """The `[channel]` mean and variance of training images with these `[class]` shares."""
        mean, square = (mix.cpu()[:, None] * self.layers[layer]).sum(1)
        return mean, (square - mean.square()).clamp_min(0)

    def __repr__(self) -> str:
        return f"ClassMoments({len(self.layers)} layers)"
