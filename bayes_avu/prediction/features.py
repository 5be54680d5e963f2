"""What a network makes of images: its head's inputs, novelty's descriptors, BatchNorm's moments."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from bayes_avu._support.seeding import keeping_global_generator
from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.choices import DEFAULT_MEMORY_MB, check_count
from bayes_avu.networks.chunks import chunk_size, matched_to, run_in_chunks
from bayes_avu.posthoc.novelty import Novelty, Tap
from bayes_avu.prediction.descriptors import Describer, choose_taps
from bayes_avu.prediction.draws import mean_network
from bayes_avu.prediction.inputs import Data, batches


@dataclass(frozen=True, eq=False)
class ClassMoments:
    """The mean and the mean square of each BatchNorm layer's input, for each class.

    Attributes:
        layers: `[2, class, channel]` by the layer's name, in the order in which they run.
    """

    layers: dict[str, Tensor]

    @property
    def order(self) -> list[str]:
        return list(self.layers)

    def at_mix(self, layer: str, mix: Tensor) -> tuple[Tensor, Tensor]:
        """The `[channel]` mean and variance of training images with these `[class]` shares."""
        mean, square = (mix.cpu()[:, None] * self.layers[layer]).sum(1)
        return mean, (square - mean.square()).clamp_min(0)

    def __repr__(self) -> str:
        return f"ClassMoments({len(self.layers)} layers)"


# Classes × BatchNorm channels. Above this, the moments would rival the weights in size.
MOST_MOMENTS = 2**21


@dataclass(frozen=True, eq=False)
class Survey:
    """What one pass found.

    Attributes:
        descriptors: `[example, dimension]` for each tap.
        features: `[example, feature]`: the head's input.
    """

    taps: tuple[Tap, ...]
    descriptors: list[Tensor]
    features: Tensor
    moments: ClassMoments | None = None


class _MomentSums:
    def __init__(self, num_classes: int) -> None:
        self.counts = torch.zeros(num_classes, device="cpu")
        self.sums: dict[str, Tensor] = {}

    def expect(self, labels: Tensor) -> None:
        self._members = one_hot(labels, len(self.counts)).T.float()
        self.counts += self._members.sum(1)
        self._seen: set[str] = set()

    def add(self, name: str, _layer: nn.Module, args: tuple) -> None:
        if name in self._seen or len(args[0]) != self._members.shape[1]:
            return  # Its input is not one row an image.
        self._seen.add(name)
        given = args[0].float()[..., None]
        positions = tuple(range(2, given.ndim))
        each = torch.stack([given.mean(positions), given.square().mean(positions)]).cpu()
        self.sums[name] = self.sums.get(name, 0) + self._members @ each

    def moments(self) -> ClassMoments | None:
        # A class with few images, or none, leans on the mean of all.
        counts, total = self.counts[:, None], self.counts.sum()
        layers = {
            name: (sums + sums.sum(1, keepdim=True) / total) / (counts + 1)
            for name, sums in self.sums.items()
        }
        return ClassMoments(layers) if layers else None


@torch.no_grad()
def survey(
    net: nn.Module,
    head: str,
    batches: Iterable[tuple[Tensor, Tensor]],
    taps: tuple[Tap, ...] | None = None,
    num_classes: int = 0,
) -> Survey:
    """Run a private network once over `(x, y)` batches.

    Args:
        head: The name of its last layer.
        num_classes: If given, each class's moments at the BatchNorm layers are collected too.
    """
    describer, chunk, features = None, 0, list[Tensor]()
    norms, sums = batch_norm_layers(net), _MomentSums(num_classes)
    wanted = 0 < num_classes * sum(norm.num_features for norm in norms.values()) <= MOST_MOMENTS

    def keep(_layer: nn.Module, args: tuple) -> None:
        features.append(args[0].float().cpu().clone())

    with ExitStack() as hooks:
        for x, y in batches:
            x = matched_to(net, x)
            if describer is None:
                describer = Describer(taps or choose_taps(net, x, head=head))
                chunk = chunk_size(net, x, DEFAULT_MEMORY_MB * 2**20)
                hooks.enter_context(net.get_submodule(head).register_forward_pre_hook(keep))
                for name, norm in norms.items() if wanted else ():
                    hooks.enter_context(norm.register_forward_pre_hook(partial(sums.add, name)))
            for part, labels in zip(x.split(chunk), y.split(chunk), strict=True):
                if wanted:
                    sums.expect(labels.cpu())
                describer(net, part)
    assert describer is not None
    return Survey(describer.taps, describer.descriptors(), torch.cat(features), sums.moments())


MOST_EXAMPLES = 5000


@torch.no_grad()
def describe_all(
    net: nn.Module, inputs: Iterable[Tensor], taps: tuple[Tap, ...] | None = None
) -> Describer:
    """Show `[example, ...]` batches to a private network, and keep their descriptors."""
    describer, chunk = None, 0
    for x in (matched_to(net, x) for x in inputs):
        if describer is None:
            describer = Describer(taps or choose_taps(net, x))
            chunk = chunk_size(net, x, DEFAULT_MEMORY_MB * 2**20)
        run_in_chunks(partial(describer, net), x, chunk)
    assert describer is not None
    return describer


def fit_novelty(model: Any, data: Data, *, max_examples: int = MOST_EXAMPLES) -> Novelty:
    """Learn what familiar inputs look like inside a network, so that `predict` can score new ones.

    At up to 20 layers, a Gaussian is fitted to each channel's mean and spread. An input's novelty
    is its distance from those, in standard deviations among inputs like `data`: about 0 is usual,
    and above 3 is rare. Pass the result to `predict(..., novelty=)`, or set `model.novelty`.

    Args:
        model: A `BayesianClassifier`, whose means are used; an ordinary network; or an ensemble,
            whose first member is used. It is left as it is.
        data: Training inputs without augmentation, in any form that `predict` takes. Labels are
            not needed, and no input is kept.
        max_examples: Of more than this many, a random choice is used.
    """
    check_count("max_examples", max_examples)
    net, generator = mean_network(model), torch.Generator().manual_seed(0)
    taps, kept, lots = None, list[Tensor](), torch.empty(0, device="cpu")
    with keeping_global_generator():
        for x, _ in batches(data):
            # A reservoir, since a loader may be sorted by class: the lowest lots stay.
            new = torch.rand(len(x), generator=generator, device="cpu")
            chosen = new < (lots.max() if len(lots) == max_examples else 1)
            if not chosen.any():
                continue
            describer = describe_all(net, [x[chosen]], taps)
            taps, found = describer.taps, describer.descriptors()
            kept = [torch.cat(pair) for pair in zip(kept, found, strict=True)] if kept else found
            lots = torch.cat([lots, new[chosen]])
            if len(lots) > max_examples:
                staying = lots.argsort()[:max_examples].sort().values
                kept, lots = [points[staying] for points in kept], lots[staying]
    assert taps is not None
    return Novelty.fit(taps, kept)
