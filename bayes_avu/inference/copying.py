"""Copying a network that has already run."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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
