"""One ONNX file, from pixels to the decision."""

import json
import os
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

import bayes_avu
from bayes_avu._support.files import write_bytes
from bayes_avu.core.choices import MAKER
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.sources import open_foreign
from bayes_avu.posthoc.deferral import stated_risk
from bayes_avu.prediction.classifier import Classifier, deciding_parts, named_items
from bayes_avu.serving.onnx_parts import OneDraw

if TYPE_CHECKING:
    import onnx

TOLERANCE = 1e-3
CHECKED_IMAGES = 16
_NOVELTY_TOLERANCE = 0.02


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise ValueError(f'exporting needs {missing[0]}: pip install "bayes-avu[onnx]"')


def graph_inputs(model: Classifier, items: Any) -> Tensor:
    """uint8 `[image, side, side, 3]`, resized as the graph's caller must."""
    pixels = torch.from_numpy(decode_many(items, **deciding_parts(model)[0].decoding)[0])
    return pixels.expand(-1, -1, -1, 3).contiguous()


def _metadata(model: Classifier) -> dict[str, str]:
    shape, rule = deciding_parts(model)
    side, fit = shape.decoded_size, "squash" if shape.squash else shape.rounding or "centre"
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
        "risk_bound": json.dumps(stated_risk(rule)),
    }


def write_graph(graph: "onnx.ModelProto", model: Classifier, path: Path) -> None:
    graph.producer_name, graph.producer_version = MAKER, bayes_avu.__version__
    for key, value in _metadata(model).items():
        graph.metadata_props.add(key=key, value=value)
    write_bytes(path, graph.SerializeToString())


def _check(model: Classifier, pixels: Tensor, found: dict[str, Tensor]) -> float:
    wanted = model.decide(list(pixels.numpy()), drifted=False)
    gap = float(np.abs(wanted.probs - found["probs"].numpy()).max())
    novelty = found.get("novelty", torch.tensor(wanted.novelty))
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
    from bayes_avu.serving.onnx_graph import add_decision, draws_graph, in_chunks, runner

    if not isinstance(model, Classifier):
        raise ValueError("export_onnx takes a model that can decide, such as load() returns")
    if images is None:
        images = list(open_foreign("fashion-mnist-sample").items[:CHECKED_IMAGES])
    if not (items := [item for _, item in islice(named_items(images), CHECKED_IMAGES)]):
        raise ValueError("there are no images to check the graph on")
    pixels, graph = graph_inputs(model, items), in_chunks(draws_graph(OneDraw(model)))
    add_decision(graph, model)
    gap = _check(model, pixels, runner(graph)(pixels))
    write_graph(graph, model, Path(path).expanduser())
    return gap
