"""One ONNX file, from pixels to the decision: the modules that are traced, and the check."""

import json
import os
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

import bayes_avu
from bayes_avu._support.files import write_bytes
from bayes_avu._support.torch_internals import DROPOUTS
from bayes_avu.core.choices import MAKER, require_extra
from bayes_avu.core.uncertainty import apply_view
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.sources import open_foreign
from bayes_avu.deploy.classifier import Classifier, Ensemble
from bayes_avu.deploy.decisions import named_items, preprocessing_for
from bayes_avu.posthoc.deferral import stated_risk
from bayes_avu.prediction.descriptors import summarise, watch
from bayes_avu.prediction.draws import draws_of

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
        source = draws_of(model)
        self.preprocessing = preprocessing_for(model)
        self.net = source.mean_network().cpu()
        self.novelty = model.novelty
        self.masked = isinstance(model, Ensemble) and model.dropout
        mean = _tensors(self.net)
        changes = []
        masks = []
        for net in map(source.network, range(source.num_draws)):
            drawn = _tensors(net)
            if {n: t.shape for n, t in drawn.items()} != {n: t.shape for n, t in mean.items()}:
                raise ValueError("only an ensemble of networks of one kind can be exported")
            changes.append(
                {n: t for n, t in drawn.items() if t.is_floating_point() and not t.equal(mean[n])}
            )
            masks.append(self._masks(net) if self.masked else [])
        self.names = sorted(set[str]().union(*changes))
        views = [_view_indices(view, self.preprocessing.size) for view in source.views]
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
        x = self._inputs(image)
        others = iter(varying[len(self.names) :])
        if self.viewed:
            x = x.index_select(2, next(others)).index_select(3, next(others))
        watched = {entry.layer: entry for entry in self.novelty.watched} if self.novelty else {}
        state = dict(zip(self.names, varying, strict=False))
        with ExitStack() as hooks:
            for layer in _dropouts(self.net) if self.masked else ():
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: y * next(others)))
            logits, seen = watch(
                self.net,
                x,
                watched,
                look=lambda name, inputs: summarise(watched[name], inputs),
                run=lambda net, x: functional_call(net, state, x),
            )
        if self.novelty is None:
            return (logits,)
        return logits, torch.cat([seen[name] for name in watched], 1)


class Decider(nn.Module):
    """From all draws' logits to the decision, as `decide` makes it."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.novelty = model.novelty
        self.policy = model.policy
        self.views = len(draws_of(model).views)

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


if TYPE_CHECKING:
    import onnx

TOLERANCE = 1e-3
CHECKED_IMAGES = 16
_NOVELTY_TOLERANCE = 0.02


def require_onnx() -> None:
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")


def graph_inputs(model: Classifier, items: Any) -> Tensor:
    """uint8 `[image, side, side, 3]`, resized as the graph's caller must."""
    pixels = torch.from_numpy(decode_many(items, **preprocessing_for(model).decoding)[0])
    return pixels.expand(-1, -1, -1, 3).contiguous()


def _metadata(model: Classifier) -> dict[str, str]:
    shape = preprocessing_for(model)
    side = shape.decoded_size
    fit = "squash" if shape.squash else shape.rounding or "centre"
    square = f"{side} × {side}"
    resizing = {
        "squash": f"resize all of it to {square}",
        "centre": f"resize its central square to {square}, as Pillow's ImageOps.fit does",
    }.get(fit, f"resize its shorter side to {side}, and cut out the central {square}")
    return {
        "class_names": json.dumps(model.class_names),
        "size": str(side),
        "interpolation": shape.interpolation,
        "fit": fit,
        "crop": str(shape.size),
        "mode": "L" if shape.channels == 1 else "RGB",
        "resize": f"Turn the image upright, bring it to 8-bit RGB with transparency on white, and "
        f"{resizing}. Use antialiased {shape.interpolation} interpolation.",
        "value_range": json.dumps(shape.value_range),
        "risk_bound": json.dumps(stated_risk(model.policy.rule)),
        "max_miss": json.dumps(model.max_miss),
    }


def write_graph(graph: "onnx.ModelProto", model: Classifier, path: Path) -> None:
    graph.producer_name = MAKER
    graph.producer_version = bayes_avu.__version__
    for key, value in _metadata(model).items():
        graph.metadata_props.add(key=key, value=value)
    write_bytes(path, graph.SerializeToString())


def _check(model: Classifier, pixels: Tensor, outputs: dict[str, Tensor]) -> float:
    wanted = model.decide(list(pixels.numpy()), drifted=False)
    gap = float(np.abs(wanted.probs - outputs["probs"].numpy()).max())
    novelty = outputs.get("novelty", torch.tensor(wanted.novelty))
    same_novelty = np.allclose(wanted.novelty, novelty, TOLERANCE, _NOVELTY_TOLERANCE, True)
    if not (gap <= TOLERANCE and same_novelty):
        part = "novelty" if gap <= TOLERANCE else f"probabilities, by up to {gap:.2g}"
        raise ValueError(
            f"the exported graph differs from the model in its {part}, so nothing is written"
        )
    return gap


@torch.no_grad()
def export_onnx(model: Classifier, path: str | os.PathLike, *, images: Any = None) -> float:
    """Write all that `decide` does after resizing as one graph, for ONNX Runtime.

    Its input `image` is uint8 `[n, side, side, 3]`. Its outputs are `probs`, `accept`, `label`,
    `confidence`, `entropy` and `mutual_information`; and, where the model has them, `novelty`,
    `unfamiliar` and `candidates`. Its metadata holds the class names, and how to resize. If the
    rule has cautious thresholds, the optional boolean input `drifted` applies them, and the output
    `deferred_for_drift` says where that mattered.

    Args:
        model: With a preprocessing and a deferral rule. All its draws must fit in 2 GB.
        path: The file. It is written only if the graph's probabilities are within 0.001 of
            `decide`'s.
        images: To check that on, in any form that `decide` takes. The first 16 are used. By
            default they come from the package's Fashion-MNIST sample.

    Returns:
        The largest difference in a probability.
    """
    require_onnx()
    from bayes_avu.deploy.onnx_graph import add_decision, draws_graph, in_chunks, runner

    if not isinstance(model, Classifier):
        raise ValueError("export_onnx takes a model that can decide, such as load() returns")
    if images is None:
        images = list(open_foreign("fashion-mnist-sample").items[:CHECKED_IMAGES])
    items = [item for _, item in islice(named_items(images), CHECKED_IMAGES)]
    if not items:
        raise ValueError("there are no images to check the graph on")
    pixels = graph_inputs(model, items)
    graph = in_chunks(draws_graph(OneDraw(model)))
    add_decision(graph, model)
    gap = _check(model, pixels, runner(graph)(pixels))
    write_graph(graph, model, Path(path).expanduser())
    return gap
