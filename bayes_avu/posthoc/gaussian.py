"""A Gaussian that stays sound with fewer examples than dimensions, and small with many."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

MOST_AXES = 128
# A channel that never fired in training must not make its first flicker infinitely strange.
_VARIANCE_FLOOR = 1e-2


def _shrinkage(points: Tensor, eigenvalues: Tensor) -> float:
    """Ledoit and Wolf's (2004) weight on the identity, for centred `[example, dimension]`."""
    count, size = points.shape
    squared_norm = eigenvalues.square().sum()
    noise = (points.square().sum(1).square().mean() - squared_norm) / count
    distance = squared_norm - eigenvalues.sum().square() / size
    # Their estimate is 0 for two examples.
    return float((noise / distance.clamp_min(1e-12)).clamp(1 / count, 1))


@dataclass(frozen=True, eq=False)
class Gaussian:
    """After standardising: a variance along each main axis, and one for all other directions.

    Attributes:
        mean: `[dimension]`.
        scale: `[dimension]`.
        axes: `[dimension, axis]`, orthonormal.
        variances: `[axis + 1]`. The last is that of the other directions.
    """

    mean: Tensor
    scale: Tensor
    axes: Tensor
    variances: Tensor

    @classmethod
    def fit(cls, points: Tensor) -> Self:
        """From `[example, dimension]`."""
        points, (count, size) = points.double(), points.shape
        mean, variance = points.mean(0), points.var(0, correction=0)
        alive = variance[variance > 1e-12]
        scale = (variance + (_VARIANCE_FLOOR * alive.median() if len(alive) else 1)).sqrt()
        points = (points - mean) / scale

        # The smaller of the two Gram matrices has the same eigenvalues above zero.
        wide = count < size
        gram = points @ points.T if wide else points.T @ points
        values, vectors = torch.linalg.eigh(gram / count)
        kept = min(MOST_AXES, int((values > 1e-9).sum()))
        values, axes = values.flip(0).clamp_min(0), vectors.flip(1)[:, :kept]
        if wide:
            axes = points.T @ axes / (count * values[:kept]).sqrt()

        others = values[kept:].sum() / max(size - kept, 1)
        level = values.sum() / size if kept else values.new_ones(())
        variances = torch.cat([values[:kept], others[None]]).lerp(level, _shrinkage(points, values))
        return cls(*(part.float().contiguous() for part in (mean, scale, axes, variances)))

    def log_distance(self, points: Tensor) -> Tensor:
        """`[example, dimension]` to `[example]`: ln of the mean squared whitened distance."""
        mean, scale, axes, variances = (part.to(points.device) for part in vars(self).values())
        points = (points - mean) / scale
        along = points @ axes
        across = (points - along @ axes.T).square().sum(-1, keepdim=True)
        squared = (torch.cat([along.square(), across], -1) / variances).sum(-1)
        return (squared / len(mean)).clamp(1e-6, 1e30).log()
