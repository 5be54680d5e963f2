"""The ten methods: how each is trained, and how it is calibrated afterwards."""

from typing import Literal, NamedTuple


class Method(NamedTuple):
    """
    Attributes:
        trained_as: The method whose training it shares, which may be itself.
        posthoc: The temperature that is fitted after training.
    """

    trained_as: str
    posthoc: Literal["nll", "avuts"] | None = None

    @property
    def bayesian(self) -> bool:
        return self.trained_as in ("svi", "svi-avuc")

    @property
    def avuc(self) -> bool:
        return self.trained_as in ("vanilla-avuc", "svi-avuc")


METHODS = {
    "vanilla": Method("vanilla"),
    "temp-scaling": Method("vanilla", "nll"),
    "ensemble": Method("ensemble"),
    "dropout": Method("dropout"),
    "svi": Method("svi"),
    "svi-ts": Method("svi", "nll"),
    "svi-avuts": Method("svi", "avuts"),
    "svi-avuc": Method("svi-avuc"),
    "vanilla-avuc": Method("vanilla-avuc"),
    "vanilla-avuts": Method("vanilla", "avuts"),
}


def sharing_training_with(method: str) -> list[str]:
    """`method` and the others that differ from it only by a temperature."""
    return [
        name for name, other in METHODS.items() if other.trained_as == METHODS[method].trained_as
    ]
