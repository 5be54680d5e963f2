"""BatchNorm statistics for one draw of the weights. The running averages fit no single draw."""

import math
import warnings
from collections.abc import Collection

import torch
from torch import Tensor, nn

from bayes_avu._support.torch_internals import batch_norm_layers

# Fixed, so that a draw's statistics do not depend on the memory allowed.
_ELEMENTS_PER_PASS = 2**20
_LEAST_PER_PASS = 16


def warn_if_batch_dependent(net: nn.Module) -> None:
    if any(layer.running_mean is None for layer in batch_norm_layers(net).values()):
        warnings.warn(
            "the network has BatchNorm layers with track_running_stats=False, so each answer "
            "depends on the other examples in its batch",
            stacklevel=2,
        )


def prepare_for_estimation(net: nn.Module, names: Collection[str]) -> None:
    """Make these layers of a private copy record the plain average of the batches they see."""
    like, layers = next(net.parameters()), batch_norm_layers(net)
    for layer in (layers[name] for name in names):
        layer.momentum, layer.track_running_stats = None, True
        if layer.running_mean is None:
            layer.running_mean = like.new_zeros(layer.num_features)
            layer.running_var = like.new_ones(layer.num_features)
            layer.num_batches_tracked = like.new_zeros((), dtype=torch.long)


def examples_per_pass(reference: Tensor) -> int:
    return min(len(reference), max(_LEAST_PER_PASS, _ELEMENTS_PER_PASS // reference[0].numel()))


def estimate_statistics(
    net: nn.Module, names: Collection[str], reference: Tensor
) -> dict[str, Tensor]:
    """Running means and variances, by buffer name, of these layers of a prepared private `net`."""
    layers = {name: layer for name, layer in batch_norm_layers(net).items() if name in names}
    passes: dict[str, list[Tensor]] = {name: [] for name in layers}
    for part in reference.tensor_split(math.ceil(len(reference) / examples_per_pass(reference))):
        for layer in layers.values():
            layer.reset_running_stats()
            layer.training = True
        net(part)
        for name, layer in layers.items():
            assert layer.running_mean is not None
            assert layer.running_var is not None
            passes[name].append(torch.stack([layer.running_mean, layer.running_var]))

    statistics = {}
    for name, moments in passes.items():
        means, variances = torch.stack(moments).unbind(1)
        statistics[f"{name}.running_mean"] = means.mean(0)
        statistics[f"{name}.running_var"] = variances.mean(0) + means.var(0, correction=0)
    return statistics
