"""Scoring a run on clean, shifted and foreign data."""

from functools import partial

from bayes_avu import _aliases

__getattr__ = partial(_aliases.find, __name__)  # An earlier release had a module of this name.
