"""`Run` under its former name, until the callers have moved."""

from typing import Any

from bayes_avu.workflow.run import Fitted, Run

__all__ = ["Fitted", "RunRecord"]


class RunRecord(Run):
    def __init__(self, *record: Any, **more: Any) -> None:
        names = ("recipe", "class_names", "preprocessing", "data_fingerprint", "split_sizes")
        super().__init__(more.pop("path", ""), **dict(zip(names, record, strict=False)), **more)
