"""Graph passes over the int8 matmuls that `translations` emits, for ONNX Runtime's CPU provider."""

import numpy as np
import onnx_ir as ir

CONTRIB_DOMAIN = "com.microsoft"
FUSED_MATMUL = "MatMulIntegerToFloat"  # inputs: activations, weight, activation scale, column scales, zero point
ZERO_POINT_INPUT = 4


def fuse_int8_matmuls(model: ir.Model) -> None:
    """Replace each MatMulInteger, Cast and column scaling with one node, whose activation scale is 1.

    The row magnitudes stay in a separate Mul. If they were the activation scale, ONNX Runtime 1.32 would fuse a
    following bias into the node, and then multiply that bias by them too.
    """
    for matmul in [node for node in model.graph if node.op_type == "MatMulInteger"]:
        chain = _match_consumers(matmul, "Cast", "Mul")
        assert chain is not None
        cast, scaling = chain
        quantized, weight, zero_point = matmul.inputs
        operands = quantized, weight, _insert_constant(scaling, np.float32(1)), scaling.inputs[1], zero_point
        scaling.domain = CONTRIB_DOMAIN
        scaling.op_type = FUSED_MATMUL
        scaling.resize_inputs(len(operands))
        for index, operand in enumerate(operands):
            scaling.replace_input_with(index, operand)
        model.graph.opset_imports[CONTRIB_DOMAIN] = 1
        model.graph.remove([matmul, cast], safe=True)


def fold_relu(model: ir.Model) -> None:
    """Where a ReLU joins two fused matmuls, remove three passes over its input: the row scaling, the ReLU and Abs.

    A positive row scale commutes with ReLU and cancels in the next quantization, so it moves past the second matmul.
    Quantizing with a zero point of 0 then saturates negative values to 0, which is the ReLU.
    """
    for first_matmul in [node for node in model.graph if node.op_type == FUSED_MATMUL]:
        relu_chain = _match_consumers(first_matmul, "Mul", "Relu")
        if relu_chain is None:
            continue
        first_scaling, relu = relu_chain
        magnitude_chain = _match_consumers(relu, "Abs", "ReduceMax")
        matmul_chain = _match_consumers(relu, "Div", "QuantizeLinear", FUSED_MATMUL, "Mul")
        if magnitude_chain is None or matmul_chain is None:
            continue
        row_max = magnitude_chain[-1]
        divide, quantize, second_matmul, second_scaling = matmul_chain
        unscaled = first_matmul.outputs[0]
        row_max.replace_input_with(0, unscaled)
        magnitude = _insert_node(divide, ir.node("Relu", [row_max.outputs[0]]))
        divide.replace_input_with(0, unscaled)
        divide.replace_input_with(1, magnitude)
        zero_point = _insert_constant(quantize, np.uint8(0))
        quantize.replace_input_with(2, zero_point)
        second_matmul.replace_input_with(ZERO_POINT_INPUT, zero_point)
        combined_magnitude = _insert_node(second_scaling, ir.node("Mul", [magnitude, first_scaling.inputs[1]]))
        second_scaling.replace_input_with(1, combined_magnitude)


def _match_consumers(node: ir.Node, *op_types: str) -> list[ir.Node] | None:
    """Return the chain of consumers below `node` that has `op_types`, if each step has exactly one such consumer."""
    chain = [node]
    for op_type in op_types:
        consumers = [consumer for consumer in chain[-1].successors() if consumer.op_type == op_type]
        if len(consumers) != 1:
            return None
        chain += consumers
    return chain[1:]


def _insert_node(successor: ir.Node, node: ir.Node) -> ir.Value:
    """Insert `node` before `successor`, and return its output."""
    successor.prepend(node)
    return node.outputs[0]


def _insert_constant(successor: ir.Node, value: np.generic) -> ir.Value:
    return _insert_node(successor, ir.node("Constant", [], {"value": ir.tensor(np.array(value))}))
