"""The two computations that an exported model is made of, as modules that torch can trace."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bayes_avu.core.views import apply_view
from bayes_avu.inference.ensemble import Ensemble
from bayes_avu.posthoc.novelty import Tap
from bayes_avu.prediction.classifier import Classifier, deciding_parts
from bayes_avu.prediction.descriptors import summarise
from bayes_avu.prediction.draws import draws_of
from bayes_avu.prediction.ensemble_draws import DROPOUTS
from bayes_avu.prediction.views import view_names

_GREY_WEIGHTS = (19595, 38470, 7471)  # Pillow's, in 65,536ths.
_OUTPUTS = (
    "probs",
    "accept",
    "label",
    "confidence",
    "entropy",
    "mutual_information",
    "novelty",
    "unfamiliar",
    "candidates",
    "deferred_for_drift",
)


def _tensors(net: nn.Module) -> dict[str, Tensor]:
    return {name: t.detach().cpu() for name, t in (*net.named_parameters(), *net.named_buffers())}


def _view_indices(view: str, size: int) -> list[Tensor]:
    """The rows and the columns that the view takes from an image."""
    grid = apply_view(torch.arange(size**2, device="cpu").view(1, 1, size, size), view)[0, 0]
    return [grid[:, 0] // size, grid[0] % size]


def _dropouts(net: nn.Module) -> list[nn.Module]:
    return [layer for layer in net.modules() if isinstance(layer, DROPOUTS)]


class OneDraw(nn.Module):
    """From pixels, and the tensors that differ between draws, to one draw's logits and descriptors.

    Attributes:
        means: Those tensors in the mean network, which is the one that novelty watches: weights,
            then any view's rows and columns, then any dropout masks.
        draws: The same, for each draw.
    """

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        source, self.preprocessing = draws_of(model), deciding_parts(model)[0]
        self.net, self.novelty = source.mean_network().cpu(), model.novelty
        self.masked = isinstance(model, Ensemble) and model.dropout
        mean, changes, masks = _tensors(self.net), [], []
        for net in map(source.network, range(source.num_draws)):
            drawn = _tensors(net)
            if {n: t.shape for n, t in drawn.items()} != {n: t.shape for n, t in mean.items()}:
                raise ValueError("only an ensemble of networks of one kind can be exported")
            changes.append(
                {n: t for n, t in drawn.items() if t.is_floating_point() and not t.equal(mean[n])}
            )
            masks.append(self._masks(net) if self.masked else [])
        self.names = sorted(set[str]().union(*changes))
        views = [_view_indices(view, self.preprocessing.size) for view in view_names(source)]
        self.viewed = len(views) > 1
        views = views if self.viewed else [[]]
        self.means = [mean[name] for name in self.names] + views[0]
        self.means += map(torch.ones_like, masks[0])
        self.draws = [
            [changed.get(n, mean[n]) for n in self.names] + views[draw % len(views)] + masks[draw]
            for draw, changed in enumerate(changes)
        ]

    def example(self) -> Tensor:
        side = self.preprocessing.decoded_size
        return torch.zeros(2, side, side, 3, device="cpu")

    def _masks(self, net: nn.Module) -> list[Tensor]:
        """A draw's dropout is a fixed factor, which shows when the layer is given ones."""
        masks = list[Tensor]()
        for layer in _dropouts(net):
            layer.register_forward_pre_hook(lambda _, args: torch.ones_like(args[0]))
            layer.register_forward_hook(
                lambda _, __, output: masks.append(output[:1].cpu().clone())
            )
        net(self._inputs(self.example()).to(next(net.parameters()).device))
        return masks

    def _inputs(self, image: Tensor) -> Tensor:
        pixels = self.preprocessing.crop(image.permute(0, 3, 1, 2))
        if self.preprocessing.channels == 1:
            weighted = (pixels * pixels.new_tensor(_GREY_WEIGHTS)[:, None, None]).sum(1, True)
            pixels = (weighted / 65536 + 0.5).floor()
        return self.preprocessing(pixels / 255)

    def forward(self, image: Tensor, varying: list[Tensor]) -> tuple[Tensor, ...]:
        """`[n, side, side, 3]` in 0 to 255, to `[n, class]` and perhaps `[n, dimension]`."""
        x, others = self._inputs(image), iter(varying[len(self.names) :])
        if self.viewed:
            x = x.index_select(2, next(others)).index_select(3, next(others))
        taps, seen = self.novelty.taps if self.novelty else (), dict[str, Tensor]()
        with ExitStack() as hooks:
            for layer in _dropouts(self.net) if self.masked else ():
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: y * next(others)))
            for tap in taps:

                def look(_: nn.Module, args: tuple, kwargs: dict, tap: Tap = tap) -> None:
                    seen.setdefault(tap.layer, summarise(tap, (*args, *kwargs.values())[0]))

                layer = self.net.get_submodule(tap.layer)
                hooks.enter_context(layer.register_forward_pre_hook(look, with_kwargs=True))
            state = dict(zip(self.names, varying, strict=False))
            logits = functional_call(self.net, state, x)
        if self.novelty is None:
            return (logits,)
        return logits, torch.cat([seen[tap.layer] for tap in taps], 1)


class Decider(nn.Module):
    """From all draws' logits to the decision, as `decide` makes it."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.novelty, self.policy = model.novelty, model.policy
        self.views = len(view_names(draws_of(model)))

    def forward(
        self, logits: Tensor, descriptors: Tensor | None = None, drifted: Tensor | None = None
    ) -> dict[str, Tensor]:
        """From `[draw, n, class]`, all watched layers' `[n, dimension]`, and one boolean."""
        layer_novelty = None
        if self.novelty is not None and descriptors is not None:
            layer_novelty = self.novelty.score(descriptors.split(self.novelty.sizes, 1))
        verdict = self.policy.decide(logits, layer_novelty, views=self.views, drifted=drifted)
        outputs = {name: getattr(verdict, name) for name in _OUTPUTS}
        return {name: value for name, value in outputs.items() if value is not None}
