"""The features of a job's pictures, a batch at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bayes_avu.data.decoding import decode_many, upright_image
from bayes_avu.data.images import as_tensor
from bayes_avu.errors import UnreadableImageError
from bayes_avu.workflow.pipeline.features import Backbone
from bayes_avu.workflow.review.pictures import Pictures


def cause_of(error: UnreadableImageError, path: Path) -> str:
    """Without the path, which a problem's name gives."""
    return str(error).rpartition(f"{path.name}: ")[2]


class Preparation:
    """Fills `features`, `[picture, feature]`, from the feature store or else from the backbone."""

    features: Tensor

    def __init__(self, backbone: Backbone, pictures: Pictures, width: int) -> None:
        self._backbone, self._pictures = backbone, pictures
        self.features = torch.empty(len(pictures), width)

    def batches(self, order: np.ndarray) -> Iterator[list[int]]:
        size = self._backbone.batch_size
        return (order[start : start + size].tolist() for start in range(0, len(order), size))

    def _unreadable(self, pictures: list[int]) -> dict[int, str]:
        problems = {}
        for picture in pictures:
            try:
                upright_image(
                    path := self._pictures.path(picture), self._backbone.preprocessing.value_range
                )
            except UnreadableImageError as error:
                problems[picture] = cause_of(error, path)
        return problems

    def fill(self, batch: list[int]) -> dict[int, str]:
        """The features of verified pictures. Returns why any of them cannot be decoded."""
        checksums = {picture: str(self._pictures.checksum(picture)) for picture in batch}
        store, problems = self._backbone.store, dict[int, str]()
        rows = {} if store is None else store.read(list(checksums.values()), ["head_inputs"])
        while lacking := [p for p in batch if checksums[p] not in rows and p not in problems]:
            try:
                paths = list(map(self._pictures.path, lacking))
                pixels, _ = decode_many(paths, **self._backbone.preprocessing.decoding)
            except UnreadableImageError:
                if not (found := self._unreadable(lacking)):
                    raise
                problems |= found
            else:
                rows |= self._backbone.compute([checksums[p] for p in lacking], as_tensor(pixels))
        for picture in checksums.keys() - problems.keys():
            self.features.numpy()[picture] = rows[checksums[picture]]["head_inputs"]
        return problems
