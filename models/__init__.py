"""Bayesian ResNets, their deterministic twins, and pretrained backbones with a new head."""

import lazy_loader

# The names in __init__.pyi load on first use, so that checking a recipe waits for no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
