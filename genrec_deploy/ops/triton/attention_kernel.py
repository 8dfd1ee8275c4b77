"""The sparse attention as a flash-attention Triton kernel, for AOTInductor and for the TensorRT plugin.

`ops.attention` describes the arguments and the positions. Tiles are aligned to position 0, where the candidates start,
so a tile of queries holds either prefix tokens or candidates. Key tile `i` holds positions `-(i + 1) * BLOCK_N` up to
`-i * BLOCK_N - 1`, so key tiles count backward from the end of the prefix.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from genrec_deploy.ops.triton.launch import KernelLaunch, TensorSpec, divide_rounding_up

MIN_BLOCK_SIZE = 16  # the smallest size that `tl.dot` accepts
MAX_BLOCK_SIZE = 64
# Of a (BLOCK_N, BLOCK_D) tile. Shared memory holds one tile of queries, and one each of keys and values per stage.
MAX_TILE_BYTES = 16_384
MAX_PLUGIN_TILE_BYTES = 8192
MAX_SCORE_ROW_BYTES = 128  # of BLOCK_N elements in the input dtype


@triton.jit
def _attend_key_tile(
    state: tl.tuple,
    q: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    query_positions: tl.tensor,
    key_tile: tl.tensor,
    prefix_length: tl.tensor,
    WINDOW: tl.constexpr,
    TAIL: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QK_SCALE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    APPLY_MASK: tl.constexpr,
) -> tl.tuple:
    """Update the online softmax `state` with one tile of prefix keys. `k_ptr` and `v_ptr` point at position 0."""
    row_max, row_sum, accumulator = state
    key_start = (-key_tile - 1) * BLOCK_N
    key_positions = key_start + tl.arange(0, BLOCK_N)
    dims = tl.arange(0, q.shape[1])
    kv_offsets = key_positions[:, None] * TOKEN_STRIDE + dims[None, :]
    kv_mask = dims[None, :] < HEAD_DIM
    if APPLY_MASK:
        kv_mask &= key_positions[:, None] >= -prefix_length

    k = tl.load(k_ptr + kv_offsets, kv_mask, 0.0)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * QK_SCALE
    if APPLY_MASK:  # this is `ops.attention.compute_attention_mask`, restricted to prefix keys
        distance = query_positions[:, None] - key_positions[None, :]
        is_causal_key = (distance >= 0) & (key_positions[None, :] >= -prefix_length)
        is_in_range = (distance < WINDOW) | (query_positions[:, None] >= -TAIL)
        scores = tl.where(is_causal_key & is_in_range, scores, float("-inf"))

    new_row_max = tl.maximum(row_max, tl.max(scores, 1))
    exp_scores = tl.exp2(scores - new_row_max[:, None])
    correction = tl.exp2(row_max - new_row_max)
    weights = exp_scores.to(q.dtype)
    v = tl.load(v_ptr + kv_offsets, kv_mask, 0.0)
    accumulator = tl.dot(weights, v, accumulator * correction[:, None], input_precision="ieee")
    row_sum = row_sum * correction + tl.sum(exp_scores, 1)
    return new_row_max, row_sum, accumulator


@triton.jit(do_not_specialize=["prefix_size", "prefix_query_count", "candidate_count"])
def sparse_attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    candidate_k_ptr: tl.tensor,
    candidate_v_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    prefix_size: tl.tensor,
    prefix_query_count: tl.tensor,
    candidate_count: tl.tensor,
    output_ptr: tl.tensor,
    WINDOW: tl.constexpr,
    TAIL: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Attend for BLOCK_M queries of one head, BLOCK_N keys at a time. The grid is (query tiles, heads, batch)."""
    TOKEN_STRIDE: tl.constexpr = HEAD_COUNT * HEAD_DIM
    LOG2_E: tl.constexpr = 1.4426950409  # the softmax uses exp2
    QK_SCALE: tl.constexpr = LOG2_E * HEAD_DIM**-0.5
    INITIAL_ROW_MAX: tl.constexpr = -1e30  # finite, so that a row whose keys are all masked in a tile gets no NaN
    MIN_ROW_SUM: tl.constexpr = 1e-30  # a padding query attends to no key, so its sum is 0

    batch_index = tl.program_id(2).to(tl.int64)
    head_offset = tl.program_id(1) * HEAD_DIM
    # The last query tiles have the most keys, so they are scheduled first.
    first_query = (tl.cdiv(candidate_count, BLOCK_M) - 1 - tl.program_id(0)) * BLOCK_M
    query_positions = first_query + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)
    q_offsets = query_positions[:, None] * TOKEN_STRIDE + (head_offset + dims[None, :])
    is_query = (query_positions[:, None] >= -prefix_query_count) & (query_positions[:, None] < candidate_count)
    q_mask = is_query & (dims[None, :] < HEAD_DIM)
    q_origin = (batch_index * (prefix_query_count + candidate_count) + prefix_query_count) * TOKEN_STRIDE  # position 0
    q = tl.load(q_ptr + q_origin + q_offsets, q_mask, 0.0)

    # The state of a candidate starts with its attention to itself. The state of a prefix query starts empty.
    candidate_mask = q_mask & (query_positions[:, None] >= 0)
    candidate_offsets = batch_index * candidate_count * TOKEN_STRIDE + q_offsets
    q_fp32 = q.to(tl.float32)
    candidate_k = tl.load(candidate_k_ptr + candidate_offsets, candidate_mask, 0.0).to(tl.float32)
    self_scores = tl.sum(q_fp32 * candidate_k, 1)
    row_max = tl.where(query_positions >= 0, self_scores * QK_SCALE, INITIAL_ROW_MAX)
    row_sum = (query_positions >= 0).to(tl.float32)
    accumulator = tl.load(candidate_v_ptr + candidate_offsets, candidate_mask, 0.0).to(tl.float32)
    state = row_max, row_sum, accumulator

    # Some query attends to some key in each key tile of [tile_start, tile_end).
    prefix_length = tl.minimum(tl.load(prefix_lengths_ptr + batch_index), prefix_size).to(tl.int32)
    last_query = first_query + BLOCK_M - 1
    tile_start = tl.maximum(-last_query - 1, 0) // BLOCK_N
    max_lookback = tl.where(last_query >= -TAIL, prefix_length, tl.minimum(prefix_length, WINDOW - 1 - first_query))
    tile_end = tl.cdiv(max_lookback, BLOCK_N)
    tile_end = tl.where(last_query >= -prefix_length, tl.maximum(tile_end, tile_start), tile_start)

    # Every query attends to every key in the key tiles of [unmasked_start, unmasked_end), so those need no mask.
    unmasked_start = tl.minimum(tl.cdiv(tl.maximum(-first_query - 1, 0), BLOCK_N), tile_end)
    min_lookback = tl.where(first_query >= -TAIL, prefix_length, tl.minimum(prefix_length, WINDOW - 1 - last_query))
    unmasked_end = tl.minimum(tl.maximum(min_lookback // BLOCK_N, unmasked_start), tile_end)

    k_origin_ptr = k_ptr + ((batch_index + 1) * prefix_size * TOKEN_STRIDE + head_offset)
    v_origin_ptr = v_ptr + ((batch_index + 1) * prefix_size * TOKEN_STRIDE + head_offset)
    for key_tile in range(tile_start, unmasked_start):
        state = _attend_key_tile(
            state, q, k_origin_ptr, v_origin_ptr, query_positions, key_tile, prefix_length,
            WINDOW, TAIL, TOKEN_STRIDE, HEAD_DIM, QK_SCALE, BLOCK_N, APPLY_MASK=True,
        )  # fmt: skip
    for key_tile in range(unmasked_start, unmasked_end):
        state = _attend_key_tile(
            state, q, k_origin_ptr, v_origin_ptr, query_positions, key_tile, prefix_length,
            WINDOW, TAIL, TOKEN_STRIDE, HEAD_DIM, QK_SCALE, BLOCK_N, APPLY_MASK=False,
        )  # fmt: skip
    for key_tile in range(unmasked_end, tile_end):
        state = _attend_key_tile(
            state, q, k_origin_ptr, v_origin_ptr, query_positions, key_tile, prefix_length,
            WINDOW, TAIL, TOKEN_STRIDE, HEAD_DIM, QK_SCALE, BLOCK_N, APPLY_MASK=True,
        )  # fmt: skip

    row_max, row_sum, accumulator = state
    output_ptrs = output_ptr + q_origin + q_offsets
    output = accumulator / tl.maximum(row_sum, MIN_ROW_SUM)[:, None]
    tl.store(output_ptrs, output.to(q.dtype), q_mask)


def plan_attention(
    inputs: Sequence[Tensor | TensorSpec], is_plugin: bool, *, window: int, tail: int, head_count: int, head_dim: int
) -> KernelLaunch:
    """Return the launch for the six input tensors of `ops.attention`.

    The tiles fit in the 99 KiB of shared memory that the smallest supported GPU has, or in a plugin's 48 KiB.
    """
    q, k, _, candidate_k, *_ = inputs
    block_d = max(MIN_BLOCK_SIZE, triton.next_power_of_2(head_dim))
    max_tile_rows = (MAX_PLUGIN_TILE_BYTES if is_plugin else MAX_TILE_BYTES) // (block_d * q.dtype.itemsize)
    block_size = max(MIN_BLOCK_SIZE, min(MAX_BLOCK_SIZE, max_tile_rows, MAX_SCORE_ROW_BYTES // q.dtype.itemsize))
    config = {
        "HEAD_COUNT": head_count,
        "HEAD_DIM": head_dim,
        "BLOCK_D": block_d,
        "BLOCK_M": block_size,
        "BLOCK_N": block_size,
        "WINDOW": window,
        "TAIL": tail,
        "num_warps": 4,
        "num_stages": 3 if block_d <= 64 else 2,
    }
    candidate_count = candidate_k.shape[1]
    prefix_query_count = q.shape[1] - candidate_count
    tile_count = divide_rounding_up(prefix_query_count, block_size) + divide_rounding_up(candidate_count, block_size)
    return KernelLaunch(
        sparse_attention_kernel,
        config,
        grid=(tile_count, head_count, q.shape[0]),
        scalars=(k.shape[1], prefix_query_count, candidate_count),
        output=TensorSpec(q.shape, q.dtype),
        row_width=head_count * head_dim,
    )


@torch.library.triton_op("genrec_deploy::tiled_attention", mutates_args=())
def compute_tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    candidate_k: Tensor,
    candidate_v: Tensor,
    prefix_lengths: Tensor,
    window: int,
    tail: int,
) -> Tensor:
    """Compute the attention with the kernel. This is AOTInductor's GPU lowering of `ops.attention.OPERATOR`."""
    inputs = (q, k, v, candidate_k, candidate_v, prefix_lengths)
    head_count, head_dim = map(int, q.shape[2:])
    launch = plan_attention(inputs, is_plugin=False, window=window, tail=tail, head_count=head_count, head_dim=head_dim)
    return launch.run(inputs, torch.library.wrap_triton)
