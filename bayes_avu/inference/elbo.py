"""The ELBO with the accuracy-versus-uncertainty term."""

from contextlib import nullcontext, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.distributions.util import is_identically_zero
from pyro.infer.elbo import ELBOModule
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from bayes_avu._support.pyro_internals import (
    ParticleElbo,
    SampleMessenger,
    Site,
    TracePair,
    restore_log_prob,
    skip_log_prob,
)
from bayes_avu.core.avuc import AvUCTerm, TermState, score_batch, score_errors
from bayes_avu.core.checks import IGNORED, can_read_freely
from bayes_avu.core.choices import DEFAULT_BETA, DEFAULT_VARIANT, Uncertainty, Variant
from bayes_avu.core.uncertainty import check_uncertainty
from bayes_avu.errors import NonFiniteError
from bayes_avu.inference import label_site
from bayes_avu.inference.guide import WeightPosterior, WeightPrior
from bayes_avu.inference.network import BayesianNetwork
from bayes_avu.networks.replay import sharing_backbones

_BETAS: WeakKeyDictionary[Any, float] = WeakKeyDictionary()


def owner_of(guide: Any) -> Any:
    """The guide without its handlers; or, for a method, its object."""
    guide = poutine.unwrap(guide)
    return getattr(guide, "__self__", guide)


def beta_of(guide: Any) -> float | None:
    """The weight of the AvUC term that last trained a user's guide, if one did."""
    with suppress(TypeError):  # It has no hash, or takes no weak reference.
        return _BETAS.get(owner_of(guide))
    return None


class ElboTerms(NamedTuple):
    """The parts of one loss, in Pyro's units. They add up to it.

    With a `BayesianClassifier` and a guide of yours, all three are divided by `kl_weight`.

    Attributes:
        nll: Minus the log likelihood of the observed sites, scaled up to the data set.
        kl: The KL term, with its weight.
        avuc: β × AvUC × the number of labels in the data set. 0 during the warm-up.
    """

    nll: float
    kl: float
    avuc: float


class _Step(SampleMessenger):
    """Watches all particles of one step, from outside the model and the guide."""

    def __init__(self, with_labels: bool, obs_site: str | None, analytic_kl: bool) -> None:
        super().__init__()
        self.with_labels = with_labels
        self.obs_site = obs_site
        self.analytic_kl = analytic_kl
        self.subsamples: dict[str, Tensor] = {}
        self.skipped: set[str] = set()

    def _pyro_sample(self, site: Site) -> None:
        if not self.with_labels:
            return
        if site_is_subsample(site):
            if site["value"] is None:
                site["value"] = self.subsamples.get(site["name"])
        elif (
            site["is_observed"]
            and self.obs_site in (None, site["name"])
            and label_site.is_label_site(site)
        ):
            label_site.check_and_clean_labels(site)

    def _pyro_post_sample(self, site: Site) -> None:
        if site_is_subsample(site):
            self.subsamples[site["name"]] = site["value"]
        elif self.analytic_kl and isinstance(site["fn"], WeightPosterior | WeightPrior):
            skip_log_prob(site)
            self.skipped.add(site["name"])


def _has_analytic_kl(prior: Site | None, posterior: Site | None) -> bool:
    return (
        prior is not None
        and posterior is not None
        and isinstance(prior["fn"], WeightPrior)
        and isinstance(posterior["fn"], WeightPosterior)
        and not prior["is_observed"]
        and not any(isinstance(s[k], Tensor) for s in (prior, posterior) for k in ("scale", "mask"))
        and (prior["scale"], prior["mask"]) == (posterior["scale"], posterior["mask"])
    )


def _take_analytic_kl(traces: TracePair, skipped: set[str]) -> Tensor | float:
    """Remove the weight sites whose KL has a closed form from the traces, and return that KL."""
    model_trace, guide_trace = traces
    kl: Tensor | float = 0.0
    for name in sorted(skipped):
        prior = model_trace.nodes.get(name)
        posterior = guide_trace.nodes.get(name)
        if not _has_analytic_kl(prior, posterior):
            restore_log_prob(traces, name)
            continue
        if posterior["mask"] is not False:
            kl = kl + posterior["scale"] * posterior["fn"].kl(prior["fn"])
        model_trace.remove_node(name)
        guide_trace.remove_node(name)
    return kl


def _score_function(particles: list[TracePair]) -> Tensor | float:
    """Σ ln q of the latents that have no reparameterised gradient."""
    parts = (
        site["score_parts"].score_function
        for _, guide_trace in particles
        for site in guide_trace.nodes.values()
        if site["type"] == "sample"
    )
    return sum(part.sum() for part in parts if not is_identically_zero(part))


def _log_probability(trace: Any, observed: bool) -> Tensor | float:
    sites = (site for site in trace.nodes.values() if site["type"] == "sample")
    return sum(site["log_prob_sum"] for site in sites if site["is_observed"] == observed)


class _LossModule(ELBOModule):
    """Its `state_dict` holds the AvUC term's state, as a tensor that any checkpoint can store."""

    def __init__(self, model: Any, guide: Any, elbo: "AvUCElbo") -> None:
        super().__init__(model, guide, elbo)
        owners = dict.fromkeys(getattr(part, "__self__", None) for part in (model, guide))
        self.owners = nn.ModuleList(owner for owner in owners if isinstance(owner, nn.Module))
        self.register_load_state_dict_pre_hook(_LossModule._begin_anew_without_state)

    def _begin_anew_without_state(self, state: dict, prefix: str, *_: object) -> None:
        state.setdefault(f"{prefix}_extra_state", self.get_extra_state())

    def get_extra_state(self) -> Tensor:
        return self.elbo._term.state.as_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        self.elbo._term.state = TermState.from_tensor(state)


class AvUCElbo(ParticleElbo):
    """`Trace_ELBO` plus β × N × AvUC, for N labels in the data set.

    AvUC comes from the mean prediction over the ELBO's own particles, with no extra forward pass.
    In a `torchrun` job, a training step joins the AvU sums and the threshold of all ranks.

    Args:
        beta: The weight of the term. 0 gives the stock ELBO.
        threshold: The uncertainty, in nats, up to which an example is certain. `None` learns it
            from the training batches during a warm-up without the term, and then fixes it.
        variant: `errors`, `balanced`, `paper`, `stop_gradient`, `soft` or `area`.
        uncertainty: `entropy`, or `mutual_information` with at least two particles.
        tolerance: In a regression, the error up to which an answer is accurate. `None` learns it
            during the warm-up, as the root mean square of the errors.
        obs_site: The name of the label site, if the model observes more than one categorical.
        warmup_steps: The length of the warm-up. By default none if `threshold` is a number, and
            otherwise two passes over the data and at least 50 steps.
        ramp_steps: Steps over which β rises from 0, once the term applies. By default ten times
            the warm-up for `errors`, and none for the other variants.
        refit_steps: Steps for which the threshold goes on being refitted, once the term applies.
        analytic_kl: Use the closed-form KL of a `BayesianClassifier`'s weights. Every other site
            gets `Trace_ELBO`'s Monte Carlo estimate.
        **pyro_elbo_arguments: `num_particles`, `vectorize_particles` and the rest.

    Attributes:
        term_tensor: `terms` as `[3]` on the loss's device, for logging without a wait.
    """

    def __init__(
        self,
        beta: float = DEFAULT_BETA,
        threshold: float | None = None,
        *,
        variant: Variant = DEFAULT_VARIANT,
        uncertainty: Uncertainty = "entropy",
        tolerance: float | None = None,
        obs_site: str | None = None,
        warmup_steps: int | None = None,
        ramp_steps: int | None = None,
        refit_steps: int = 0,
        analytic_kl: bool = True,
        **pyro_elbo_arguments: Any,
    ) -> None:
        super().__init__(**pyro_elbo_arguments)
        check_uncertainty(uncertainty, self.num_particles)
        self._term = AvUCTerm(
            beta, threshold, variant, warmup_steps, ramp_steps, refit_steps, tolerance
        )
        self.uncertainty = uncertainty
        self.obs_site = obs_site
        self.analytic_kl = analytic_kl
        self.term_tensor: Tensor | None = None

    @property
    def terms(self) -> ElboTerms | None:
        """The parts of the last loss, or `None` before the first. It waits for the device."""
        return None if self.term_tensor is None else ElboTerms(*self.term_tensor.tolist())

    @property
    def beta(self) -> float:
        """The weight of the term. It can be set between steps."""
        return self._term.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._term.beta = beta

    @property
    def threshold(self) -> float | None:
        """The threshold in nats, or `None` during the warm-up."""
        return self._term.state.threshold

    @property
    def tolerance(self) -> float | None:
        """In a regression, the error up to which an answer is accurate."""
        return self._term.state.tolerance

    def state_dict(self) -> dict[str, Any]:
        """The threshold and the progress of the warm-up, as JSON-ready numbers."""
        return self._term.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._term.load_state_dict(state)

    def __call__(self, model: Any, guide: Any) -> nn.Module:
        """A module whose call is `differentiable_loss`, with the parameters to optimise.

        Its `state_dict` carries the threshold and the warm-up, so a checkpoint resumes them.
        """
        return _LossModule(model, guide, self)

    def loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        """The loss as a number. It counts as no step, and leaves no trace of its data."""
        with torch.no_grad():
            return self._loss(model, guide, args, kwargs, training=False).item()

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The loss as a tensor. With gradients enabled, it counts as a training step."""
        return self._loss(model, guide, args, kwargs, training=torch.is_grad_enabled())

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        """One training step's loss, with a single backward pass for all particles."""
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward(retain_graph=self.retain_graph)
        return loss.item()

    def _loss(self, model: Any, guide: Any, args: tuple, kwargs: dict, training: bool) -> Tensor:
        backbones = sharing_backbones() if self.num_particles > 1 else nullcontext()
        with _Step(self.beta > 0, self.obs_site, self.analytic_kl) as step, backbones:
            particles = list(self.particles(model, guide, args, kwargs))

        owner = owner_of(guide)
        if training and isinstance(owner, BayesianNetwork):
            owner.beta = self.beta
        elif training:
            with suppress(TypeError):
                _BETAS[owner] = self.beta

        share = 1 / self.num_particles
        surrogate = nll = kl = avuc = torch.zeros((), device="cpu")
        for traces in particles:
            analytic = _take_analytic_kl(traces, step.skipped)
            surrogate = surrogate + share * (self.particle_surrogate(traces) + analytic)
            log_p, log_q = (_log_probability(trace, observed=False) for trace in traces)
            kl = kl + share * (analytic + log_q + _log_probability(traces[1], True) - log_p)
            nll = nll - share * _log_probability(traces[0], observed=True)
        if self.beta > 0:
            avuc = self._avuc(particles, training)
            surrogate = surrogate + avuc + avuc.detach() * _score_function(particles)

        self.term_tensor = torch.stack([part.detach().to(surrogate) for part in (nll, kl, avuc)])
        loss = self.term_tensor.sum()
        if can_read_freely(loss) and loss.isnan():
            raise NonFiniteError(f"the loss is NaN: {self.terms}. Try a lower learning rate")
        return surrogate - surrogate.detach() + loss

    def _avuc(self, particles: list[TracePair], training: bool) -> Tensor:
        first, *others = observed = [
            label_site.read_observed(
                label_site.find_label_site(trace, self.obs_site, trace.observation_nodes), trace
            )
            for trace, _ in particles
        ]
        if not all(first.labels.nan_to_num().equal(other.labels.nan_to_num()) for other in others):
            raise ValueError(
                "the particles of one step saw different labels. Choose the minibatch outside the "
                "model, or with pyro.plate(subsample_size=...)"
            )
        logits = torch.cat([particle.logits for particle in observed])
        if first.labels.is_floating_point():
            means, noises = logits.unbind(-1)
            errors = means.mean(0).detach() - first.labels
            deviation = (means.var(0, correction=0) + noises.square().mean(0)).sqrt()
            scores = score_errors(errors, deviation, self._term.tolerance_for(errors, training))
        else:
            scores = score_batch(logits, first.labels, self.uncertainty, IGNORED)
        term = first.weight * self._term.weight * self._term.loss(scores, across_ranks=training)
        if training:
            self._term.advance(scores, first.data_share)
        return term
