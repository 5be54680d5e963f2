"""The versions of the libraries that a result depends on."""

import platform
from importlib.metadata import version

_LIBRARIES = ("bayes-avu", "torch", "torchvision", "pyro-ppl", "numpy")


def current_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES} | {"python": platform.python_version()}
