"""What each class's training images look like to each BatchNorm layer."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class ClassMoments:
    """The mean and the mean square of each BatchNorm layer's input, for each class.

    Attributes:
        layers: `[2, class, channel]` by the layer's name, in the order in which they run.
    """

    layers: dict[str, Tensor]

    @property
    def order(self) -> list[str]:
        return list(self.layers)

    def at_mix(self, layer: str, mix: Tensor) -> tuple[Tensor, Tensor]:
        """The `[channel]` mean and variance of training images with these `[class]` shares."""
        mean, square = (mix.cpu()[:, None] * self.layers[layer]).sum(1)
        return mean, (square - mean.square()).clamp_min(0)

    def __repr__(self) -> str:
        return f"ClassMoments({len(self.layers)} layers)"
