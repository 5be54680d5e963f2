"""The `bayes-avu` command: options and printing only."""

from bayes_avu.cli.commands import main

__all__ = ["main"]
