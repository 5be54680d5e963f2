"""The versions of the libraries that a result depends on."""

import platform
from importlib.metadata import version

import bayes_avu

_LIBRARIES = ("torch", "torchvision", "pyro-ppl", "numpy")


def current_versions() -> dict[str, str]:
    return (
        {"bayes-avu": bayes_avu.__version__}
        | {name: version(name) for name in _LIBRARIES}
        | {"python": platform.python_version()}
    )
