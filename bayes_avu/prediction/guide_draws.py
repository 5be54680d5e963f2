"""A classifier's weights from any Pyro guide or from MCMC, in place of its own posterior."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from bayes_avu.core.samples import Samples
from bayes_avu.core.sampling import Sampling
from bayes_avu.networks.chunks import matched_to
from bayes_avu.networks.copies import copy_modules, in_training_mode, private_copy, stand_ins_for
from bayes_avu.prediction.batchnorm import ReferenceInputs
from bayes_avu.prediction.latents import OtherDraws, recorded, seeded_latents
from bayes_avu.prediction.snapshot import Posterior


@dataclass(frozen=True, eq=False)
class SampleDraws:
    """The `WeightDraws` of any guide, or of MCMC.

    Attributes:
        redraw: Makes a draw again from its number, where `samples` does not hold all of it.
    """

    samples: Samples
    redraw: Callable[[int], Mapping[str, Tensor]] | None = None

    def tensors(self) -> list[Tensor]:
        return list(self.samples.tensors.values())

    def clone(self) -> "SampleDraws":
        return self

    def draw(
        self, means: Mapping[str, Tensor], seed: int, number: int, antithetic: bool
    ) -> dict[str, Tensor]:
        values = (self.redraw or self.samples.at)(number % self.samples.count)
        return {name: torch.empty_like(mean).copy_(values[name]) for name, mean in means.items()}


def _checked(values: dict[str, Tensor], means: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, mean in means.items():
        if name not in values or values[name].shape != mean.shape:
            raise ValueError(
                f"the guide must sample the site {name!r} in the shape {tuple(mean.shape)}, as it "
                "must each of bnn.bayesian_names. Was it made for this classifier?"
            )
    return values


def _from_guide(
    bnn: Posterior, guide: Callable, inputs: Tensor | None, sampling: Sampling, memory: float
) -> tuple[SampleDraws, dict[str, Tensor]]:
    # A posterior over weights does not depend on the inputs, but a guide may expect some.
    x = bnn.reference.inputs if inputs is None else inputs
    x = None if x is None else matched_to(bnn.net, torch.cat([x[:1], x[-1:]]))
    means, count = bnn.means(), sampling.num_samples
    device = next(iter(means.values())).device
    if isinstance(guide, AutoGuide) and guide.prototype_trace is None and x is not None:
        # Its first call finds the latents, and would take missing labels for one of them.
        guide(x, torch.zeros(private_copy(bnn.net)(x).shape[:-1], dtype=torch.long))

    def redraw(number: int) -> dict[str, Tensor]:
        try:
            values = seeded_latents(guide, x, device, sampling.seed, number)
        except (TypeError, AttributeError, ValueError) as error:
            if x is not None:
                raise
            raise ValueError(
                f"the guide failed without inputs ({error}); give it some, with "
                "bnn.with_draws(guide=guide, inputs=x)"
            ) from error
        return _checked(values, means)

    averages = {name: torch.zeros_like(mean.detach()) for name, mean in means.items()}

    def averaged() -> Iterator[dict[str, Tensor]]:
        for number in range(count):
            values = redraw(number)
            for name, average in averages.items():
                average.lerp_(values[name].to(average), 1 / (number + 1))
            yield values

    samples = recorded(averaged(), count, memory)
    return SampleDraws(samples, redraw if samples.left_out else None), averages


class OtherPosterior:
    """The `Posterior` of `bnn`'s network with other draws. It shares the point estimates.

    Args:
        shapes: Of each latent site, the Bayesian tensors among them.
        memory: The most bytes to keep of a guide's draws. The rest are drawn again when needed.
    """

    def __init__(
        self,
        bnn: Posterior,
        source: OtherDraws,
        shapes: Mapping[str, torch.Size],
        sampling: Sampling,
        memory: float,
    ) -> None:
        if source.guide is not None:
            self._draws, means = _from_guide(bnn, source.guide, source.inputs, sampling, memory)
        else:
            self._draws = SampleDraws(source.read(shapes, sampling.num_samples))
            means = {name: self._draws.samples.tensors[name].mean(0) for name in bnn.means()}
        net = in_training_mode(bnn.net)
        self._means = {name: means[name].to(like) for name, like in bnn.means().items()}
        self.net: nn.Module = copy_modules(net, stand_ins_for(net, self._means))
        self.reference: ReferenceInputs = bnn.reference
        self.sampling = sampling.but(num_samples=self._draws.samples.count, antithetic=False)
        self.frozen_batch_norms, self.beta = bnn.frozen_batch_norms, source.beta

    def means(self) -> Mapping[str, Tensor]:
        return self._means

    def weight_draws(self) -> SampleDraws:
        return self._draws
