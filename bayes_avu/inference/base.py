"""What a Bayesian classifier and an ensemble have in common."""

from typing import TYPE_CHECKING, Any

from torch import nn

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.core.sampling import Sampling
from bayes_avu.posthoc.calibrator import Calibrator
from bayes_avu.posthoc.candidates import CandidateSets
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.moments import ClassMoments
from bayes_avu.posthoc.novelty import Novelty

if TYPE_CHECKING:
    from bayes_avu.serving.decisions import Decisions


class Classifier(nn.Module):
    """A model, with what `save` stores beside its weights.

    Attributes:
        sampling: How its draws are made. These are the defaults of `predict`.
        calibration: Its fitted temperature. `predict` does not apply it.
        deferral: Its deferral rule, for calibrated predictions.
        novelty: What its familiar inputs look like. With it, `predict` gives each input's novelty.
        validation: Its answers on held-out inputs, without labels: a `DriftMonitor`'s reference.
        candidates: Its conformal candidate sets, for calibrated predictions.
        class_moments: What `decide(adapt=True)` needs.
        class_names: One name for each logit.
        preprocessing: How images become its inputs.
        run_id: Names the run that made it, which refuses any other model as its own.
    """

    sampling: Sampling = Sampling()
    calibration: Calibrator | None = None
    deferral: DeferralRule | None = None
    novelty: Novelty | None = None
    validation: Outcomes | None = None
    candidates: CandidateSets | None = None
    class_moments: ClassMoments | None = None
    class_names: list[str] | None = None
    preprocessing: Preprocessing | None = None
    run_id: str | None = None

    def decide(self, images: Any, **options: Any) -> "Decisions":
        """Label images, and say of each whether a person must see it, as `bayes-avu predict` does.

        Any number of threads may call it on one model.

        Args:
            images: Paths, PIL images or uint8 `[height, width, channel?]` arrays, of any size and
                in any mix; one of them alone; or a folder.
            **options: `sequential=True` stops drawing once a decision is settled.
                `skip_unreadable=True` warns of a file that cannot be read, and leaves it out.
                `adapt=True` takes BatchNorm's statistics from these images.
                `num_samples` and `max_memory_mb` are as in `predict`.

        Raises:
            bayes_avu.errors.UnreadableImageError: It names the file.
        """
        # Reading images lies layers above a Pyro model, which should not have to import it.
        from bayes_avu.serving.deciding import decide

        return decide(self, images, **options)
