"""A posterior for a network that is already trained: from its curvature, or from bayesian-torch."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.choices import DEFAULT_MOPED_DELTA, Sampling
from bayes_avu.deploy.classifier import BayesianClassifier
from bayes_avu.inference.guide import raw_from_scale
from bayes_avu.networks.copies import copy_network, private_copy
from bayes_avu.networks.functional import call, matched_to
from bayes_avu.prediction.predictive import Data, batches, predict

_FISHER_EXAMPLES = 2048
_EXAMPLES_PER_PROBE = 8
_VALIDATION_EXAMPLES = 2000
_DRAWS = 8
_TRIALS = 3
_FIRST_SIZE = 0.4
# The draws may disagree by this share of the entropy. More gains under shift, and costs accuracy.
_INFORMATION_SHARE = 0.3
_THEIR_NAME = re.compile(r"(.*?)(mu|rho)_(kernel|weight|bias)")


def _sample(data: Data, most: int) -> tuple[list, int]:
    """Small batches with at most so many random examples together, and the number of all."""
    generator = seeded_generator("trained")
    kept: list = []
    total = 0
    for x, y in batches(data):
        total += len(x)
        for rows in torch.randperm(len(x), generator=generator).split(_EXAMPLES_PER_PROBE):
            lot = torch.rand((), generator=generator).item()
            kept.append((lot, x[rows], None if y is None else y[rows]))
        kept = sorted(kept, key=lambda entry: entry[0])[: most // _EXAMPLES_PER_PROBE]
    return [entry[1:] for entry in kept], total


@torch.enable_grad()
def _fisher(bnn: BayesianClassifier, sample: list) -> dict[str, Tensor]:
    """The diagonal of an example's Fisher information, by tensor.

    Each example's logits get a random gradient whose covariance is their own Fisher information.
    Those are independent, so the square of a batch's gradient is the sum of theirs on average.
    """
    net = private_copy(bnn.net, with_gradients=True)
    means = bnn.means()
    sums = {name: torch.zeros_like(mean) for name, mean in means.items()}
    generator = seeded_generator("fisher")
    for x, _ in sample:
        logits = bnn.likelihood.read(call(net, matched_to(net, x)))
        probs = logits.detach().softmax(-1)
        probe = probs.sqrt() * torch.randn(probs.shape, generator=generator).to(probs)
        probe -= probs * probe.sum(-1, keepdim=True)
        gradients = torch.autograd.grad(logits, list(means.values()), probe, materialize_grads=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            total += gradient.square()
    count = sum(len(x) for x, _ in sample)
    return {name: total / count for name, total in sums.items()}


def _keeping_statistics(bnn: BayesianClassifier, **sampling: Any) -> BayesianClassifier:
    """Trained BatchNorm statistics come from far more data than any reference inputs."""
    bnn.sampling = Sampling(batchnorm="shared", **sampling)
    return bnn


@torch.no_grad()
def fit_posterior(
    net: nn.Module,
    train_data: Data,
    *,
    validation: Data,
    dataset_size: int | None = None,
    **options: Any,
) -> BayesianClassifier:
    """A posterior around a trained network's weights, with no training.

    A weight's scale is c / √(N × its Fisher information + 1 / its tensor's mean square), as in a
    diagonal Laplace approximation. That overstates the doubt, so c is fitted: to where the mutual
    information is 30% of the entropy on the validation data, and to at most 1.

    Args:
        net: It is not changed.
        train_data: What it was trained on, in any form that `predict` takes. At most 2,048 random
            examples are used, and no labels.
        validation: Inputs that it was not trained on. At most 2,000 are used.
        dataset_size: N, if `train_data` is only a part of the training set.
        **options: For `BayesianClassifier`, such as `select` or `class_axis`.
    """
    sample, count = _sample(train_data, _FISHER_EXAMPLES)
    held_out, _ = _sample(validation, _VALIDATION_EXAMPLES)
    size = dataset_size or count
    if not any(weight.requires_grad for weight in net.parameters()):  # It was frozen for serving.
        net = copy_network(net).requires_grad_()
    bnn = BayesianClassifier(net, dataset_size=size, moped_delta=DEFAULT_MOPED_DELTA, **options)
    _keeping_statistics(bnn, antithetic=True)
    widths = [
        (size * fisher + 1 / mean.square().mean()).rsqrt()
        for fisher, mean in zip(_fisher(bnn, sample).values(), bnn.means().values(), strict=True)
    ]

    def resize(factor: float) -> None:
        for raw, width in zip(bnn.raw_scales, widths, strict=True):
            raw.copy_(raw_from_scale(factor * width))

    inputs = [(getattr(x, "tensors", x), None) for x, _ in held_out]
    factor = _FIRST_SIZE
    for _ in range(_TRIALS):
        resize(factor)
        outcomes = predict(bnn, inputs, num_samples=_DRAWS).outcomes
        share = (outcomes.mutual_information.mean() / outcomes.entropy.mean()).item()
        # Mutual information grows about as the variance does.
        factor = min(1, factor * math.sqrt(_INFORMATION_SHARE / max(1e-6, share)))
    resize(factor)
    return bnn


@torch.no_grad()
def from_bayesian_torch(
    net: nn.Module, state_dict: Mapping[str, Any], *, dataset_size: int, **options: Any
) -> BayesianClassifier:
    """The posterior that bayesian-torch saved, from reparameterised or Flipout layers.

    Like that library, its draws share BatchNorm's running statistics, and its prior is N(0, 1).

    Args:
        net: The plain twin of the saved network, with any weights. It is not changed.
        state_dict: The network's, or a checkpoint that holds it as `state_dict`.
        dataset_size: The number of training examples.
        **options: For `BayesianClassifier`, such as `noise="flipout"` for further training.
    """
    means: dict[str, Tensor] = {}
    raw_scales: dict[str, Tensor] = {}
    for key, tensor in state_dict.get("state_dict", state_dict).items():
        key = key.removeprefix("module.")
        match = _THEIR_NAME.fullmatch(key)
        if match:
            name = match[1] + match[3].replace("kernel", "weight")
            (means if match[2] == "mu" else raw_scales)[name] = tensor
        elif not key.rpartition(".")[2].startswith(("eps_", "prior_")):
            means[key] = tensor
    if not raw_scales:
        raise ValueError(
            "the state dict has no mu_ and rho_ tensors, so it is not bayesian-torch's"
        )
    net = copy_network(net)
    try:
        net.load_state_dict(means)
    except RuntimeError as error:
        raise ValueError(f"net is not the plain twin of the saved network. {error}") from error
    options.setdefault("prior_scale", 1.0)
    bnn = BayesianClassifier(net, dataset_size=dataset_size, select=list(raw_scales), **options)
    for name, raw in zip(bnn.bayesian_names, bnn.raw_scales, strict=True):
        raw.copy_(raw_scales[name])
    return _keeping_statistics(bnn)
