"""Learning what a network's activations look like on its training inputs."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import keeping_global_generator
from bayes_avu.core.choices import DEFAULT_MEMORY_MB, check_count
from bayes_avu.posthoc.novelty import Novelty, Tap
from bayes_avu.prediction.descriptors import Describer, choose_taps
from bayes_avu.prediction.execution import chunk_size, matched_to, run_in_chunks
from bayes_avu.prediction.inputs import Data, batches
from bayes_avu.prediction.samplers import mean_network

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
