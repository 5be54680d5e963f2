"""Building the ONNX graph: one draw is traced, and only what depends on the draw is repeated."""

import hashlib
import logging
import math
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnx.inliner
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static
from torch import Tensor, nn

from bayes_avu.deploy.classifier import Classifier
from bayes_avu.deploy.decisions import preprocessing_for
from bayes_avu.deploy.onnx_file import Decider, OneDraw
from bayes_avu.errors import UnsupportedNetworkError
from bayes_avu.prediction.predictive import predict

OPSET = 20
MOST_BYTES = 2**31 - 2**24  # Protocol buffers hold 2 GB.
_PIXELS_AT_ONCE = 2**14
# ONNX Runtime has no kernels for these, and misnames their inputs if it expands them in a loop.
_COMPOSITE = {"CastLike", "CenterCropPad", "GroupNormalization", "HardSwish", "Mish"}
_EXAMPLES = torch.export.Dim.DYNAMIC


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter and the quantiser warn of their own internals, also through the root logger."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)


def _trace(module: nn.Module, args: tuple, shapes: Any, **options: Any) -> onnx.ModelProto:
    try:
        with _quietly():
            program = torch.onnx.export(
                module.eval(),
                args,
                dynamic_shapes=shapes,
                opset_version=OPSET,
                verbose=False,
                **options,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedNetworkError(f"torch cannot export this network: {cause}") from error
    assert program is not None
    traced = program.model_proto
    if used := _COMPOSITE.intersection(node.op_type for node in traced.graph.node):
        operations = [("", name) for name in used]
        traced = onnx.inliner.inline_selected_functions(
            traced, operations, inline_schema_functions=True
        )
    for index, node in enumerate(traced.graph.node):
        node.name = f"{node.op_type}_{index}"  # The quantiser picks nodes by name.
        node.ClearField("metadata_props")  # They hold stack traces, with this machine's paths.
    return traced


def nodes_needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    wanted = set(outputs)
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


def _renamed(node: onnx.NodeProto, names: set[str], prefix: str) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.name = prefix + node.name
    for field in (copy.input, copy.output):
        field[:] = [prefix + name if name in names else name for name in field]
    return copy


def in_chunks(draws: onnx.ModelProto, chunk: int | None = None) -> onnx.ModelProto:
    """From uint8 `image` to `logits` and perhaps `descriptors`, `chunk` images at a time.

    By default those are few enough for their activations to stay in cache.
    """
    body = draws.graph
    sides = [axis.dim_value for axis in body.input[0].type.tensor_type.shape.dim[1:]]
    chunk = chunk or max(1, _PIXELS_AT_ONCE // sides[0] ** 2)
    pieces = [f"{output.name}_pieces" for output in body.output]
    nodes = [
        # Bytes do not split.
        helper.make_node("Cast", ["image"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("SplitToSequence", ["pixels", "chunk_size"], ["chunks"]),
        helper.make_node("SequenceMap", ["chunks"], pieces, body=body),
    ]
    outputs = []
    for name, output in zip(pieces, body.output, strict=True):
        axes = [axis.dim_param for axis in output.type.tensor_type.shape.dim]
        whole = output.name.removeprefix("chunk_")
        nodes.append(helper.make_node("ConcatFromSequence", [name], [whole], axis=axes.index("m")))
        shape = ["n" if axis == "m" else axis for axis in axes]
        outputs.append(helper.make_tensor_value_info(whole, TensorProto.FLOAT, shape))
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["n", *sides])
    size = helper.make_tensor("chunk_size", TensorProto.INT64, [], [chunk])
    whole = helper.make_graph(nodes, "network", [image], outputs, [size])
    return helper.make_model(whole, opset_imports=draws.opset_import, ir_version=draws.ir_version)


class _Copies:
    """The traced draw, repeated for many. Each step is there once for the inputs that it reads.

    So a frozen backbone runs once for each view, however many draws its head has.
    """

    def __init__(self, traced: Sequence[onnx.NodeProto], inputs: Sequence[str]) -> None:
        self.traced = traced
        self.inputs = inputs
        self.nodes = list[onnx.NodeProto]()
        self.values = dict[str, Tensor]()
        self._made: dict[tuple, Sequence[str]] = {}

    def add(self, prefix: str, tensors: Sequence[Tensor], output: str) -> str:
        """The name of `output` in the copy whose inputs are `tensors`."""
        names = dict(zip(self.inputs, map(_name_by_content, tensors), strict=True))
        self.values.update(zip(names.values(), tensors, strict=True))
        for node in nodes_needed(self.traced, [output]):
            inputs = [names.get(name, name) for name in node.input]
            key = (node.name, *inputs)
            if key not in self._made:
                copy = _renamed(node, set(filter(None, node.output)), prefix)
                copy.input[:] = inputs
                self._made[key] = copy.output
                self.nodes.append(copy)
            names.update(zip(node.output, self._made[key], strict=True))
        return names[output]


def _name_by_content(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
    digest.update(tensor.contiguous().numpy().tobytes())
    return f"drawn/{digest.hexdigest()[:16]}"


def _check_size(one: OneDraw) -> None:
    varying = {_name_by_content(t): t for tensors in one.draws for t in tensors}
    size = sum(t.nbytes for t in (*one.net.parameters(), *varying.values()))
    if size > MOST_BYTES:
        raise ValueError(
            f"{len(one.draws)} draws of this model take {size / 2**30:.1f} GB, and an ONNX file "
            "holds 2. Use fewer: bayes-avu train --from RUN --set prediction.draws=8 --out RUN2"
        )


def draws_graph(one: OneDraw) -> onnx.ModelProto:
    """From float `chunk` to `chunk_logits`, `[draw, m, class]`, and perhaps `chunk_descriptors`."""
    _check_size(one)
    inputs = [f"varying_{index}" for index in range(len(one.means))]
    outputs = ["one_logits", "one_descriptors"][: 1 + bool(one.novelty)]
    shapes = ({0: _EXAMPLES}, [None] * len(inputs))
    # Copies, or the tracer would take each for the network's own parameter.
    arguments = (one.example(), [tensor.clone() for tensor in one.means])
    model = _trace(one, arguments, shapes, input_names=["chunk", *inputs], output_names=outputs)
    graph = model.graph
    copies = _Copies(graph.node, inputs)
    nodes = copies.nodes
    values = copies.values
    values["first_axis"] = torch.tensor([0], device="cpu")
    each = []
    for index, tensors in enumerate(one.draws):
        logits = copies.add(f"draw{index}/", tensors, outputs[0])
        nodes.append(helper.make_node("Unsqueeze", [logits, "first_axis"], [f"stacked{index}"]))
        each.append(f"stacked{index}")
    nodes.append(helper.make_node("Concat", each, ["chunk_logits"], axis=0))
    results = {"chunk_logits": ["draw", "m", "class"]}
    if one.novelty:
        descriptors = copies.add("mean/", one.means, outputs[1])
        nodes.append(helper.make_node("Identity", [descriptors], ["chunk_descriptors"]))
        results["chunk_descriptors"] = ["m", "dimension"]
    used = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in used] + [
        numpy_helper.from_array(t.contiguous().numpy(), name)
        for name, t in values.items()
        if name in used
    ]
    image = helper.make_tensor_value_info(
        "chunk", TensorProto.FLOAT, ["m", *one.example().shape[1:]]
    )
    described = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in results.items()]
    body = helper.make_graph(nodes, "draws", [image], described, constants)
    return helper.make_model(body, opset_imports=model.opset_import, ir_version=model.ir_version)


def add_decision(network: onnx.ModelProto, model: Classifier) -> None:
    """Extend the result of `in_chunks` in place."""
    decider = Decider(model)
    shape = preprocessing_for(model)
    blank = torch.zeros(2, shape.channels, shape.size, shape.size, device="cpu")
    example = {"logits": predict(model, blank, novelty=False).logits}
    if model.novelty is not None:
        example["descriptors"] = blank.new_zeros(2, sum(model.novelty.sizes))
    if model.policy.rule.cautious_thresholds:
        example["drifted"] = torch.tensor(False, device="cpu")
    axes = {"logits": {1: _EXAMPLES}, "descriptors": {0: _EXAMPLES}}
    shapes = {name: axes.get(name) for name in example}
    names = list(decider(**example))
    traced = _trace(
        decider, (), shapes, kwargs=example, input_names=list(example), output_names=names
    )
    part = traced.graph
    graph = network.graph
    if "drifted" in example:  # With a value of its own, an input is optional.
        graph.input.append(helper.make_tensor_value_info("drifted", TensorProto.BOOL, []))
        graph.initializer.append(helper.make_tensor("drifted", TensorProto.BOOL, [], [False]))
    inner = {n for node in part.node for n in node.output} | {t.name for t in part.initializer}
    inner -= {"", *names}
    graph.node.extend(_renamed(node, inner, "decision/") for node in part.node)
    for constant in part.initializer:
        constant.name = f"decision/{constant.name}"
    graph.initializer.extend(part.initializer)
    for output in part.output:
        output.ClearField("metadata_props")
        output.type.tensor_type.shape.dim[0].dim_param = "n"
    graph.ClearField("output")
    graph.output.extend(part.output)


def runner(graph: onnx.ModelProto) -> Callable[[Tensor], dict[str, Tensor]]:
    """From uint8 `[n, side, side, 3]` to the graph's outputs, in ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(
            graph.SerializeToString(), options, ["CPUExecutionProvider"]
        )
    except Exception as error:  # Its errors share no narrower class.
        cause = " ".join(str(error).split())[-300:]
        raise UnsupportedNetworkError(f"ONNX Runtime cannot run this network: {cause}") from error
    names = [output.name for output in session.get_outputs()]

    def run(pixels: Tensor) -> dict[str, Tensor]:
        outputs = session.run(None, {"image": pixels.contiguous().numpy()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return run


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
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path)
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
        with _quietly():
            if convolutional:
                _round_convolutions(graph, path, pixels)
            else:
                quantize_dynamic(path, path, ["MatMul"], **_ROUNDING)
        rounded = onnx.load(path)
    del rounded.graph.output[:]  # Shape inference has renamed their axes.
    rounded.graph.output.extend(draws.graph.output)
    # A range that is found anew spans the chunk, and no image's answer may depend on another.
    return in_chunks(rounded, None if convolutional else 1)
