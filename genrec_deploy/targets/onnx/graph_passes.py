"""Graph passes that remove view nodes, for ONNX Runtime's CPU provider.

ONNX Runtime spends about 0.5 microseconds on each node, and a graph has hundreds that only reshape. The tracer records
every shape symbolically, so a chain of views can become one Reshape to a constant shape, or be removed.
"""

import numpy as np
import onnx_ir as ir

VIEW_OP_TYPES = ("Reshape", "Squeeze", "Unsqueeze")
# The special values in the shape input of Reshape.
COPIED_DIM = 0
INFERRED_DIM = -1


def merge_views(model: ir.Model) -> None:
    """Collapse chains of views and cancel inverse transposes, in place. A later pass must remove the unused nodes."""
    for node in list(model.graph):
        if node.op_type == "Transpose":
            _cancel_inverse_transpose(node)
        elif node.op_type in VIEW_OP_TYPES:
            _collapse_view_chain(node)


def _cancel_inverse_transpose(node: ir.Node) -> None:
    """Bypass the Transpose `node` and its producer, if that is the inverse Transpose."""
    assert node.inputs[0]
    producer = node.inputs[0].producer()
    if not producer or producer.op_type != "Transpose":
        return
    first_permutation = producer.attributes.get_ints("perm")
    second_permutation = node.attributes.get_ints("perm")
    if not first_permutation or not second_permutation:
        return
    combined_permutation = [first_permutation[axis] for axis in second_permutation]
    if combined_permutation == sorted(first_permutation):
        _bypass_node(node, producer.inputs[0])


def _collapse_view_chain(node: ir.Node) -> None:
    """Bypass the view `node` if a value in its chain of views has its shape. Otherwise reshape the chain's input."""
    output_shape = node.outputs[0].shape
    if output_shape is None or 0 in output_shape.dims:
        return
    source = node.inputs[0]
    while True:
        assert source
        matching_axes = _find_matching_axes(output_shape, source.shape)
        if source.shape is not None and len(source.shape) == len(output_shape) == len(matching_axes):
            _bypass_node(node, source)
            return
        producer = source.producer()
        if not producer or producer.op_type not in VIEW_OP_TYPES:
            break
        source = producer.inputs[0]

    constant_shape = []
    for axis, size in enumerate(output_shape):
        if isinstance(size, int):
            constant_shape.append(size)
        else:
            constant_shape.append(COPIED_DIM if axis in matching_axes else INFERRED_DIM)
    if constant_shape.count(INFERRED_DIM) <= 1:
        _rewrite_as_reshape(node, source, constant_shape)


def _find_matching_axes(shape: ir.Shape, other_shape: ir.Shape | None) -> set[int]:
    """Return the axes on which both shapes have the same known size, whether static or symbolic."""
    unknown_size = ir.SymbolicDim(None)
    return {
        axis
        for axis, (size, other_size) in enumerate(zip(shape, other_shape or (), strict=False))
        if size == other_size and other_size != unknown_size
    }


def _rewrite_as_reshape(node: ir.Node, source: ir.Value, shape: list[int]) -> None:
    assert node.graph
    constant = ir.node("Constant", [], {"value": ir.tensor(np.array(shape, np.int64))})
    node.graph.insert_before(node, constant)
    node.op_type = "Reshape"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, source)
    node.replace_input_with(1, constant.outputs[0])


def _bypass_node(node: ir.Node, source: ir.Value | None) -> None:
    """Make every consumer of the output of `node` read `source` instead."""
    for consumer, input_index in node.outputs[0].uses():
        consumer.replace_input_with(input_index, source)
