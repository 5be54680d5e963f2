"""The AvUC term on held-out and perturbed images, with the adaptive temperature in the loop.

A linear map of the logits and the novelty's slopes are fitted together, on the images that fit a
temperature and on perturbed copies of them.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bayes_avu import Calibration, Prediction, avuc_loss, fit_temperature

# The ridge suits the fit without the term. Under a stronger one, any added loss looks like a gain.
STEPS, RATE, RIDGE, THRESHOLD = 200, 0.005, 0.03, 1.0


@dataclass
class HeldOutFit:
    """Corrections to the adaptive temperature `start`. At zero they change nothing."""

    start: Calibration
    mixing: Tensor
    slopes: Tensor

    @property
    def temperature(self) -> float:
        return self.start.temperature

    def logits(self, calibrated: Prediction) -> Tensor:
        centred = calibrated.logits - calibrated.logits.mean(-1, keepdim=True)
        rise = self.slopes[0] + calibrated.layer_novelty @ self.slopes[1:] / len(self.slopes)
        return (centred + centred @ self.mixing) / rise.clamp(-3, 3).exp()[:, None]

    def apply(self, prediction: Prediction) -> Prediction:
        return prediction.with_logits(self.logits(self.start.apply(prediction)))


def fit_held_out(clean: Prediction, perturbed: Prediction, beta: float, variant: str) -> HeldOutFit:
    start = fit_temperature(clean, shifted=perturbed)
    mixing = torch.zeros(clean.num_classes, clean.num_classes, requires_grad=True)
    slopes = torch.zeros(1 + clean.layer_novelty.shape[1], requires_grad=True)
    fit, parts = HeldOutFit(start, mixing, slopes), [start.apply(clean), start.apply(perturbed)]
    optimizer = torch.optim.Adam([mixing, slopes], RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = RIDGE * mixing.square().sum()
        for part in parts:
            probs = fit.logits(part).softmax(-1).unflatten(0, (-1, part.views)).mean(0)
            log_probs = probs.clamp_min(1e-12).log().mean(0).log_softmax(-1)  # As in a Prediction.
            term = avuc_loss(log_probs, part.labels, threshold=THRESHOLD, variant=variant)
            loss = loss + (torch.nn.functional.nll_loss(log_probs, part.labels) + beta * term) / 2
        loss.backward()
        optimizer.step()
    return HeldOutFit(start, mixing.detach(), slopes.detach())


# The control, and the two variants that did best on validation images.
HELD_OUT_FITS = {
    "held-out": partial(fit_held_out, beta=0, variant="soft"),
    "held-out-balanced": partial(fit_held_out, beta=3, variant="balanced"),
    "held-out-soft": partial(fit_held_out, beta=3, variant="soft"),
}
