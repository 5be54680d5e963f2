"""What a Bayesian classifier and an ensemble have in common."""

from torch import nn

from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.core.sampling import Sampling
from bayes_avu.posthoc.calibrator import Calibrator
from bayes_avu.posthoc.deferral import DeferralRule


class Classifier(nn.Module):
    """A model, with what `save` stores beside its weights.

    Attributes:
        sampling: How its draws are made. These are the defaults of `predict`.
        calibration: Its fitted temperature. `predict` does not apply it.
        deferral: Its deferral rule, for calibrated predictions.
        class_names: One name for each logit.
        preprocessing: How images become its inputs.
    """

    sampling: Sampling = Sampling()
    calibration: Calibrator | None = None
    deferral: DeferralRule | None = None
    class_names: list[str] | None = None
    preprocessing: Preprocessing | None = None
