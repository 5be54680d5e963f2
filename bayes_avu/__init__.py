"""Bayesian neural networks on Pyro that know when they are wrong."""

from pathlib import Path

import lazy_loader

__version__ = "0.4.0"

# In a checkout, `models` and `recipes` lie outside the package's folder. A wheel has them inside.
_PACKAGE = Path(__file__).parent
if not (_PACKAGE / "models").is_dir():
    __path__ += [str(_PACKAGE.parent), str(_PACKAGE.parent / "experiments")]

# The names in `__init__.pyi` load on first use, so that `bayes-avu --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
