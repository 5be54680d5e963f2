"""The hard-gated AvUC loss of one draw on the CPU, with its gradient written out.

On a batch of logits the arithmetic is nothing. The cost is each operation's overhead, of which
NumPy has far less than autograd. `avuc.py` has the definition, and a test holds this to it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu.core.uncertainty import log_probabilities

TINY_SUM = 1e-10


def _loss_and_gradient(
    log_probs: np.ndarray,
    labels: np.ndarray,
    counted: np.ndarray,
    threshold: float,
    through_confidence: bool,
) -> tuple[np.floating, np.ndarray]:
    """From `[example, class]` log probabilities. The gradient is with respect to the logits."""
    probs, top = np.exp(log_probs), (np.arange(len(labels)), log_probs.argmax(1))
    entropy = np.abs(np.einsum("ek,ek->e", probs, log_probs))
    confidence, squashed = probs[top], np.tanh(entropy)
    wrong, certain = top[1] != labels, entropy <= threshold

    # Signed: c or −(1 − c), and tanh u or −(1 − tanh u). Their product is positive for the
    # examples of n_AU and n_IC, and negative for those of n_AC and n_IU.
    outcome, certainty = (confidence - wrong) * counted, squashed - certain
    signed, is_bad = outcome * certainty, wrong == certain
    bad, good = signed @ is_bad, TINY_SUM - signed @ ~is_bad
    by_signed = np.where(is_bad, 1, bad / good) / (good + bad)

    # ∂u/∂z = −p (ln p + u), and ∂c/∂z = c (one-hot − p).
    by_entropy = by_signed * outcome * (1 - squashed**2)
    pull = by_signed * certainty * confidence * (counted & through_confidence)
    gradient = probs * (log_probs + entropy[:, None]) * -by_entropy[:, None] - probs * pull[:, None]
    gradient[top] += pull
    return np.log1p(bad / good), gradient


class FusedAvUC(torch.autograd.Function):
    """For `[example, class]` logits. `definition` serves gradients of gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        counted: Tensor,
        threshold: float | Tensor,
        through_confidence: bool,
        definition: Callable[[Tensor], Tensor],
    ) -> Tensor:
        log_probs = log_probabilities(logits.detach()).numpy()
        loss, gradient = _loss_and_gradient(
            log_probs, labels.numpy(), counted.numpy(), float(threshold), through_confidence
        )
        ctx.save_for_backward(logits, torch.from_numpy(gradient))
        ctx.definition = definition
        return torch.from_numpy(np.asarray(loss))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            (gradient,) = torch.autograd.grad(
                ctx.definition(logits), logits, upstream, create_graph=True
            )
        else:
            gradient = gradient * upstream
        return gradient, *[None] * 5
