"""Each method's loss for one batch."""

from abc import ABC, abstractmethod
from contextlib import nullcontext

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bayes_avu._support.ranks import world_size
from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.avuc import score_batch
from bayes_avu.core.avuc_term import AvUCTerm
from bayes_avu.core.checks import can_read_freely, check_logit_values
from bayes_avu.core.uncertainty import entropy_of, log_mean_probabilities, log_probabilities
from bayes_avu.data.augmentation import AUGMIX_VIEWS
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.elbo import AvUCElbo
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.training.joined_batchnorm import JoinedBatchNorm


def disagreement(logits: Tensor) -> Tensor:
    """AugMix's mean Jensen-Shannon divergence, from `[particle, view × example, class]`."""
    by_view = log_probabilities(logits).unflatten(1, (AUGMIX_VIEWS, -1)).transpose(0, 1)
    return entropy_of(log_mean_probabilities(by_view)).mean() - entropy_of(by_view).mean()


class Objective(nn.Module, ABC):
    """The loss for each example. One forward pass computes all of it, as DDP requires.

    Attributes:
        terms: `[3]`: the last loss's `nll`, weighted `kl` and weighted `avuc`, for each example.
            The first includes AugMix's consistency loss.
        stateful: What holds the threshold and the warm-up's progress.
        consistency: The weight of that loss, or 0 if a batch has no AugMix views.
    """

    terms: Tensor
    stateful: AvUCElbo | AvUCTerm
    consistency: float = 0.0

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        with JoinedBatchNorm() if world_size() > 1 else nullcontext():
            loss, logits = self.loss(x, y)
        if self.consistency:
            extra = self.consistency * disagreement(torch.stack(logits))
            self.terms[0] += extra.detach()
            return loss + extra
        return loss

    @abstractmethod
    def loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Without the consistency loss; and each particle's `[example, class]` logits."""

    @property
    @abstractmethod
    def network(self) -> nn.Module:
        """The one that is being trained."""

    @property
    def threshold(self) -> float | None:
        return self.stateful.state_dict()["threshold"]


class _Variational(Objective):
    def __init__(self, bnn: BayesianClassifier, elbo: AvUCElbo) -> None:
        super().__init__()
        self.bnn, self.elbo, self.stateful = bnn, elbo, elbo

    @property
    def network(self) -> nn.Module:
        return self.bnn.net

    def loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        logits = list[Tensor]()

        def model(x: Tensor, y: Tensor) -> None:
            logits.append(self.bnn.model(x, y))

        # Pyro's checks for NaN would each wait for an accelerator; the trainer makes its own.
        with nullcontext() if can_read_freely(x) else pyro.validation_enabled(False):
            loss = self.elbo.differentiable_loss(model, self.bnn.guide, x, y)
        assert self.elbo.term_tensor is not None
        self.terms = self.elbo.term_tensor / self.bnn.dataset_size
        return loss / self.bnn.dataset_size, logits


class _CrossEntropy(Objective):
    def __init__(self, net: nn.Module, term: AvUCTerm) -> None:
        super().__init__()
        self.net, self.term, self.stateful = net, term, term

    @property
    def network(self) -> nn.Module:
        return self.net

    def loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        logits = self.net(x)
        if can_read_freely(logits):
            check_logit_values(logits)
        nll, avuc = cross_entropy(logits, y), logits.new_zeros(())
        if self.term.beta:
            scores = score_batch(logits, y, "entropy")
            avuc = self.term.weight * self.term.loss(scores, across_ranks=True)
            self.term.advance(scores, data_share=0)  # Recipes count the warm-up in steps.
        self.terms = torch.stack([nll.float(), 0 * nll.float(), avuc.float()]).detach()
        return nll + avuc, [logits]


def new_objective(
    model: Classifier, member: int, recipe: ResolvedRecipe, steps_per_epoch: int
) -> Objective:
    for layer in batch_norm_layers(model).values():
        layer.train(not recipe.training.freeze_batchnorm)
    settings = recipe.avuc_term(steps_per_epoch)
    if isinstance(model, Ensemble):
        return _CrossEntropy(model.members[member], AvUCTerm(**settings))
    assert isinstance(model, BayesianClassifier)
    uncertainty = recipe.avuc.uncertainty if settings["beta"] else "entropy"
    elbo = AvUCElbo(**settings, uncertainty=uncertainty, num_particles=recipe.posterior.particles)
    return _Variational(model, elbo)
