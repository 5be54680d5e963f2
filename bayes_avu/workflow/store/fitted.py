"""What one method fitted on the validation data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bayes_avu.posthoc.calibration import Calibration, calibration_from
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule


@dataclass(frozen=True)
class Fitted:
    """What one method fitted on the validation data, and the warnings that this gave."""

    calibration: Calibration
    deferral: DeferralRule
    notes: list[str]
    candidates: CandidateSets | None = None

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Fitted":
        sets = content.get("candidates")
        return cls(
            calibration_from(content["calibration"]),
            DeferralRule(**content["deferral"]),
            content["notes"],
            CandidateSets(**sets) if sets else None,
        )
