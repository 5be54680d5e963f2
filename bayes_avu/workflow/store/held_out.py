"""The answers that a calibration and a rule are fitted on."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.core.prediction import Prediction
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.deferral import DeferralRule

VALIDATION_FORMAT = ("validation logits", 3)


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
    vetoes: Tensor | None = None
    perturbed: Prediction | None = None
    novelty_limit: float | None = None
    earlier: Calibration | None = None
    widest: DeferralRule | None = None

    @classmethod
    def split(
        cls, calibration: Prediction, deferral: Prediction, perturbed: Prediction | None = None
    ) -> Self:
        """From one set for the temperature, and another for the rule."""
        answers = Prediction.concatenate([calibration, deferral])
        first = torch.arange(len(answers)) < len(calibration)
        return cls(answers, first, ~first, perturbed=perturbed)

    def write(self, path: Path, run_id: str | None) -> None:
        columns = {
            n: getattr(self.answers, n) for n in ("logits", "labels", "layer_novelty", "groups")
        }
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
    def read(cls, path: Path, unstated: Mapping[str, Any]) -> tuple[Self, str | None]:
        """The answers, and the id of their run.

        Args:
            unstated: What formats 1 and 2 left to the run's record: slices for the roles, and other
                attributes.
        """
        tensors, header = read_tensors(path, *VALIDATION_FORMAT)
        answers = Prediction(
            tensors["logits"],
            tensors["labels"],
            layer_novelty=tensors.get("layer_novelty"),
            groups=tensors.get("groups"),
            views=header.get("views", 1),
        )
        parts = dict(unstated)
        if "certifies" in tensors:
            parts = {name: tensors.get(name) for name in ("calibrates", "certifies", "vetoes")}
            parts["novelty_limit"] = header["novelty_limit"]
            parts["widest"] = header["widest"] and DeferralRule(**header["widest"])
        else:
            for name in [name for name, part in parts.items() if isinstance(part, slice)]:
                parts[name] = torch.zeros(len(answers), dtype=torch.bool)
                parts[name][unstated[name]] = True
        return cls(answers, **parts), header.get("run")
