"""Merging each BatchNorm into the convolution before it, for faster prediction."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bayes_avu._support.operations import Watching, reads_values, tensors_in
from bayes_avu._support.torch_internals import batch_norm_layers, has_forward_hooks
from bayes_avu.networks.copies import private_copy

_FOLDABLE: dict[type, type] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def _is_stock(layer: nn.Module) -> bool:
    return not has_forward_hooks(layer) and "forward" not in vars(layer)


def foldable_pairs(net: nn.Module, x: Tensor) -> dict[str, str]:
    """Convolutions, by name, whose output on `x` goes to one BatchNorm and nowhere else."""
    net = private_copy(net)
    layers = dict(net.named_modules())
    # A layer is known by a tensor of its own.
    owners = {id(m.weight): name for name, m in layers.items() if type(m) in _FOLDABLE}
    owners |= {id(m.running_mean): name for name, m in batch_norm_layers(net).items()}
    made_by, reads, pairs = WeakIdKeyDictionary(), Counter[int | str](), dict[str, str]()

    def note(operation: Callable, args: tuple, kwargs: dict) -> Any:
        result, given = operation(*args, **kwargs), tensors_in((args, kwargs))
        reads["values"] += reads_values(operation)
        if tensors_in(result):
            reads.update(made_by.get(tensor, id(tensor)) for tensor in given)
        if len(given) > 1 and id(given[1]) in owners:
            if operation in _CONVOLUTIONS:
                made_by[result] = f"output of {owners[id(given[1])]}"
            elif operation is nn.functional.batch_norm and given[0] in made_by:
                pairs[made_by[given[0]].removeprefix("output of ")] = owners[id(given[1])]
        return result

    with Watching(note):
        net(x)
    if reads["values"]:  # Other inputs may take another way.
        return {}
    names_of = Counter(id(tensor) for _, tensor in net.named_parameters(remove_duplicate=False))
    modules = Counter(module for _, module in net.named_modules(remove_duplicate=False))

    def can_fold(name: str, conv: nn.Module, norm: nn.Module) -> bool:
        return (
            type(norm) is _FOLDABLE[type(conv)]
            and reads[f"output of {name}"] == reads[id(norm.running_mean)] == 1
            and all(_is_stock(layer) and modules[layer] == 1 for layer in (conv, norm))
            and all(
                reads[id(tensor)] == names_of[id(tensor)] == 1
                for tensor in (*conv.parameters(), *norm.parameters())
            )
        )

    return {c: n for c, n in pairs.items() if can_fold(c, layers[c], layers[n])}


class FoldedNetwork:
    """`net` without the BatchNorms of `pairs`, and the weights that make up for them."""

    def __init__(self, net: nn.Module, pairs: dict[str, str], channels_last: bool) -> None:
        self.source, self.pairs, self.channels_last = net, pairs, channels_last
        self.net = private_copy(net) if pairs else net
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
            return torch.tensor(absent, device="cpu") if value is None else value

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
