"""An exported network in 8 bits."""

import logging
import math
import tempfile
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from torch import Tensor

from bayes_avu.serving.onnx_graph import in_chunks, nodes_needed

_AROUND_CONVOLUTIONS = ["Conv", "Add", "Relu", "MaxPool"]
_RANGE_IMAGES_AT_ONCE = 2
# On x86 without VNNI, products with signed 8-bit weights are summed in 16 bits and saturate. The
# file may be served on any CPU, so weights always keep to 7 bits.
_ROUNDING = {"per_channel": True, "reduce_range": True}


def _weights_in(graph: onnx.GraphProto, *operations: str) -> int:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    return sum(sizes.get(node.input[1], 0) for node in graph.node if node.op_type in operations)


def _write_folded(draws: onnx.ModelProto, path: Path) -> None:
    """Until constants and BatchNorms are folded, most weights are not recognised as such."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.optimized_model_filepath = 3, str(path)
    onnxruntime.InferenceSession(draws.SerializeToString(), options, ["CPUExecutionProvider"])


def _round_convolutions(graph: onnx.GraphProto, path: Path, pixels: Tensor) -> None:
    """Their ranges are fixed beforehand: found anew, they are slower than floats."""
    feeds = ({"chunk": part.float().numpy()} for part in pixels.split(_RANGE_IMAGES_AT_ONCE))
    nodes = nodes_needed(graph.node, ["chunk_logits"])
    quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=_AROUND_CONVOLUTIONS,
        nodes_to_quantize=[node.name for node in nodes],
        activation_type=QuantType.QUInt8,
        **_ROUNDING,
    )


def quantised(draws: onnx.ModelProto, pixels: Tensor) -> onnx.ModelProto:
    """As `in_chunks`, with the convolutions or the matrix products in 8 bits: whichever weigh more.

    Args:
        pixels: uint8 `[image, side, side, 3]` training images, which show the activations' ranges.
    """
    with tempfile.TemporaryDirectory() as scratch:
        _write_folded(draws, path := Path(scratch, "draws.onnx"))
        graph = onnx.load(path).graph
        convolutional = _weights_in(graph, "Conv") > _weights_in(graph, "MatMul", "Gemm")
        logging.disable(logging.WARNING)  # It advises that very folding, through the root logger.
        try:
            if convolutional:
                _round_convolutions(graph, path, pixels)
            else:
                quantize_dynamic(path, path, ["MatMul"], **_ROUNDING)
        finally:
            logging.disable(logging.NOTSET)
        rounded = onnx.load(path)
    del rounded.graph.output[:]  # Shape inference has renamed their axes.
    rounded.graph.output.extend(draws.graph.output)
    # A range that is found anew spans the chunk, and no image's answer may depend on another.
    return in_chunks(rounded, None if convolutional else 1)
