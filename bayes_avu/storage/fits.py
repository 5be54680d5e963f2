"""What was fitted after training, in a model file."""

from dataclasses import asdict
from typing import Any

from bayes_avu._support.tensor_files import Stored
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.inference.base import Classifier
from bayes_avu.posthoc.calibrator import calibrator_from
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.moments import ClassMoments
from bayes_avu.posthoc.novelty import Novelty


def store_fits(stored: Stored, model: Classifier, **given: Any) -> None:
    """Each of `given` that is not `None` takes the place of the model's attribute."""
    for name in ("calibration", "deferral", "candidates"):
        fit = given.get(name) or getattr(model, name)
        stored.header[name] = None if fit is None else asdict(fit)
    if (novelty := given.get("novelty") or model.novelty) is not None:
        stored.header["novelty"] = novelty.taps
        stored.put("novelty", novelty.tensors())
    if model.validation is not None:
        outcomes = model.validation.outcomes
        stored.header["validation"] = [outcomes.num_draws, outcomes.num_classes]
        stored.put("validation", outcomes.tensors())
    if model.class_moments is not None:
        stored.header["class_moments"] = model.class_moments.order
        stored.put("class_moments", model.class_moments.layers)


def restore_fits(stored: Stored, model: Classifier) -> None:
    header = stored.header
    if calibration := header["calibration"]:
        model.calibration = calibrator_from(calibration)
    if deferral := header["deferral"]:
        model.deferral = DeferralRule(**deferral)
    if candidates := header.get("candidates"):
        model.candidates = CandidateSets(**candidates)
    if taps := header.get("novelty"):
        model.novelty = Novelty.from_tensors(taps, stored.under("novelty"))
    if sizes := header.get("validation"):
        model.validation = Outcomes(sizes[0], sizes[1], **stored.under("validation"))
    if order := header.get("class_moments"):
        moments = stored.under("class_moments")
        model.class_moments = ClassMoments({name: moments[name] for name in order})
