"""Held-out answers for every image, each from a head and a novelty that did not see it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bayes_avu._support.progress import progress_bar
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.sampling import Sampling
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.posthoc.novelty import FEWEST_EXAMPLES, Novelty
from bayes_avu.workflow.training.finishing import NOVELTY_IMAGES
from bayes_avu.workflow.training.head import head_logits

FEWEST_IMAGES = 2 * FEWEST_EXAMPLES


@dataclass(frozen=True, eq=False)
class Described:
    """Labelled images as a backbone sees them.

    Attributes:
        features: `[draw, example, feature]`, with one draw if the backbone is not Bayesian.
        descriptors: `[example, dimension]` for each layer that novelty watches.
    """

    features: Tensor
    descriptors: list[Tensor]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, examples: Tensor) -> "Described":
        descriptors = [points[examples] for points in self.descriptors]
        return Described(self.features[:, examples], descriptors, self.labels[examples])

    def answers(self, head: BayesianClassifier, novelty: Novelty, sampling: Sampling) -> Prediction:
        logits = head_logits(head, self.features, sampling)
        return Prediction(logits, self.labels, layer_novelty=novelty.score(self.descriptors))


def widened(novelty: Novelty, descriptors: list[Tensor], examples: Tensor) -> Novelty:
    """`novelty`, to which the `[example]` chosen by a mask are familiar too."""
    chosen = examples.nonzero()[:, 0]
    chosen = chosen[torch.linspace(0, len(chosen) - 1, min(len(chosen), NOVELTY_IMAGES)).long()]
    return novelty.widened([points[chosen] for points in descriptors])


Learn = Callable[[Tensor], tuple[BayesianClassifier, Novelty]]


def cross_fit(
    learn: Learn, folds: Tensor, views: list[Described], sampling: Sampling
) -> tuple[BayesianClassifier, Novelty, list[Prediction]]:
    """The head and the novelty of all images, and each view's held-out answers, in order.

    Args:
        learn: From an `[example]` mask to what is learned from those examples.
        folds: `[example]` fold numbers.
        views: The images, and perhaps perturbed copies of them.
    """
    parts = [list[Prediction]() for _ in views]
    with progress_bar("Training the head", len(folds.unique()) + 1, "fit") as bar:
        for fold in folds.unique():
            learned = learn(folds != fold)
            for own, view in zip(parts, views, strict=True):
                own.append(view[folds == fold].answers(*learned, sampling))
            bar.update()
        head, novelty = learn(torch.ones_like(folds, dtype=torch.bool))
        bar.update()
    places = folds.argsort(stable=True).argsort()
    return head, novelty, [Prediction.concatenate(own)[places] for own in parts]
