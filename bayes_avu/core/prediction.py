"""Monte Carlo predictions, the draws behind them, and the uncertainties that follow."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from bayes_avu.core import checks
from bayes_avu.core.checks import IGNORED, as_inputs, as_labels
from bayes_avu.core.choices import check_count
from bayes_avu.core.outcomes import Outcomes, join_columns, reduce_draws, require_labels
from bayes_avu.core.uncertainty import (
    at_least_float32,
    expected_entropy,
    log_probabilities,
)
from bayes_avu.errors import NonFiniteError, warn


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
        if wanted > self.count:
            warn(
                f"{wanted} draws were asked for, but there are only {self.count} samples; "
                "all of them are used"
            )
        if self.chains is None or wanted >= self.count:
            return range(min(wanted, self.count))
        return [index * self.count // wanted for index in range(wanted)]

    def thinned(self, wanted: int) -> Self:
        """The draws of `numbers`. Chains that would differ in length become one."""
        rows = list(self.numbers(wanted))
        if wanted >= self.count:
            return self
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


class LabelFigures:
    """What a prediction says of each label, in tensors that are shaped as the labels are.

    That is `[example]`; or with several labels for each, `[image, height, width]` or the like.

    Attributes:
        of_every_label: The figures in one row for each label, also for those that are missing.
    """

    labels: Tensor | None
    groups: Tensor | None
    shape: Any
    of_every_label: Any

    def __len__(self) -> int:
        return self.shape[0]

    def _group_of_each_label(self) -> Tensor:
        groups = torch.arange(len(self), device="cpu") if self.groups is None else self.groups
        return groups.repeat_interleave(self.shape[1:].numel())

    @cached_property
    def outcomes(self) -> Outcomes:
        """What metrics and rules read: a row for each known label. An example's form a group."""
        if len(self.shape) == 1:
            return self.of_every_label
        outcomes = replace(self.of_every_label, groups=self._group_of_each_label())
        return outcomes if outcomes.labels is None else outcomes[outcomes.labels != IGNORED]

    def _shaped(self, figure: Tensor) -> Tensor:
        return figure.view(self.shape).clone()

    @property
    def predicted(self) -> Tensor:
        """The most probable class."""
        return self._shaped(self.of_every_label.predicted).long()

    @property
    def confidence(self) -> Tensor:
        """The probability of the predicted class."""
        return self._shaped(self.of_every_label.confidence)

    @property
    def entropy(self) -> Tensor:
        """The entropy of the mean prediction, in nats."""
        return self._shaped(self.of_every_label.entropy)

    @property
    def mutual_information(self) -> Tensor:
        """`entropy` minus the mean of the draws' entropies, within views. Needs two draws."""
        return self._shaped(self.of_every_label.uncertainty("mutual_information"))

    def whole(self, max_wrong: float = 0.0) -> Outcomes:
        """One answer for each example, so that a rule decides whole images.

        It is right if at most the share `max_wrong` of its known labels is wrong. Its confidence
        and its entropy are the means over its labels.
        """
        right = None
        if self.labels is not None:
            known = (self.labels != IGNORED).view(len(self), -1)
            wrong = known & (self.predicted != self.labels).view(len(self), -1)
            right = wrong.sum(1) <= max_wrong * known.sum(1)
        confidence = self.confidence.view(len(self), -1).mean(1)
        entropy = self.entropy.view(len(self), -1).mean(1)
        return replace(Outcomes.of_answers(confidence, entropy, right), groups=self.groups)


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(LabelFigures):
    """Class logits for each draw and example, with optional labels. Immutable, on the CPU.

    Args:
        logits: `[draw, example, ..., class]`, or `[example, class]` for one draw. Never
            probabilities: those go through `Prediction.from_probs`.
        labels: `[example, ...]` class indices. Among an example's several, −100 is a missing one.
        novelty: `[example]`: how unlike the training data each input is. By default, the mean of
            `layer_novelty`.
        layer_novelty: `[example, layer]`: the same, at each layer that is watched.
        groups: `[example]` integers. Examples with the same number depend on each other, as one
            patient's images or one image's pixels do, so every bound counts them once.
        temperature: What a calibration has divided the logits by, or NaN if that is unknown.
        views: Draw d saw view `d % views`. The views' answers are joined by their geometric mean,
            and what differs between them is no mutual information.
        multi_label: Each label is a no or a yes, and `probs` gives only the yes.
    """

    logits: Tensor
    labels: Any = None
    _: KW_ONLY
    novelty: Any = None
    layer_novelty: Any = None
    groups: Any = None
    origin: DrawOrigin | None = None
    fitted_temperature: bool = False
    temperature: float = 1.0
    views: int = 1
    multi_label: bool = False

    def __post_init__(self) -> None:
        logits = at_least_float32(_cpu_copy(self.logits))
        labels = self.labels
        novelty = self.novelty
        views = self.views
        if logits.ndim < 2:
            raise ValueError(
                "logits must be [example, class] or [draw, example, ..., class]; "
                f"got {tuple(logits.shape)}"
            )
        logits = logits[None] if logits.ndim == 2 else logits
        draws, examples = logits.shape[:2]
        checks.check_logit_shape(logits)
        checks.check_logit_values(logits)
        check_count("views", views)
        if draws % views:
            raise ValueError(f"{views} views cannot share {draws} draws evenly")
        if labels is not None:
            labels = checks.fitted_to(_cpu_copy(as_labels(labels)), logits.shape[1:])
            known = labels if labels.ndim == 1 else labels * (labels != IGNORED)
            checks.check_label_range(known, logits.shape[-1])
        layer_novelty = _checked_novelty("layer_novelty", self.layer_novelty, examples, 2)
        if novelty is None and layer_novelty is not None:
            novelty = layer_novelty.mean(1)
        vars(self).update(
            logits=logits,
            labels=labels,
            novelty=_checked_novelty("novelty", novelty, examples, 1),
            layer_novelty=layer_novelty,
            groups=_checked_groups(self.groups, examples),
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
        shapes = {(part.num_draws, part.views, *part.logits.shape[2:]) for part in parts}
        if len(shapes) != 1:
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
            multi_label=parts[0].multi_label,
            **join_columns(columns),
        )

    def _columns(self) -> dict[str, Any]:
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
        return self.logits.shape[-1]

    @property
    def shape(self) -> torch.Size:
        """That of the labels."""
        return self.logits.shape[1:-1]

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.logits[0].contiguous().numpy().data)

    def flattened(self) -> "Prediction":
        """Each known label as an example of its own, in the group of the one that it came from."""
        if len(self.shape) == 1:
            return self
        groups = self._group_of_each_label()
        known = (
            torch.ones_like(groups).bool()
            if self.labels is None
            else self.labels.flatten() != IGNORED
        )
        examples = known.nonzero()[:, 0] // self.shape[1:].numel()
        columns = {
            name: column[examples] for name, column in self._columns().items() if name != "labels"
        }
        columns["groups"] = groups[known]
        if self.labels is not None:
            columns["labels"] = self.labels.flatten()[known]
        logits = self.logits.flatten(1, -2)[:, known]
        return replace(self, logits=logits, origin=None, multi_label=False, **columns)

    def of_label(self, index: int) -> "Prediction":
        """One of several labels as a task of its own, without the examples that lack it."""
        labels = None if self.labels is None else self.labels[:, index, None]
        return replace(self, logits=self.logits[:, :, index, None], labels=labels).flattened()

    def scaled(self, temperature: float) -> "Prediction":
        return self.with_logits(self.logits / temperature, temperature=temperature)

    def log_likelihoods(self) -> Tensor:
        """`[draw, example, ...]`, with 0 for a missing label."""
        labels = require_labels(self.labels).expand(self.num_draws, *self.shape)
        log_probs = log_probabilities(self.logits).gather(-1, labels.clamp_min(0)[..., None])
        return log_probs[..., 0] * (labels != IGNORED)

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
        chunks = self.logits.flatten(1, -2).split(size, dim=1)
        labels = [None] * len(chunks) if self.labels is None else self.labels.flatten().split(size)
        reduced = [
            reduce_draws(log_probabilities(logits), self.views, chunk_labels)
            for logits, chunk_labels in zip(chunks, labels, strict=True)
        ]
        probs, parts = zip(*reduced, strict=True)
        novelty = self.novelty
        if novelty is not None:
            novelty = novelty.repeat_interleave(self.shape[1:].numel())
        groups = self.groups if len(self.shape) == 1 else None
        outcomes = replace(Outcomes.concatenate(parts), novelty=novelty, groups=groups)
        return torch.cat(probs), outcomes

    @property
    def of_every_label(self) -> Outcomes:
        return self._reduced[1]

    @property
    def probs(self) -> Tensor:
        """`[example, ..., class]`: the mean of the draws' probabilities; across views, geometric.

        With `multi_label`, `[example, label]`.
        """
        probs = self._reduced[0].view(*self.shape, -1)
        return (probs[..., 1] if self.multi_label else probs).clone()

    @property
    def expected_entropy(self) -> Tensor:
        """The mean of the draws' entropies."""
        return torch.stack([expected_entropy(draw[None]) for draw in self.logits]).mean(0)


@dataclass(eq=False, repr=False)
class Maps(LabelFigures):
    """The figures of a prediction whose logits are too many to keep, such as large images'.

    Attributes:
        sample: The logits of a random choice of the labels. Temperatures are fitted on these.
    """

    of_every_label: Outcomes
    shape: torch.Size
    sample: Prediction
    groups = None

    def __post_init__(self) -> None:
        labels = self.of_every_label.labels
        self.labels = None if labels is None else labels.view(self.shape)
        for name in (
            "num_draws",
            "num_classes",
            "checksum",
            "origin",
            "temperature",
            "fitted_temperature",
        ):
            setattr(self, name, getattr(self.sample, name))

    @property
    def expected_entropy(self) -> Tensor:
        return self.entropy - self._shaped(self.of_every_label.mutual_information)

    def flattened(self) -> Prediction:
        return self.sample


class Scored(Protocol):
    """Any prediction, or its `Outcomes`."""

    @property
    def outcomes(self) -> Outcomes: ...

    def __len__(self) -> int: ...
