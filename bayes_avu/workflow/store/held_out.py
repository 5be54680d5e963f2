"""The answers that a calibration and a rule are fitted on."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.core.prediction import Prediction
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.deferral import DeferralRule

VALIDATION_FORMAT = ("validation logits", 3)
_ANSWER_COLUMNS = ("logits", "labels", "layer_novelty", "groups")


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Uncalibrated answers, each from a model that did not learn from that image.

    Attributes:
        calibrates: `[example]` booleans: those that fit the temperature.
        certifies: Those that were chosen at random, and count in the risk bound.
        vetoes: Newer ones, which the rule must suit too. They may narrow it, and state no bound.
        perturbed: Answers on perturbed copies of the first kind, for an adaptive temperature.
        novelty_limit: The gate, where more images than the certifying ones have set it.
        earlier: The calibration to keep if these answers cannot fit one.
        widest: A rule that the new one may not exceed.
    """

    answers: Prediction
    calibrates: Tensor
    certifies: Tensor
    vetoes: Tensor
    perturbed: Prediction | None = None
    novelty_limit: float | None = None
    earlier: Calibration | None = None
    widest: DeferralRule | None = None

    @classmethod
    def split(cls, calibration: Prediction, deferral: Prediction) -> Self:
        """From one set for the temperature, and another for the rule."""
        answers = Prediction.concatenate([calibration, deferral])
        first = torch.arange(len(answers)) < len(calibration)
        return cls(answers, first, ~first, torch.zeros_like(first))

    def write(self, path: Path, run_id: str | None) -> None:
        columns = {name: getattr(self.answers, name) for name in _ANSWER_COLUMNS}
        columns |= {name: getattr(self, name) for name in ("calibrates", "certifies", "vetoes")}
        header = {
            "run": run_id,
            "views": self.answers.views,
            "novelty_limit": self.novelty_limit,
            "widest": self.widest and asdict(self.widest),
        }
        tensors = {name: column for name, column in columns.items() if column is not None}
        write_tensors(path, *VALIDATION_FORMAT, tensors, header)

    @classmethod
    def read(cls, path: Path) -> tuple[Self, str | None]:
        """The answers, and the id of their run."""
        tensors, header = read_tensors(path, *VALIDATION_FORMAT)
        columns: dict = {name: tensors.get(name) for name in _ANSWER_COLUMNS}
        held = cls(
            Prediction(**columns, views=header["views"]),
            tensors["calibrates"],
            tensors["certifies"],
            tensors.get("vetoes", torch.zeros_like(tensors["certifies"])),
            novelty_limit=header["novelty_limit"],
            widest=header["widest"] and DeferralRule(**header["widest"]),
        )
        return held, header.get("run")
