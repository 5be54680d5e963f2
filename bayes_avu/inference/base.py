"""What a Bayesian classifier and an ensemble have in common."""

from torch import nn

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.temperature import Calibration


class Classifier(nn.Module):
    """A model, with what `save` stores beside its weights. `predict` applies none of these.

    Attributes:
        calibration: Its fitted temperature.
        deferral: Its deferral rule, for calibrated predictions.
        class_names: One name for each logit.
        preprocessing: How images become its inputs.
    """

    calibration: Calibration | None = None
    deferral: DeferralRule | None = None
    class_names: list[str] | None = None
    preprocessing: Preprocessing | None = None
