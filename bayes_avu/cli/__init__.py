"""The `bayes-avu` command: options and printing only."""

from bayes_avu.cli import deploying, studying
from bayes_avu.cli.group import main

__all__ = ["deploying", "main", "studying"]
