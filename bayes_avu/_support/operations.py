"""Looking at the torch operations that a piece of code runs, in this thread alone."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)

_VALUE_READERS = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "__dlpack__"}
    | {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
)


def reads_values(operation: Callable) -> bool:
    """Whether it hands a tensor's values to Python, which may then choose a way by them."""
    return getattr(operation, "__name__", "") in _VALUE_READERS


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested arguments or results, in order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def written_by(operation: Callable, args: tuple, kwargs: dict) -> list[Tensor]:
    """The arguments that an in-place operation is about to change."""
    name = getattr(operation, "__name__", "")
    trailing_mark = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    sets_data = name == "__set__" and getattr(operation, "__self__", None) is Tensor.data
    if trailing_mark or sets_data or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        return tensors_in(args[0] if args else kwargs)[:1]
    return tensors_in(kwargs.get("out"))


class Watching(TorchFunctionMode):
    """Hands each operation to `run(operation, args, kwargs)`, which gives its result."""

    def __init__(self, run: Callable[[Callable, tuple, dict], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return self._run(func, args, kwargs or {})
