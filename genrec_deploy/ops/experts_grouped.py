"""`experts.routed_experts` as two grouped matmuls, for training on a GPU. That module lists the shapes.

The group sizes stay on the device, so neither pass synchronizes with the host.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.ops.precision import get_matmul_dtype

ROW_ALIGNMENT = 8  # `grouped_mm` needs rows of a multiple of 16 bytes


def supports_grouped_matmul(x: Tensor, down_weight: Tensor) -> bool:
    """Return whether `grouped_mm` has a kernel for this dtype and these widths."""
    is_aligned = all(size % ROW_ALIGNMENT == 0 for size in down_weight.shape[1:])
    return is_aligned and get_matmul_dtype(x) == torch.bfloat16


def _sum_assignments(rows: Tensor, assignment_rows: Tensor) -> Tensor:
    """Return each token's sum of `rows`, in fp32. `assignment_rows` is (tokens, top_k)."""
    return F.embedding(assignment_rows, rows).sum(1, dtype=torch.float32)


class _DispatchTokens(torch.autograd.Function):
    """Copies each token to the rows of its assignments. Its backward pass gathers, where autograd's scatters."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, row_tokens: Tensor, assignment_rows: Tensor) -> Tensor:
        ctx.save_for_backward(assignment_rows)
        return F.embedding(row_tokens, x)

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _sum_assignments(grad_rows, *ctx.saved_tensors).to(grad_rows.dtype), None, None


class _CombineRows(torch.autograd.Function):
    """Sums the rows of each token's assignments. It is the transpose of `_DispatchTokens`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_tokens: Tensor, assignment_rows: Tensor) -> Tensor:
        ctx.save_for_backward(row_tokens)
        ctx.row_dtype = rows.dtype
        return _sum_assignments(rows, assignment_rows)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (row_tokens,) = ctx.saved_tensors
        return F.embedding(row_tokens, grad_output.to(ctx.row_dtype)), None, None


def run_experts_grouped_mm(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """Sort the assignments by expert, and multiply each expert's rows by its weights in one kernel."""
    dtype = get_matmul_dtype(x)
    expert_count = up_weight.shape[0]
    top_k = expert_indices.shape[1]
    # Padding joins the last expert with its weight of 0, because `grouped_mm` leaves ungrouped rows uninitialized.
    # A radix sort makes one pass per byte of its keys.
    sorted_experts, sort_order = expert_indices.flatten().clamp(max=expert_count - 1).to(torch.int16).sort()
    all_experts = torch.arange(expert_count, dtype=torch.int16, device=x.device)
    group_ends = torch.searchsorted(sorted_experts, all_experts, right=True, out_int32=True)
    row_indices = torch.arange(sort_order.shape[0], device=x.device)
    assignment_rows = torch.empty_like(sort_order).scatter(0, sort_order, row_indices).view(-1, top_k)
    row_tokens = sort_order // top_k
    row_weights = routing_weights.reshape(-1, 1).index_select(0, sort_order)

    rows = _DispatchTokens.apply(x.to(dtype), row_tokens, assignment_rows)
    gate, value = F.grouped_mm(rows, up_weight.to(dtype), offs=group_ends).chunk(2, 1)
    weighted_hidden = (F.silu(gate) * value * row_weights).to(dtype)
    output_rows = F.grouped_mm(weighted_hidden, down_weight.to(dtype), offs=group_ends)
    return _CombineRows.apply(output_rows, row_tokens, assignment_rows)
