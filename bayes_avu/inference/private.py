"""Networks for one caller's use, so that no thread feels another and the model stays as it is."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.operations import Watching, written_by
from bayes_avu._support.torch_internals import own_tensors
from bayes_avu.inference.module_copies import copy_modules


class _WouldWriteError(Exception):
    pass


def _read_only(operation: Callable, args: tuple, kwargs: dict) -> Any:
    if written_by(operation, args, kwargs):
        raise _WouldWriteError
    return operation(*args, **kwargs)


def has_own_modes(net: nn.Module) -> bool:
    """Whether a change of mode may do more than set flags, such as fill or clear a cache."""
    return any(
        getattr(getattr(module, name), "__func__", None) is not getattr(nn.Module, name)
        for module in net.modules()
        for name in ("train", "eval")
    )


def _stand_ins(net: nn.Module, given: Mapping[int, Tensor], own_weights: bool) -> dict[int, Tensor]:
    stand_ins = {key: tensor.clone() if own_weights else tensor for key, tensor in given.items()}
    for module in net.modules():
        parameters, buffers = own_tensors(module)
        for tensor in parameters:
            if tensor is not None and id(tensor) not in stand_ins:
                weight = tensor.detach().clone() if own_weights else tensor
                stand_ins[id(tensor)] = nn.Parameter(weight.detach(), requires_grad=False)
        for tensor in buffers:
            if tensor is not None and id(tensor) not in stand_ins:
                stand_ins[id(tensor)] = tensor.detach().clone()
    return stand_ins


def stand_ins_for(net: nn.Module, state: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """`state`, keyed by the id of `net`'s tensor of each name. That covers its other names too."""
    stand_ins = {}
    for name, tensor in state.items():
        owner, _, attribute = name.rpartition(".")
        stand_ins[id(getattr(net.get_submodule(owner), attribute))] = tensor
    return stand_ins


def private_copy(net: nn.Module, given: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A copy in evaluation mode with its own modules, hooks and buffers, and `net`'s weights.

    Args:
        given: Tensors to use in place of `net`'s, by the id of the one that each replaces. They are
            in place before the mode is set, so what a layer derives then follows them.
    """

    def evaluating(private: nn.Module) -> nn.Module:
        # Training mode clears caches. Not chained: an overridden `train` need not return anything.
        private.train()
        private.eval()
        return private

    private = copy_modules(net, _stand_ins(net, given or {}, own_weights=False))
    if not has_own_modes(private):
        for module in private.modules():
            vars(module)["training"] = False
            if isinstance(module, torch.jit.ScriptModule):
                module.eval()
        return private
    with torch.no_grad():
        with suppress(_WouldWriteError), Watching(_read_only):
            return evaluating(private)
        # It changes weights with its mode, as LoRA layers do when they merge.
        return evaluating(copy_modules(net, _stand_ins(net, given or {}, own_weights=True)))
