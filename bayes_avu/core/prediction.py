"""Monte Carlo predictions, the draws behind them, and the uncertainties that follow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from bayes_avu.core import checks
from bayes_avu.core.checks import as_inputs, as_labels
from bayes_avu.core.outcomes import Outcomes, join_columns, reduce_draws
from bayes_avu.core.uncertainty import (
    at_least_float32,
    expected_entropy,
    log_probabilities,
)
from bayes_avu.errors import NonFiniteError


@dataclass(frozen=True, eq=False)
class Samples:
    """Draws that a seed cannot make again, on the CPU. Nothing may change their tensors.

    Attributes:
        tensors: `[draw, ...]`, by the name of the sample site.
        count: The number of draws.
        chains: How many Markov chains lie one after another on the draw axis, or `None` for
            independent draws.
        stats: `[draw]`: the sampler's statistics, by name.
        left_out: The sites that were too large to keep.
    """

    tensors: dict[str, Tensor]
    count: int
    chains: int | None = None
    stats: dict[str, Tensor] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()

    def at(self, number: int) -> dict[str, Tensor]:
        return {name: values[number] for name, values in self.tensors.items()}

    def numbers(self, wanted: int) -> Sequence[int]:
        """Which draws to use, for at most `wanted`: the first, or of chains evenly spaced ones."""
        if self.chains is None or wanted >= self.count:
            return range(min(wanted, self.count))
        return [index * self.count // wanted for index in range(wanted)]

    def thinned(self, wanted: int) -> Self:
        """The draws of `numbers`. Chains that would differ in length become one."""
        if wanted >= self.count:
            return self
        rows = list(self.numbers(wanted))
        return replace(
            self,
            tensors={name: values[rows] for name, values in self.tensors.items()},
            count=wanted,
            chains=1 if self.chains and wanted % self.chains else self.chains,
            stats={name: values[rows] for name, values in self.stats.items()},
        )


_ELEMENTS_PER_CHUNK = 2**22
_BY_EXAMPLE = ("labels", "novelty", "layer_novelty", "groups")


@dataclass(frozen=True)
class DrawOrigin:
    """What lies behind a prediction's draws, for `to_arviz`.

    Attributes:
        samples: The latent values of each draw, where a seed cannot make them again.
        beta: The weight of the AvUC term in their training, if it is known.
        model: A user's own Pyro model, to draw from its prior.
        obs_site: That model's label site.
        inputs: Those of the first few examples, to predict from the prior.
    """

    seed: int
    posterior_checksum: int
    antithetic: bool = False
    samples: Samples | None = field(default=None, compare=False, repr=False)
    beta: float | None = field(default=None, compare=False)
    model: Callable | None = field(default=None, compare=False, repr=False)
    obs_site: str | None = field(default=None, compare=False, repr=False)
    inputs: Tensor | None = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle gets no inputs, which may be private, and no model, which may be a closure."""
        return vars(self) | {"model": None, "inputs": None}


def _cpu_copy(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().to("cpu", copy=True)
    return as_inputs(array).clone()


def _checked_novelty(name: str, values: Any, examples: int, ndim: int) -> Tensor | None:
    if values is None:
        return None
    values = _cpu_copy(values).float()
    if values.ndim != ndim or len(values) != examples or values.numel() == 0:
        raise ValueError(
            f"{name} must be {'[example]' if ndim == 1 else '[example, layer]'} for {examples} "
            f"examples; got {tuple(values.shape)}"
        )
    if not values.isfinite().all():
        raise NonFiniteError(f"{name} contains NaN or infinity")
    return values


def _checked_groups(groups: Any, examples: int) -> Tensor | None:
    if groups is None:
        return None
    groups = _cpu_copy(groups)
    if groups.shape != (examples,) or groups.is_floating_point():
        raise ValueError(
            f"groups must be [example] integers for {examples} examples; "
            f"got {groups.dtype} of shape {tuple(groups.shape)}"
        )
    return groups.long()


@dataclass(init=False, repr=False, eq=False)
class Prediction:
    """Class logits for each draw and example, with optional labels. Immutable, on the CPU.

    Args:
        logits: `[draw, example, class]`, or `[example, class]` for one draw. Never probabilities:
            those go through `Prediction.from_probs`.
        labels: `[example]` class indices.
        novelty: `[example]`: how unlike the training data each input is. By default, the mean of
            `layer_novelty`.
        layer_novelty: `[example, layer]`: the same, at each layer that is watched.
        groups: `[example]` integers. Examples with the same number depend on each other, as one
            patient's images or one image's pixels do, so every bound counts them once.
        temperature: What a calibration has divided the logits by, or NaN if that is unknown.
        views: Draw d saw view `d % views`. The views' answers are joined by their geometric mean,
            and what differs between them is no mutual information.
    """

    logits: Tensor
    labels: Tensor | None
    novelty: Tensor | None
    layer_novelty: Tensor | None
    groups: Tensor | None
    origin: DrawOrigin | None
    fitted_temperature: bool
    temperature: float
    views: int

    def __init__(
        self,
        logits: Any,
        labels: Any = None,
        *,
        novelty: Any = None,
        layer_novelty: Any = None,
        groups: Any = None,
        origin: DrawOrigin | None = None,
        fitted_temperature: bool = False,
        temperature: float = 1.0,
        views: int = 1,
    ) -> None:
        logits = at_least_float32(_cpu_copy(logits))
        given_shape = tuple(logits.shape)
        if logits.ndim not in (2, 3):
            raise ValueError(
                f"logits must be [example, class] or [draw, example, class]; got {given_shape}"
            )
        checks.check_logit_shape(logits)
        checks.check_logit_values(logits)
        checks.check_count("views", views)
        if (draws := len(logits) if logits.ndim == 3 else 1) % views:
            raise ValueError(f"{views} views cannot share {draws} draws evenly")
        if labels is not None:
            labels = as_labels(labels).detach().to("cpu", copy=True)
            if labels.shape == (logits.shape[-2], 1):
                labels = labels[:, 0]
            if labels.shape != logits.shape[-2:-1]:
                raise ValueError(
                    f"labels of shape {tuple(labels.shape)} do not fit logits of shape "
                    f"{given_shape}; expected ({logits.shape[-2]},)"
                )
            checks.check_label_range(labels, logits.shape[-1])
        layer_novelty = _checked_novelty("layer_novelty", layer_novelty, logits.shape[-2], 2)
        if novelty is None and layer_novelty is not None:
            novelty = layer_novelty.mean(1)
        vars(self).update(
            logits=logits[None] if logits.ndim == 2 else logits,
            labels=labels,
            novelty=_checked_novelty("novelty", novelty, logits.shape[-2], 1),
            layer_novelty=layer_novelty,
            groups=_checked_groups(groups, logits.shape[-2]),
            origin=origin,
            fitted_temperature=fitted_temperature,
            temperature=temperature,
            views=int(views),
        )

    @classmethod
    def from_probs(cls, probs: Any, labels: Any = None) -> "Prediction":
        """From `[draw?, example, class]` probabilities. An exact 0 counts as the tiniest float."""
        probs = at_least_float32(_cpu_copy(probs))
        if not ((probs >= 0).all() and ((probs.sum(-1) - 1).abs() < 0.02).all()):
            raise ValueError(
                "probabilities must be at least 0, free of NaN, and sum to 1 on the last axis"
            )
        return cls(probs.clamp_min(torch.finfo(probs.dtype).tiny).log(), labels)

    @classmethod
    def concatenate(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """The examples of all parts, in order. They need the same draws, classes and columns.

        Equal numbers in the parts' `groups` name the same group.
        """
        if len(shapes := {(part.num_draws, part.views, part.num_classes) for part in parts}) != 1:
            raise ValueError(
                "concatenate needs one or more predictions with the same numbers of draws, views "
                f"and classes; got {sorted(shapes)}"
            )
        columns = [part._columns() for part in parts]
        temperatures = {part.temperature for part in parts}
        return cls(
            torch.cat([part.logits for part in parts], 1),
            origin=parts[0].origin if len({part.origin for part in parts}) == 1 else None,
            fitted_temperature=any(part.fitted_temperature for part in parts),
            temperature=temperatures.pop() if len(temperatures) == 1 else math.nan,
            views=parts[0].views,
            **join_columns(columns),
        )

    def _columns(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in _BY_EXAMPLE if vars(self)[name] is not None}

    def with_labels(self, labels: Any) -> "Prediction":
        """The same prediction, with these `[example]` labels, or with none."""
        return replace(self, labels=labels)

    def with_groups(self, groups: Any) -> "Prediction":
        """The same prediction, with these `[example]` groups, or with none."""
        return replace(self, groups=groups)

    def with_logits(
        self, logits: Any, *, fitted_temperature: bool = False, temperature: float = math.nan
    ) -> "Prediction":
        """The same examples, with other logits. This is how a calibration is applied.

        Args:
            temperature: What these logits are the present ones divided by.
        """
        total = self.temperature * temperature
        return replace(
            self, logits=logits, fitted_temperature=fitted_temperature, temperature=total
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Prediction is immutable; make a new one")

    def __len__(self) -> int:
        return self.logits.shape[1]

    def __getitem__(self, examples: slice | Tensor | list[int]) -> "Prediction":
        """The chosen examples, with all their draws."""
        columns = {name: column[examples] for name, column in self._columns().items()}
        origin = self.origin
        if origin is not None and origin.inputs is not None:
            rows = torch.arange(len(self), device="cpu")[examples]
            rows = rows[(rows < len(origin.inputs)).cumprod(0).bool()]
            origin = replace(origin, inputs=origin.inputs[rows] if len(rows) else None)
        return replace(self, logits=self.logits[:, examples], origin=origin, **columns)

    def __repr__(self) -> str:
        return (
            f"Prediction({self.num_draws} draws, {len(self)} examples, {self.num_classes} classes, "
            f"{'unlabelled' if self.labels is None else 'labelled'})"
        )

    @property
    def num_draws(self) -> int:
        return self.logits.shape[0]

    @property
    def num_classes(self) -> int:
        return self.logits.shape[2]

    @property
    def novelty_by_layer(self) -> Tensor | None:
        """`layer_novelty`, or else `novelty` as the one layer of `[example, 1]`."""
        if self.layer_novelty is None and self.novelty is not None:
            return self.novelty[:, None]
        return self.layer_novelty

    @cached_property
    def _reduced(self) -> tuple[Tensor, Outcomes]:
        """`reduce_draws`, a chunk at a time."""
        size = math.ceil(_ELEMENTS_PER_CHUNK / (self.num_draws * self.num_classes))
        chunks = self.logits.split(size, dim=1)
        labels = [None] * len(chunks) if self.labels is None else self.labels.split(size)
        reduced = [
            reduce_draws(log_probabilities(logits), self.views, chunk_labels)
            for logits, chunk_labels in zip(chunks, labels, strict=True)
        ]
        probs, parts = zip(*reduced, strict=True)
        outcomes = replace(Outcomes.concatenate(parts), novelty=self.novelty, groups=self.groups)
        return torch.cat(probs), outcomes

    @property
    def outcomes(self) -> Outcomes:
        """The per-example figures that metrics and rules read."""
        return self._reduced[1]

    @property
    def probs(self) -> Tensor:
        """`[example, class]`: the mean of the draws' probabilities; across views, geometric."""
        return self._reduced[0].clone()

    @property
    def predicted(self) -> Tensor:
        """`[example]`: the most probable class."""
        return self.outcomes.predicted.clone()

    @property
    def confidence(self) -> Tensor:
        """`[example]`: the probability of the predicted class."""
        return self.outcomes.confidence.clone()

    @property
    def entropy(self) -> Tensor:
        """`[example]`: the entropy of `probs`, in nats."""
        return self.outcomes.entropy.clone()

    @property
    def expected_entropy(self) -> Tensor:
        """`[example]`: the mean of the draws' entropies."""
        return torch.stack([expected_entropy(draw) for draw in self.logits]).mean(0)

    @property
    def mutual_information(self) -> Tensor:
        """`[example]`: `entropy` minus `expected_entropy`, within views. Needs two draws a view."""
        return self.outcomes.uncertainty("mutual_information").clone()


Scored = Prediction | Outcomes
