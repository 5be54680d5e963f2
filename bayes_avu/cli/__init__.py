"""The `bayes-avu` command: options and printing only."""

from bayes_avu.cli import commands, review
from bayes_avu.cli.group import main

__all__ = ["commands", "main", "review"]
