"""Distributions in a model file: the name of a class of Pyro's or torch's, and its arguments."""

import inspect
from typing import Any

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from bayes_avu._support.seeding import SeededLocally

_NO_PARAMETERS = ("validate_args", "cache_size")


def _library_class(name: str) -> type:
    for library in (pyro.distributions, pyro.distributions.transforms):
        found = getattr(library, name, None)
        if isinstance(found, type) and issubclass(found, Distribution | Transform):
            return found
    raise ValueError(f"this version of Pyro has no distribution called {name!r}; upgrade pyro-ppl")


def _arguments(value: Distribution | Transform) -> dict[str, Any]:
    """Of alternatives that default to `None`, such as `probs` and `logits`, it takes one."""
    parameters = inspect.signature(type(value)).parameters
    names = [name for name in parameters if name not in _NO_PARAMETERS]
    alternatives = [name for name in names if parameters[name].default is None]
    chosen = [name for name in alternatives if name in vars(value)][:1]
    return {
        name: getattr(value, "base_dist" if name == "base_distribution" else name)
        for name in names
        if name in chosen or name not in alternatives
    }


def _described(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = value
        return {"tensor": key}
    if isinstance(value, list | tuple):
        return [_described(item, tensors) for item in value]
    if isinstance(value, bool | int | float | str):
        return value
    if not type(value).__module__.startswith(("pyro.distributions.", "torch.distributions.")):
        raise TypeError(f"{type(value).__name__} is no class of Pyro's or torch's")
    arguments = {name: _described(item, tensors) for name, item in _arguments(value).items()}
    return {"class": type(value).__name__, "arguments": arguments}


def rebuilt(description: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(description, list):
        return [rebuilt(item, tensors) for item in description]
    if not isinstance(description, dict):
        return description
    if "tensor" in description:
        return tensors[description["tensor"]]
    arguments = {name: rebuilt(item, tensors) for name, item in description["arguments"].items()}
    return _library_class(description["class"])(**arguments)


def describe(distribution: Distribution, tensors: dict[str, Tensor]) -> dict | None:
    """JSON that `rebuilt` turns into the same density, or `None`. Its tensors join `tensors`."""
    found = dict(tensors)
    try:
        description = _described(distribution, found)
        with SeededLocally("priors"):
            points = distribution.sample((4,))
        given, again = (d.log_prob(points) for d in (distribution, rebuilt(description, found)))
        same = torch.allclose(given, again, rtol=1e-4, atol=1e-5)
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return None
    if same:
        tensors.update(found)
    return description if same else None
