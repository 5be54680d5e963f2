"""How unlike the training data an input is, from descriptors of a network's inner activations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from bayes_avu.errors import NonFiniteError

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

    It stays sound with fewer examples than dimensions, and small with many.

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
        count, size = points.shape
        mean = points.mean(0, dtype=torch.float64).float()
        points = points.float() - mean
        variance = points.square().mean(0)
        alive = variance[variance > 1e-12]
        scale = (variance + (_VARIANCE_FLOOR * alive.median() if len(alive) else 1)).sqrt()
        points /= scale

        # The smaller of the two Gram matrices has the same eigenvalues above zero.
        wide = count < size
        gram = points @ points.T if wide else points.T @ points
        # In single precision it can fail to converge where many channels are dead.
        values, vectors = (part.float() for part in torch.linalg.eigh(gram.double() / count))
        kept = min(MOST_AXES, int((values > (1e-5 * values[-1]).clamp_min(1e-9)).sum()))
        values = values.flip(0).clamp_min(0)
        axes = vectors.flip(1)[:, :kept]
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


Descriptors = Sequence[Tensor]
"""One `[example, dimension]` tensor for each watched layer."""

FEWEST_EXAMPLES = 4
_FOLDS = 5
_ENOUGH_HELD_OUT = 200
_LEAST_DEVIATION = 0.01
# Junk is this many robust deviations above the median log distance, and at least this far.
_JUNK_DEVIATIONS = 5.0
_JUNK_MARGIN = 0.7
# More strange examples than this are a kind of input, and no accident.
_JUNK_COUNT = 5
_JUNK_SHARE = 0.03


class WatchedLayer(NamedTuple):
    """A layer whose input is watched, and which axes of that input hold examples and channels."""

    layer: str
    example_axis: int = 0
    channel_axis: int = -1


def _log_distances(gaussians: Sequence[Gaussian], descriptors: Descriptors) -> Tensor:
    pairs = zip(gaussians, descriptors, strict=True)
    return torch.stack([gaussian.log_distance(points.float()) for gaussian, points in pairs], -1)


def _without_junk(distances: Tensor) -> Tensor:
    """The numbers of the examples that stay, by their `[example]` log distances."""
    excess = distances - distances.median()
    count = len(distances)
    limit = (_JUNK_DEVIATIONS * 1.4826 * excess.abs().median()).clamp_min(_JUNK_MARGIN)
    most = min(max(_JUNK_COUNT, int(_JUNK_SHARE * count)), count // 5)
    # A small class may lie beyond the limit too. Junk must then stand clear of that class.
    strangest_kept = excess.kthvalue(count - most).values
    if strangest_kept > limit:
        limit = strangest_kept + _JUNK_MARGIN
    return (excess <= limit).nonzero()[:, 0]


def _rough_distances(points: Tensor) -> Tensor:
    """`[example]` log distances without correlations, in which junk cannot hide other junk."""
    deviations = (points - points.mean(0)).abs_()
    scale = deviations.mean(0)
    deviations /= scale + 0.1 * scale.mean() + 1e-12
    return deviations.square_().mean(1).clamp_min(1e-6).log()


def _held_out_distances(descriptors: Descriptors) -> Tensor:
    """`[example, layer]`, from fits that did not see them. A fit flatters its own examples."""
    count = len(descriptors[0])
    folds = torch.arange(count, device="cpu") % _FOLDS
    parts = []
    for fold in folds.unique():
        gaussians = [Gaussian.fit(points[folds != fold]) for points in descriptors]
        parts.append(_log_distances(gaussians, [points[folds == fold] for points in descriptors]))
        if sum(map(len, parts)) >= _ENOUGH_HELD_OUT:
            break
    return torch.cat(parts)


@dataclass(frozen=True, eq=False)
class Domain:
    """One kind of familiar input: a Gaussian for each layer, and its usual `[layer]` distances."""

    gaussians: tuple[Gaussian, ...]
    centre: Tensor
    spread: Tensor

    @classmethod
    @torch.autocast("cpu", enabled=False)
    def fit(cls, descriptors: Descriptors) -> Self:
        count = len(descriptors[0])
        if count < FEWEST_EXAMPLES:
            raise ValueError(f"novelty needs at least {FEWEST_EXAMPLES} examples; got {count}")
        descriptors = [points.detach().cpu().float() for points in descriptors]
        rough = torch.stack([_rough_distances(points) for points in descriptors]).mean(0)
        if not rough.isfinite().all():
            raise NonFiniteError("the network's activations contain NaN or infinity")
        # A few junk frames would widen the Gaussians, and the unit, until nothing is strange.
        kept = _without_junk(rough)
        descriptors = [points[kept] for points in descriptors]
        distances = _held_out_distances(descriptors)
        distances = distances[_without_junk(distances.mean(1))]
        spread = distances.mean(1).std().clamp_min(_LEAST_DEVIATION).repeat(len(descriptors))
        return cls(tuple(map(Gaussian.fit, descriptors)), distances.mean(0), spread)

    def score(self, descriptors: Descriptors) -> Tensor:
        distances = _log_distances(self.gaussians, descriptors)
        return (distances - self.centre.to(distances.device)) / self.spread.to(distances.device)


@dataclass(frozen=True, eq=False)
class Novelty:
    """What a network's activations look like on familiar inputs. It holds moments, and no image.

    Its unit is the standard deviation among new inputs like the training ones, whose mean is
    about 0.
    """

    watched: tuple[WatchedLayer, ...]
    domains: tuple[Domain, ...]

    @classmethod
    def fit(cls, watched: Sequence[WatchedLayer], descriptors: Descriptors) -> Self:
        return cls(tuple(watched), ()).widened(descriptors)

    @property
    def sizes(self) -> list[int]:
        """The dimensions of each layer's descriptor."""
        return [len(gaussian.mean) for gaussian in self.domains[0].gaussians]

    def widened(self, descriptors: Descriptors) -> Self:
        """A novelty to which these inputs are familiar too. No input becomes stranger."""
        self._check(descriptors)
        return replace(self, domains=(*self.domains, Domain.fit(descriptors)))

    def score(self, descriptors: Descriptors) -> Tensor:
        """`[example, layer]`, against each example's nearest domain. Its mean is the novelty."""
        self._check(descriptors)
        with torch.autocast(descriptors[0].device.type, enabled=False):
            best, *others = (domain.score(descriptors) for domain in self.domains)
        for other in others:
            nearer = other.mean(-1, keepdim=True) < best.mean(-1, keepdim=True)
            best = torch.where(nearer, other, best)
        return best

    def _check(self, descriptors: Descriptors) -> None:
        sizes = [points.shape[-1] for points in descriptors]
        fitted = self.sizes if self.domains else sizes
        if sizes != fitted or len(sizes) != len(self.watched):
            raise ValueError(
                f"this novelty belongs to another network or input shape: it watches "
                f"{len(self.watched)} layers of sizes {fitted}, and got {sizes}"
            )

    def __repr__(self) -> str:
        return f"Novelty({len(self.watched)} layers, {len(self.domains)} domains)"

    def tensors(self) -> dict[str, Tensor]:
        """With `watched`, all that `from_tensors` needs."""
        tensors: dict[str, Tensor] = {}
        for index, domain in enumerate(self.domains):
            tensors |= {f"{index}/centre": domain.centre, f"{index}/spread": domain.spread}
            for layer, gaussian in enumerate(domain.gaussians):
                tensors |= {f"{index}/{layer}/{name}": t for name, t in vars(gaussian).items()}
        return tensors

    @classmethod
    def from_tensors(cls, watched: Sequence[Sequence], tensors: Mapping[str, Tensor]) -> Self:
        def domain(index: int) -> Domain:
            gaussians = tuple(
                Gaussian(*(tensors[f"{index}/{layer}/{part.name}"] for part in fields(Gaussian)))
                for layer in range(len(watched))
            )
            return Domain(gaussians, tensors[f"{index}/centre"], tensors[f"{index}/spread"])

        count = sum(name.endswith("/centre") for name in tensors)
        return cls(
            tuple(WatchedLayer(*entry) for entry in watched), tuple(map(domain, range(count)))
        )
