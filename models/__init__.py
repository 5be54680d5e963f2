"""Bayesian ResNets, their deterministic twins, and pretrained backbones with a new head."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayes_avu.models.architecture import Architecture, build_network, head_of
    from bayes_avu.models.backbones import ARCHITECTURES
    from bayes_avu.models.builders import (
        bayesian_resnet8,
        bayesian_resnet18,
        bayesian_resnet20,
        bayesian_resnet32,
        bayesian_resnet34,
        bayesian_resnet44,
        bayesian_resnet50,
        bayesian_resnet56,
        bayesian_resnet101,
        bayesian_resnet110,
        bayesian_resnet152,
        resnet8,
        resnet18,
        resnet20,
        resnet32,
        resnet34,
        resnet44,
        resnet50,
        resnet56,
        resnet101,
        resnet110,
        resnet152,
    )
    from bayes_avu.models.pretrained import resolve_backbone
    from bayes_avu.models.resnets import CifarResNet

__all__ = [
    "ARCHITECTURES",
    "Architecture",
    "CifarResNet",
    "bayesian_resnet8",
    "bayesian_resnet18",
    "bayesian_resnet20",
    "bayesian_resnet32",
    "bayesian_resnet34",
    "bayesian_resnet44",
    "bayesian_resnet50",
    "bayesian_resnet56",
    "bayesian_resnet101",
    "bayesian_resnet110",
    "bayesian_resnet152",
    "build_network",
    "head_of",
    "resnet8",
    "resnet18",
    "resnet20",
    "resnet32",
    "resnet34",
    "resnet44",
    "resnet50",
    "resnet56",
    "resnet101",
    "resnet110",
    "resnet152",
    "resolve_backbone",
]

# Names load on first use, so that a recipe is checked without waiting for torch.
_HOMES = {
    "ARCHITECTURES": "backbones",
    "Architecture": "architecture",
    "CifarResNet": "resnets",
    "build_network": "architecture",
    "head_of": "architecture",
    "resolve_backbone": "pretrained",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'builders')}"), name)


def __dir__() -> list[str]:
    return __all__
