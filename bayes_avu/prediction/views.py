"""Draws that each see a view of the image, since each costs a pass anyway."""

from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu.core.sampling import UNCHANGED, Sampling
from bayes_avu.core.views import apply_view
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.ensemble_draws import EnsembleDraws


class ViewedDraws:
    """Any `Draws`, of which draw d sees `views[d % len(views)]`.

    Args:
        repeats: How many draws in a row share one draw of `source`.
    """

    def __init__(self, source: Any, views: tuple[str, ...], repeats: int) -> None:
        self.source, self.views, self.repeats = source, views, repeats
        self.num_draws, self.origin = source.num_draws * repeats, source.origin

    def mean_network(self) -> nn.Module:
        """It sees the image as it is, so novelty does not depend on the views."""
        return self.source.mean_network()

    def network(self, draw: int) -> nn.Module:
        net, view = self.source.network(draw // self.repeats), self.views[draw % len(self.views)]
        net.register_forward_pre_hook(lambda _, args: (apply_view(args[0], view), *args[1:]))
        return net

    def logits(self, x: Tensor, draws: range, describer: Describer | None = None) -> Tensor:
        count, found = len(self.views), dict[int, Tensor]()
        if describer is not None and all(draw % count for draw in draws):
            self.source.logits(x, range(1), describer)
        for place, first in enumerate(draws[:count]):
            same_view, view = draws[place::count], self.views[first % count]
            weights = range(
                first // self.repeats,
                same_view[-1] // self.repeats + 1,
                same_view.step // self.repeats,
            )
            logits = self.source.logits(
                apply_view(x, view), weights, None if first % count else describer
            )
            if logits.ndim != 3:
                raise ValueError("views need one answer an image, not one a pixel; pass views=()")
            found.update(zip(same_view, logits, strict=True))
        return torch.stack([found[draw] for draw in draws])


def with_views(source: Any, sampling: Sampling) -> Any:
    """`source`, with as many of `sampling.views` as its draws can share evenly.

    Random draws keep their number, and each view gets two or more, which mutual information needs.
    An ordinary network, or each member of an ensemble, runs once more, on the first of them.
    """
    views = (UNCHANGED, *sampling.views)
    if isinstance(source, EnsembleDraws) and not source.dropout:
        count = repeats = min(2, len(views))
    else:
        most, repeats = min(len(views), source.num_draws // 2), 1
        count = max((n for n in range(2, most + 1) if not source.num_draws % n), default=1)
    return source if count == 1 else ViewedDraws(source, views[:count], repeats)


def view_names(source: Any) -> tuple[str, ...]:
    """The views of any `Draws`: draw d sees number `d % len(...)`."""
    return source.views if isinstance(source, ViewedDraws) else (UNCHANGED,)
