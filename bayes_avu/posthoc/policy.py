"""All that is fitted after training, and the one function that makes a decision from it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayes_avu.core.uncertainty import entropy_of, log_mean_probabilities, log_probabilities
from bayes_avu.posthoc.calibration import Calibration, calibration_from
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule


class Verdict(NamedTuple):
    """`[example]` tensors, but for the `[example, class]` ones `probs` and `candidates`.

    `novelty` and `unfamiliar` are `None` without novelty, and `candidates` without candidate sets.
    """

    probs: Tensor
    accept: Tensor
    label: Tensor
    confidence: Tensor
    entropy: Tensor
    mutual_information: Tensor
    novelty: Tensor | None
    unfamiliar: Tensor | None
    candidates: Tensor | None


@dataclass(frozen=True)
class Policy:
    """How a model's logits become decisions.

    Attributes:
        calibration: Its temperature.
        deferral: Its rule, with the gate, for calibrated predictions.
        candidates: Its conformal candidate sets, for calibrated predictions.
    """

    calibration: Calibration | None = None
    deferral: DeferralRule | None = None
    candidates: CandidateSets | None = None

    @property
    def rule(self) -> DeferralRule:
        """`deferral`, which deciding cannot do without."""
        if self.deferral is None:
            raise ValueError("the model has no deferral rule; set model.deferral from fit_deferral")
        return self.deferral

    def log_probs(self, logits: Tensor, layer_novelty: Tensor | None = None) -> Tensor:
        """Each draw's calibrated log probabilities. Shapes are as in `decide`."""
        if self.calibration is not None:
            logits = logits / self.calibration.temperatures(layer_novelty)
        return log_probabilities(logits)

    def decide(self, logits: Tensor, layer_novelty: Tensor | None = None) -> Verdict:
        """`decide`, sequential stopping and the ONNX graph all call this, so it must be traceable.

        Args:
            logits: Uncalibrated `[draw, example, class]`.
            layer_novelty: `[example, layer]`.
        """
        log_probs = self.log_probs(logits, layer_novelty)
        log_mean = log_mean_probabilities(log_probs)
        probs, label, entropy = log_mean.exp(), log_mean.argmax(-1), entropy_of(log_mean)
        information = (entropy - entropy_of(log_probs).mean(0)).clamp_min(0)
        uncertainty = entropy if self.rule.uncertainty == "entropy" else information
        accept = self.rule.is_sure(uncertainty, label)
        novelty = unfamiliar = None
        if layer_novelty is not None:
            novelty = layer_novelty.mean(1)
            unfamiliar = self.rule.stops(novelty)
            accept = torch.logical_and(accept, ~unfamiliar)
        candidates = None if self.candidates is None else self.candidates.members(probs)
        figures = (probs.amax(-1).clamp_max(1), entropy, information)
        return Verdict(probs, accept, label, *figures, novelty, unfamiliar, candidates)

    def to_dict(self) -> dict[str, Any]:
        """As files store it."""
        return asdict(self)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Policy":
        calibration, rule, sets = map(content.get, ("calibration", "deferral", "candidates"))
        return cls(
            calibration_from(calibration) if calibration else None,
            DeferralRule(**rule) if rule else None,
            CandidateSets(**sets) if sets else None,
        )
