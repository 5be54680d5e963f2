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
from bayes_avu.prediction.pyro_draws import PyroDraws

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

    @abstractmethod
    def draws(self, sampling: Sampling, fast: bool = True) -> Draws:
        """Its draws under these settings. `predict` is the way to use them."""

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


def novelty_of(model: Model, given: Novelty | bool | None) -> Novelty | None:
    if given is None or given is True:
        return model.novelty if isinstance(model := _unwrapped(model), Drawable) else None
    return given or None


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
    obs_site: str | None = None,
    fast: bool = True,
    **given: Any,
) -> Draws:
    """`given` are fields of `Sampling`. Those left out or `None` are the model's own."""
    owner = getattr(model, "__self__", None)
    if isinstance(owner, Drawable) and guide == getattr(owner, "guide", None):
        model, guide = owner, None
    model = uncompiled(model)
    sampling = (model.sampling if isinstance(model, Drawable) else Sampling()).but(**given)
    if guide is not None:
        assert callable(model)
        return PyroDraws(model, guide, sampling.num_samples, sampling.seed, obs_site)
    if isinstance(model, Drawable):
        return model.draws(sampling, fast)
    if isinstance(model, list | tuple | nn.ModuleList):
        return EnsembleDraws(plain_networks(model), sampling)
    if not isinstance(model, nn.Module):
        raise ValueError("predict needs a network, a list of them, or a Pyro model with guide=")
    return EnsembleDraws(plain_networks([model]), sampling)
