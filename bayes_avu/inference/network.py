"""Any network as a Pyro model: a prior, a mean-field guide and a likelihood around it."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, get_args

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer.autoguide import init_to_median
from torch import Tensor, nn
from torch.distributions import Distribution

from bayes_avu._support import pyro_internals
from bayes_avu._support.seeding import checksum, seeded_generator
from bayes_avu._support.torch_internals import DROPOUTS, Watching, batch_norm_layers, is_transformed
from bayes_avu.core import checks
from bayes_avu.core.checks import as_inputs
from bayes_avu.core.choices import DEFAULT_KL_WEIGHT, Sampling, check_choice, check_count
from bayes_avu.core.prediction import Samples
from bayes_avu.core.uncertainty import at_least_float32
from bayes_avu.errors import PosteriorWarning, warn
from bayes_avu.inference.guide import MeanField, WeightPosterior, WeightPrior
from bayes_avu.inference.label_site import DATA_SHARE
from bayes_avu.inference.likelihood import CategoricalLikelihood, Likelihood
from bayes_avu.inference.noise import Drawn, Noise, PerExampleNoise
from bayes_avu.inference.priors import (
    NetworkPrior,
    Prior,
    Selection,
    bayesian_names,
    fan_in_scale,
    is_unbounded,
    scale_site,
    select_names,
)
from bayes_avu.networks.batchnorm import ReferenceInputs
from bayes_avu.networks.copies import State, cloned, copy_network, private_copy
from bayes_avu.networks.functional import (
    Inputs,
    checked_inputs,
    main_input,
    matched_to,
    refuse_reentrant_checkpoints,
    run_with,
)
from bayes_avu.networks.replay import run_particle, sharing_backbones

# A key of a guide site's `infer`: the id of the network whose own guide made it.
_GUIDE_OF = "guide_of"
# The posterior's scale at the start: over the root of a layer's number of inputs; and where that
# says nothing, as for biases and pretrained layers.
_FIRST_WIDTH = 0.3
NARROW_SCALE = 0.01


def _weighted(kl_weight: float) -> AbstractContextManager:
    return poutine.scale(scale=kl_weight) if kl_weight else poutine.mask(mask=False)


def _is_weighted(site: pyro_internals.Site, kl_weight: float) -> bool:
    if not kl_weight:
        return site["mask"] is False
    scales = site["scale"], kl_weight * pyro_internals.enclosing_scale()
    return not any(isinstance(scale, Tensor) for scale in scales) and math.isclose(*scales)


class Tempering:
    """How `kl_weight` enters one run of the model, so that every guide and MCMC have one target.

    The loss NLL + λ · KL is λ times the negative ELBO of prior × likelihood^(1/λ). The network's
    own guide weights its sites by λ, and the model then weights its prior likewise. Any other guide
    leaves its sites unweighted, and MCMC has none. For those the likelihood is raised to 1/λ.

    Attributes:
        has_guide: Whether the model is being replayed against a guide.
        has_own_guide: Whether that is the network's own.
        has_target: False at λ = 0, where only a point estimate can aim at the likelihood's peak.
        prior_weight: The factor on the prior's log density.
        power: What the likelihood is raised to.
    """

    def __init__(self, bnn: "BayesianNetwork") -> None:
        nodes = pyro_internals.replayed_sites()
        sites = {name: site for name, site in (nodes or {}).items() if site["type"] == "sample"}
        first = sites.get(bnn.bayesian_names[0])
        self.has_guide = nodes is not None
        self.has_own_guide = any(site["infer"].get(_GUIDE_OF) == id(bnn) for site in sites.values())
        # A user's guide may be wrapped in `poutine.scale(scale=bnn.kl_weight)`.
        weighted = self.has_own_guide or (first is not None and _is_weighted(first, bnn.kl_weight))
        is_point = sites and all(isinstance(site["fn"], Delta) for site in sites.values())
        self.has_target = bnn.kl_weight or weighted or is_point
        on_prior = weighted or not bnn.kl_weight
        self.prior_weight = bnn.kl_weight if on_prior else 1
        self.power = 1 if on_prior else 1 / bnn.kl_weight


def _takes_gradients() -> bool:
    return torch.is_grad_enabled() and (torch.compiler.is_compiling() or not is_transformed())


def _first_scale(weights: Tensor, pretrained: bool) -> float:
    """Wide enough to matter: at the means' rate of learning, the scales move only slowly."""
    if pretrained or weights.ndim < 2 or weights.is_meta or not weights.any():
        return NARROW_SCALE
    return _FIRST_WIDTH * fan_in_scale(weights)


class BayesianNetwork(nn.Module):
    """A copy of `net` as a Pyro model, with a mean-field Normal posterior over its weights.

    `model` and `guide` are ordinary Pyro callables, with a sample site for each Bayesian tensor,
    named as in `net.named_parameters()`, and the labels at `obs`. All parameters exist from the
    start and belong to this module, never to Pyro's parameter store. Any other guide, and MCMC,
    run on `model` too.

    **By default the posterior is tempered:** it aims at prior × likelihood^(1 / `kl_weight`), as if
    each example had been seen ten times. For Bayes' rule, pass `kl_weight=1` and use β = 0.

    Attributes:
        net: The copy. Its Bayesian parameters are the posterior means.
        bayesian_names: The names of those parameters.
        raw_scales: For each of those, the inverse softplus of its posterior scale.
        sampling: How its draws are made. These are the defaults of `predict`.
        generator: Set it, and training takes its noise from there and not from torch's global one.
        noise_names: The name that seeds a tensor's draws, where its library has since renamed it.
        samples: The draws that it predicts from, if it came from `with_draws`.
        beta: The weight of the AvUC term in its last step with `AvUCElbo`, if there was one.
    """

    sampling: Sampling = Sampling()
    generator: torch.Generator | None = None
    samples: Samples | None = None
    beta: float | None = None
    _frozen: tuple[str, ...] = ()
    _graph_checked = _fitted_otherwise = False

    def __init__(
        self,
        net: nn.Module,
        *,
        dataset_size: int,
        prior: Prior | None = None,
        prior_scale: float | Prior | None = None,
        moped_delta: float | None = None,
        kl_weight: float = DEFAULT_KL_WEIGHT,
        select: Selection | None = None,
        init_scale: float | None = None,
        moped_select: Selection | None = None,
        noise: Noise = "shared",
        likelihood: Likelihood | None = None,
    ) -> None:
        """Make a copy of `net` Bayesian.

        Args:
            net: Maps `[example, ...]` inputs to outputs, or to an object that holds them as
                `logits` or `out`. It is not changed.
            dataset_size: The number of training examples, to which each batch is scaled up.
            prior: A distribution for every weight, or a mapping to distributions from patterns as
                in `select`. Where patterns overlap, the narrowest wins.
            prior_scale: The standard deviation of the Normal prior of each tensor that `prior` does
                not name. By default 3 / √(the layer's inputs), and 1 for biases and with
                `moped_delta`. A distribution here, or a mapping like `prior`, makes the prior
                hierarchical: each tensor gets a latent scale at the site `<name>_prior_scale`,
                which multiplies its prior.
            moped_delta: For a pretrained `net`: centre the prior on its weights w, and start the
                posterior scale at `moped_delta` × |w|. Otherwise the prior is centred on 0. A
                tensor of zeros, such as one of LoRA's, starts at `init_scale`.
            kl_weight: The factor on the KL term. Every guide, and MCMC, aims at the same posterior.
            select: The Bayesian parameters: names of parameters or modules, globs, or a test of a
                parameter's name. By default, all trainable ones outside normalisation layers. The
                others are trained as point estimates.
            init_scale: The posterior scale at the start. By default 0.3 / √(the layer's inputs),
                and 0.01 for biases and with `moped_delta`.
            moped_select: The Bayesian tensors whose scale `moped_delta` sets, named as in `select`;
                by default all. The others start at `init_scale`, with a prior still centred on w.
            noise: How training with `guide` draws. `shared` is one draw a batch. `flipout` and
                `local` give each example its own in linear and convolutional layers, for steadier
                gradients.
            likelihood: How the outputs explain the targets. By default, as the logits of classes.
        """
        super().__init__()
        check_count("dataset_size", dataset_size)
        check_choice("noise", noise, get_args(Noise))
        sizes: dict = {
            "prior_scale": prior_scale,
            "moped_delta": moped_delta,
            "init_scale": init_scale,
        }
        for name, size in sizes.items():
            if not (isinstance(size, Distribution | Mapping | None) or 0 < size < math.inf):
                raise ValueError(f"{name} must be positive and finite; got {size}")
        if not 0 <= kl_weight < math.inf:
            raise ValueError(f"kl_weight must be finite and at least 0; got {kl_weight}")
        if moped_select is not None and moped_delta is None:
            raise ValueError("moped_select chooses where moped_delta applies; give moped_delta too")
        if any(map(nn.parameter.is_lazy, net.parameters())):
            raise ValueError("the network has lazy parameters; call it once on a batch first")

        self.dataset_size = int(dataset_size)
        self.kl_weight = float(kl_weight)
        self.moped_delta = moped_delta
        self.noise = noise
        self.noise_names: dict[str, str] = {}
        self.net = copy_network(net)
        self.train()
        self.bayesian_names = bayesian_names(self.net, select)
        start = {name: mean.requires_grad_().detach() for name, mean in self.means().items()}
        pretrained = moped_delta is not None
        scales = {
            name: torch.full_like(weights, init_scale or _first_scale(weights, pretrained))
            for name, weights in start.items()
        }
        if moped_delta is not None:
            for name in select_names(start, "*" if moped_select is None else moped_select):
                # Zeros say nothing of the size that the weights will have.
                by_moped = moped_delta * start[name].abs()
                scales[name] = by_moped.where(by_moped.any(), scales[name])

        self.prior = NetworkPrior(start, prior, prior_scale, centred=pretrained)
        self.mean_field = MeanField(scales)
        # As submodules their tensors move with the network, and have these keys in `state_dict`.
        self.raw_scales = self.mean_field.raw_scales
        self.prior_means = self.prior.means
        self.prior_raw_scales = self.prior.raw_scales
        self.given_priors = nn.ModuleDict({"posteriors": self.mean_field.hyperparameters})
        scale_priors = self._scale_priors()
        for name in self.prior.of_scales:
            self.mean_field.add_prior_scale(scale_priors[scale_site(name)], start[name])
        self.likelihood = likelihood or CategoricalLikelihood()
        self.reference = ReferenceInputs()

        self._untrained = self._first_scales()
        self._batch_norms = batch_norm_layers(self.net)
        tensors = self.net.state_dict(keep_vars=True).values()
        self._has_ties = len(set(map(id, tensors))) < len(tensors)

    def model(self, x: Any, y: Any = None) -> Tensor:
        """Sample the weights from the prior and observe `y`. Returns the logits.

        Both may be tensors, arrays, tables or lists. A dict as `x` is keyword arguments.
        """
        self._announce_parameters(of_guide=False)
        x = self._as_batch(x)
        tempering = Tempering(self)
        with _weighted(tempering.prior_weight):
            weights = self.sample_prior()
        outputs, shape = self._run_in_model(x, weights, tempering, has_targets=y is not None)
        likelihood, y = self.likelihood(outputs, shape, y)
        data_share = len(x) / self.dataset_size
        with (
            pyro.plate("data", len(x), dim=-1, device=outputs.device),
            poutine.scale(scale=tempering.power / data_share),
        ):
            pyro.sample("obs", likelihood, obs=y, infer={DATA_SHARE: data_share})
        return outputs

    def guide(self, x: Any, y: Any = None) -> None:
        """Sample each Bayesian tensor from the posterior, and the scales of their priors."""
        self._check_own_guide_applies()
        self._announce_parameters(of_guide=True)
        posteriors = self._scale_posteriors(self.generator) | self.posteriors()
        with _weighted(self.kl_weight):
            for site, posterior in posteriors.items():
                pyro.sample(site, posterior, infer={_GUIDE_OF: id(self)})

    def sample_prior(self, x: Any = None, y: Any = None) -> dict[str, Tensor]:
        """Sample each Bayesian tensor from the prior. As a guide, it predicts from the prior."""
        scales = {site: pyro.sample(site, prior) for site, prior in self._scale_priors().items()}
        return {name: pyro.sample(name, prior) for name, prior in self._priors_at(scales).items()}

    def kl(self) -> Tensor:
        """KL(posterior ‖ prior), summed over every Bayesian weight, before `kl_weight`.

        It is exact for Normal priors with fixed scales, and else an unbiased estimate from a draw.
        """
        parts = []
        scales = {}
        scale_priors = self._scale_priors()
        for site, q in self._scale_posteriors(self.generator).items():
            scales[site] = scale = q.rsample()
            parts.append(q.log_prob(scale) - scale_priors[site].log_prob(scale))
        priors = self._priors_at(scales)
        for name, q in self.posteriors().items():
            prior = priors[name]
            if isinstance(prior, WeightPrior):
                parts.append(q.kl(prior))
            else:
                parts.append(-q.entropy() - prior.log_prob(q.rsample()))
        return torch.stack(parts).sum()

    def forward(self, x: Any) -> Tensor:
        """`[example, ..., class]` logits of one fresh draw. For answers, use `predict`."""
        x = self._as_batch(x)
        if self.samples is None:
            weights = {name: q.rsample() for name, q in self.posteriors().items()}
        else:
            number = int(torch.randint(self.samples.count, (), generator=self.generator))
            weights = self.samples.at(number)
        learning = _takes_gradients() and self.samples is None
        return self._run(x, self._buffers_for(x, learning), learning, weights)

    def means(self) -> dict[str, nn.Parameter]:
        """The posterior mean of each Bayesian tensor, by name."""
        return {name: self.net.get_parameter(name) for name in self.bayesian_names}

    def scales(self) -> dict[str, Tensor]:
        """The posterior standard deviation of each Bayesian tensor, by name."""
        return self.mean_field.scales()

    def posteriors(self) -> dict[str, WeightPosterior]:
        """The guide's distribution at the site of each Bayesian tensor."""
        return self.mean_field.over_weights(self.means(), self.generator)

    def priors(self, scales: Mapping[str, Tensor] | None = None) -> dict[str, Distribution]:
        """The model's distribution at the site of each Bayesian tensor.

        Args:
            scales: Those of a hierarchical prior, by tensor. By default their posterior medians.
        """
        medians = self.mean_field.median_prior_scales(self._scale_priors())
        return {
            name: self.prior.over(
                name, like, (scales or {}).get(name, medians.get(scale_site(name)))
            )
            for name, like in zip(self.bayesian_names, self.raw_scales, strict=True)
        }

    @property
    def prior_scale(self) -> float:
        """The widest standard deviation among the Normal priors."""
        return max(self.prior.scales.values())

    def _priors_at(self, by_site: Mapping[str, Tensor]) -> dict[str, Distribution]:
        scales = {name: by_site[scale_site(name)] for name in self.prior.of_scales}
        return self.priors(scales)

    def _scale_priors(self) -> dict[str, Distribution]:
        return self.prior.over_scales(self.raw_scales[0])

    def _scale_posteriors(self, generator: torch.Generator | None) -> dict[str, Distribution]:
        return self.mean_field.over_prior_scales(self._scale_priors(), generator)

    def latent_shapes(self) -> dict[str, torch.Size]:
        """The shape of each latent site of `model`."""
        shapes = {site: prior.event_shape for site, prior in self._scale_priors().items()}
        return shapes | {name: mean.shape for name, mean in self.means().items()}

    def init_to_means(self, site: pyro_internals.Site | None = None) -> Any:
        """An autoguide's `init_loc_fn`, or NUTS's `init_strategy`: start at the network's weights.

        Pyro's defaults start all weights at 0, or all over ±2, which suits no deep network.
        """
        if site is None:
            return self.init_to_means
        starts = self.mean_field.median_prior_scales(self._scale_priors()) | self.means()
        start = starts.get(site["name"])
        if start is None or not site["fn"].support.check(start).all():
            return init_to_median(site)
        return at_least_float32(start.detach()).clone(memory_format=torch.contiguous_format)

    def draw(
        self, number: int, seed: int, antithetic: bool, sites: Collection[str] | None = None
    ) -> dict[str, Tensor]:
        """The weights that `predict` draws from `guide`, at these sites, and the priors' scales."""
        means = {name: m for name, m in self.means().items() if sites is None or name in sites}
        weights = self.mean_field.draw(means, self.noise_names, seed, antithetic, number)
        scales = self._scale_posteriors(seeded_generator(seed, number, "scales"))
        return {site: q.rsample() for site, q in scales.items()} | weights

    def checksum(self, tensors: Iterable[Tensor] | None = None) -> int:
        """Of the posterior: the means, or else `tensors`, and how the weights scatter."""
        scatter = self.raw_scales if self.samples is None else self.samples.tensors.values()
        return checksum([*(tensors or self.means().values()), *scatter])

    def mean_network(self) -> nn.Module:
        """A copy of `net` with the posterior means, in evaluation mode."""
        return private_copy(self.net)

    # BatchNorm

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
        layers = batch_norm_layers(self.net)
        frozen = set(names)
        if not frozen <= set(layers):
            raise ValueError(
                f"the network has no BatchNorm layer called {min(frozen - set(layers))!r}"
            )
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

    def set_reference(self, inputs: Tensor | None) -> None:
        """Fix the `[example, ...]` inputs from which `predict` estimates BatchNorm statistics.

        It does so for the layers whose input depends on the draw. A few hundred shuffled training
        inputs are enough. `None` drops them, and lets training collect its own again.
        """
        if inputs is not None:
            inputs = as_inputs(inputs)
            checks.check_inputs(inputs)
            if len(inputs) < 2:
                raise ValueError("BatchNorm statistics need at least 2 reference inputs; got 1")
        self.reference.fix(inputs)

    def _buffers_for(self, x: Inputs, learning: bool) -> dict[str, Tensor]:
        """Copies unless it learns from `x`, so that held-out data leaves no trace."""
        if not learning:
            return cloned(self.net.named_buffers())
        self._frozen = self.frozen_batch_norms  # Remembered in case `net.eval()` comes next.
        one_input = len(getattr(x, "tensors", ())) <= 1
        if one_input and any(layer.training for layer in self._batch_norms.values()):
            self.reference.observe(main_input(x))
        return {}

    def _learn_after_all(self, x: Inputs, buffers: State, _gradient: Tensor) -> None:
        self._buffers_for(x, learning=True)
        for name, buffer in self.net.named_buffers():
            if not buffer.equal(buffers[name]):
                buffer.data.copy_(buffers[name])

    # Which guide is being fitted

    def _check_own_guide_applies(self) -> None:
        if self.samples is not None:
            raise ValueError(
                "this classifier holds stored draws, and has no guide. To train on from a Normal "
                "with their means and deviations, set bnn.samples = None"
            )
        for name, prior in self.prior.of_weights.items():
            if not is_unbounded(prior):
                raise ValueError(
                    f"the prior of {name} is bounded, and bnn.guide is Normal. Use a guide that "
                    "keeps to the bounds, such as AutoNormal(bnn.model)"
                )

    def _note_other_fit(self, tempering: Tempering, by_mcmc: bool) -> None:
        if not tempering.has_target:
            raise ValueError(
                "kl_weight=0 leaves no posterior for another guide or MCMC to aim at; "
                "use a kl_weight above 0, or bnn.guide"
            )
        self._fitted_otherwise = True
        dropouts = (layer for layer in self.net.modules() if isinstance(layer, DROPOUTS))
        if by_mcmc and any(layer.training and layer.p for layer in dropouts):
            warn(
                "dropout makes the density random, which MCMC cannot sample from; call eval() on "
                "the dropout layers of bnn.net"
            )

    def _first_scales(self) -> int:
        return checksum(raw.flatten()[:16] for raw in self.raw_scales if not raw.is_meta)

    def warn_if_only_another_guide_was_trained(self) -> None:
        if self._fitted_otherwise and self._first_scales() == self._untrained:
            warn(
                "this classifier was fitted with another guide or with MCMC, and its own posterior "
                "is as it started. Pass that guide as guide=, or the MCMC as samples=",
                PosteriorWarning,
            )

    def _announce_parameters(self, of_guide: bool) -> None:
        """The guide's parameters; or the point estimates, which every guide trains."""

        def belongs(named: tuple[str, Tensor]) -> bool:
            is_mean = named[0].removeprefix("net.") in self.bayesian_names
            return of_guide == (is_mean or named[0].startswith(("raw_scales.", "given_priors.")))

        pyro_internals.announce_parameters(self, filter(belongs, self.named_parameters()))

    # Running the network

    def _as_batch(self, inputs: Any) -> Inputs:
        x = checked_inputs(inputs)
        return x if x is inputs else matched_to(self.raw_scales, x)

    def _run_in_model(
        self, x: Inputs, weights: State, tempering: Tempering, has_targets: bool
    ) -> tuple[Tensor, torch.Size]:
        """The outputs of every particle in `weights`, and their shape for one particle."""
        first = weights[self.bayesian_names[0]]
        fitting = _takes_gradients() and (tempering.has_guide or first.requires_grad)
        if fitting and has_targets and not tempering.has_own_guide:
            self._note_other_fit(tempering, by_mcmc=not tempering.has_guide and first.is_leaf)
        buffers = self._buffers_for(x, learning=fitting and pyro_internals.is_in_svi_step())
        run = partial(self._run, x, buffers, fitting and tempering.has_own_guide)

        particles = first.shape[: first.ndim - self.raw_scales[0].ndim]
        if particles:
            # One at a time: BatchNorm cannot update its buffers under vmap.
            flat = (weight.flatten(0, len(particles) - 1) for weight in weights.values())
            with sharing_backbones():
                each = [
                    run(dict(zip(weights, one, strict=True))) for one in zip(*flat, strict=True)
                ]
            shape = each[0].shape
            # A trailing 1 is the place that plates keep free for the examples.
            outputs = torch.stack(each).reshape(particles + shape).squeeze(len(particles) - 1)
        else:
            outputs = run(weights)
            shape = outputs.shape
        if fitting and buffers and outputs.requires_grad:
            # A stock ELBO leaves gradients on for held-out data too. Only a backward pass tells.
            outputs.register_hook(partial(self._learn_after_all, x, buffers))
        return outputs, shape

    def _noise(self, x: Inputs, draw: State) -> AbstractContextManager:
        if self.noise == "shared" or not self.training or torch.compiler.is_compiling():
            return nullcontext()
        check_choice("noise", self.noise, get_args(Noise))
        parts = zip(self.means().items(), self.raw_scales, strict=True)
        drawn = {name: Drawn(draw[name], mean, raw) for (name, mean), raw in parts}
        return Watching(PerExampleNoise(self.noise, self.net, drawn, x, self.generator))

    def _run(self, x: Inputs, buffers: dict[str, Tensor], noisy: bool, weights: State) -> Tensor:
        """`[example, ...]` outputs for one draw, as the likelihood reads them."""
        pairs = zip(self.bayesian_names, self.raw_scales, strict=True)
        draw = {name: weights[name].to(like) for name, like in pairs}
        plainly = partial(run_with, self.net, draw | buffers, x, self._has_ties)
        with self._noise(x, draw) if noisy else nullcontext():
            outputs = run_particle(self.net, draw, x, plainly)
        checks.check_network_output(outputs, len(x))
        outputs = self.likelihood.read(at_least_float32(outputs))
        if checks.can_read_freely(outputs):
            checks.check_logit_values(outputs)
        if not (self._graph_checked or torch.compiler.is_compiling()) and outputs.requires_grad:
            refuse_reentrant_checkpoints(outputs)
            self._graph_checked = True
        return outputs
