"""One pass over labelled images that collects all that is fitted on a network's insides."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.choices import DEFAULT_MEMORY_MB
from bayes_avu.posthoc.moments import ClassMoments
from bayes_avu.posthoc.novelty import Tap
from bayes_avu.prediction.descriptors import Describer, choose_taps
from bayes_avu.prediction.execution import chunk_size, matched_to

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
