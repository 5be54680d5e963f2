"""Merging each BatchNorm into the convolution before it, for faster prediction."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bayes_avu._support.operations import Watching, reads_values, tensors_in
from bayes_avu._support.torch_internals import batch_norm_layers, forward_hook_ids
from bayes_avu.networks.chunks import Inputs, call
from bayes_avu.networks.copies import State, private_copy

_FOLDABLE: dict[type, type] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def foldable_pairs(net: nn.Module, x: Inputs) -> dict[str, str]:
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
        call(net, x)
    if reads["values"]:  # Other inputs may take another way.
        return {}
    names_of = Counter(id(tensor) for _, tensor in net.named_parameters(remove_duplicate=False))

    def is_used_once(layer: nn.Module) -> bool:
        is_stock = not forward_hook_ids(layer) and "forward" not in vars(layer)
        return is_stock and all(reads[id(p)] == names_of[id(p)] == 1 for p in layer.parameters())

    return {
        conv: norm
        for conv, norm in pairs.items()
        if type(layers[norm]) is _FOLDABLE[type(layers[conv])]
        and reads[f"output of {conv}"] == reads[id(layers[norm].running_mean)] == 1
        and is_used_once(layers[conv])
        and is_used_once(layers[norm])
    }


def without_batch_norms(net: nn.Module, pairs: dict[str, str]) -> nn.Module:
    """A private copy, which needs the state that `folded_state` gives."""
    net = private_copy(net)
    for conv, norm in pairs.items():
        net.get_submodule(conv).bias = nn.Parameter(torch.empty(0))
        net.set_submodule(norm, nn.Identity())
    return net


def folded_state(net: nn.Module, pairs: dict[str, str], state: State) -> dict[str, Tensor]:
    """From tensors to put into `net`, to those to put into `without_batch_norms(net, pairs)`."""
    state = dict(state)

    def take(layer: str, name: str, absent: float = 0) -> Any:
        value = state.pop(f"{layer}.{name}", getattr(net.get_submodule(layer), name))
        return absent if value is None else value

    for conv, norm in pairs.items():
        gain = take(norm, "weight", 1) * (take(norm, "running_var") + take(norm, "eps")).rsqrt()
        centred_bias = take(conv, "bias") - take(norm, "running_mean")
        weight = take(conv, "weight")
        state[f"{conv}.weight"] = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        state[f"{conv}.bias"] = centred_bias * gain + take(norm, "bias")
    return state
