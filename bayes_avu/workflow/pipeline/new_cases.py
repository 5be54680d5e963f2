"""The calls by which a review makes its run."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayes_avu.data.images import Images
from bayes_avu.workflow import update
from bayes_avu.workflow.pipeline.refit import Draft
from bayes_avu.workflow.store.identity import Membership


class NewCases(NamedTuple):
    images: Images
    class_names: list[str]
    chances: np.ndarray


class Start(Draft):
    def __init__(self, model: Any, record: Any, learned: Any) -> None:
        super().__init__(record, model, Membership({}, {}), learned)
        self.record = record

    @classmethod
    def of_run(cls, folder: Any, device: Any) -> Any:
        draft = Draft.read(folder.read_finished_record())
        vars(draft)["record"] = draft.run
        draft.model.to(device)
        return draft


def learn(start: Draft, new: NewCases, recipe: Any, refuse_worse: bool) -> tuple[Any, Any, Any]:
    images = replace(new.images, class_names=new.class_names, chances=new.chances)
    update.learn(start, images, "", "", refuse_worse)
    return start.run, start.model, start
