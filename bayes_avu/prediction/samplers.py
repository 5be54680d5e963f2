"""The source of draws for each kind of model."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.core.sampling import Sampling
from bayes_avu.inference.base import Classifier
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.prediction.ensemble_sampler import EnsembleSampler
from bayes_avu.prediction.posterior_sampler import PosteriorSampler
from bayes_avu.prediction.pyro_sampler import PyroSampler

Model = nn.Module | Sequence[nn.Module] | Callable[..., Any]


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
