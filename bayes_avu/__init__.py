"""Bayesian image classifiers on Pyro that know when they are wrong."""

import lazy_loader

from bayes_avu._support import checkout

__version__ = "0.3.0"

checkout.use_own_folders()
# The names in `__init__.pyi` load on first use, so that `bayes-avu --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
