"""How `kl_weight` enters a classifier's model, so that every guide and MCMC have one target.

The loss NLL + λ · KL is λ times the negative ELBO of prior × likelihood^(1/λ). The classifier's own
guide weights its sites by λ, and the model then weights its prior likewise. Any other guide leaves
its sites unweighted, and MCMC has none. For those the model raises its likelihood to 1/λ instead.
"""

import math
from contextlib import AbstractContextManager, nullcontext

from pyro import poutine
from pyro.distributions import Delta
from torch import Tensor

from bayes_avu._support.pyro_internals import Site, enclosing_scale, replayed_sites

# A key of a guide site's `infer`: the id of the classifier whose own guide made it.
GUIDE_OF = "guide_of"


def weighted(kl_weight: float) -> AbstractContextManager:
    return poutine.scale(scale=kl_weight) if kl_weight else poutine.mask(mask=False)


def _is_weighted(site: Site, kl_weight: float) -> bool:
    if not kl_weight:
        return site["mask"] is False
    scales = site["scale"], kl_weight * enclosing_scale()
    return not any(isinstance(scale, Tensor) for scale in scales) and math.isclose(*scales)


class Tempering:
    """For one run of a classifier's model, whose first Bayesian tensor has the site `first`.

    Attributes:
        has_guide: Whether the model is being replayed against a guide.
        has_own_guide: Whether that is the classifier's own.
        power: What the likelihood is raised to.
    """

    def __init__(self, classifier: object, first: str, kl_weight: float) -> None:
        nodes = replayed_sites()
        self._sites = {n: site for n, site in (nodes or {}).items() if site["type"] == "sample"}
        self.has_guide, self._kl_weight = nodes is not None, kl_weight
        makers = (site["infer"].get(GUIDE_OF) for site in self._sites.values())
        self.has_own_guide = id(classifier) in makers
        # A user's guide may be wrapped in `poutine.scale(scale=bnn.kl_weight)`.
        self._guide_is_weighted = self.has_own_guide or (
            first in self._sites and _is_weighted(self._sites[first], kl_weight)
        )
        self._on_prior = self._guide_is_weighted or not kl_weight
        self.power = 1 if self._on_prior else 1 / kl_weight

    def of_prior(self) -> AbstractContextManager:
        return weighted(self._kl_weight) if self._on_prior else nullcontext()

    def check_target(self) -> None:
        """At λ = 0 the target is the likelihood's peak, which only a point estimate can aim at."""
        if self._kl_weight or self._guide_is_weighted:
            return
        if not (self._sites and all(isinstance(s["fn"], Delta) for s in self._sites.values())):
            raise ValueError(
                "kl_weight=0 leaves no posterior for another guide or MCMC to aim at; "
                "use a kl_weight above 0, or bnn.guide"
            )
