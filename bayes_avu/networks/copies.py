"""Copies of a network: whole ones, and private ones that share its weights.

A private copy costs about a millisecond, so each caller takes its own, and no thread feels another.
`copy.deepcopy` will not do for that: it refuses kept activations and locks, and leaves closures and
compiled code running the original.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bayes_avu._support import torch_internals
from bayes_avu._support.operations import Watching, written_by
from bayes_avu._support.torch_internals import direct_tensors

Module = TypeVar("Module", bound=nn.Module)


class _DetachKeptTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_network(net: Module) -> Module:
    """`copy.deepcopy`, which by itself refuses a kept activation or a derived weight."""
    with _DetachKeptTensors():
        return copy.deepcopy(net)


ATOMS = frozenset({bool, int, float, str, type(None)})
_TABLES = frozenset({dict, OrderedDict, defaultdict})
_SEQUENCES = frozenset({list, tuple, set})
_KNOWN = ATOMS | _TABLES | _SEQUENCES
_NOT_HELPERS = (Tensor, nn.Module, type, ModuleType, FunctionType, MethodType, partial)


class _Copier:
    """`twins` maps the id of each module, tensor and helper object to its stand-in."""

    def __init__(self, twins: dict[int, Any]) -> None:
        self.twins = twins

    def network(self, net: nn.Module) -> nn.Module:
        unfilled = []
        for module in net.modules():
            if isinstance(module, torch.jit.ScriptModule):
                self._scripted(module)
                continue
            kind, attributes = torch_internals.eager_parts(module)
            twin: nn.Module = object.__new__(kind)
            self.twins[id(module)] = twin
            unfilled.append((twin, attributes))
            for value in attributes.values():
                if type(value) not in _KNOWN and (helper := self._helper(value)) is not value:
                    unfilled.append((helper, vars(value)))
        for twin, attributes in unfilled:
            vars(twin).update(attributes)
            vars(twin).update(
                {name: self._held(v) for name, v in attributes.items() if type(v) not in ATOMS}
            )
        return self.twins[id(net)]

    def _scripted(self, module: nn.Module) -> None:
        if id(module) in self.twins:
            return
        for part, twin in zip(module.modules(), copy.deepcopy(module).modules(), strict=True):
            self.twins[id(part)] = twin
            for name, tensor in (*part.named_parameters("", False), *part.named_buffers("", False)):
                torch_internals.put_tensor(twin, name, self.twins.get(id(tensor), tensor))

    def _helper(self, value: Any) -> Any:
        """An object that a module holds may keep results too, so it is copied one level deep."""
        if id(value) in self.twins or isinstance(value, _NOT_HELPERS):
            return value
        if hasattr(value, "__dict__"):
            with suppress(Exception):  # Such as an open file, which is then shared.
                self.twins[id(value)] = copy.copy(value)
        return self.twins.get(id(value), value)

    def _held(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind in _TABLES:
            if not value:
                return value.copy()
            if id(value) not in self.twins:
                self.twins[id(value)] = table = value.copy()
                table.update({key: self._held(item) for key, item in table.items()})
            return self.twins[id(value)]
        if kind in _SEQUENCES:
            return kind(map(self._held, value))
        return deque(value, value.maxlen) if kind is deque else self._bound(value)

    def _bound(self, value: Any) -> Any:
        """What refers to the network is made to refer to the copy. All else is shared."""
        if id(value) in self.twins:
            return self.twins[id(value)]
        if isinstance(value, MethodType):
            return MethodType(self._bound(value.__func__), self._bound(value.__self__))
        if type(value) is partial:
            keywords = {name: self._bound(item) for name, item in value.keywords.items()}
            return partial(self._bound(value.func), *map(self._bound, value.args), **keywords)
        if isinstance(value, FunctionType):
            eager = torch_internals.eager_function(value)
            return self._function(value) if eager is value else self._bound(eager)
        return value

    def _cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # The variable has no value yet.
            content = cell.cell_contents
            if type(content) not in _KNOWN and (bound := self._bound(content)) is not content:
                return CellType(bound)
        return cell

    def _function(self, function: FunctionType) -> FunctionType:
        self.twins[id(function)] = function  # It may refer to itself.
        code, scope = function.__code__, function.__globals__
        named = {name: scope.get(name) for name in code.co_names}
        parts = {
            name: self.twins[id(value)]
            for name, value in named.items()
            if id(value) in self.twins and isinstance(value, nn.Module | Tensor)
        }
        twin = FunctionType(
            code,
            scope | parts if parts else scope,
            function.__name__,
            tuple(map(self._bound, function.__defaults__ or ())),
            tuple(map(self._cell, function.__closure__ or ())),
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        self.twins[id(function)] = twin
        return twin


def copy_modules(net: nn.Module, stand_ins: Mapping[int, Tensor]) -> nn.Module:
    """New modules with `net`'s tensors, but for `stand_ins`, which are keyed by a tensor's id."""
    return _Copier(dict(stand_ins)).network(net)


class _WouldWriteError(Exception):
    pass


def _read_only(operation: Callable, args: tuple, kwargs: dict) -> Any:
    if written_by(operation, args, kwargs):
        raise _WouldWriteError
    return operation(*args, **kwargs)


def overrides_modes(net: nn.Module) -> bool:
    """Whether a change of mode may do more than set flags, such as fill or clear a cache."""
    return any(
        getattr(getattr(module, name), "__func__", None) is not getattr(nn.Module, name)
        for module in net.modules()
        for name in ("train", "eval")
    )


def _stand_ins(net: nn.Module, given: Mapping[int, Tensor], cloned: bool) -> dict[int, Tensor]:
    stand_ins = {key: tensor.clone() if cloned else tensor for key, tensor in given.items()}
    for module in net.modules():
        parameters, buffers = direct_tensors(module)
        for tensor in parameters:
            if tensor is not None and id(tensor) not in stand_ins:
                weight = tensor.detach().clone() if cloned else tensor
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


def _in_mode(net: nn.Module, given: Mapping[int, Tensor], training: bool) -> nn.Module:
    def switched(private: nn.Module) -> nn.Module:
        # Training mode clears caches. Not chained: an overridden `train` need not return anything.
        private.train()
        if not training:
            private.eval()
        return private

    with torch.no_grad():
        with suppress(_WouldWriteError):
            private = copy_modules(net, _stand_ins(net, given, cloned=False))
            with Watching(_read_only):
                return switched(private)
        # It changes weights with its mode, as LoRA layers do when they merge.
        return switched(copy_modules(net, _stand_ins(net, given, cloned=True)))


def merges_weights(net: nn.Module) -> bool:
    """Whether a change of mode writes to its tensors."""
    if not overrides_modes(net):
        return False
    private = copy_modules(net, _stand_ins(net, {}, cloned=False))
    with suppress(_WouldWriteError), torch.no_grad(), Watching(_read_only):
        private.train()
        private.eval()
        return False
    return True


def in_training_mode(net: nn.Module) -> nn.Module:
    """A network to read the tensors from as they are trained, with no adapter merged into them."""
    return _in_mode(net, {}, training=True) if overrides_modes(net) else net


def _tensors(net: nn.Module) -> dict[str, Tensor]:
    return dict([*net.named_parameters(), *net.named_buffers()])


def private_copy(net: nn.Module, given: Mapping[int, Tensor] | None = None) -> nn.Module:
    """A copy in evaluation mode with its own modules, hooks and buffers, and `net`'s weights.

    Args:
        given: Tensors to use in place of `net`'s, by the id of the one that each replaces. They go
            in while the copy is in training mode, so what a layer derives or merges follows them.
    """
    given = given or {}
    if not overrides_modes(net):
        private = copy_modules(net, _stand_ins(net, given, cloned=False))
        for module in private.modules():
            vars(module)["training"] = False
            if isinstance(module, torch.jit.ScriptModule):
                module.eval()
        return private
    kept = {key: tensor for key, tensor in given.items() if key == id(tensor)}
    if len(kept) == len(given):
        return _in_mode(net, kept, training=False)
    # A merged adapter must come out of its layer with the values that it went in with.
    unmerged = _in_mode(net, kept, training=True)
    twins = _tensors(unmerged)
    state = {
        name: twins[name] if id(tensor) in kept else given[id(tensor)]
        for name, tensor in _tensors(net).items()
        if id(tensor) in given
    }
    return _in_mode(unmerged, stand_ins_for(unmerged, state), training=False)
