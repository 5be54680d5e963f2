"""Each method's loss for one batch."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from bayes_avu._support.ranks import sum_across_ranks, world_size
from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.avuc import score_batch
from bayes_avu.core.avuc_term import AvUCTerm
from bayes_avu.core.checks import can_read_freely, check_logit_values
from bayes_avu.core.uncertainty import (
    at_least_float32,
    entropy_of,
    log_mean_probabilities,
    log_probabilities,
)
from bayes_avu.data.augmentation import AUGMIX_VIEWS
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.pipeline.head import new_elbo


def _joined_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    axes, shape = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    # Squares are summed about the running mean, so that little cancels in the variance.
    origin = (
        x.new_zeros(x.shape[1], dtype=torch.float32)
        if running_mean is None
        else running_mean.clone()
    )
    offsets = at_least_float32(x) - origin.view(shape)
    count = torch.full_like(origin, x.numel() / len(origin))
    sums = torch.stack([count, offsets.sum(axes), offsets.square().sum(axes)])
    count, first, second = sum_across_ranks(sums)
    mean = first / count
    variance = (second / count - mean.square()).clamp_min(0)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(origin + mean, momentum)
            running_var.lerp_(variance * count / (count - 1), momentum)
    gain = (1 if weight is None else weight) * (variance + eps).rsqrt()
    offset = (0 if bias is None else bias) - mean * gain
    return torch.addcmul(offset.view(shape), offsets, gain.view(shape)).to(x.dtype)


class JoinedBatchNorm(TorchFunctionMode):
    """Within it, BatchNorm layers in training mode take their statistics across ranks.

    torch's own `SyncBatchNorm` runs on CUDA alone.
    """

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.batch_norm and kwargs["training"]:
            del kwargs["training"]
            return _joined_batch_norm(*args, **kwargs)
        return func(*args, **kwargs)


def disagreement(logits: Tensor) -> Tensor:
    """AugMix's mean Jensen-Shannon divergence, from `[particle, view × example, class]`."""
    by_view = log_probabilities(logits).unflatten(1, (AUGMIX_VIEWS, -1)).transpose(0, 1)
    return entropy_of(log_mean_probabilities(by_view)).mean() - entropy_of(by_view).mean()


class Objective(nn.Module):
    """The loss for each example. One forward pass computes all of it, as DDP requires.

    Attributes:
        trained: The Bayesian classifier, or one member of an ensemble.
        avuc: What holds the threshold and the warm-up's progress.
        terms: `[3]`: the last loss's `nll`, weighted `kl` and weighted `avuc`, for each example.
            The first includes AugMix's consistency loss.
    """

    def __init__(
        self, model: Any, member: int, recipe: ResolvedRecipe, steps_per_epoch: int
    ) -> None:
        super().__init__()
        for layer in batch_norm_layers(model).values():
            layer.train(not recipe.training.freeze_batchnorm)
        self.bayesian = isinstance(model, BayesianClassifier)
        self.trained = model if self.bayesian else model.members[member]
        self.avuc: Any = (
            new_elbo(recipe, steps_per_epoch)
            if self.bayesian
            else AvUCTerm(**recipe.avuc_term(steps_per_epoch))
        )
        self.consistency = recipe.augmentation.augmix * recipe.augmentation.consistency

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        with JoinedBatchNorm() if world_size() > 1 else nullcontext():
            loss, logits = self._elbo(x, y) if self.bayesian else self._cross_entropy(x, y)
        if self.consistency:
            extra = self.consistency * disagreement(torch.stack(logits))
            self.terms[0] += extra.detach()
            return loss + extra
        return loss

    def _elbo(self, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Also returns each particle's `[example, class]` logits."""
        bnn, logits = self.trained, []

        def model(x: Tensor, y: Tensor) -> None:
            logits.append(bnn.model(x, y))

        # Pyro's checks for NaN would each wait for an accelerator; the trainer makes its own.
        with nullcontext() if can_read_freely(x) else pyro.validation_enabled(False):
            loss = self.avuc.differentiable_loss(model, bnn.guide, x, y)
        self.terms = self.avuc.term_tensor / bnn.dataset_size
        return loss / bnn.dataset_size, logits

    def _cross_entropy(self, x: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        logits = self.trained(x)
        if can_read_freely(logits):
            check_logit_values(logits)
        nll = cross_entropy(logits, y)
        avuc = zero = torch.zeros_like(nll)
        if self.avuc.beta:
            scores = score_batch(logits, y, "entropy")
            avuc = self.avuc.weight * self.avuc.loss(scores, across_ranks=True)
            self.avuc.advance(scores, data_share=0)  # Recipes count the warm-up in steps.
        self.terms = torch.stack([nll, zero, avuc]).detach().float()
        return nll + avuc, [logits]
