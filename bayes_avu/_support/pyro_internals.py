"""Every use of Pyro beyond its documented interface, so that a new release breaks one file."""

import math
import weakref
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import pyro
import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.score_parts import ScoreParts
from pyro.infer import MCMC, Trace_ELBO
from pyro.poutine import Trace
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import _PYRO_STACK, effectful
from pyro.poutine.scale_messenger import ScaleMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor, nn

from bayes_avu.errors import UnsupportedNetworkError

Site = dict[str, Any]
TracePair = tuple[Trace, Trace]

_ZERO = torch.zeros((), device="cpu")
_MEMOISED = ("log_prob", "log_prob_sum", "score_parts")


class SampleMessenger(Messenger):
    """A handler that needs no parameter sites, in itself or in the traces made inside it."""


@effectful(type="param")
def _parameter_site(_name: str, value: Tensor) -> Tensor:
    return value


def _forget(parameter: nn.Parameter) -> None:
    pyro.get_param_store()._param_to_name.pop(parameter, None)


def _is_taken(site_name: str, parameter: nn.Parameter) -> bool:
    traces = (handler.trace for handler in _PYRO_STACK if isinstance(handler, TraceMessenger))
    sites = (trace.nodes[site_name] for trace in traces if site_name in trace.nodes)
    return any(site["value"].unconstrained() is not parameter for site in sites)


def _collects_parameters(handler: Messenger) -> bool:
    return isinstance(handler, TraceMessenger) and handler.param_only


def is_in_svi_step() -> bool:
    """Whether `SVI.step` or `AvUCElbo` runs the model. With gradients on, both are training."""
    return any(isinstance(h, SampleMessenger) or _collects_parameters(h) for h in _PYRO_STACK)


def replayed_sites() -> Mapping[str, Site] | None:
    """The sites of the guide against which the model is being run, if there is one."""
    traces = (h.trace for h in reversed(_PYRO_STACK) if isinstance(h, ReplayMessenger))
    return next((trace.nodes for trace in traces if trace is not None), None)


def enclosing_scale() -> Tensor | float:
    """The product of the `poutine.scale` handlers around the caller."""
    return math.prod(h.scale for h in _PYRO_STACK if isinstance(h, ScaleMessenger))


def announce_parameters(owner: nn.Module, named: Iterable[tuple[str, nn.Parameter]]) -> None:
    """Show parameters to `SVI.step` without handing them to the global parameter store.

    The store shares values between models of one name, overwrites loaded values and keeps dropped
    models alive. Pyro's optimisers still ask it for each parameter's name, so it gets that alone.
    """
    if not _PYRO_STACK or isinstance(_PYRO_STACK[0], SampleMessenger):
        return  # Nobody is listening.
    if torch.jit.is_tracing():
        raise UnsupportedNetworkError(
            "Pyro's Jit ELBOs and NUTS's jit_compile are unsupported, since they need parameters "
            "in Pyro's global store. Use the plain ones, and torch.compile the network for speed"
        )
    store = pyro.get_param_store()
    names = store._param_to_name
    may_be_jit = any(
        isinstance(outer, BlockMessenger) and _collects_parameters(inner)
        for outer, inner in pairwise(_PYRO_STACK)
    )
    for name, parameter in named:
        if not parameter.requires_grad:
            continue
        if parameter not in names:
            weakref.finalize(owner, _forget, parameter)
        # A second classifier in one Pyro model becomes bnn2.
        site_name = names.get(parameter, f"bnn$$${name}")
        number = 1
        while _is_taken(site_name, parameter):
            number += 1
            site_name = f"bnn{number}$$${name}"
        names[parameter] = site_name
        if may_be_jit:
            # A Jit ELBO looks each name up first. With an empty entry it gets to the error above.
            store.setdefault(site_name, parameter.new_empty(0))
        # An alias carries the attribute, since a weak reference would make the model unpicklable.
        alias: Any = parameter.detach()
        alias.unconstrained = weakref.ref(parameter)
        _parameter_site(site_name, alias, name=site_name)


def chain_diagnostics(mcmc: MCMC) -> list[dict[str, Any]]:
    """What `mcmc.diagnostics()` adds to R-hat and ESS, which take long and need several draws."""
    return mcmc._diagnostics


def mask_of(distribution: MaskedDistribution) -> Tensor | bool:
    return distribution._mask


def skip_log_prob(site: Site) -> None:
    """Fill in the log probability that a trace memoises, as zero."""
    zeros = _ZERO.expand(site["fn"].batch_shape)
    site.update(log_prob=zeros, log_prob_sum=_ZERO, score_parts=ScoreParts(zeros, 0, 0))


def restore_log_prob(traces: TracePair, name: str) -> None:
    """Undo `skip_log_prob` for one site of the model and the guide."""
    for trace in traces:
        for key in _MEMOISED:
            trace.nodes.get(name, {}).pop(key, None)
    traces[0].compute_log_prob()
    traces[1].compute_score_parts()


class ParticleElbo(Trace_ELBO):
    """`Trace_ELBO`, with access to its particles and their losses."""

    def particles(self, model: Any, guide: Any, args: tuple, kwargs: dict) -> Iterable[TracePair]:
        """Model and guide traces: one pair a particle, or one pair for vectorised particles."""
        return self._get_traces(model, guide, args, kwargs)

    def particle_surrogate(self, traces: TracePair) -> Tensor | float:
        """A loss whose gradient estimates that of minus the ELBO."""
        model, guide = ([s for s in t.nodes.values() if s["type"] == "sample"] for t in traces)
        if any(isinstance(site["score_parts"].score_function, Tensor) for site in guide):
            return self._differentiable_loss_particle(*traces)[1]
        # Pyro's own version reads each site's value, and so waits for the device.
        entropy_terms = (site["score_parts"].entropy_term for site in guide)
        log_q = sum(term.sum() for term in entropy_terms if isinstance(term, Tensor))
        return log_q - sum(site["log_prob_sum"] for site in model)


def particle_dim(site: Site) -> int | None:
    """The batch dimension of vectorised particles, if there is one."""
    frames = site["cond_indep_stack"]
    return next((frame.dim for frame in frames if frame.name == "num_particles_vectorized"), None)
