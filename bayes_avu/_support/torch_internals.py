"""Every use of torch's private names, so that a new release breaks one file."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norm_layers(net: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in net.named_modules() if isinstance(layer, _BatchNorm)}
