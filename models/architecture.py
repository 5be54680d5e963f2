"""The description of a network: building from it, and telling whether it still fits one."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import ismethod
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu.core.choices import check_choice, check_count
from bayes_avu.models.backbones import find_backbone
from bayes_avu.models.resnets import resnet
from bayes_avu.models.weights import (
    LIBRARIES,
    Pretrained,
    library,
    load_pretrained,
    load_state,
    read_weights,
)
from bayes_avu.networks.copies import private_copy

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
        centre = features.double().mean(0)
        variance = features.double().var(0, correction=0)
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
        self.body = body
        self.channels = channels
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


_PACKAGES = ("bayes_avu", "torch", *LIBRARIES)
_HOOKS = ("forward_hooks", "forward_pre_hooks")
# BatchNorm's momentum changes in ordinary use, and leaves the logits alone.
_MOMENTUM = re.compile(r"momentum=[^,]*")
_PROBE_SIDE = 32


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network again. Our networks carry it as `.architecture`.

    Attributes:
        library: The library that knows `name`, or `None` for one of ours. `resolve_backbone` fills
            in this and the next two.
        config: That library's settings, as JSON.
        size: The side of the images that the library's network is built for.
        standardised: Whether the head standardises its features.
        checkpoint_classes: If not 0, the body is cut from the library's own classifier of so many
            classes, and the head starts as that classifier's last layer.
    """

    name: str
    num_classes: int
    in_channels: int = 3
    dropout: float = 0.0
    library: str | None = None
    config: str = "{}"
    size: int = 224
    standardised: bool = False
    checkpoint_classes: int = 0

    def __post_init__(self) -> None:
        if self.library is None:
            find_backbone(self.name)
        else:
            check_choice("the model's library", self.library, LIBRARIES)
        check_count("in_channels", self.in_channels)
        check_count("size", self.size)
        if self.num_classes < 2:
            raise ValueError(f"num_classes must be at least 2; got {self.num_classes}")

    @property
    def head(self) -> str:
        """The name of the last layer."""
        return "head" if self.library else find_backbone(self.name).head


@torch.no_grad()
def _from_library(architecture: Architecture, pretrained: Pretrained | None) -> nn.Module:
    assert architecture.library is not None
    name = architecture.name
    size = architecture.size
    config = json.loads(architecture.config)
    channels = config.get("num_channels", 3)
    classes = architecture.checkpoint_classes
    if architecture.in_channels not in (1, channels):
        raise ValueError(f"{name} takes {channels} channels or 1; got {architecture.in_channels}")
    weights = None if pretrained is None else read_weights(pretrained, name)
    blank = torch.zeros(1, channels, size, size)
    try:
        body = library(architecture.library).network(name, config, size, classes, weights).eval()
        trained = take_last_layer(body, blank) if classes else None
        _, width = body(blank).shape
    except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:400]
        raise ValueError(f"cannot build {name} for {size} pixels: {cause}") from error
    net = HeadedNetwork(body, channels, width, architecture.num_classes, architecture.dropout)
    if trained is not None and architecture.num_classes == classes:
        net.head.load_state_dict({"bias": torch.zeros(classes)} | trained.state_dict())
    return net


def build_network(
    architecture: Architecture, pretrained: Pretrained | None = None, *, channels_last: bool = True
) -> nn.Module:
    """An ordinary network, with random weights unless `pretrained` is given.

    Args:
        channels_last: Give our ResNets the layout that convolutions run fastest in. Pass `False`
            to train on Apple's MPS, where BatchNorm's gradients can be wrong in that layout.
    """
    if architecture.library:
        net = _from_library(architecture, pretrained).train()
    else:
        net = resnet(
            architecture.name,
            architecture.num_classes,
            architecture.in_channels,
            architecture.dropout,
        )
        if pretrained is not None:
            load_pretrained(net, pretrained, architecture.name, architecture.head)
        if channels_last:
            net = net.to(memory_format=torch.channels_last)
    vars(net)["architecture"] = architecture
    if architecture.standardised:
        set_head(net, StandardisedLinear(head_of(net).in_features, architecture.num_classes))
    return net


def head_of(net: nn.Module) -> nn.Linear:
    """The last layer of a network from `bayes_avu.models`, which maps features to logits."""
    architecture = getattr(net, "architecture", None)
    head = net.get_submodule(architecture.head) if isinstance(architecture, Architecture) else None
    if not isinstance(head, nn.Linear):
        raise ValueError(
            "only a network from bayes_avu.models, with a linear head, has a known head"
        )
    return head


def set_head(net: nn.Module, head: nn.Linear) -> None:
    """Put in a last layer, and keep the network's `architecture` true."""
    architecture = vars(net)["architecture"]
    net.set_submodule(architecture.head, head)
    vars(net)["architecture"] = replace(
        architecture, num_classes=head.out_features, standardised=type(head) is StandardisedLinear
    )


@torch.no_grad()
def select_outputs(net: nn.Module, rows: list[int]) -> None:
    """Keep these outputs of the head, in this order."""
    head = head_of(net)
    head.weight = nn.Parameter(head.weight[rows])
    head.bias = nn.Parameter(head.bias[rows])
    head.out_features = len(rows)
    set_head(net, head)


def _outline(net: nn.Module) -> dict[str, Any]:
    """What logits may not show: ties, dropout, or a change in a branch whose weights are zero."""
    outline: dict[str, Any] = {name: tensor.shape for name, tensor in net.named_parameters()}
    for name, layer in net.named_modules():
        hooks = [len(table) for key, table in vars(layer).items() if key.endswith(_HOOKS)]
        outline[name or "the network"] = type(layer), _MOMENTUM.sub("", layer.extra_repr()), hooks
    return outline


def _replaced_method(net: nn.Module) -> str | None:
    """One that was replaced on its class changes a new network too, but only in this process."""
    for name, layer in net.named_modules():
        for key in dir(type(layer)):
            method = getattr(layer, key) if "forward" in key or key == "__call__" else None
            if ismethod(method) and method.__module__.partition(".")[0] not in _PACKAGES:
                return f"{name or 'the network'}: {key}"
    return None


@torch.no_grad()
def _first_change(net: nn.Module, architecture: Architecture) -> str | None:
    stock = build_network(architecture).eval()
    actual = _outline(net)
    expected = _outline(stock)
    for name in actual | expected:
        if actual.get(name) != expected.get(name):
            return name
    if method := _replaced_method(net):
        return method
    side = architecture.size if architecture.library else _PROBE_SIDE
    # From faint to strong, so that an activation that clips shows too.
    probe = torch.randn(1, architecture.in_channels, side, side) * torch.linspace(0.1, 10, side)
    weight = next(net.parameters())
    probe = probe.to(weight)
    try:
        # With the very same tensors, in the same layout, equal networks round alike.
        load_state(stock.to(weight), net.state_dict(), assign=True)
        torch.testing.assert_close(private_copy(net)(probe), stock(probe), equal_nan=True)
    except Exception:  # A changed network may fail in any way.
        return "its logits"
    return None


def architecture_and_change(net: nn.Module) -> tuple[Architecture | None, str | None]:
    """The architecture that builds `net` again, or else the first change that prevents it.

    Both are `None` for a network that was never one of ours.
    """
    architecture = getattr(net, "architecture", None)
    if not isinstance(architecture, Architecture):
        return None, None
    with suppress(AttributeError, ValueError):  # A new linear head may have other classes.
        architecture = replace(architecture, num_classes=head_of(net).out_features)
    with torch.random.fork_rng([]), torch.device("cpu"):
        change = _first_change(net, architecture)
    return (None, change) if change else (architecture, None)
