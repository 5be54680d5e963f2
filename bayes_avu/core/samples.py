"""Values of a model's latent variables, from a guide or from MCMC."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Samples:
    """Draws that a seed cannot make again, on the CPU. Nothing may change their tensors.

    Attributes:
        tensors: `[draw, ...]`, by the name of the sample site.
        count: The number of draws.
        chains: How many Markov chains lie one after another on the draw axis, or `None` for
            independent draws.
        stats: `[draw]`: the sampler's statistics, by name.
        left_out: The sites that were too large to keep.
    """

    tensors: dict[str, Tensor]
    count: int
    chains: int | None = None
    stats: dict[str, Tensor] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()

    def at(self, number: int) -> dict[str, Tensor]:
        return {name: values[number] for name, values in self.tensors.items()}

    def numbers(self, wanted: int) -> Sequence[int]:
        """Which draws to use, for at most `wanted`: the first, or of chains evenly spaced ones."""
        if self.chains is None or wanted >= self.count:
            return range(min(wanted, self.count))
        return [index * self.count // wanted for index in range(wanted)]

    def thinned(self, wanted: int) -> Self:
        """The draws of `numbers`. Chains that would differ in length become one."""
        if wanted >= self.count:
            return self
        rows = list(self.numbers(wanted))
        return replace(
            self,
            tensors={name: values[rows] for name, values in self.tensors.items()},
            count=wanted,
            chains=1 if self.chains and wanted % self.chains else self.chains,
            stats={name: values[rows] for name, values in self.stats.items()},
        )
