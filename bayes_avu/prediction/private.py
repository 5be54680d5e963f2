"""Networks for one caller's use, so that no thread feels another and the model stays as it is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.operations import Watching, written_by
from bayes_avu._support.torch_internals import own_tensors
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.prediction.copying import copy_modules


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
                stand_ins[id(tensor)] = nn.Parameter(weight, requires_grad=False)
        for tensor in buffers:
            if tensor is not None and id(tensor) not in stand_ins:
                stand_ins[id(tensor)] = tensor.detach().clone()
    return stand_ins


def private_copy(
    net: nn.Module, given: Mapping[int, Tensor] | None = None, *, training: bool = False
) -> nn.Module:
    """A copy with its own modules, hooks and buffers, which shares the memory of `net`'s weights.

    Args:
        given: Tensors to use in place of `net`'s, by the id of the one that each replaces. They are
            in place before the mode is set, so what a layer derives then follows them.
    """

    def in_mode(private: nn.Module) -> nn.Module:
        # Not chained, since an overridden `train` need not return the module.
        private.train() if training else private.eval()
        return private

    private = copy_modules(net, _stand_ins(net, given or {}, own_weights=False))
    if not has_own_modes(private):
        for module in private.modules():
            vars(module)["training"] = training
            if isinstance(module, torch.jit.ScriptModule):
                module.train(training)
        return private
    with torch.no_grad():
        with suppress(_WouldWriteError), Watching(_read_only):
            return in_mode(private)
        # It changes weights with its mode, as LoRA layers do when they merge.
        return in_mode(copy_modules(net, _stand_ins(net, given or {}, own_weights=True)))


@contextmanager
def mean_networks(model: Any) -> Iterator[list[nn.Module]]:
    """The ordinary networks of a model, in evaluation mode, for the caller alone.

    These are a `BayesianClassifier`'s posterior means, the members of an ensemble or a list, or a
    plain network. Hooks, modes and buffers may be changed freely. The weights must only be read.
    """
    if isinstance(owner := getattr(model, "__self__", None), BayesianClassifier):
        model = owner
    if isinstance(model, BayesianClassifier):
        nets = [model.net]
    elif isinstance(model, Ensemble):
        nets = list(model.members)
    else:
        nets = list(model) if isinstance(model, list | tuple | nn.ModuleList) else [model]
    if not nets or not all(isinstance(net, nn.Module) for net in nets):
        raise ValueError("this needs a classifier, a network or a list of networks")
    yield [private_copy(net) for net in nets]
