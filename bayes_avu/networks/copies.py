"""Copies of a network: whole ones, and private ones that share its weights.

A private copy costs about a millisecond, so each caller takes its own, and no thread feels another.
`copy.deepcopy` will not do for that: it refuses kept activations and locks, and leaves closures and
compiled code running the original.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bayes_avu._support import torch_internals
from bayes_avu._support.torch_internals import Watching, written_by

Module = TypeVar("Module")
State = Mapping[str, Tensor]


def _detaching(operation: Callable, args: tuple, kwargs: dict) -> Any:
    if operation is Tensor.__deepcopy__ and not args[0].is_leaf:
        return args[0].detach().clone()
    return operation(*args, **kwargs)


def copy_network(net: Module) -> Module:
    """`copy.deepcopy`, which by itself refuses a kept activation or a derived weight."""
    with Watching(_detaching):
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
        code = function.__code__
        scope = function.__globals__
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


def copy_modules(net: nn.Module, state: State, with_gradients: bool = False) -> nn.Module:
    """New modules with their own buffers, and with `state` in place of the tensors of those names.

    They share the values of the other parameters, and the gradients too if `with_gradients`.
    """
    twins: dict[int, Any] = {}
    for name, tensor in state.items():
        layer, _, attribute = name.rpartition(".")
        twins[id(getattr(net.get_submodule(layer), attribute))] = tensor
    for buffer in net.buffers():
        if id(buffer) not in twins:
            twins[id(buffer)] = buffer.detach().clone()
    for weight in net.parameters():
        if id(weight) not in twins and not with_gradients:
            twins[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False)
    return _Copier(twins).network(net)


def cloned(state: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in state}


class _WouldWriteError(Exception):
    pass


def _read_only(operation: Callable, args: tuple, kwargs: dict) -> Any:
    if written_by(operation, args, kwargs):
        raise _WouldWriteError
    return operation(*args, **kwargs)


def _overrides_modes(net: nn.Module) -> bool:
    """Whether a change of mode may do more than set flags, such as fill or clear a cache."""
    return any(
        getattr(getattr(module, name), "__func__", None) is not getattr(nn.Module, name)
        for module in net.modules()
        for name in ("train", "eval")
    )


def _try_evaluation_mode(private: nn.Module) -> bool:
    """Switch a copy to it, unless that would write to the weights that it shares."""
    with suppress(_WouldWriteError), torch.no_grad(), Watching(_read_only):
        private.train()  # It clears what layers have derived from their weights.
        private.eval()
        return True
    return False


def merges_weights(net: nn.Module) -> bool:
    """Whether a change of mode writes to its tensors, as when LoRA layers merge."""
    return _overrides_modes(net) and not _try_evaluation_mode(copy_modules(net, {}))


def in_training_mode(net: nn.Module) -> nn.Module:
    """A network to read the tensors from as they are trained, with no adapter merged into them."""
    if merges_weights(net):
        net = copy_modules(net, cloned(net.named_parameters()))
        with torch.no_grad():
            net.train()
    return net


def private_copy(
    net: nn.Module, state: State | None = None, with_gradients: bool = False
) -> nn.Module:
    """As `copy_modules`, in evaluation mode. What a layer derives or merges follows `state`."""
    state = state or {}
    private = copy_modules(net, state, with_gradients)
    if not _overrides_modes(net):
        for module in private.modules():  # Many times as fast as `eval()`.
            vars(module)["training"] = False
            if isinstance(module, torch.jit.ScriptModule):
                module.eval()
    elif not _try_evaluation_mode(private):
        # A merged adapter must come out of its layer with the values that it went in with.
        private = copy_modules(in_training_mode(net), cloned(state.items()), with_gradients)
        with torch.no_grad():
            private.eval()
    return private
