"""Monte Carlo prediction."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from bayes_avu.core import checks
from bayes_avu.core.choices import BatchNormMode
from bayes_avu.core.prediction import DrawOrigin, Prediction
from bayes_avu.core.sampling import Sampling
from bayes_avu.inference.base import Classifier
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.prediction.ensemble_sampler import EnsembleSampler
from bayes_avu.prediction.posterior_sampler import PosteriorSampler
from bayes_avu.prediction.pyro_sampler import PyroSampler

Model = nn.Module | Sequence[nn.Module] | Callable[..., Any]
Data = Tensor | np.ndarray | Iterable[Any]

_TENSOR_BATCH = 1024


class Sampler(Protocol):
    """A source of numbered draws."""

    @property
    def num_draws(self) -> int: ...

    @property
    def origin(self) -> DrawOrigin | None: ...

    def logits(self, x: Tensor, draws: range) -> Tensor:
        """`[draw, example, ..., class]`, on the CPU."""


def make_sampler(
    model: Model,
    *,
    guide: Callable[..., Any] | None = None,
    obs_site: str | None = None,
    fast: bool = True,
    **given: Any,
) -> Sampler:
    """`given` are fields of `Sampling`. Those left out or `None` are the model's own."""
    owner = getattr(model, "__self__", None)
    if isinstance(owner, BayesianClassifier) and guide == owner.guide:
        model, guide = owner, None
    sampling = (model.sampling if isinstance(model, Classifier) else Sampling()).but(**given)
    num_samples, seed, memory = sampling.num_samples, sampling.seed, sampling.max_memory_mb * 2**20
    if guide is not None:
        assert callable(model)
        return PyroSampler(model, guide, num_samples, seed, obs_site)
    if isinstance(model, BayesianClassifier):
        return PosteriorSampler(
            model, num_samples, seed, int(memory), sampling.batchnorm, fast, sampling.antithetic
        )
    if isinstance(model, list | tuple | nn.ModuleList):
        model = Ensemble(model)
    elif not isinstance(model, nn.Module):
        raise ValueError("predict needs a network, a list of them, or a Pyro model with guide=")
    ensemble = model if isinstance(model, Ensemble) else Ensemble([model])
    return EnsembleSampler(ensemble, num_samples, seed, int(memory))


def _is_inputs_and_labels(data: Data) -> bool:
    return (
        isinstance(data, tuple)
        and len(data) == 2
        and all(isinstance(part, Tensor | np.ndarray) for part in data)
        and data[1].ndim < data[0].ndim
    )


def _as_tensor(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.tensor(array)


def batches(data: Data) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Checked `(x, y or None)` batches."""
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, Iterable):
        data = torch.utils.data.DataLoader(data, 256, generator=torch.Generator())
    whole = isinstance(data, Tensor | np.ndarray) or _is_inputs_and_labels(data)
    labelled = None
    for batch in [data] if whole else data:
        x, *rest = map(_as_tensor, batch[:2] if isinstance(batch, list | tuple) else [batch])
        checks.check_inputs(x)
        if labelled not in (None, bool(rest)):
            raise ValueError("some batches have labels and some have none")
        labelled = bool(rest)
        if labelled and rest[0].shape[:1] != x.shape[:1]:
            raise ValueError(
                f"labels of shape {tuple(rest[0].shape)} do not fit inputs of shape "
                f"{tuple(x.shape)}"
            )
        for start in range(0, len(x), _TENSOR_BATCH):
            part = slice(start, start + _TENSOR_BATCH)
            yield x[part], rest[0][part] if labelled else None
    if labelled is None:
        raise ValueError("the data is empty: it gave no batches")


@torch.no_grad()
def predict(
    model: Model,
    data: Data,
    *,
    num_samples: int | None = None,
    seed: int | None = None,
    guide: Callable[..., Any] | None = None,
    obs_site: str | None = None,
    batchnorm: BatchNormMode | None = None,
    max_memory_mb: int | None = None,
    fast: bool = True,
    antithetic: bool | None = None,
) -> Prediction:
    """Uncalibrated logits of each draw, for each example.

    Draw s has the same weights for every example and in every call with the same seed. The
    model's buffers and mode, and the global random state, are left as they were.

    Arguments left at `None` come from `model.sampling`, which a model file stores. For a new model
    that means 32 draws, seed 0, `per_draw`, 2,048 MB and no mirrored pairs.

    Args:
        model: A `BayesianClassifier`; an ordinary network, a list of them or an `Ensemble`; or a
            Pyro model `model(x, y=None)`.
        data: `[example, ...]` inputs, a pair `(x, y)`, or an iterable of `x` or `(x, y)` batches.
            With labels for each pixel or token, each of those becomes an example.
        num_samples: The number of draws. Ordinary networks give one each, whatever this says.
        seed: Picks the draws.
        guide: The guide of a Pyro model.
        obs_site: The label site of a Pyro model that has several categorical ones.
        batchnorm: `per_draw` estimates each draw's statistics from the reference inputs;
            `shared` uses the running averages.
        max_memory_mb: The most to spend on draws and activations, beside the model, the data and
            the result. Draws that fit stay cached until the model changes or is dropped.
        fast: Use the fast paths where they reproduce the plain one.
        antithetic: Make a `BayesianClassifier`'s draws in pairs, mirrored about the mean. That
            steadies probabilities and entropy, and makes mutual information a little noisier.
    """
    sampler = make_sampler(
        model,
        num_samples=num_samples,
        seed=seed,
        guide=guide,
        obs_site=obs_site,
        batchnorm=batchnorm,
        max_memory_mb=max_memory_mb,
        fast=fast,
        antithetic=antithetic,
    )
    logits, labels = [], []
    # A DataLoader takes a seed from the global generator even when it does not shuffle.
    with torch.random.fork_rng([]):
        for x, y in batches(data):
            batch = sampler.logits(x, range(sampler.num_draws))
            if y is not None:
                if y.shape != batch.shape[1:-1]:
                    raise ValueError(
                        f"labels of shape {tuple(y.shape)} do not fit logits of shape "
                        f"{tuple(batch.shape[1:])}"
                    )
                # Bernoulli labels are floats in Pyro.
                whole = y.is_floating_point() and torch.equal(y, y.round())
                labels.append((y.long() if whole else y).reshape(-1).cpu())
            logits.append(batch.flatten(1, -2))
    joined = torch.cat(logits, 1)
    del logits
    return Prediction(joined, torch.cat(labels) if labels else None, origin=sampler.origin)
