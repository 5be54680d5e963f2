"""What was fitted after training, in a model file: the calibration and the deferral rule."""

from dataclasses import asdict
from typing import Any

from bayes_avu._support.tensor_files import Stored
from bayes_avu.inference.base import Classifier
from bayes_avu.posthoc.calibrator import calibrator_from
from bayes_avu.posthoc.deferral import DeferralRule


def store_fits(stored: Stored, model: Classifier, **given: Any) -> None:
    """Each of `given` that is not `None` takes the place of the model's attribute."""
    for name in ("calibration", "deferral"):
        fit = given.get(name) or getattr(model, name)
        stored.header[name] = None if fit is None else asdict(fit)


def restore_fits(stored: Stored, model: Classifier) -> None:
    if calibration := stored.header["calibration"]:
        model.calibration = calibrator_from(calibration)
    if deferral := stored.header["deferral"]:
        model.deferral = DeferralRule(**deferral)
