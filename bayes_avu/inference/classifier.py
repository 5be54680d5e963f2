"""A Bayesian network that can decide."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch

from bayes_avu.core.conversion import as_inputs
from bayes_avu.inference.network import BayesianNetwork
from bayes_avu.inference.weights import raw_from_scale
from bayes_avu.networks.copies import copy_network
from bayes_avu.prediction.classifier import Classifier, Fitted
from bayes_avu.prediction.latents import GivenLatents, GivenSamples, other_weights

_CARRIED_OVER = (
    "likelihood",
    "reference",
    "sampling",
    "preprocessing",
    "noise_names",
    "class_names",
)


class BayesianClassifier(BayesianNetwork, Classifier):
    """A copy of `net` as a Pyro model, with a mean-field Normal posterior over its weights.

    It is a `BayesianNetwork`, which has the arguments, `model` and `guide`; and a `Classifier`,
    which holds what is fitted after training, and has `decide`.

    **By default the posterior is tempered:** it aims at prior × likelihood^(1 / `kl_weight`), as if
    each example had been seen ten times. For Bayes' rule, pass `kl_weight=1` and use β = 0.
    """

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
        sampling = self.sampling.but(num_samples=num_samples, seed=seed)
        other = other_weights(
            self, GivenLatents(guide, samples, x, num_samples), sampling, math.inf
        )
        new = copy_network(self).train()
        new.fitted = Fitted()
        new.samples = other.samples
        new.sampling = sampling.but(num_samples=other.samples.count, antithetic=False)
        new.beta = other.beta
        new._fitted_otherwise = False
        for (name, mean), raw in zip(new.means().items(), new.raw_scales, strict=True):
            mean.copy_(other.means[name])
            raw.copy_(raw_from_scale(other.samples.tensors[name].std(0, correction=0)))
        return new.train(self.training)

    @torch.no_grad()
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
        new.raw_scales.load_state_dict(self.raw_scales.state_dict())
        for (name, mean), raw in zip(new.means().items(), new.raw_scales, strict=True):
            new.prior.set_normal(name, mean.clone(), raw.clone())
        new.frozen_batch_norms = self.frozen_batch_norms
        new.novelty = self.novelty
        for name in _CARRIED_OVER:
            setattr(new, name, copy_network(getattr(self, name)))
        return new
