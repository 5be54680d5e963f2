"""Finding the labels or targets among a model's sites, and reading them as plain tensors."""

import math
from typing import Any, NamedTuple

import torch
from pyro.distributions import MaskedDistribution
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Independent,
    Normal,
    OneHotCategorical,
)

from bayes_avu._support.pyro_internals import Site, mask_of, particle_dim
from bayes_avu.core import checks
from bayes_avu.core.checks import IGNORED

# A key of a site's `infer`, for a model that knows the share of the data that is in its batch.
DATA_SHARE = "data_share"
_LABEL_DISTRIBUTIONS = (Categorical, OneHotCategorical, Bernoulli)


class Observed(NamedTuple):
    """A label site in plain tensors.

    Attributes:
        logits: `[particle, label, class]`. Of a Normal site, the last axis has its mean and scale.
        labels: `[label]`, with `IGNORED` where masked. Of a Normal site, floats with NaN there.
        weight: How many labels the site stands for, after subsampling and masks.
        data_share: The share of the data set in this batch.
    """

    logits: Tensor
    labels: Tensor
    weight: Tensor | float
    data_share: float


class _Unwrapped(NamedTuple):
    """The distribution under `.to_event` and `.mask`, with factors aligned to its batch shape."""

    base: Distribution
    mask: Tensor | None
    scale: Tensor | float


def _unwrap(site: Site) -> _Unwrapped:
    base = site["fn"]
    scale = site["scale"]
    mask = None if site["mask"] is None else torch.as_tensor(site["mask"])
    while isinstance(base, Independent | MaskedDistribution):
        if isinstance(base, Independent):
            new_axes = (..., *[None] * base.reinterpreted_batch_ndims)
            mask = mask[new_axes] if mask is not None and mask.ndim else mask
            scale = scale[new_axes] if isinstance(scale, Tensor) else scale
        else:
            mask = torch.as_tensor(mask_of(base)) & (True if mask is None else mask)
        base = base.base_dist
    return _Unwrapped(base, mask, scale)


def is_label_site(site: Site, kinds: Any = _LABEL_DISTRIBUTIONS) -> bool:
    return site["type"] == "sample" and isinstance(_unwrap(site).base, kinds)


def find_label_site(trace: Trace, name: str | None, eligible: list[str]) -> Site:
    """The site called `name`, or else the only categorical, or else Normal, one of `eligible`."""
    candidates = [other for other in eligible if is_label_site(trace.nodes[other])]
    if not candidates or name not in (None, *candidates):
        candidates += [other for other in eligible if is_label_site(trace.nodes[other], Normal)]
    if name in candidates or (name is None and len(candidates) == 1):
        return trace.nodes[name or candidates[0]]
    listed = ", ".join(
        f"{other!r} ({type(_unwrap(trace.nodes[other]).base).__name__})"
        for other in (candidates or eligible)[:10]
    )
    if name is None and candidates:
        raise ValueError(f"several sites could hold the labels: {listed}. Choose with obs_site=")
    raise ValueError(
        f"the model has no observed Categorical, OneHotCategorical, Bernoulli or Normal site"
        f"{'' if name is None else f' called {name!r}'}. Candidates: {listed or 'none'}. "
        "Were the labels passed as obs=?"
    )


def class_logits(site: Site) -> Tensor:
    """`[..., class]`. Bernoulli(z) is Categorical([0, z]). A Normal gives its mean and scale."""
    base = _unwrap(site).base
    if isinstance(base, Normal):
        return torch.stack([base.loc, base.scale], -1)
    assert isinstance(base, _LABEL_DISTRIBUTIONS)
    if isinstance(base, Bernoulli):
        return torch.stack([torch.zeros_like(base.logits), base.logits], -1)
    return base.logits


def _without_leading_ones(shape: torch.Size) -> tuple[int, ...]:
    return tuple(shape[next((i for i, size in enumerate(shape) if size != 1), len(shape)) :])


def _particle_axes(site: Site) -> int:
    """How many leading axes of the logits belong to vectorised particles."""
    dim = particle_dim(site)
    return 0 if dim is None else len(site["fn"].batch_shape) + dim + 1


def check_and_clean_labels(site: Site) -> None:
    """Refuse labels that would broadcast, and put a valid value in place of masked ones."""
    base, mask, _ = _unwrap(site)
    value = site["value"]
    axes = _particle_axes(site)
    expected = _without_leading_ones(base.batch_shape[axes:] + base.event_shape)
    extra_particles = math.prod(base.batch_shape[: max(axes - 1, 0)]) > 1
    if extra_particles or _without_leading_ones(value.shape) != expected:
        advice = (
            "With vectorize_particles, latents gain leading axes such as [particle, 1]; squeeze "
            "the 1 so that the logits are [particle, example, class]"
            if extra_particles
            else f"The labels should have shape {expected}"
        )
        raise ValueError(
            f"at site {site['name']!r}, labels of shape {tuple(value.shape)} do not fit logits "
            f"of shape {tuple(base.logits.shape)}. {advice}"  # type: ignore[attr-defined]
        )
    if mask is not None:
        filler = value.new_zeros(base.event_shape)
        if isinstance(base, OneHotCategorical):
            filler[0] = 1
        mask = _per_label(site, base, mask).reshape(value.shape[: value.ndim - filler.ndim])
        value = torch.where(mask[(..., *[None] * filler.ndim)].to(value.device), value, filler)
        site["value"] = value
    if checks.can_read_freely(value) and value.numel():
        if isinstance(base, Categorical):
            checks.check_label_range(value, base.param_shape[-1])
        elif not ((value == 0) | (value == 1)).all():
            raise ValueError(f"labels at site {site['name']!r} must be 0 or 1")


def _per_label(site: Site, base: Distribution, factor: Tensor) -> Tensor:
    """`[label]`: a mask or a scale, for the first particle."""
    return factor.expand(base.batch_shape)[(0,) * _particle_axes(site)].reshape(-1)


def _data_share(site: Site, trace: Trace) -> float:
    """A scale on the whole model, as `poutine.scale(scale=1 / N)` is, says nothing about it."""
    if DATA_SHARE in site["infer"]:
        return site["infer"][DATA_SHARE]
    frames = [frame for frame in site["cond_indep_stack"] if frame.full_size]
    subsampled = math.prod(frame.size / frame.full_size for frame in frames)
    if subsampled < 1 or isinstance(site["scale"], Tensor):
        return subsampled
    latents = (s for s in trace.nodes.values() if s["type"] == "sample" and not s["is_observed"])
    scales = [s["scale"] for s in latents if not isinstance(s["scale"], Tensor)]
    whole = max(scales, default=1) if site["scale"] <= 1 else 1
    return min(1, whole / site["scale"])


def read_observed(site: Site, trace: Trace) -> Observed:
    base, mask, scale = _unwrap(site)
    value = site["value"]
    logits = class_logits(site)
    labels = (value.argmax(-1) if isinstance(base, OneHotCategorical) else value).reshape(-1)
    is_normal = isinstance(base, Normal)
    labels = labels.to(logits) if is_normal else labels.long()
    if is_normal and value.numel() != base.batch_shape[_particle_axes(site) :].numel():
        raise ValueError(
            f"at site {site['name']!r}, targets of shape {tuple(value.shape)} do not fit a Normal "
            f"of shape {tuple(base.batch_shape)}"
        )
    checks.check_logit_shape(logits)
    logits = logits.reshape(-1, len(labels), logits.shape[-1])

    data_share = _data_share(site, trace)
    if isinstance(scale, Tensor):
        scale = _per_label(site, base, scale).to(labels.device)
    if mask is None:
        weight = scale.sum() if isinstance(scale, Tensor) else scale * len(labels)
        return Observed(logits, labels, weight, data_share)
    counted = _per_label(site, base, mask).to(labels.device)
    return Observed(
        logits.masked_fill(~counted[:, None], 1),
        labels.masked_fill(~counted, math.nan if is_normal else IGNORED),
        (scale * counted).sum(),
        data_share,
    )
