"""Merging each BatchNorm into the convolution before it, for faster prediction."""

import copy
from collections import Counter

import torch
from torch import Tensor, fx, nn

from bayes_avu._support.torch_internals import batch_norm_layers

_FOLDABLE: dict[type, type] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}


def foldable_pairs(net: nn.Module) -> dict[str, str]:
    """Convolutions, by name, whose output goes to one BatchNorm and nowhere else."""
    try:
        graph = fx.Tracer().trace(_sharing_tensors(net))
    except Exception:  # Any code may run here; data-dependent control flow is the usual cause.
        return {}
    calls = [node for node in graph.nodes if node.op == "call_module"]
    uses = Counter(node.target for node in calls)
    names_of = Counter(tensor for _, tensor in net.named_parameters(remove_duplicate=False))
    pairs = {}
    for node in calls:
        user = next(iter(node.users), None)
        if user is None or len(node.users) > 1 or user.op != "call_module":
            continue
        conv, norm = net.get_submodule(node.target), net.get_submodule(user.target)
        if (
            type(norm) is _FOLDABLE.get(type(conv))
            and norm.running_mean is not None
            and uses[node.target] == uses[user.target] == 1
            and all(names_of[tensor] == 1 for tensor in (*conv.parameters(), *norm.parameters()))
        ):
            pairs[node.target] = user.target
    return pairs


def _sharing_tensors(net: nn.Module) -> nn.Module:
    """A copy of the modules that holds the very same tensors."""
    return copy.deepcopy(
        net, {id(tensor): tensor for tensor in (*net.parameters(), *net.buffers())}
    )


class FoldedNetwork:
    """`net` without the BatchNorms of `pairs`, and the weights that make up for them."""

    def __init__(self, net: nn.Module, pairs: dict[str, str], channels_last: bool) -> None:
        self.source, self.pairs, self.channels_last = net, pairs, channels_last
        self.net = _sharing_tensors(net) if pairs else net
        for conv_name, norm_name in pairs.items():
            conv = self.net.get_submodule(conv_name)
            assert isinstance(conv.weight, Tensor)
            conv.bias = nn.Parameter(conv.weight.new_zeros(len(conv.weight)), requires_grad=False)
            self.net.set_submodule(norm_name, nn.Identity())

    def convert(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """From tensors to put into the source network, to tensors to put into this one."""
        state, batch_norms = dict(state), batch_norm_layers(self.source)

        def take(module: str, name: str, absent: float) -> Tensor:
            value = state.pop(f"{module}.{name}", getattr(self.source.get_submodule(module), name))
            return torch.tensor(absent) if value is None else value

        for conv, norm in self.pairs.items():
            variance = take(norm, "running_var", 1) + batch_norms[norm].eps
            gain = take(norm, "weight", 1) * variance.rsqrt()
            centred = take(conv, "bias", 0) - take(norm, "running_mean", 0)
            weight = take(conv, "weight", 0)
            state[f"{conv}.weight"] = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
            state[f"{conv}.bias"] = centred * gain + take(norm, "bias", 0)
        if self.channels_last:
            for name, tensor in state.items():
                if tensor.ndim == 4:
                    state[name] = tensor.contiguous(memory_format=torch.channels_last)
        return state
