"""The methods: how each is trained, and how it is calibrated afterwards."""

from typing import Literal, NamedTuple

Posthoc = Literal["nll", "avuts", "adaptive"]


class Method(NamedTuple):
    """All that other code knows of a method. Nothing switches on its name.

    Attributes:
        trained_as: The method whose training it shares, which may be itself.
        posthoc: The temperature that is fitted after training.
        network: What makes its draws.
        avuc: Whether its training loss has the AvUC term.
    """

    trained_as: str
    posthoc: Posthoc | None = None
    network: Literal["plain", "ensemble", "dropout", "bayesian"] = "plain"
    avuc: bool = False

    @property
    def bayesian(self) -> bool:
        return self.network == "bayesian"

    @property
    def adaptive(self) -> bool:
        return self.posthoc == "adaptive"


METHODS = {
    "vanilla": Method("vanilla"),
    "temp-scaling": Method("vanilla", "nll"),
    "ensemble": Method("ensemble", network="ensemble"),
    "dropout": Method("dropout", network="dropout"),
    "svi": Method("svi", network="bayesian"),
    "svi-ts": Method("svi", "nll", "bayesian"),
    "svi-avuts": Method("svi", "avuts", "bayesian"),
    "svi-avuc": Method("svi-avuc", network="bayesian", avuc=True),
    "vanilla-avuc": Method("vanilla-avuc", avuc=True),
    "vanilla-avuts": Method("vanilla", "avuts"),
    "svi-adaptive": Method("svi", "adaptive", "bayesian"),
    "vanilla-adaptive": Method("vanilla", "adaptive"),
}

PAPER_METHODS = {name: method for name, method in METHODS.items() if not method.adaptive}


def sharing_training_with(method: str) -> list[str]:
    """The methods that a run of `method` fits: those that differ from it only by a temperature.

    An adaptive temperature costs passes over perturbed images, so it is fitted only if asked for.
    """
    asked = METHODS[method]
    return [
        name
        for name, other in METHODS.items()
        if other.trained_as == asked.trained_as and (name == method or not other.adaptive)
    ]
