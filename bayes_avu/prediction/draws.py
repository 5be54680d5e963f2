"""Sources of numbered draws. Prediction knows a model only through these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from bayes_avu._support.torch_internals import uncompiled
from bayes_avu.core.prediction import DrawOrigin
from bayes_avu.core.sampling import Sampling
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.ensemble_draws import EnsembleDraws
from bayes_avu.prediction.latents import GivenSamples, OtherDraws
from bayes_avu.prediction.pyro_draws import PyroDraws
from bayes_avu.prediction.views import with_views

Model = nn.Module | Sequence[nn.Module] | Callable[..., Any]


class Draws(Protocol):
    """A source of numbered draws: a posterior, an ensemble, or a Pyro model with its guide."""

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


class Drawable(nn.Module, ABC):
    """A module that makes its own draws."""

    sampling: Sampling = Sampling()
    novelty: Novelty | None = None
    beta: float | None = None

    @abstractmethod
    def draws(self, sampling: Sampling, fast: bool = True) -> Draws:
        """Its draws under these settings. `predict` is the way to use them."""

    def draws_from(self, other: OtherDraws, sampling: Sampling, fast: bool) -> Draws:
        """Its draws, with the weights from a guide or from samples."""
        raise ValueError(
            f"guide= and samples= need a BayesianClassifier or a Pyro model; got an instance of "
            f"{type(self).__name__}"
        )

    @abstractmethod
    def mean_network(self) -> nn.Module:
        """A copy of its posterior means, or of an ensemble's first member, in evaluation mode."""


def _unwrapped(model: Any) -> Any:
    owner = getattr(model, "__self__", None)
    return owner if isinstance(owner, Drawable) else uncompiled(model)


def mean_network(model: Model) -> nn.Module:
    """As `Draws.mean_network`, but with no draws made."""
    model = _unwrapped(model)
    return model.mean_network() if isinstance(model, Drawable) else draws_of(model).mean_network()


def _is_own_guide(model: Any, guide: Callable | None) -> bool:
    owner = _unwrapped(model)
    return isinstance(owner, Drawable) and guide == getattr(owner, "guide", None)


def novelty_of(
    model: Model,
    given: Novelty | bool | None,
    guide: Callable | None = None,
    samples: GivenSamples | None = None,
) -> Novelty | None:
    """The model's own describes its own posterior means, so other draws do not get it."""
    if given is not None and given is not True:
        return given or None
    if samples is not None or not (guide is None or _is_own_guide(model, guide)):
        return None
    return model.novelty if isinstance(model := _unwrapped(model), Drawable) else None


def plain_networks(members: Sequence[nn.Module] | nn.ModuleList) -> nn.ModuleList:
    if not len(members):
        raise ValueError("an ensemble needs at least one network")
    if any(isinstance(member, Drawable) for member in members):
        raise ValueError("the members of an ensemble must be ordinary networks")
    return nn.ModuleList(members)


def draws_of(
    model: Model,
    *,
    guide: Callable[..., Any] | None = None,
    samples: GivenSamples | None = None,
    inputs: Tensor | None = None,
    obs_site: str | None = None,
    fast: bool = True,
    **given: Any,
) -> Draws:
    """`given` are fields of `Sampling`. Those left out or `None` are the model's own.

    `inputs` is a batch on which to run a guide, or to find the sites of a Pyro model.
    """
    if guide is not None and samples is not None:
        raise ValueError("give guide= or samples=, and not both")
    owner = _unwrapped(model)
    if _is_own_guide(owner, guide):
        model, guide = owner, None
    elif isinstance(owner, Drawable) and model == getattr(owner, "model", None):
        if guide is None and samples is None:
            raise ValueError("a Pyro model needs guide= or samples=; or pass the classifier itself")
        model = owner
    model = uncompiled(model)
    sampling = (model.sampling if isinstance(model, Drawable) else Sampling()).but(**given)
    other = None
    if guide is not None or samples is not None:
        other = OtherDraws(guide, samples, inputs, given.get("num_samples") is None, obs_site)
    return with_views(_source(model, other, sampling, fast), sampling)


def _source(model: Any, other: OtherDraws | None, sampling: Sampling, fast: bool) -> Draws:
    if isinstance(model, Drawable):
        return (
            model.draws(sampling, fast)
            if other is None
            else model.draws_from(other, sampling, fast)
        )
    if other is not None:
        if not callable(model):
            raise ValueError("guide= and samples= need a BayesianClassifier or a Pyro model")
        return PyroDraws(model, other, sampling)
    if isinstance(model, list | tuple | nn.ModuleList):
        return EnsembleDraws(plain_networks(model), sampling)
    if not isinstance(model, nn.Module):
        raise ValueError(
            "predict needs a network, a list of them, or a Pyro model with guide= or samples="
        )
    return EnsembleDraws(plain_networks([model]), sampling)
