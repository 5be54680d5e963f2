"""Models that can decide: a posterior or ordinary networks, with what was fitted after training."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from bayes_avu.core.checks import as_inputs
from bayes_avu.core.choices import Sampling
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.inference.guide import raw_from_scale
from bayes_avu.inference.network import BayesianNetwork
from bayes_avu.networks.copies import copy_network
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.posthoc.policy import CandidateSets, Policy
from bayes_avu.posthoc.temperature import Calibration
from bayes_avu.prediction.draws import Networks
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.prediction.latents import GivenLatents, GivenSamples, other_weights

if TYPE_CHECKING:
    from bayes_avu.deploy.decisions import Decisions


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that was fitted to one posterior after training. `Classifier` documents the fields."""

    policy: Policy = field(default_factory=Policy)
    novelty: Novelty | None = None
    validation: Outcomes | None = None
    class_moments: ClassMoments | None = None
    run_id: str | None = None


def _part_of(record: str, name: str) -> Any:
    """A field of a frozen record, as an attribute of the model. Setting it makes a new record."""

    def read(model: "Classifier") -> Any:
        return getattr(getattr(model, record), name)

    def write(model: "Classifier", value: Any) -> None:
        setattr(model, record, replace(getattr(model, record), **{name: value}))

    return property(read, write)


class Classifier(nn.Module):
    """A model, with what `save` stores beside its weights.

    Attributes:
        sampling: How its draws are made. These are the defaults of `predict`.
        class_names: One name for each logit.
        preprocessing: How images become its inputs.
        policy: How its logits become decisions. `predict` does not apply it.
        calibration: The policy's temperature. Setting it, or the next two, makes a new policy.
        deferral: The policy's deferral rule.
        candidates: The policy's candidate sets.
        novelty: What its familiar inputs look like. With it, `predict` gives each input's novelty.
        validation: Its answers on held-out inputs, without labels: a `DriftMonitor`'s reference.
        class_moments: What `decide(adapt=True)` needs.
        run_id: Names the run that made it, which refuses any other model as its own.
    """

    sampling: Sampling
    mean_network: Callable[..., nn.Module]
    class_names: list[str] | None = None
    preprocessing: Preprocessing | None = None
    fitted = Fitted()
    policy: Policy = _part_of("fitted", "policy")
    calibration: Calibration | None = _part_of("policy", "calibration")
    deferral: DeferralRule | None = _part_of("policy", "deferral")
    candidates: CandidateSets | None = _part_of("policy", "candidates")
    novelty: Novelty | None = _part_of("fitted", "novelty")
    validation: Outcomes | None = _part_of("fitted", "validation")
    class_moments: ClassMoments | None = _part_of("fitted", "class_moments")
    run_id: str | None = _part_of("fitted", "run_id")

    def decide(self, images: Any, *, drifted: bool | None = None, **options: Any) -> "Decisions":
        """Label images, and say of each whether a person must see it, as `bayes-avu predict` does.

        Any number of threads may call it on one model.

        Args:
            images: Paths, PIL images or uint8 `[height, width, channel?]` arrays, of any size and
                in any mix; one of them alone; or a folder.
            drifted: Whether the rule's cautious thresholds apply. By default `find_drift` judges
                that. A call with a few images cannot tell, so pass a `DriftMonitor`'s `alarmed`.
            **options: `sequential=True` stops drawing once a decision is settled.
                `skip_unreadable=True` warns of a file that cannot be read, and leaves it out.
                `adapt=True` takes BatchNorm's statistics from these images.
                `num_samples` and `max_memory_mb` are as in `predict`.

        Raises:
            bayes_avu.errors.UnreadableImageError: It names the file.
        """
        # Only here, so that a model that is just trained loads no image decoder.
        from bayes_avu.deploy.decisions import decide

        return decide(self, images, drifted, **options)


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


class Ensemble(Networks, Classifier):
    """Ordinary networks, each of which gives one draw. They are held, not copied.

    Args:
        members: One or more networks that return `[example, class]` logits.
        dropout: Keep their dropout layers on at prediction (MC dropout), and take `num_samples`
            draws. A draw's masks are the same for every example.
    """
