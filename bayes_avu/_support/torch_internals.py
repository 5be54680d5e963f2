"""Watching torch's operations, and every use of its private names, so a release breaks one file."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.overrides import TorchFunctionMode

NORMALISATIONS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
DROPOUTS = (nn.Dropout, *CHANNEL_DROPOUTS)


def batch_norm_layers(net: nn.Module) -> dict[str, _BatchNorm]:
    return {name: layer for name, layer in net.named_modules() if isinstance(layer, _BatchNorm)}


class _Uncompiled(nn.Module):
    """Stands in for `torch.compile`'s wrapper, whose code is bound to the module that it wraps."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_submodule("_orig_mod")(*args, **kwargs)


def eager_parts(module: nn.Module) -> tuple[type, dict[str, Any]]:
    """The class and attributes of a module that does the same without `torch.compile`."""
    attributes = vars(module)
    if "_orig_mod" in module._modules:
        plain = vars(nn.Module())
        return _Uncompiled, {name: attributes.get(name, plain[name]) for name in plain}
    if "_compiled_call_impl" in attributes:
        attributes = attributes | {"_compiled_call_impl": None}
    return type(module), attributes


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or bool(vars(module).get("_compiled_call_impl"))


def uncompiled(model: Any) -> Any:
    """What `torch.compile` wrapped, if it did."""
    return model._modules.get("_orig_mod", model) if isinstance(model, nn.Module) else model


def eager_function(function: Any) -> Any:
    return getattr(function, "_torchdynamo_orig_callable", function)


def put_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Put any tensor in the place of a module's own parameter or buffer."""
    table: Any = module._parameters if name in module._parameters else module._buffers
    table[name] = tensor


def forward_hook_ids(module: nn.Module) -> tuple[int, ...]:
    """Of the hooks that run with this module: its own, and those for every module."""
    everywhere = nn.modules.module
    return (
        *module._forward_hooks,
        *module._forward_pre_hooks,
        *everywhere._global_forward_hooks,
        *everywhere._global_forward_pre_hooks,
    )


def shallow_twin(module: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
    """A module with the parameters that this one has now. All else that it holds is shared."""
    if is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
        return module
    if module not in twins:
        twins[module] = twin = object.__new__(type(module))
        children = {
            name: None if child is None else shallow_twin(child, twins)
            for name, child in module._modules.items()
        }
        vars(twin).update(vars(module), _parameters=dict(module._parameters), _modules=children)
    return twins[module]


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def unwatched() -> AbstractContextManager:
    """Hides the operations inside from a `Watching` that is active."""
    return torch._C.DisableTorchFunction()


def is_transformed() -> bool:
    """Whether `torch.func` or a tracer is at work, so that tensors have no values to read."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def is_checkpointing() -> bool:
    """Whether activation checkpointing decides what this operation saves for the backward pass."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def without_vmap_warnings() -> None:
    """torch warns when `vmap` loops over an operation. Here that is no concern of the user's."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]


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


def record_operations(run: Callable[[], Any]) -> tuple[list[tuple], Counter[int]]:
    """Each `(operation, args, kwargs, result)` of `run()`, and how often each tensor was read.

    Tensors are counted by `id`. The list keeps them alive, so that no id is used twice.
    """
    steps = []
    reads = Counter[int]()

    def note(operation: Callable, args: tuple, kwargs: dict) -> Any:
        result = operation(*args, **kwargs)
        steps.append((operation, args, kwargs, result))
        if tensors_in(result):  # Asking for a shape reads nothing.
            reads.update(map(id, tensors_in((args, kwargs))))
        return result

    with Watching(note):
        run()
    return steps, reads
