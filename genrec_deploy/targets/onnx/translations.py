"""ONNX Script translations of custom operators, and of those that the exporter translates badly.

The exporter's own translation of each standard operator here is slow, incorrect, or rejected by a runtime.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import onnxscript
from onnx import TensorProto

from genrec_deploy.ops import int8

OPSET = 23
ZERO_POINT = 128  # of activations in uint8
SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]

op: Any = onnxscript.opset23


def _emit_ints(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def emit_fused_attention(query: Any, key: Any, value: Any, bias: Any, scale: float) -> Any:
    """Emit an Attention node for `(batch, heads, tokens, head_dim)` operands.

    The node takes them as `(batch, tokens, heads * head_dim)`, where ONNX Runtime reads the heads in place. The
    transposes here are the inverses of the model's, so `graph_passes.merge_views` removes both.
    """
    head_count = query.shape[1]
    head_dim = value.shape[3]
    if bias.shape[2] == 1:  # the operator does not broadcast a bias over the queries
        query_count = op.Shape(query, start=2, end=3)
        bias = op.Expand(bias, op.Concat(query_count, _emit_ints(1), axis=0))
    operands = [
        op.Reshape(op.Transpose(operand, perm=SWAP_HEADS_AND_TOKENS), _emit_ints(0, 0, -1))
        for operand in (query, key, value)
    ]
    output = op.Attention(*operands, bias, scale=scale, q_num_heads=head_count, kv_num_heads=head_count)[0]
    output = op.Reshape(output, _emit_ints(0, 0, head_count, head_dim))
    return op.Transpose(output, perm=SWAP_HEADS_AND_TOKENS)


def emit_decomposed_attention(query: Any, key: Any, value: Any, bias: Any, scale: float) -> Any:
    """Emit attention as two matmuls and a softmax, because TensorRT-RTX rejects the Attention operator in fp32.

    The softmax is in fp32 at every precision. TensorRT fuses these nodes only if the scale precedes the first matmul.
    """
    if scale != 1:
        query = op.Mul(query, op.Cast(op.Constant(value_float=scale), to=value.dtype))
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = op.Add(op.Cast(scores, to=TensorProto.FLOAT), op.Cast(bias, to=TensorProto.FLOAT))
    probabilities = op.Cast(op.Softmax(scores, axis=-1), to=value.dtype)
    return op.MatMul(probabilities, value)


def make_attention_translation(emit_attention: Callable[..., Any]) -> Callable[..., Any]:
    """Return a translation of `scaled_dot_product_attention` that calls `emit_attention`. It needs an additive mask."""

    def translate_attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        assert attn_mask.dtype.is_floating_point()
        assert not (dropout_p or is_causal or enable_gqa)
        if scale is None:
            scale = query.shape[3] ** -0.5
        return emit_attention(query, key, value, attn_mask, scale)

    return translate_attention


def emit_integer_division(dividend: Any, divisor: Any, rounding_mode: str | None = None) -> Any:
    """Translate truncating integer division. The default translation divides as floats, which is wrong above 2**24."""
    assert dividend.dtype.is_integer()
    assert rounding_mode == "trunc"
    return op.Div(dividend, op.CastLike(divisor, dividend))


def emit_take(table: Any, index: Any) -> Any:
    """Translate `take` on a vector to Gather. The default translation of `table[index]` copies the table."""
    assert len(table.shape) == 1
    return op.Gather(table, index)


def emit_int8_matmul(x: Any, weight: Any, scale: Any) -> Any:
    """Translate `ops.int8.compute_int8_matmul`, which quantizes each row of `x` with its own scale.

    DynamicQuantizeLinear would use one scale for the whole batch, so a response would depend on the other requests.
    """
    quantized, magnitudes = _quantize_rows(x)
    return op.Mul(_multiply_int8(quantized, weight, scale), magnitudes)


def _quantize_rows(x: Any) -> tuple[Any, Any]:
    """Return `x` in uint8, which ONNX Runtime's fast kernels take, and each row's largest magnitude.

    A row of zeros divides to NaN and quantizes to arbitrary integers. Its magnitude, 0, then cancels the result.
    """
    magnitudes = op.ReduceMax(op.Abs(x), _emit_ints(-1))
    scale = op.Constant(value_float=1 / int8.ACTIVATION_QMAX)
    return op.QuantizeLinear(op.Div(x, magnitudes), scale, _emit_zero_point()), magnitudes


def _emit_zero_point() -> Any:
    return op.Constant(value=onnxscript.ir.tensor(np.array(ZERO_POINT, np.uint8)))


def _multiply_int8(quantized: Any, weight: Any, scale: Any) -> Any:
    """Return the matmul of rows of magnitude 1. `int8_passes.fuse_int8_matmuls` turns this into one node."""
    accumulator = op.Cast(op.MatMulInteger(quantized, weight, _emit_zero_point()), to=TensorProto.FLOAT)
    return op.Mul(accumulator, op.Div(scale, op.Constant(value_float=float(int8.ACTIVATION_QMAX))))


def emit_sorted_experts(
    x: Any,
    expert_indices: Any,
    routing_weights: Any,
    up_weight: Any,
    down_weight: Any,
    up_scales: Any = None,
    down_scales: Any = None,
) -> Any:
    """Translate `ops.experts.run_experts_sorted`, in int8 if there are scales.

    Tracing that function would take minutes, because it has a symbolic size for each expert of each layer.
    """
    expert_count, hidden_width, width = down_weight.shape
    is_int8 = up_scales is not None
    flat_indices = op.Reshape(expert_indices, _emit_ints(-1))
    sort_order = _emit_argsort(flat_indices, op.Shape(flat_indices))
    sorted_tokens = op.Div(sort_order, _emit_ints(expert_indices.shape[1]))
    *expert_tokens, padding_tokens = _split_tokens_by_expert(sorted_tokens, flat_indices, expert_count)
    expert_input, input_magnitudes = _quantize_rows(x) if is_int8 else (x, None)

    # In int8, only the gate needs its rows' magnitudes immediately, because SiLU is not linear. The other magnitudes
    # are applied to the routing weights.
    outputs = []
    hidden_magnitudes = []
    for expert, token_indices in enumerate(expert_tokens):
        rows = op.Gather(expert_input, token_indices)
        gate = _multiply_by_expert(rows, up_weight, up_scales, expert, 0, hidden_width)
        value = _multiply_by_expert(rows, up_weight, up_scales, expert, hidden_width, 2 * hidden_width)
        if is_int8:
            gate = op.Mul(gate, op.Gather(input_magnitudes, token_indices))
        hidden = op.Mul(op.Mul(gate, op.Sigmoid(gate)), value)
        if is_int8:
            hidden, magnitudes = _quantize_rows(hidden)
            hidden_magnitudes.append(magnitudes)
        outputs.append(_multiply_by_expert(hidden, down_weight, down_scales, expert, 0, width))

    assignment_rows = op.Reshape(_emit_argsort(sort_order, op.Shape(flat_indices)), op.Shape(expert_indices))
    if is_int8:
        sorted_magnitudes = op.Concat(*hidden_magnitudes, op.Gather(input_magnitudes, padding_tokens), axis=0)
        routing_weights = op.Mul(routing_weights, input_magnitudes)
        assignment_magnitudes = op.Squeeze(op.Gather(sorted_magnitudes, assignment_rows), _emit_ints(2))
        routing_weights = op.Mul(routing_weights, assignment_magnitudes)
    sorted_outputs = op.Concat(*outputs, op.Gather(x, padding_tokens), axis=0)
    token_outputs = op.Cast(op.Gather(sorted_outputs, assignment_rows), to=TensorProto.FLOAT)
    weighted_sums = op.MatMul(op.Unsqueeze(routing_weights, _emit_ints(1)), token_outputs)
    return op.Squeeze(weighted_sums, _emit_ints(1))


def _emit_argsort(vector: Any, length: Any) -> Any:
    """Return the indices that sort `vector` in ascending order. ONNX has no sort operator."""
    return op.TopK(vector, length, largest=0)[1]


def _split_tokens_by_expert(sorted_tokens: Any, flat_indices: Any, expert_count: int) -> list[Any]:
    """Split `sorted_tokens` into one slice for each expert, and a last one for the padding."""
    boundary_count = expert_count + 2
    thresholds = op.Constant(value=onnxscript.ir.tensor(np.arange(boundary_count, dtype=np.int64)[:, None]))
    is_below_threshold = op.Cast(op.Less(flat_indices, thresholds), to=TensorProto.INT64)
    offsets = op.ReduceSum(is_below_threshold, _emit_ints(1), keepdims=0)
    boundaries = op.Split(offsets, num_outputs=boundary_count)
    return [op.Slice(sorted_tokens, start, end) for start, end in pairwise(boundaries)]


def _multiply_by_expert(rows: Any, weights: Any, scales: Any, expert: int, column_start: int, column_end: int) -> Any:
    """Multiply `rows` by a range of the columns of one expert's matrix, in int8 unless `scales` is None."""
    matrix = _slice_expert_columns(weights, expert, column_start, column_end)
    if scales is None:
        return op.MatMul(rows, matrix)
    return _multiply_int8(rows, matrix, _slice_expert_columns(scales, expert, column_start, column_end))


def _slice_expert_columns(tensor: Any, expert: int, column_start: int, column_end: int) -> Any:
    """Return `tensor[expert, ..., column_start:column_end]`, which the writer folds into a constant."""
    starts = _emit_ints(expert, column_start)
    ends = _emit_ints(expert + 1, column_end)
    axes = _emit_ints(0, -1)
    return op.Squeeze(op.Slice(tensor, starts, ends, axes), _emit_ints(0))
