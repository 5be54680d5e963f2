"""What a network makes of inputs: its head's inputs, novelty's descriptors, BatchNorm's moments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.core.choices import check_count
from bayes_avu.core.outcomes import join_columns
from bayes_avu.networks.functional import chunk_size, matched_to, run_in_chunks
from bayes_avu.posthoc.novelty import Novelty, WatchedLayer
from bayes_avu.prediction.descriptors import Describer, choose_watched, summarise, watch
from bayes_avu.prediction.draws import as_networks
from bayes_avu.prediction.predictive import Data, batches

MOST_EXAMPLES = 5000
# Classes × BatchNorm channels. Above this, the moments would rival the weights in size.
MOST_MOMENTS = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class ClassMoments:
    """The mean and the mean square of each BatchNorm layer's input, for each class.

    Attributes:
        layers: `[2, class, channel]` by the layer's name, in the order in which they run.
    """

    layers: dict[str, Tensor]

    def at_mix(self, layer: str, mix: Tensor) -> tuple[Tensor, Tensor]:
        """The `[channel]` mean and variance of training images with these `[class]` shares."""
        mean, square = (mix.cpu()[:, None] * self.layers[layer]).sum(1)
        return mean, (square - mean.square()).clamp_min(0)


class Extractor:
    """Runs a private network, and gives one vector of each kind for every example.

    Args:
        head: The name of its last layer.
        example: `[example, ...]` inputs of the shape to come. Only the first is used.
        watched: The layers that novelty watches. By default they are chosen here.
    """

    @torch.no_grad()
    def __init__(
        self,
        net: nn.Module,
        head: str,
        example: Tensor,
        watched: Sequence[WatchedLayer] | None = None,
    ) -> None:
        pair = matched_to(net, example[[0, 0]])
        self.net = net
        self.head = head
        self.watched = tuple(watched or choose_watched(net, pair, head=head))
        self.chunk = chunk_size(net, pair)
        self._by_name = {entry.layer: entry for entry in self.watched}
        norms = batch_norm_layers(net)
        inputs = watch(net, pair, {*self._by_name, *norms}, lambda _, tensor: tensor)[1]
        self._sizes = [summarise(entry, inputs[entry.layer]).shape[1] for entry in self.watched]
        # In the order in which they run, and only those whose input has one row an example.
        self._channels = {n: x.shape[1] for n, x in inputs.items() if n in norms and len(x) == 2}

    def has_moments(self, num_classes: int) -> bool:
        return 0 < num_classes * sum(self._channels.values()) <= MOST_MOMENTS

    @torch.no_grad()
    def __call__(self, x: Tensor, moments: bool = False) -> dict[str, Tensor]:
        """`head_inputs`, `descriptors` and perhaps `moments`, each `[example, dimension]`."""
        parts = [self._run(part, moments) for part in matched_to(self.net, x).split(self.chunk)]
        return join_columns(parts)

    def _run(self, x: Tensor, moments: bool) -> dict[str, Tensor]:
        watched = self._by_name
        norms = self._channels if moments else {}

        def look(layer: str, inputs: Tensor) -> dict[str, Tensor]:
            seen = {"descriptors": summarise(watched[layer], inputs)} if layer in watched else {}
            if layer == self.head:
                seen["head_inputs"] = inputs.float().clone()
            if layer in norms:
                values = inputs.float()[..., None]
                positions = tuple(range(2, inputs.ndim + 1))
                seen["moments"] = torch.cat(
                    [values.mean(positions), values.square().mean(positions)], 1
                )
            return seen

        seen = watch(self.net, x, {*watched, *norms, self.head}, look)[1]
        layers = {"head_inputs": [self.head], "descriptors": list(watched), "moments": list(norms)}
        return {
            kind: torch.cat([seen[layer][kind] for layer in names], 1).cpu()
            for kind, names in layers.items()
            if names
        }

    def by_layer(self, descriptors: Tensor) -> list[Tensor]:
        """`[example, dimension]` descriptors as novelty takes them."""
        return list(descriptors.split(self._sizes, 1))

    def class_moments(self, sums: Tensor, counts: Tensor) -> ClassMoments:
        """From `[class, dimension]` sums of examples' `moments`, and `[class]` counts."""
        # A class with few images, or none, leans on the mean of all.
        means = (sums + sums.sum(0) / counts.sum()) / (counts[:, None] + 1)
        parts = means.split([2 * channels for channels in self._channels.values()], 1)
        stacked = (torch.stack(part.chunk(2, 1)) for part in parts)
        return ClassMoments(dict(zip(self._channels, stacked, strict=True)))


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
    net = as_networks(model).mean_network()
    generator = torch.Generator().manual_seed(0)
    watched: tuple[WatchedLayer, ...] = ()
    kept: list[Tensor] = []
    lots = torch.empty(0, device="cpu")
    for x, _ in batches(data):
        # A reservoir, since a loader may be sorted by class: the lowest lots stay.
        new_lots = torch.rand(len(x), generator=generator, device="cpu")
        chosen = new_lots < (lots.max() if len(lots) == max_examples else 1)
        if not chosen.any():
            continue
        x = matched_to(net, x[chosen])
        watched = watched or choose_watched(net, x)
        describer = Describer(watched)
        run_in_chunks(net, x, chunk_size(net, x), describer)
        described = describer.descriptors()
        kept = list(map(torch.cat, zip(kept, described, strict=True))) if kept else described
        lots = torch.cat([lots, new_lots[chosen]])
        if len(lots) > max_examples:
            staying = lots.argsort()[:max_examples].sort().values
            kept = [points[staying] for points in kept]
            lots = lots[staying]
    return Novelty.fit(watched, kept)
