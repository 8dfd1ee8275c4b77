"""Routed SwiGLU experts (a mixture-of-experts feed-forward layer) with no capacity limit, so no token is dropped.

Every implementation takes the same arguments:

    x                (tokens, width)
    expert_indices   (tokens, top_k); the index `experts`, one past the last expert, marks padding
    routing_weights  (tokens, top_k), in fp32; 0 for padding
    up_weight        (experts, width, 2 * hidden): the gate's columns, then the value's
    down_weight      (experts, hidden, width)

The output is `(tokens, width)`, in fp32. An assignment is one entry of `expert_indices`: a token and one expert.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.core.graph import get_lowering
from genrec_deploy.ops import compilation, int8
from genrec_deploy.ops.experts_grouped import run_experts_grouped_mm, supports_grouped_matmul
from genrec_deploy.ops.experts_training import SequentialExpertsFunction

EXPERT_BLOCK_SIZE = 64  # the slots in one block of the static layout, and the minimum in `run_experts_blocked`
FULL_BLOCKS_PER_EXPERT = 2  # the maximum mean in `run_experts_blocked`

ExpertWeights = Tensor | Sequence[Any]  # one entry for each expert
MatmulFunction = Callable[[Tensor, Any], Tensor]  # multiplies rows by one entry of an ExpertWeights


class ExpertSlots(NamedTuple):
    """A layout of the assignments in fixed-size blocks of slots, where each block belongs to one expert."""

    assignment_slots: Tensor  # (tokens * top_k,): the slot of each assignment
    slot_tokens: Tensor  # (blocks * block_size,): the token in each slot, or `tokens` if the slot is empty
    block_experts: Tensor  # (blocks,): the expert of each block, or `experts` if the block is empty


class GroupedMatmul(Protocol):
    """Multiplies each block of slots by the weight of its expert, and returns `(slots, out_features)`."""

    def __call__(self, inputs: Sequence[Tensor], /, **attributes: int) -> Tensor:
        """Run one projection.

        Args:
            inputs: The input rows, `slot_tokens`, `block_experts` and the weight.
            **attributes: `expert_count`, `in_features`, `out_features` and `is_up_projection`. The up projection
                reads a row per token, and `out_features` is its width after SwiGLU. The other reads a row per slot.
        """


def swiglu(x: Tensor) -> Tensor:
    """Return `silu(gate) * value`, where the gate and the value are the two halves of the last axis of `x`."""
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def run_experts_dense(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """Run every expert on every token, and weight the unselected ones by 0. This is the reference implementation."""
    all_experts = torch.arange(len(up_weight), device=x.device)
    is_selected = expert_indices == all_experts[:, None, None]
    dense_routing_weights = (is_selected * routing_weights).sum(-1, keepdim=True)
    expert_outputs = swiglu(x @ up_weight) @ down_weight
    return (expert_outputs * dense_routing_weights).sum(0)


def combine_expert_outputs(expert_outputs: Tensor, assignment_rows: Tensor, routing_weights: Tensor) -> Tensor:
    """Return each token's weighted sum of rows of `expert_outputs`. `assignment_rows` is `(tokens * top_k,)`."""
    token_outputs = F.embedding(assignment_rows.view(routing_weights.shape), expert_outputs)
    return (token_outputs * routing_weights[..., None]).sum(1)


def run_experts_sorted(
    x: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    up_weight: ExpertWeights,
    down_weight: ExpertWeights,
    matmul: MatmulFunction = torch.matmul,
) -> Tensor:
    """Sort the tokens by expert, and run each expert on its tokens only. The data-dependent shapes suit a CPU."""
    top_k = expert_indices.shape[1]
    flat_indices = expert_indices.flatten()
    sort_order = flat_indices.argsort()
    group_sizes = (flat_indices == torch.arange(len(up_weight) + 1, device=x.device)[:, None]).sum(1)
    sorted_x = F.embedding(sort_order.div(top_k, rounding_mode="trunc"), x)
    *expert_inputs, padding_rows = sorted_x.split(group_sizes.tolist())
    outputs = [
        matmul(swiglu(matmul(rows, up_matrix)), down_matrix)
        for rows, up_matrix, down_matrix in zip(expert_inputs, up_weight, down_weight, strict=True)
    ]
    sorted_outputs = torch.cat([*outputs, padding_rows.to(outputs[0].dtype)])
    return combine_expert_outputs(sorted_outputs, sort_order.argsort(), routing_weights)


def assign_expert_slots(
    expert_indices: Tensor, expert_count: int, block_size: Any, max_full_blocks: Any
) -> ExpertSlots:
    """Lay out each expert's tokens in consecutive blocks of `block_size` slots, with static shapes and no sort.

    `max_full_blocks` is at least `assignments // block_size`. Both may be symbolic. Padding tokens have slots too, in
    blocks that count as empty.
    """
    token_count, top_k = expert_indices.shape
    device = expert_indices.device

    # Both are (experts + 1, tokens), so that the cumulative sum is along the last axis, which a GPU scans in parallel.
    is_routed = (expert_indices == torch.arange(expert_count + 1, device=device)[:, None, None]).int().amax(2)
    running_counts = is_routed.cumsum(1, dtype=torch.int32)
    blocks_per_expert = (is_routed.sum(1) + (block_size - 1)).div(block_size, rounding_mode="trunc")
    block_ends = blocks_per_expert.cumsum(0)
    offsets_in_expert = running_counts - 1
    first_slots = (block_ends - blocks_per_expert) * block_size
    assignment_slots = (offsets_in_expert + first_slots[:, None]).T.gather(1, expert_indices).flatten()

    # This is an upper bound: each expert, and the padding, may end in one partly filled block.
    block_count = max_full_blocks + expert_count + 1
    assignment_tokens = torch.arange(token_count * top_k, device=device).div(top_k, rounding_mode="trunc")
    empty_slots = assignment_slots.new_full((block_count * block_size,), token_count)
    slot_tokens = empty_slots.scatter(0, assignment_slots, assignment_tokens)
    block_experts = (torch.arange(block_count, device=device)[:, None] >= block_ends[:expert_count]).long().sum(1)
    return ExpertSlots(assignment_slots, slot_tokens, block_experts)


def run_experts_grouped(
    x: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    grouped_matmul: GroupedMatmul,
) -> Tensor:
    """Run the experts as two calls of a GPU kernel, which reads each block's weights in place."""
    expert_count, hidden_width, width = map(int, down_weight.shape)
    max_full_blocks = expert_indices.numel() // EXPERT_BLOCK_SIZE
    slots = assign_expert_slots(expert_indices, expert_count, EXPERT_BLOCK_SIZE, max_full_blocks)
    layout = (slots.slot_tokens.int(), slots.block_experts.int())
    hidden = grouped_matmul(
        (x, *layout, up_weight),
        expert_count=expert_count,
        in_features=width,
        out_features=hidden_width,
        is_up_projection=1,
    )
    expert_outputs = grouped_matmul(
        (hidden, *layout, down_weight),
        expert_count=expert_count,
        in_features=hidden_width,
        out_features=width,
        is_up_projection=0,
    )
    return combine_expert_outputs(expert_outputs, slots.assignment_slots, routing_weights)


def run_experts_blocked(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """Run the experts as batched matmuls over blocks of slots, with static shapes and standard operators.

    Each block needs a copy of its expert's weights. So the blocks grow with the input, and their number is bounded.
    """
    expert_count = len(up_weight)
    assignment_count = expert_indices.numel()
    full_block_limit = FULL_BLOCKS_PER_EXPERT * expert_count
    block_size = torch.sym_max((assignment_count + full_block_limit - 1) // full_block_limit, EXPERT_BLOCK_SIZE)
    max_full_blocks = torch.sym_min(assignment_count // EXPERT_BLOCK_SIZE, full_block_limit)
    slots = assign_expert_slots(expert_indices, expert_count, block_size, max_full_blocks)
    # Empty slots and blocks are clamped to a valid index. Their outputs are unused, or have a routing weight of 0.
    block_experts = slots.block_experts.clamp(max=expert_count - 1)
    block_tokens = slots.slot_tokens.clamp(max=x.shape[0] - 1).view(block_experts.shape[0], block_size)
    hidden = swiglu(F.embedding(block_tokens, x) @ up_weight.index_select(0, block_experts))
    block_outputs = hidden @ down_weight.index_select(0, block_experts)
    return combine_expert_outputs(block_outputs.flatten(0, 1), slots.assignment_slots, routing_weights)


def _compute_onednn_matmul(rows: Tensor, matrix: Tensor) -> Tensor:
    if not len(rows):
        return rows @ matrix
    return torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")


def _run_experts_onednn(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """Call `run_experts_sorted` with oneDNN's fp32 matmul. PyTorch's default, MKL's, is half as fast on AMD CPUs."""
    use_onednn = x.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    matmul = _compute_onednn_matmul if use_onednn else torch.matmul
    return run_experts_sorted(x, expert_indices, routing_weights, up_weight, down_weight, matmul)


def _run_experts_int8(
    x: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    up_scales: Tensor,
    down_scales: Tensor,
) -> Tensor:
    """Call `run_experts_sorted` with int8 weights. Their scales are `(experts, 2 * hidden)` and `(experts, width)`."""
    return run_experts_sorted(
        x,
        expert_indices,
        routing_weights,
        list(zip(up_weight, up_scales, strict=True)),
        list(zip(down_weight, down_scales, strict=True)),
        lambda rows, matrix_and_scale: int8.compute_int8_matmul(rows, *matrix_and_scale),
    )


def _define_operator(name: str, implementation: Callable[..., Tensor], schema: str) -> Callable[..., Tensor]:
    custom_op = torch.library.custom_op(f"genrec_deploy::{name}", implementation, mutates_args=(), schema=schema)
    custom_op.register_fake(lambda x, *_: x.new_empty(x.shape, dtype=torch.float32))
    return getattr(torch.ops.genrec_deploy, name).default


# An AOTInductor package stores these argument names and binds arguments by them, so they must not change.
_SCHEMA = "(Tensor x, Tensor chosen, Tensor weight, Tensor up, Tensor down) -> Tensor"
_INT8_SCHEMA = "(Tensor x, Tensor chosen, Tensor weight, Tensor up, Tensor down, Tensor ups, Tensor downs) -> Tensor"

OPERATOR = _define_operator("routed_experts", run_experts_dense, _SCHEMA)
# Compiled code calls these as opaque operators. Compiling `run_experts_sorted` would take minutes, because it has a
# symbolic size for each expert.
CPU_OPERATOR = _define_operator("sorted_experts", _run_experts_onednn, _SCHEMA)
INT8_OPERATOR = _define_operator("int8_experts", _run_experts_int8, _INT8_SCHEMA)


def routed_experts(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """Run the experts for a model. During export this calls the target's lowering of `OPERATOR`, if any."""
    if torch.compiler.is_exporting():
        return get_lowering(OPERATOR)(x, expert_indices, routing_weights, up_weight, down_weight)
    if compilation.is_cuda_training(x) and supports_grouped_matmul(x, down_weight):
        return run_experts_grouped_mm(x, expert_indices, routing_weights, up_weight, down_weight)
    is_cpu_training = x.device.type == "cpu" and torch.is_grad_enabled() and up_weight.requires_grad
    if is_cpu_training:
        return SequentialExpertsFunction.apply(x, expert_indices, routing_weights, up_weight, down_weight)
    return run_experts_sorted(x, expert_indices, routing_weights, up_weight, down_weight)
