"""Models that can decide: a posterior or ordinary networks, with what was fitted after training."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from bayes_avu.core.checks import IGNORED, as_inputs
from bayes_avu.core.choices import Sampling
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.inference.guide import raw_from_scale
from bayes_avu.inference.likelihood import CategoricalLikelihood, NormalLikelihood
from bayes_avu.inference.network import NARROW_SCALE, BayesianNetwork
from bayes_avu.networks.copies import copy_network
from bayes_avu.networks.functional import checked_inputs, unwrapped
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
    """All that was fitted to one posterior after training. `FittedModel` documents the fields."""

    policy: Policy = field(default_factory=Policy)
    novelty: Novelty | None = None
    validation: Outcomes | None = None
    class_moments: ClassMoments | None = None
    run_id: str | None = None


def _part_of(record: str, name: str) -> Any:
    """A field of a frozen record, as an attribute of the model. Setting it makes a new record."""

    def read(model: "FittedModel") -> Any:
        return getattr(getattr(model, record), name)

    def write(model: "FittedModel", value: Any) -> None:
        setattr(model, record, replace(getattr(model, record), **{name: value}))

    return property(read, write)


class FittedModel(nn.Module):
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


class Classifier(FittedModel):
    """A model that can decide on images."""

    def decide(self, images: Any, *, drifted: bool | None = None, **options: Any) -> "Decisions":
        """Label images, and say of each whether a person must see it, as `bayes-avu predict` does.

        Any number of threads may call it on one model.

        Args:
            images: Paths, files' bytes, PIL images or uint8 `[height, width, channel?]` arrays, of
                any size and in any mix; one of them alone; or a folder.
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

    @property
    def max_miss(self) -> dict[str, float]:
        """The rule's bounds on misses, by the class's name."""
        bounds = self.policy.rule.max_miss.items()
        return {
            self.class_names[label] if self.class_names else str(label): rate
            for label, rate in bounds
        }


_CARRIED_OVER = (
    "reference",
    "sampling",
    "preprocessing",
    "noise_names",
    "class_names",
)


class BayesianModel(BayesianNetwork, FittedModel):
    """A `BayesianNetwork` of any task, with what is fitted after training."""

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
        x = None if inputs is None else checked_inputs(inputs)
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
    def posterior_as_prior(self, *, dataset_size: int, kl_weight: float | None = None) -> Self:
        """A new classifier that starts at this posterior, and has it as its prior.

        Training it on new examples alone approximates training on the old and the new together
        (Nguyen et al. 2018, variational continual learning). Point estimates have no prior, so
        nothing holds them to the old data: freeze them if they must not move. The calibration and
        the deferral rule do not carry over, since they were fitted to this posterior.

        Args:
            dataset_size: The number of new examples.
            kl_weight: By default this classifier's, with which old and new examples weigh the same.
        """
        new = type(self)(
            self.net,
            dataset_size=dataset_size,
            kl_weight=self.kl_weight if kl_weight is None else kl_weight,
            select=set(self.bayesian_names).__contains__,
            noise=self.noise,
            **asdict(self.likelihood),  # type: ignore[call-overload]
        )
        new.raw_scales.load_state_dict(self.raw_scales.state_dict())
        for (name, mean), raw in zip(new.means().items(), new.raw_scales, strict=True):
            new.prior.set_normal(name, mean.clone(), raw.clone())
        new.frozen_batch_norms = self.frozen_batch_norms
        new.novelty = self.novelty
        for name in _CARRIED_OVER:
            setattr(new, name, copy_network(getattr(self, name)))
        return new


class BayesianClassifier(BayesianModel, Classifier):
    """A copy of `net` as a Pyro model of classes, with a mean-field Normal posterior.

    **By default the posterior is tempered:** it aims at prior × likelihood^(1 / `kl_weight`), as if
    each example had been seen ten times. For Bayes' rule, pass `kl_weight=1` and use β = 0.

    Args:
        net: Gives logits: `[example, class]`, or with more axes one set for each pixel or token.
            A single logit stands for two classes.
        dataset_size: The number of training examples. In segmentation, that of the images.
        class_axis: 1 for `[image, class, height, width]`. `init_scale` is then 0.01 by default.
        ignore_index: A label that counts for nothing, such as 255 for void pixels.
        multi_label: The logits are `[example, label]`, and each label is 0, 1, or missing: NaN.
        class_weight: How much a label of each class weighs in the likelihood, as in torch's
            `cross_entropy`. With `multi_label`, a pair for 0 and 1, or such a pair for each label.
        **options: The prior, the posterior's start and the rest, as in `BayesianNetwork`.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        dataset_size: int,
        class_axis: int = -1,
        ignore_index: int = IGNORED,
        multi_label: bool = False,
        class_weight: Any = None,
        **options: Any,
    ) -> None:
        if class_weight is not None:
            weights = as_inputs(class_weight).double()
            if not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError(f"class_weight must be finite and at least 0; got {class_weight}")
            class_weight = weights.tolist()
        likelihood = CategoricalLikelihood(class_axis, ignore_index, multi_label, class_weight)
        if class_axis == 1:
            # Each pixel informs the weights. From a wide start, a rare class can be lost for good.
            options.setdefault("init_scale", NARROW_SCALE)
        options.setdefault("likelihood", likelihood)
        super().__init__(net, dataset_size=dataset_size, **options)


def _append_noise(net: Any, _inputs: object, output: Any) -> Tensor:
    means = unwrapped(output)
    means = means.reshape(len(means), -1)
    if len(net.log_noise) not in (1, means.shape[1]):
        raise ValueError(
            f"the noise was made for {len(net.log_noise)} targets, and the network gives "
            f"{means.shape[1]}; pass that number as targets="
        )
    return torch.cat([means, net.log_noise.expand_as(means)], 1)


def with_noise(net: nn.Module, targets: int | None) -> nn.Module:
    """A copy that gives its noises' logarithms after its means.

    They are weights like any other, so that every guide, and NUTS, learns them.
    """
    if hasattr(net, "log_noise"):
        return net
    net = copy_network(net)
    *_, last = net.parameters()
    net.log_noise = nn.Parameter(last.new_zeros(targets or len(torch.atleast_1d(last))))
    net.register_forward_hook(_append_noise)
    return net


class BayesianRegressor(BayesianModel):
    """A copy of `net` as a Pyro model of numbers with Normal noise.

    Standardise the targets, since the priors and the starting noise are of the order of 1.

    Args:
        net: Gives `[example]` or `[example, target]` means. A target of NaN is missing.
        dataset_size: The number of training examples.
        heteroscedastic: The network gives each example's noise too: `[example, 2 × target]`, with
            the means first and then the noises' logarithms. Otherwise each target has one noise,
            which is learned at the site `log_noise`.
        targets: Their number, if it is not that of the last layer's outputs.
        **options: As in `BayesianNetwork`.
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        dataset_size: int,
        heteroscedastic: bool = False,
        targets: int | None = None,
        **options: Any,
    ) -> None:
        net = net if heteroscedastic else with_noise(net, targets)
        likelihood = NormalLikelihood(heteroscedastic)
        super().__init__(net, dataset_size=dataset_size, likelihood=likelihood, **options)


class Ensemble(Networks, Classifier):
    """Ordinary networks, each of which gives one draw. They are held, not copied.

    Args:
        members: One or more networks that return `[example, class]` logits.
        dropout: Keep their dropout layers on at prediction (MC dropout), and take `num_samples`
            draws. A draw's masks are the same for every example.
    """
