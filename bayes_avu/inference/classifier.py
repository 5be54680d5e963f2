"""Any network as a Pyro model, with a mean-field Normal guide."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, get_args

import pyro
import torch
from pyro.infer.autoguide import init_to_median
from torch import Tensor, nn
from torch.distributions import Distribution

from bayes_avu._support.pyro_internals import Site, announce_parameters, is_in_svi_step, refuse_jit
from bayes_avu._support.torch_internals import batch_norm_layers, is_transformed
from bayes_avu.core import checks
from bayes_avu.core.choices import DEFAULT_INIT_SCALE, DEFAULT_KL_WEIGHT, DEFAULT_PRIOR_SCALE
from bayes_avu.core.conversion import as_inputs
from bayes_avu.core.samples import Samples
from bayes_avu.core.sampling import Sampling
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.errors import PosteriorWarning
from bayes_avu.inference.likelihood import logits_of_particles, observe
from bayes_avu.inference.noise import Drawn, Noise, PerExampleNoise
from bayes_avu.inference.priors import GivenPriors, Prior, is_unbounded, scale_site
from bayes_avu.inference.selection import Selection, bayesian_names, select_names
from bayes_avu.inference.tempering import GUIDE_OF, Tempering, weighted
from bayes_avu.inference.weights import (
    MeanFieldDraws,
    WeightPosterior,
    WeightPrior,
    raw_from_scale,
    scale_from_raw,
)
from bayes_avu.networks.copies import copy_network, private_copy
from bayes_avu.networks.functional import refuse_reentrant_checkpoints, run_with
from bayes_avu.networks.replay import run_particle
from bayes_avu.prediction.batchnorm import ReferenceInputs
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.prediction.draws import Draws
from bayes_avu.prediction.ensemble_draws import DROPOUTS
from bayes_avu.prediction.guide_draws import OtherPosterior, SampleDraws
from bayes_avu.prediction.latents import RECORDED_BYTES, GivenSamples, OtherDraws
from bayes_avu.prediction.posterior_draws import PosteriorDraws
from bayes_avu.prediction.pyro_draws import PyroDraws
from bayes_avu.prediction.snapshot import WeightDraws, checksum

# All else that a `Classifier` holds was fitted to one posterior.
_LASTING = {"class_names", "preprocessing"}


def _takes_gradients() -> bool:
    return torch.is_grad_enabled() and (torch.compiler.is_compiling() or not is_transformed())


class BayesianClassifier(Classifier):
    """A copy of `net` as a Pyro model, with a mean-field Normal posterior over its weights.

    `model` and `guide` are ordinary Pyro callables, with a sample site for each Bayesian tensor,
    named as in `net.named_parameters()`, and the labels at `obs`. All parameters exist from the
    start and belong to this module, never to Pyro's parameter store. Any other guide, and MCMC,
    run on `model` too.

    **By default the posterior is tempered:** it aims at prior × likelihood^(1 / `kl_weight`), as if
    each example had been seen ten times. For Bayes' rule, pass `kl_weight=1` and use β = 0.

    Args:
        net: Maps `[example, ...]` inputs to `[example, ..., class]` logits. It is left untouched.
        dataset_size: The number of training examples, to which each batch is scaled up.
        prior: A distribution for every weight, or a mapping to distributions from patterns as in
            `select`. Where patterns overlap, the narrowest wins.
        prior_scale: The standard deviation of the Normal prior of each tensor that `prior` does not
            name. A distribution here, or a mapping like `prior`, makes the prior hierarchical: each
            tensor gets a latent scale at the site `<name>_prior_scale`, which multiplies its prior.
        moped_delta: For a pretrained `net`: centre the prior on its weights w, and start the
            posterior scale at `moped_delta` × |w|. Otherwise the prior is centred on 0.
        kl_weight: The factor on the KL term. Every guide, and MCMC, aims at the same posterior.
        select: The Bayesian parameters: names of parameters or modules, globs, or a test of a
            parameter's name. By default, all trainable ones outside normalisation layers. The
            others are trained as point estimates.
        init_scale: The posterior scale at the start, without `moped_delta`.
        moped_select: The Bayesian tensors whose scale `moped_delta` sets, named as in `select`;
            by default all. The others start at `init_scale`, and their prior is still centred on w.
        noise: How training with `guide` draws. `shared` is one draw a batch. `flipout` and `local`
            give each example its own in linear and convolutional layers, for steadier gradients.

    Attributes:
        net: The copy. Its Bayesian parameters are the posterior means.
        bayesian_names: The names of those parameters.
        generator: Set it, and training takes its noise from there and not from torch's global one.
        noise_names: The name that seeds a tensor's draws, where its library has since renamed it.
        samples: The draws that it predicts from, if it came from `with_draws`.
        beta: The weight of the AvUC term in its last step with `AvUCElbo`, if there was one.
    """

    generator: torch.Generator | None = None
    samples: Samples | None = None

    def __init__(
        self,
        net: nn.Module,
        *,
        dataset_size: int,
        prior: Prior | None = None,
        prior_scale: float | Prior = DEFAULT_PRIOR_SCALE,
        moped_delta: float | None = None,
        kl_weight: float = DEFAULT_KL_WEIGHT,
        select: Selection | None = None,
        init_scale: float = DEFAULT_INIT_SCALE,
        moped_select: Selection | None = None,
        noise: Noise = "shared",
    ) -> None:
        super().__init__()
        checks.check_count("dataset_size", dataset_size)
        checks.check_choice("noise", noise, get_args(Noise))
        scale_prior = None
        if isinstance(prior_scale, Distribution | Mapping):
            scale_prior, prior_scale = prior_scale, DEFAULT_PRIOR_SCALE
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
        self.noise, self.noise_names = noise, dict[str, str]()
        self.net = copy_network(net)
        self._batch_norms = batch_norm_layers(self.net)
        self._frozen: tuple[str, ...] = ()
        self._graph_checked = self._fitted_otherwise = False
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
        self.given_priors = GivenPriors(prior, scale_prior, self.means(), moped_delta is not None)
        all_given = len(self.given_priors.of_weights) == len(self.bayesian_names)
        if all_given and prior_scale != DEFAULT_PRIOR_SCALE:
            raise ValueError(
                f"prior= covers every tensor, so prior_scale={prior_scale} would do nothing; "
                "give the scale to the distribution itself"
            )
        self._untrained = self._first_scales()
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
        if self.samples is not None:
            return SampleDraws(self.samples)
        return MeanFieldDraws(list(self.raw_scales), dict(self.noise_names))

    def draws(self, sampling: Sampling, fast: bool = True) -> Draws:
        self.warn_if_only_another_guide_was_trained()
        return PosteriorDraws(self, sampling, fast)

    def draws_from(self, other: OtherDraws, sampling: Sampling, fast: bool) -> Draws:
        if type(self).model is not BayesianClassifier.model:  # Its logits may not be the network's.
            return PyroDraws(self.model, other, sampling)
        posterior = OtherPosterior(self, other, self.latent_shapes(), sampling, RECORDED_BYTES)
        return PosteriorDraws(posterior, posterior.sampling, fast)

    @torch.no_grad()
    def with_draws(
        self,
        *,
        guide: Callable | None = None,
        samples: GivenSamples | None = None,
        num_samples: int | None = None,
        seed: int | None = None,
        inputs: Any = None,
    ) -> Self:
        """A copy that holds the draws of any guide, or of MCMC, and predicts from them.

        It can be saved, calibrated and exported like any other. Its `means` and `scales` are those
        of the draws. What was fitted to this posterior, such as a calibration, does not carry over.

        Args:
            guide: As in `predict`, which makes the same draws. So too for the next three.
            samples: An `MCMC`, or a dict of its samples.
            num_samples: The number of draws. Each takes the memory of the Bayesian weights.
            seed: Picks a guide's draws.
            inputs: A batch for the guide's argument `x`, if it reads that.
        """
        if (guide is None) == (samples is None):
            raise ValueError("give one of guide= and samples=")
        x = None if inputs is None else as_inputs(inputs)
        source = OtherDraws(guide, samples, x, all_samples=num_samples is None)
        sampling = self.sampling.but(num_samples=num_samples, seed=seed)
        other = OtherPosterior(self, source, self.latent_shapes(), sampling, math.inf)
        new = copy_network(self).train()
        for name in {"novelty", *Classifier.__annotations__} - _LASTING:
            setattr(new, name, getattr(Classifier, name))
        new.samples, new.sampling = other.weight_draws().samples, other.sampling
        new.beta, new.reference.statistics, new._fitted_otherwise = other.beta, None, False
        for (name, mean), raw in zip(new.means().items(), new.raw_scales, strict=True):
            mean.copy_(other.means()[name])
            raw.copy_(raw_from_scale(new.samples.tensors[name].std(0, correction=0)))
        return new.train(self.training)

    def _first_scales(self) -> int:
        return checksum(raw.detach().flatten()[:16] for raw in self.raw_scales if not raw.is_meta)

    def warn_if_only_another_guide_was_trained(self) -> None:
        if self._fitted_otherwise and self._first_scales() == self._untrained:
            warnings.warn(
                "this classifier was fitted with another guide or with MCMC, and its own posterior "
                "is as it started. Pass that guide as guide=, or the MCMC as samples=",
                PosteriorWarning,
                stacklevel=2,
            )

    def latent_shapes(self) -> dict[str, torch.Size]:
        """The shape of each latent site of `model`."""
        scales = self.given_priors.scale_priors()
        shapes = {scale_site(name): prior.event_shape for name, prior in scales.items()}
        return shapes | {name: mean.shape for name, mean in self.means().items()}

    def init_to_means(self, site: Site | None = None) -> Any:
        """An autoguide's `init_loc_fn`, or NUTS's `init_strategy`: start at the network's weights.

        Pyro's defaults start all weights at 0, or all over ±2, which suits no deep network.
        """
        if site is None:
            return self.init_to_means
        scales = self.given_priors.typical_scales()
        starts = {scale_site(name): scale for name, scale in scales.items()} | self.means()
        start = starts.get(site["name"])
        if start is None or not site["fn"].support.check(start).all():
            return init_to_median(site)
        return at_least_float32(start.detach()).clone(memory_format=torch.contiguous_format)

    def mean_network(self) -> nn.Module:
        return private_copy(self.net)

    def posteriors(self) -> dict[str, WeightPosterior]:
        """The guide's distribution at each site."""
        scales = self.scales()
        return {
            name: WeightPosterior.over(mean, scales[name], self.generator)
            for name, mean in self.means().items()
        }

    def priors(self, scales: Mapping[str, Tensor] | None = None) -> dict[str, Distribution]:
        """The model's distribution at the site of each Bayesian tensor.

        Args:
            scales: Those of a hierarchical prior, by tensor. By default their posterior medians.
        """
        priors, scales = {}, scales or self.given_priors.typical_scales()
        for index, name in enumerate(self.bayesian_names):
            mean = getattr(self.prior_means, str(index))
            raw = getattr(self.prior_raw_scales, str(index))
            scale = self.prior_scale if raw is None else scale_from_raw(raw)
            like = self.raw_scales[index]
            priors[name] = self.given_priors.over(name, like, mean, scale, scales.get(name))
        return priors

    def sample_prior(self, x: Any = None, y: Any = None) -> dict[str, Tensor]:
        """Sample each Bayesian tensor from the prior. As a guide, it predicts from the prior."""
        scale_priors = self.given_priors.scale_priors().items()
        scales = {name: pyro.sample(scale_site(name), prior) for name, prior in scale_priors}
        priors = self.priors(scales) if scales else self.priors()
        return {name: pyro.sample(name, prior) for name, prior in priors.items()}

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
            noise=self.noise,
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
        new.novelty, new.noise_names = self.novelty, dict(self.noise_names)
        new.class_names = None if self.class_names is None else list(self.class_names)
        return new

    def kl(self) -> Tensor:
        """KL(posterior ‖ prior), summed over every Bayesian weight, before `kl_weight`.

        It is exact for Normal priors with fixed scales, and else an unbiased estimate from a draw.
        """
        parts, scales, scale_priors = [], {}, self.given_priors.scale_priors()
        for name, q in self.given_priors.scale_posteriors(self.generator).items():
            scales[name] = scale = q.rsample()
            parts.append(q.log_prob(scale) - scale_priors[name].log_prob(scale))
        priors = self.priors(scales) if scales else self.priors()
        for name, q in self.posteriors().items():
            if isinstance(prior := priors[name], WeightPrior):
                parts.append(q.kl(prior))
            else:
                parts.append(-q.entropy() - prior.log_prob(q.rsample()))
        return torch.stack(parts).sum()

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
        x = self._as_batch(x)
        if self.samples is not None:
            number = int(torch.randint(self.samples.count, (), generator=self.generator))
            weights = self.weight_draws().draw(self.means(), 0, number, antithetic=False)
        else:
            weights = {name: q.rsample() for name, q in self.posteriors().items()}
        learning = _takes_gradients() and self.samples is None
        if learning:
            self._note_training(x)
        return self._logits(x, weights, {} if learning else self._spare_buffers(), learning)

    def guide(self, x: Any, y: Any = None) -> None:
        """Sample each Bayesian tensor from the posterior, and the scales of their priors."""
        refuse_jit()
        self._check_own_guide_applies()
        means = ((f"net.{name}", self.net.get_parameter(name)) for name in self.bayesian_names)
        announce_parameters(self, means)
        announce_parameters(self, self.raw_scales.named_parameters("raw_scales"))
        announce_parameters(self, self.given_priors.named_parameters("given_priors"))
        scales = self.given_priors.scale_posteriors(self.generator)
        posteriors = {scale_site(name): q for name, q in scales.items()} | self.posteriors()
        with weighted(self.kl_weight):
            for name, posterior in posteriors.items():
                pyro.sample(name, posterior, infer={GUIDE_OF: id(self)})

    def _check_own_guide_applies(self) -> None:
        if self.samples is not None:
            raise ValueError(
                "this classifier holds stored draws, and has no guide. To train on from a Normal "
                "with their means and deviations, set bnn.samples = None"
            )
        for name, prior in self.given_priors.of_weights.items():
            if not is_unbounded(prior):
                raise ValueError(
                    f"the prior of {name} is bounded, and bnn.guide is Normal. Use a guide that "
                    "keeps to the bounds, such as AutoNormal(bnn.model)"
                )

    def model(self, x: Any, y: Any = None) -> Tensor:
        """Sample the weights from the prior and observe `y`. Returns the logits.

        Both may be tensors, arrays, tables or lists. A label of −100 counts for nothing.
        """
        refuse_jit()
        x, first = self._as_batch(x), self.bayesian_names[0]
        tempering = Tempering(self, first, self.kl_weight)
        with tempering.of_prior():
            weights = self.sample_prior()
        point_estimates = (
            (f"net.{name}", p) for name, p in self.net.named_parameters() if name not in weights
        )
        announce_parameters(self, point_estimates)

        fitted = _takes_gradients() and (tempering.has_guide or weights[first].requires_grad)
        if fitted and y is not None and not tempering.has_own_guide:
            tempering.check_target()
            self._note_other_fit(by_mcmc=not tempering.has_guide and weights[first].is_leaf)
        learning = fitted and is_in_svi_step()
        if learning:
            self._note_training(x)
        buffers = {} if learning else self._spare_buffers()
        run = partial(self._logits, x, buffers=buffers, noisy=fitted and tempering.has_own_guide)
        particles = weights[first].shape[: weights[first].ndim - self.raw_scales[0].ndim]
        logits, shape = logits_of_particles(run, weights, particles)
        if fitted and buffers and logits.requires_grad:
            # A stock ELBO leaves gradients on for held-out data too. Only a backward pass tells.
            logits.register_hook(lambda _: self._keep_pass(x, buffers))
        observe(logits, shape, y, self.dataset_size, tempering.power)
        return logits

    def _as_batch(self, given: Any) -> Tensor:
        x = as_inputs(given)
        checks.check_inputs(x)
        if x is not given:
            like = self.raw_scales[0]
            x = x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)
        return x

    def _note_other_fit(self, by_mcmc: bool) -> None:
        self._fitted_otherwise = True
        if by_mcmc and any(
            isinstance(layer, DROPOUTS) and layer.training and layer.p
            for layer in self.net.modules()
        ):
            warnings.warn(
                "dropout makes the density random, which MCMC cannot sample from; call eval() on "
                "the dropout layers of bnn.net",
                stacklevel=2,
            )

    def _note_training(self, x: Tensor) -> None:
        self._frozen = self.frozen_batch_norms  # Remembered in case `net.eval()` comes next.
        if any(layer.training for layer in self._batch_norms.values()):
            self.reference.observe(x)

    def _spare_buffers(self) -> dict[str, Tensor]:
        """Copies, so that a loss on held-out data leaves no trace in the running statistics."""
        return {name: buffer.clone() for name, buffer in self.net.named_buffers()}

    def _keep_pass(self, x: Tensor, buffers: Mapping[str, Tensor]) -> None:
        self._note_training(x)
        for name, buffer in self.net.named_buffers():
            if not buffer.equal(buffers[name]):
                buffer.data.copy_(buffers[name])

    def _noise(self, x: Tensor, draw: Mapping[str, Tensor]) -> AbstractContextManager:
        if self.noise == "shared" or not self.training or torch.compiler.is_compiling():
            return nullcontext()
        checks.check_choice("noise", self.noise, get_args(Noise))
        parts = zip(self.means().items(), self.raw_scales, strict=True)
        drawn = {name: Drawn(draw[name], mean, raw) for (name, mean), raw in parts}
        return PerExampleNoise(self.noise, self.net, drawn, x, self.generator)

    def _logits(
        self, x: Tensor, weights: Mapping[str, Tensor], buffers: dict[str, Tensor], noisy: bool
    ) -> Tensor:
        draw = {
            name: weights[name].to(raw.dtype)
            for name, raw in zip(self.bayesian_names, self.raw_scales, strict=True)
        }
        plainly = partial(run_with, self.net, draw | buffers, x, self._has_ties)
        with self._noise(x, draw) if noisy else nullcontext():
            logits = run_particle(self.net, draw, x, plainly)
        checks.check_network_output(logits, len(x))
        if checks.can_read_freely(logits):
            checks.check_logit_values(logits)
        if not (self._graph_checked or torch.compiler.is_compiling()) and logits.requires_grad:
            refuse_reentrant_checkpoints(logits)
            self._graph_checked = True
        return at_least_float32(logits)
