"""Rewrites an ONNX file for TensorRT. Each pass leaves its own result unchanged, so `build` can run them again."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnx_ir.tape import Tape

from genrec_deploy.targets.tensorrt.plugin_nodes import ATTENTION_PLUGIN, NAMESPACE, PARSER_ATTRIBUTES


def rewrite_onnx_file(path: Path) -> bool:
    """Apply every pass to the file in place, and return whether it has plugin nodes. The weights are not rewritten."""
    model = ir.load(path)
    graph = model.graph
    for node in list(graph):
        if node.op_type in ("MatMul", "Gemm") and any(value.dtype == ir.DataType.FLOAT16 for value in node.inputs):  # type: ignore[union-attr]
            _accumulate_in_fp32(graph, node)
        elif node.op_type == "LogSoftmax":
            _decompose_log_softmax(graph, node)
        elif node.op_type == ATTENTION_PLUGIN and "aot" not in node.attributes:
            _migrate_attention_node(node)
    common.NameFixPass()(model)
    ir.save(model, path)
    return any(node.domain == NAMESPACE for node in graph)


def _replace_node(graph: ir.Graph, node: ir.Node, tape: Tape, output: ir.Value) -> None:
    ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [output])


def _accumulate_in_fp32(graph: ir.Graph, node: ir.Node) -> None:
    """Put casts around an fp16 matmul. TensorRT fuses them, and only then accumulates the products in fp32."""
    tape = Tape()
    inputs = [tape.op("Cast", [value], {"to": ir.DataType.FLOAT}) for value in node.inputs]
    product = tape.op(node.op_type, inputs, node.attributes)
    _replace_node(graph, node, tape, tape.op("Cast", [product], {"to": ir.DataType.FLOAT16}))


def _decompose_log_softmax(graph: ir.Graph, node: ir.Node) -> None:
    """Emit `x - max - log(sum(exp(x - max)))`.

    TensorRT parses LogSoftmax as Softmax and then Log, which turns a masked score into -inf.
    """
    tape = Tape()
    (x,) = node.inputs
    axis = node.attributes.get_int("axis", -1)
    axes = tape.op("Constant", [], {"value": ir.tensor(np.array([axis], np.int64))})
    shifted = tape.op("Sub", [x, tape.op("ReduceMax", [x, axes])])
    exp_sum = tape.op("ReduceSum", [tape.op("Exp", [shifted]), axes])
    _replace_node(graph, node, tape, tape.op("Sub", [shifted, tape.op("Log", [exp_sum])]))


def _migrate_attention_node(node: ir.Node) -> None:
    """Give the attention node of a format 2 bundle, which called a Python plugin, the ahead-of-time attributes."""
    shape = node.outputs[0].shape
    assert shape is not None
    attributes = {"head_count": shape[2], "head_dim": shape[3], **PARSER_ATTRIBUTES}
    for attribute in ir.convenience.convert_attributes(attributes):  # type: ignore[arg-type]
        node.attributes.add(attribute)
