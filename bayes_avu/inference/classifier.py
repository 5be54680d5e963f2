"""Any network as a Pyro model, with a mean-field Normal guide."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from bayes_avu._support.pyro_internals import announce_parameters, is_only_scoring, refuse_jit
from bayes_avu._support.torch_internals import batch_norm_layers, is_transformed
from bayes_avu.core import checks
from bayes_avu.core.choices import DEFAULT_INIT_SCALE, DEFAULT_KL_WEIGHT, DEFAULT_PRIOR_SCALE
from bayes_avu.core.conversion import IGNORED, as_inputs, as_labels, fitted_to
from bayes_avu.core.sampling import Sampling
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.inference.selection import Selection, bayesian_names, select_names
from bayes_avu.inference.weights import (
    MeanFieldDraws,
    WeightPosterior,
    WeightPrior,
    raw_from_scale,
    scale_from_raw,
)
from bayes_avu.networks.copies import copy_network, private_copy
from bayes_avu.networks.functional import refuse_reentrant_checkpoints, run_with
from bayes_avu.networks.replay import run_particle, sharing_backbones
from bayes_avu.prediction.batchnorm import ReferenceInputs
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.prediction.draws import Draws
from bayes_avu.prediction.label_site import DATA_SHARE
from bayes_avu.prediction.posterior_draws import PosteriorDraws
from bayes_avu.prediction.snapshot import WeightDraws

LABEL_SITE = "obs"


def _is_learning() -> bool:
    if torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    return torch.is_grad_enabled() and not is_transformed() and not is_only_scoring()


class BayesianClassifier(Classifier):
    """A mean-field Normal posterior over the weights of a copy of `net`.

    `model` and `guide` are ordinary Pyro callables, with a sample site for each Bayesian tensor,
    named as in `net.named_parameters()`, and the labels at `obs`. All parameters exist from the
    start and belong to this module, never to Pyro's parameter store.

    Args:
        net: Maps `[example, ...]` inputs to `[example, ..., class]` logits. It is left untouched.
        dataset_size: The number of training examples, to which each batch is scaled up.
        prior_scale: The standard deviation of each weight's Normal prior.
        moped_delta: For a pretrained `net`: centre the prior on its weights w, and start the
            posterior scale at `moped_delta` × |w|. Otherwise the prior is centred on 0.
        kl_weight: The factor on the KL term. 1 is the exact ELBO.
        select: The Bayesian parameters: names of parameters or modules, globs, or a test of a
            parameter's name. By default, all trainable ones outside normalisation layers. The
            others are trained as point estimates.
        init_scale: The posterior scale at the start, without `moped_delta`.
        moped_select: The Bayesian tensors whose scale `moped_delta` sets, named as in `select`;
            by default all. The others start at `init_scale`, and their prior is still centred on w.

    Attributes:
        net: The copy. Its Bayesian parameters are the posterior means.
        bayesian_names: The names of those parameters.
        generator: Set it, and training takes its noise from there and not from torch's global one.
    """

    generator: torch.Generator | None = None

    def __init__(
        self,
        net: nn.Module,
        *,
        dataset_size: int,
        prior_scale: float = DEFAULT_PRIOR_SCALE,
        moped_delta: float | None = None,
        kl_weight: float = DEFAULT_KL_WEIGHT,
        select: Selection | None = None,
        init_scale: float = DEFAULT_INIT_SCALE,
        moped_select: Selection | None = None,
    ) -> None:
        super().__init__()
        checks.check_count("dataset_size", dataset_size)
        scales = {"prior_scale": prior_scale, "moped_delta": moped_delta, "init_scale": init_scale}
        for name, value in scales.items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite; got {value}")
        if not 0 <= kl_weight < math.inf:
            raise ValueError(f"kl_weight must be finite and at least 0; got {kl_weight}")
        if moped_select is not None and moped_delta is None:
            raise ValueError("moped_select chooses where moped_delta applies; give moped_delta too")
        if any(map(nn.parameter.is_lazy, net.parameters())):
            raise ValueError("the network has lazy parameters; call it once on a batch first")

        self.dataset_size, self.kl_weight = int(dataset_size), float(kl_weight)
        self.prior_scale, self.moped_delta = float(prior_scale), moped_delta
        self.net = copy_network(net)
        self._batch_norms = batch_norm_layers(self.net)
        self._frozen: tuple[str, ...] = ()
        self._graph_checked = False
        self.train()
        self.bayesian_names = bayesian_names(self.net, select)
        self.raw_scales = nn.ParameterList()
        # Their buffers are None where the prior has the mean 0, or the scale `prior_scale`.
        self.prior_means, self.prior_raw_scales = nn.Module(), nn.Module()
        by_moped = select_names(self.bayesian_names, "*" if moped_select is None else moped_select)
        for index, (name, mean) in enumerate(self.means().items()):
            start = mean.requires_grad_().detach()
            if moped_delta is None or name not in by_moped:
                scale = torch.full_like(start, init_scale)
            else:
                scale = moped_delta * start.abs()
            self.raw_scales.append(raw_from_scale(scale).to(start.dtype))
            self.prior_means.register_buffer(str(index), start.clone() if moped_delta else None)
            self.prior_raw_scales.register_buffer(str(index), None)
        self.reference = ReferenceInputs()
        tensors = self.net.state_dict(keep_vars=True).values()
        self._has_ties = len(set(map(id, tensors))) < len(tensors)

    @property
    def frozen_batch_norms(self) -> tuple[str, ...]:
        """The names in `net` of the BatchNorm layers that keep their running statistics.

        A layer is frozen by being in evaluation mode while the network, or another of its
        BatchNorm layers, is in training mode. It stays so through `bnn.eval()` and `bnn.train()`,
        until its own `train()` is called or other names are assigned here.
        """
        layers = batch_norm_layers(self.net)
        if self.net.training or any(layer.training for layer in layers.values()):
            return tuple(name for name, layer in layers.items() if not layer.training)
        return tuple(name for name in self._frozen if name in layers)

    @frozen_batch_norms.setter
    def frozen_batch_norms(self, names: Iterable[str]) -> None:
        layers, frozen = batch_norm_layers(self.net), set(names)
        if unknown := frozen - set(layers):
            raise ValueError(f"the network has no BatchNorm layer called {min(unknown)!r}")
        self._frozen = tuple(name for name in layers if name in frozen)
        for name, layer in layers.items():
            layer.train(self.net.training and name not in frozen)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of every layer but the `frozen_batch_norms`."""
        self._frozen = self.frozen_batch_norms
        super().train(mode)
        for name in self._frozen:
            self.net.get_submodule(name).eval()
        return self

    def means(self) -> dict[str, nn.Parameter]:
        """The posterior mean of each Bayesian tensor, by name."""
        return {name: self.net.get_parameter(name) for name in self.bayesian_names}

    def scales(self) -> dict[str, Tensor]:
        """The posterior standard deviation of each Bayesian tensor, by name."""
        return dict(zip(self.bayesian_names, map(scale_from_raw, self.raw_scales), strict=True))

    def weight_draws(self) -> WeightDraws:
        """How the weights scatter about `means`."""
        return MeanFieldDraws(list(self.raw_scales))

    def draws(self, sampling: Sampling, fast: bool = True) -> Draws:
        return PosteriorDraws(self, sampling, fast)

    def mean_network(self) -> nn.Module:
        return private_copy(self.net)

    def posteriors(self) -> dict[str, WeightPosterior]:
        """The guide's distribution at each site."""
        scales = self.scales()
        return {
            name: WeightPosterior.over(mean, scales[name], self.generator)
            for name, mean in self.means().items()
        }

    def priors(self) -> dict[str, WeightPrior]:
        """The model's distribution at each site."""
        priors = {}
        for index, name in enumerate(self.bayesian_names):
            mean = getattr(self.prior_means, str(index))
            raw = getattr(self.prior_raw_scales, str(index))
            scale = self.prior_scale if raw is None else scale_from_raw(raw)
            priors[name] = WeightPrior.over(self.raw_scales[index], mean, scale)
        return priors

    def posterior_as_prior(
        self, *, dataset_size: int, kl_weight: float | None = None
    ) -> "BayesianClassifier":
        """A new classifier that starts at this posterior, and has it as its prior.

        Training it on new examples alone approximates training on the old and the new together
        (Nguyen et al. 2018, variational continual learning). Point estimates have no prior, so
        nothing holds them to the old data: freeze them if they must not move. The calibration and
        the deferral rule do not carry over, since they were fitted to this posterior.

        Args:
            dataset_size: The number of new examples.
            kl_weight: By default this classifier's, with which old and new examples weigh the same.
        """
        new = BayesianClassifier(
            self.net,
            dataset_size=dataset_size,
            prior_scale=self.prior_scale,
            kl_weight=self.kl_weight if kl_weight is None else kl_weight,
            select=set(self.bayesian_names).__contains__,
        )
        for index, (mean, raw) in enumerate(
            zip(self.means().values(), self.raw_scales, strict=True)
        ):
            new.raw_scales[index].detach().copy_(raw.detach())
            setattr(new.prior_means, str(index), mean.detach().clone())
            setattr(new.prior_raw_scales, str(index), raw.detach().clone())
        new.frozen_batch_norms = self.frozen_batch_norms
        new.reference = copy_network(self.reference)
        new.sampling, new.preprocessing = self.sampling, self.preprocessing
        new.novelty = self.novelty
        new.class_names = None if self.class_names is None else list(self.class_names)
        return new

    def kl(self) -> Tensor:
        """KL(posterior ‖ prior), summed over every Bayesian weight, before `kl_weight`."""
        priors = self.priors()
        return torch.stack([q.kl(priors[name]) for name, q in self.posteriors().items()]).sum()

    def set_reference(self, inputs: Tensor | None) -> None:
        """Fix the `[example, ...]` inputs from which `predict` estimates BatchNorm statistics.

        A few hundred shuffled training inputs are enough. `None` drops them, and lets training
        collect its own again.
        """
        if inputs is not None:
            inputs = as_inputs(inputs)
            checks.check_inputs(inputs)
            if len(inputs) < 2:
                raise ValueError("BatchNorm statistics need at least 2 reference inputs; got 1")
        self.reference.fix(inputs)

    def forward(self, x: Any) -> Tensor:
        """`[example, ..., class]` logits of one fresh draw. For answers, use `predict`."""
        x = self._receive(x)
        return self._logits(x, {name: q.rsample() for name, q in self.posteriors().items()})

    def guide(self, x: Any, y: Any = None) -> None:
        """Sample each Bayesian tensor from the posterior."""
        refuse_jit()
        means = ((f"net.{name}", self.net.get_parameter(name)) for name in self.bayesian_names)
        announce_parameters(self, means)
        announce_parameters(self, self.raw_scales.named_parameters("raw_scales"))
        with self._kl_weighting():
            for name, posterior in self.posteriors().items():
                pyro.sample(name, posterior)

    def model(self, x: Any, y: Any = None) -> Tensor:
        """Sample the weights from the prior and observe `y`. Returns the logits.

        Both may be tensors, arrays, tables or lists. A label of −100 counts for nothing.
        """
        x = self._receive(x)
        with self._kl_weighting():
            weights = {name: pyro.sample(name, prior) for name, prior in self.priors().items()}
        point_estimates = (
            (f"net.{name}", p) for name, p in self.net.named_parameters() if name not in weights
        )
        announce_parameters(self, point_estimates)

        first = self.bayesian_names[0]
        particle_shape = weights[first].shape[: weights[first].ndim - self.raw_scales[0].ndim]
        if particle_shape:
            # One at a time: BatchNorm cannot update its buffers under vmap.
            flat = {name: w.flatten(0, len(particle_shape) - 1) for name, w in weights.items()}
            with sharing_backbones():
                each = [
                    self._logits(x, {name: w[particle] for name, w in flat.items()})
                    for particle in range(particle_shape.numel())
                ]
            shape = each[0].shape
            # A trailing 1 is the place that plates keep free for the examples.
            logits = (
                torch.stack(each).reshape(particle_shape + shape).squeeze(len(particle_shape) - 1)
            )
        else:
            logits = self._logits(x, weights)
            shape = logits.shape

        likelihood = dist.Categorical(logits=logits, validate_args=False)
        if y is not None:
            y = fitted_to(as_labels(y), shape).to(logits.device)
            counted, readable = y != IGNORED, checks.can_read_freely(y)
            if not (readable and counted.all()):
                likelihood, y = likelihood.mask(counted), y * counted
            if readable:
                checks.check_label_range(y, shape[-1])
        likelihood = likelihood.to_event(len(shape) - 2)
        share = {DATA_SHARE: len(x) / self.dataset_size}
        examples = pyro.plate("data", len(x), dim=-1, device=x.device)
        with examples, poutine.scale(scale=self.dataset_size / len(x)):
            pyro.sample(LABEL_SITE, likelihood, obs=y, infer=share)
        return logits

    def _kl_weighting(self) -> AbstractContextManager:
        return poutine.scale(scale=self.kl_weight) if self.kl_weight else poutine.mask(mask=False)

    def _receive(self, given: Any) -> Tensor:
        x = as_inputs(given)
        checks.check_inputs(x)
        if x is not given:
            like = self.raw_scales[0]
            x = x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)
        if _is_learning():
            self._frozen = self.frozen_batch_norms  # Remembered in case `net.eval()` comes next.
            if any(layer.training for layer in self._batch_norms.values()):
                self.reference.observe(x)
        return x

    def _logits(self, x: Tensor, weights: dict[str, Tensor]) -> Tensor:
        draw = {
            name: weights[name].to(raw.dtype)
            for name, raw in zip(self.bayesian_names, self.raw_scales, strict=True)
        }
        state = dict(draw)
        if not _is_learning():
            # A loss on held-out data must leave no trace of it in the running statistics.
            state |= {name: buffer.clone() for name, buffer in self.net.named_buffers()}
        logits = run_particle(
            self.net, draw, x, partial(run_with, self.net, state, x, self._has_ties)
        )
        checks.check_network_output(logits, len(x))
        if checks.can_read_freely(logits):
            checks.check_logit_values(logits)
        if not (self._graph_checked or torch.compiler.is_compiling()) and logits.requires_grad:
            refuse_reentrant_checkpoints(logits)
            self._graph_checked = True
        return at_least_float32(logits)
