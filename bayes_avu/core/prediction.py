"""Monte Carlo predictions and the uncertainties that follow from them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from bayes_avu.core import checks
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.uncertainty import (
    at_least_float32,
    check_uncertainty,
    entropy_of,
    log_mean_probabilities,
    log_probabilities,
)

_ELEMENTS_PER_CHUNK = 2**22


@dataclass(frozen=True)
class DrawOrigin:
    """Enough to make the weight draws behind a prediction again."""

    seed: int
    posterior_checksum: int
    antithetic: bool = False


def _own_copy(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().to("cpu", copy=True)
    return torch.tensor(array)


class Prediction:
    """Class logits for each draw and example, with optional labels. Immutable, on the CPU.

    Args:
        logits: `[draw, example, class]`, or `[example, class]` for one draw. Never probabilities:
            those go through `Prediction.from_probs`.
        labels: `[example]` class indices.
    """

    logits: Tensor
    labels: Tensor | None
    origin: DrawOrigin | None
    fitted_temperature: bool

    def __init__(
        self,
        logits: Any,
        labels: Any = None,
        *,
        origin: DrawOrigin | None = None,
        fitted_temperature: bool = False,
    ) -> None:
        logits = at_least_float32(_own_copy(logits))
        given_shape = tuple(logits.shape)
        if logits.ndim not in (2, 3):
            raise ValueError(
                f"logits must be [example, class] or [draw, example, class]; got {given_shape}"
            )
        checks.check_logit_shape(logits)
        checks.check_logit_values(logits)
        if labels is not None:
            labels = _own_copy(labels)
            if labels.shape != logits.shape[-2:-1]:
                raise ValueError(
                    f"labels of shape {tuple(labels.shape)} do not fit logits of shape "
                    f"{given_shape}; expected ({logits.shape[-2]},)"
                )
            checks.check_label_type(labels)
            labels = labels.long()
            checks.check_label_range(labels, logits.shape[-1])
        vars(self).update(
            logits=logits[None] if logits.ndim == 2 else logits,
            labels=labels,
            origin=origin,
            fitted_temperature=fitted_temperature,
        )

    @classmethod
    def from_probs(cls, probs: Any, labels: Any = None) -> "Prediction":
        """From `[draw?, example, class]` probabilities. An exact 0 counts as the tiniest float."""
        probs = at_least_float32(_own_copy(probs))
        if not ((probs >= 0).all() and ((probs.sum(-1) - 1).abs() < 0.02).all()):
            raise ValueError(
                "probabilities must be at least 0, free of NaN, and sum to 1 on the last axis"
            )
        return cls(probs.clamp_min(torch.finfo(probs.dtype).tiny).log(), labels)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Prediction is immutable; make a new one")

    def __len__(self) -> int:
        return self.logits.shape[1]

    def __getitem__(self, examples: slice | Tensor | list[int]) -> "Prediction":
        """The chosen examples, with all their draws."""
        return Prediction(
            self.logits[:, examples],
            None if self.labels is None else self.labels[examples],
            origin=self.origin,
            fitted_temperature=self.fitted_temperature,
        )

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

    @cached_property
    def _reduced(self) -> tuple[Tensor, Tensor]:
        """Log mean probabilities and expected entropy, without full-size temporaries."""
        chunk = math.ceil(_ELEMENTS_PER_CHUNK / (self.num_draws * self.num_classes))
        means, entropies = [], []
        for logits in self.logits.split(chunk, dim=1):
            log_probs = log_probabilities(logits)
            means.append(log_mean_probabilities(log_probs))
            entropies.append(entropy_of(log_probs).mean(0))
        return torch.cat(means), torch.cat(entropies)

    @cached_property
    def outcomes(self) -> Outcomes:
        """The per-example figures that metrics read."""
        log_mean, expected_entropy = self._reduced
        log_confidence, predicted = log_mean.max(-1)
        entropy = entropy_of(log_mean)
        log_likelihood = squared_error = None
        if self.labels is not None:
            log_likelihood = log_mean.gather(-1, self.labels[:, None])[:, 0]
            squared_error = self.probs.square().sum(-1) - 2 * log_likelihood.exp() + 1
        return Outcomes(
            num_draws=self.num_draws,
            num_classes=self.num_classes,
            predicted=predicted,
            confidence=log_confidence.exp().clamp_max(1),
            entropy=entropy,
            mutual_information=(entropy - expected_entropy).clamp_min(0),
            labels=self.labels,
            log_likelihood=log_likelihood,
            squared_error=squared_error,
        )

    @property
    def probs(self) -> Tensor:
        """`[example, class]`: the mean of the draws' probabilities."""
        return self._reduced[0].exp()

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
        return self._reduced[1].clone()

    @property
    def mutual_information(self) -> Tensor:
        """`[example]`: `entropy` minus `expected_entropy`. Needs at least two draws."""
        check_uncertainty("mutual_information", self.num_draws)
        return self.outcomes.mutual_information.clone()


Scored = Prediction | Outcomes
