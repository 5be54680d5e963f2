"""8-bit matrix products for an exported network."""

import logging
import tempfile
from pathlib import Path

import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

_LEAST_SAVING = 0.25


def quantised(network: onnx.ModelProto) -> onnx.ModelProto:
    """Convolutions stay as they are: in 8 bits, ONNX Runtime runs them several times slower."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as scratch:
        # Constants are folded first, or most weights would not be recognised as such.
        options.optimized_model_filepath = str(path := Path(scratch, "network.onnx"))
        onnxruntime.InferenceSession(network.SerializeToString(), options, ["CPUExecutionProvider"])
        logging.disable(logging.WARNING)  # It advises that very folding, through the root logger.
        try:
            quantize_dynamic(path, path, ["MatMul"], extra_options={"EnableSubgraph": True})
        finally:
            logging.disable(logging.NOTSET)
        result = onnx.load(path)
    if result.ByteSize() > (1 - _LEAST_SAVING) * network.ByteSize():
        raise ValueError(
            "--int8 helps transformers, whose weights lie in matrix products. This network would "
            "gain nothing; export it without"
        )
    return result
