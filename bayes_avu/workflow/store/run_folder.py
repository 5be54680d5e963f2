"""`Run`'s files under their former names, until the callers have moved."""

from dataclasses import replace
from typing import Any

from bayes_avu._support.files import write_table
from bayes_avu.workflow.run import EVALUATION_FORMAT, Run, locked

__all__ = ["EVALUATION_FORMAT", "RunFolder", "write_table"]


class RunFolder:
    def __init__(self, path: Any) -> None:
        self._files = Run(path, trained_on="")

    def __getattr__(self, name: str) -> Any:
        """A method that takes a record is that record's own, in this folder."""
        if name in ("load_model", "read_membership", "read_cases", "read_learned", "write_record"):
            return lambda record: getattr(replace(record, path=self.path), name)()
        return getattr(self._files, name)

    def __fspath__(self) -> str:
        return str(self.path)

    def locked(self) -> Any:
        return locked(self.path)

    def check_free(self) -> None:
        Run.begun(self.path)

    def resumed_record(self, recipe: Any, reused: list[str]) -> Any:
        return Run.resumed(self.path, recipe, reused)

    def begin(self, record: Any, membership: Any) -> None:
        replace(record, path=self.path).begin(membership)

    def read_record(self) -> Any:
        return Run(self.path)

    def read_finished_record(self) -> Any:
        return Run.finished(self.path)

    def read_splits(self) -> Any:
        return Run(self.path).read_membership().names

    def read_held_out(self) -> Any:
        return Run(self.path).read_held_out()

    def read_validation(self) -> Any:
        return Run(self.path).validation
