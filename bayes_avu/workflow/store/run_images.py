"""`Run.split` under its former name, until the callers have moved."""

from dataclasses import replace
from typing import Any


class RunImages:
    def __init__(self, folder: Any, record: Any, data: Any = None, source: Any = None) -> None:
        self.folder, self.record, self.data = folder, record, data or record.recipe.data
        recipe = record.recipe.model_copy(update={"data": self.data})
        run = replace(record, path=folder.path, recipe=recipe)
        self.membership, self.split = run.read_membership(), run.split
        self.source = run.source = source or run.source
