"""Choosing parameters by name."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

Selection = str | Iterable[str] | Callable[[str], bool]

_NORMALISATIONS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def _no_match(what: str, names: list[str]) -> ValueError:
    shown = names if len(names) <= 8 else [*names[:4], "...", *names[-4:]]
    return ValueError(f"{what} matches no parameter; there are: {', '.join(shown)}")


def select_names(names: Iterable[str], select: Selection) -> list[str]:
    """Those `names` that pass a test, or match a parameter name, a module name or a glob."""
    names = list(names)
    if callable(select):
        chosen = set(filter(select, names))
    else:
        chosen = set()
        for pattern in [select] if isinstance(select, str) else select:
            found = {n for n in names if fnmatchcase(n, pattern) or n.startswith(f"{pattern}.")}
            if not found:
                raise _no_match(repr(pattern), names)
            chosen |= found
    if not chosen:
        raise _no_match("the selection", names)
    return [name for name in names if name in chosen]


def bayesian_names(net: nn.Module, select: Selection | None) -> list[str]:
    """The parameters to put a posterior on. A tied tensor appears once, under its first name."""
    every_name = dict(net.named_parameters(remove_duplicate=False))
    if select is None:
        normalising = {
            parameter
            for module in net.modules()
            if isinstance(module, _NORMALISATIONS)
            for parameter in module.parameters()
        }
        chosen = {p for p in every_name.values() if p.requires_grad and p not in normalising}
        if not chosen:
            raise ValueError("the network has no trainable weights; name some with select=")
    else:
        chosen = {every_name[name] for name in select_names(every_name, select)}
    return [name for name, parameter in net.named_parameters() if parameter in chosen]
