"""The source of draws for each kind of model."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from bayes_avu._support.torch_internals import uncompiled
from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.core.sampling import Sampling
from bayes_avu.inference.base import Classifier
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.inference.private import private_copy
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.descriptors import Describer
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

    def logits(self, x: Tensor, draws: range, describer: Describer | None = None) -> Tensor:
        """`[draw, example, ..., class]`, on the CPU. `describer` is shown `mean_network`."""

    def mean_network(self) -> nn.Module:
        """The posterior means, or an ensemble's first member, for the caller alone."""

    def network(self, draw: int) -> nn.Module:
        """One draw as an ordinary network, for the caller alone."""


def _unwrapped(model: Any) -> Any:
    owner = getattr(model, "__self__", None)
    return owner if isinstance(owner, BayesianClassifier) else uncompiled(model)


def mean_network(model: Model) -> nn.Module:
    """As `Sampler.mean_network`, but with no draws made."""
    model = _unwrapped(model)
    if isinstance(model, BayesianClassifier):
        return private_copy(model.net)
    return make_sampler(model).mean_network()


def own_novelty(model: Model, given: Novelty | bool | None) -> Novelty | None:
    if given is None or given is True:
        return model.novelty if isinstance(model := _unwrapped(model), Classifier) else None
    return given or None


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
    model = uncompiled(model)
    sampling = (model.sampling if isinstance(model, Classifier) else Sampling()).but(**given)
    num_samples, seed, memory = sampling.num_samples, sampling.seed, sampling.max_memory_mb * 2**20
    if guide is not None:
        assert callable(model)
        return PyroSampler(model, guide, num_samples, seed, obs_site)
    if isinstance(model, BayesianClassifier):
        return PosteriorSampler(model, sampling, fast)
    if isinstance(model, list | tuple | nn.ModuleList):
        model = Ensemble(model)
    elif not isinstance(model, nn.Module):
        raise ValueError("predict needs a network, a list of them, or a Pyro model with guide=")
    ensemble = model if isinstance(model, Ensemble) else Ensemble([model])
    return EnsembleSampler(ensemble, num_samples, seed, int(memory))
