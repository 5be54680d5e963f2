"""A classifier's weights from any Pyro guide or from MCMC, in place of its own posterior."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.guide import GuideMessenger
from torch import Tensor, nn

from bayes_avu.core.samples import Samples
from bayes_avu.core.sampling import Sampling
from bayes_avu.networks.chunks import matched_to
from bayes_avu.networks.copies import copy_modules, in_training_mode, private_copy, stand_ins_for
from bayes_avu.prediction.batchnorm import ReferenceInputs
from bayes_avu.prediction.latents import (
    OtherDraws,
    owner_of,
    recorded,
    seeded_latents,
    unlabelled_arguments,
)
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


def _checked(values: dict[str, Tensor], shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    for name, shape in shapes.items():
        if name not in values or values[name].shape != shape:
            raise ValueError(
                f"the guide must sample the site {name!r} in the shape {tuple(shape)}, as it must "
                "each of bnn.latent_shapes(). Was it made for this classifier?"
            )
    return {name: values[name] for name in shapes}


def _arguments(guide: Callable, net: nn.Module, x: Tensor | None) -> tuple:
    """A posterior over weights does not depend on the data, but a guide may expect some."""
    if x is None:
        return unlabelled_arguments(guide, None)
    x, inner = matched_to(net, torch.cat([x[:1], x[-1:]])), owner_of(guide)
    is_new = isinstance(inner, AutoGuide) and inner.prototype_trace is None
    if is_new or isinstance(inner, GuideMessenger):
        # These run the model, and would take missing labels for one more latent.
        return x, x.new_zeros(private_copy(net)(x).shape[:-1], dtype=torch.long)
    return unlabelled_arguments(guide, x)


def _from_guide(
    bnn: Posterior,
    source: OtherDraws,
    shapes: Mapping[str, torch.Size],
    sampling: Sampling,
    memory: float,
) -> tuple[SampleDraws, dict[str, Tensor]]:
    guide, means, count = source.guide, bnn.means(), sampling.num_samples
    assert guide is not None
    x = bnn.reference.inputs if source.inputs is None else source.inputs
    arguments, device = _arguments(guide, bnn.net, x), next(iter(means.values())).device

    def redraw(number: int) -> dict[str, Tensor]:
        try:
            values = seeded_latents(guide, arguments, device, sampling.seed, number)
        except (TypeError, AttributeError, ValueError) as error:
            if x is not None:
                raise
            raise ValueError(
                f"the guide failed without inputs ({error}); give it some, with "
                "bnn.with_draws(guide=guide, inputs=x)"
            ) from error
        return _checked(values, shapes)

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
            self._draws, means = _from_guide(bnn, source, shapes, sampling, memory)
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
