"""SORT's sparse attention: a causal sliding window over a prefix, and candidates that attend to the whole prefix.

Every implementation takes the same arguments:

    q               (batch, prefix_queries + candidates, heads, head_dim)
    k, v            (batch, prefix, heads, head_dim), padded on the left
    candidate_k/v   (batch, candidates, heads, head_dim)
    prefix_lengths  (batch,), the unpadded token counts; one may exceed `prefix` once the oldest tokens are pruned
    window          the number of keys that a local query attends to, including itself
    tail            the number of tokens at the end of the prefix that attend to all earlier tokens

Only the last `prefix_queries` tokens of the prefix have queries, and that count may be 0. A candidate also attends to
itself, but to no other candidate. The output has the shape of `q`. At padding it is finite but meaningless.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from genrec_deploy.core.graph import get_lowering
from genrec_deploy.ops import compilation
from genrec_deploy.ops.precision import make_additive_mask

QUERY_BLOCK_SIZE = 64  # the maximum number of local queries that share one band of keys
MIN_FLEX_HEAD_DIM = 16  # Triton's smallest matmul


def compute_attention_mask(
    query_positions: Tensor, key_positions: Tensor, prefix_lengths: Tensor, window: int | Tensor, tail: int | Tensor
) -> Tensor:
    """Return True where a query may attend to a key. The three tensors are broadcast together.

    Position -1 is the last prefix token, and candidates count up from 0. `window` includes the query itself.
    """
    is_causal_prefix_key = (key_positions <= query_positions) & (key_positions < 0) & (key_positions >= -prefix_lengths)
    is_self = query_positions == key_positions
    is_in_window = query_positions - key_positions < window
    is_global_query = query_positions >= -tail
    return is_self | (is_causal_prefix_key & (is_in_window | is_global_query))


def _compute_masked_attention(q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor) -> Tensor:
    """Attend over `(batch, tokens, heads, head_dim)` inputs under a boolean `(batch, queries, keys)` mask."""
    q = q.transpose(1, 2)
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    bias = make_additive_mask(attention_mask)[:, None].to(v.dtype)
    if q.requires_grad and q.device.type == "cpu":  # the fused kernel's backward pass is slow at these lengths
        scale = q.shape[-1] ** -0.5
        probabilities = ((q * scale) @ k.mT + bias).softmax(-1)
        return (probabilities @ v).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2)


def compute_dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    candidate_k: Tensor,
    candidate_v: Tensor,
    prefix_lengths: Tensor,
    window: int,
    tail: int,
) -> Tensor:
    """Score every query against every key, under the mask. This is the reference implementation."""
    candidate_count = candidate_k.shape[1]
    query_count = q.shape[1]
    prefix_size = k.shape[1]
    query_positions = torch.arange(query_count, device=q.device) + (candidate_count - query_count)
    key_positions = torch.arange(prefix_size + candidate_count, device=q.device) - prefix_size
    attention_mask = compute_attention_mask(
        query_positions[:, None], key_positions, prefix_lengths[:, None, None], window, tail
    )
    all_k = torch.cat([k, candidate_k], 1)
    all_v = torch.cat([v, candidate_v], 1)
    return _compute_masked_attention(q, all_k, all_v, attention_mask).contiguous()


def take_last_tokens(x: Tensor, count: Any) -> Tensor:
    """Return the last `count` entries of `x` along axis 1. `count` may be 0 or symbolic."""
    if isinstance(count, int) and isinstance(x.shape[1], int):
        return x[:, x.shape[1] - count :]
    # A slice would make the tracer guard on how the symbolic count compares with the length.
    return x.index_select(1, torch.arange(count, device=x.device) + (x.shape[1] - count))


def compute_banded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    candidate_k: Tensor,
    candidate_v: Tensor,
    prefix_lengths: Tensor,
    window: int,
    tail: int,
) -> Tensor:
    """Compute the attention with standard operators, in time and memory that are linear in the prefix size.

    The global queries (the tail and the candidates) attend densely. The others attend in blocks, to a band of keys.
    """
    prefix_size = k.shape[1]
    candidate_count = candidate_k.shape[1]
    prefix_query_count = q.shape[1] - candidate_count
    block_size = min((window + 1) // 2, QUERY_BLOCK_SIZE)
    has_few_local_queries = statically_known_true(prefix_query_count <= tail + block_size)
    if has_few_local_queries or statically_known_true(prefix_size <= 2 * window + tail):
        return compute_dense_attention(q, k, v, candidate_k, candidate_v, prefix_lengths, window, tail)

    global_q = take_last_tokens(q, torch.sym_min(prefix_query_count, tail) + candidate_count)
    global_output = compute_dense_attention(global_q, k, v, candidate_k, candidate_v, prefix_lengths, window, tail)

    # The tracer assumes that a symbolic size is at least 2, so there are always two blocks or more.
    block_count = (torch.sym_max(prefix_query_count - tail, block_size + 1) + block_size - 1) // block_size
    block_ends = (torch.arange(block_count, device=q.device)[:, None] + (1 - block_count)) * block_size - tail
    query_positions = block_ends + torch.arange(-block_size, 0, device=q.device)
    key_positions = block_ends + torch.arange(-(block_size + window), 0, device=q.device)
    attention_mask = compute_attention_mask(
        query_positions[:, :, None],
        key_positions[:, None],
        prefix_lengths.clamp(max=prefix_size)[:, None, None, None],
        window,
        tail,
    )
    local_output = _compute_masked_attention(
        _gather_blocks(q, query_positions + prefix_query_count),
        _gather_blocks(k, key_positions + prefix_size),
        _gather_blocks(v, key_positions + prefix_size),
        attention_mask.flatten(0, 1),
    )
    local_output = local_output.reshape(q.shape[0], -1, *q.shape[2:])
    return take_last_tokens(torch.cat([local_output, global_output], 1), q.shape[1]).contiguous()


def _gather_blocks(x: Tensor, token_indices: Tensor) -> Tensor:
    """Gather `(blocks, tokens)` indices along axis 1 of `x`, as `(batch * blocks, tokens, heads, head_dim)`.

    A negative index reads the first token. Such keys are masked, and the outputs of such queries are discarded.
    """
    tokens = x.index_select(1, token_indices.flatten().clamp(min=0))
    return tokens.reshape(-1, token_indices.shape[1], *x.shape[2:])


def compute_flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    candidate_k: Tensor,
    candidate_v: Tensor,
    prefix_lengths: Tensor,
    window: int,
    tail: int,
) -> Tensor:
    """Compute the attention with FlexAttention, whose forward and backward kernels skip fully masked blocks."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    batch_size, query_count = q.shape[:2]
    all_k = torch.cat([k, candidate_k], 1)
    all_v = torch.cat([v, candidate_v], 1)
    # The mask captures only tensors, because Inductor cannot lower one with an expression of symbolic integers.
    # Unlike `torch.tensor`, `full` does not synchronize with the host.
    first_query_position, first_key_position, window_size, tail_size = (
        torch.full((), value, dtype=torch.int32, device=q.device)
        for value in (candidate_k.shape[1] - query_count, -k.shape[1], window, tail)
    )
    prefix_lengths = prefix_lengths.int()

    def compute_flex_mask(batch: Tensor, _head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        query_position = query_index + first_query_position
        key_position = key_index + first_key_position
        return compute_attention_mask(query_position, key_position, prefix_lengths[batch], window_size, tail_size)

    block_mask = compilation.compile_function(create_block_mask, dynamic=None)(
        compute_flex_mask, batch_size, None, query_count, all_k.shape[1], q.device
    )
    output = compilation.compile_function(flex_attention, dynamic=None)(
        q.transpose(1, 2),
        all_k.transpose(1, 2),
        all_v.transpose(1, 2),
        block_mask=block_mask,
        kernel_options={"BACKEND": "TRITON"},  # not the decoding kernel, which a short query would select
    )
    return output.transpose(1, 2)


_custom_op = torch.library.custom_op("genrec_deploy::sparse_attention", compute_dense_attention, mutates_args=())
_custom_op.register_fake(lambda q, *_: q.new_empty(q.shape))
OPERATOR = torch.ops.genrec_deploy.sparse_attention.default


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    candidate_k: Tensor,
    candidate_v: Tensor,
    prefix_lengths: Tensor,
    window: int,
    tail: int,
) -> Tensor:
    """Compute the attention for a model. During export this calls the target's lowering of `OPERATOR`."""
    if torch.compiler.is_exporting():
        implementation = get_lowering(OPERATOR)
    elif compilation.is_cuda_training(q) and q.shape[3] >= MIN_FLEX_HEAD_DIM:
        implementation = compute_flex_attention
    else:
        implementation = compute_banded_attention
    return implementation(q, k, v, candidate_k, candidate_v, prefix_lengths, window, tail)
