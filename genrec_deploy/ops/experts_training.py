"""`experts.routed_experts` with a hand-written backward pass, for training on a CPU. That module lists the shapes.

The experts run one at a time, so an expert's tokens stay in the CPU cache from the gather to the scatter-add, and no
activation tensor has a row for every assignment. The `training_ops` table of docs/benchmarks.md has the measurement.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.ops.precision import get_matmul_dtype

# oneDNN compiles a bf16 matmul for each new shape. Padding each expert's rows to this multiple leaves few shapes.
ROW_MULTIPLE = 32


class _SavedExpertTensors(NamedTuple):
    """The tensors that the forward pass saves for one expert. Floating-point ones have the matmul dtype."""

    assignments: Tensor  # (rows,): indices into the flattened `expert_indices`
    token_indices: Tensor  # (rows,)
    row_weights: Tensor  # (rows, 1): the routing weights
    gate_and_value: Tensor  # (rows, 2 * hidden)
    up_matrix: Tensor
    down_matrix: Tensor


def _group_assignments(expert_indices: Tensor, expert_count: int) -> list[Tensor]:
    """Return each expert's indices into the flattened `expert_indices`, padded to a multiple of `ROW_MULTIPLE`.

    The padding index is one past the last assignment, so it selects the rows that `_append_zero_row` adds.
    """
    flat_indices = expert_indices.flatten()
    sort_order = flat_indices.argsort(stable=True)
    group_sizes = flat_indices.bincount(minlength=expert_count + 1).tolist()
    groups = sort_order.split(group_sizes)[:expert_count]
    return [F.pad(group, (0, -len(group) % ROW_MULTIPLE), value=len(flat_indices)) for group in groups]


def _append_zero_row(x: Tensor, dtype: torch.dtype) -> Tensor:
    padded = x.new_empty(len(x) + 1, *x.shape[1:], dtype=dtype)
    padded[:-1] = x
    padded[-1] = 0
    return padded


class SequentialExpertsFunction(torch.autograd.Function):
    """Runs the routed experts one at a time, in the forward pass and in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, expert_indices: Tensor, routing_weights: Tensor, up_weight: Tensor, down_weight: Tensor
    ) -> Tensor:
        dtype = get_matmul_dtype(x)
        top_k = expert_indices.shape[1]
        padded_x = _append_zero_row(x, dtype)
        padded_routing_weights = _append_zero_row(routing_weights.reshape(-1, 1), dtype)
        output = x.new_zeros(padded_x.shape)
        expert_tensors: list[Tensor] = []
        groups = _group_assignments(expert_indices, len(up_weight))
        for assignments, up_matrix, down_matrix in zip(groups, up_weight, down_weight, strict=True):
            token_indices = assignments // top_k
            up_matrix = up_matrix.to(dtype)
            down_matrix = down_matrix.to(dtype)
            gate_and_value = padded_x.index_select(0, token_indices) @ up_matrix
            row_weights = padded_routing_weights.index_select(0, assignments)
            gate, value = gate_and_value.chunk(2, 1)
            weighted_hidden = F.silu(gate).mul_(value).mul_(row_weights)
            output.index_add_(0, token_indices, (weighted_hidden @ down_matrix).to(x.dtype))
            expert_tensors.extend(
                _SavedExpertTensors(assignments, token_indices, row_weights, gate_and_value, up_matrix, down_matrix)
            )
        ctx.save_for_backward(padded_x, routing_weights, up_weight, down_weight, *expert_tensors)
        return output[:-1]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        padded_x, routing_weights, up_weight, down_weight, *expert_tensors = ctx.saved_tensors
        grad_x = grad_output.new_zeros(padded_x.shape)
        grad_routing_weights = routing_weights.new_zeros(routing_weights.numel() + 1)
        padded_grad_output = _append_zero_row(grad_output, padded_x.dtype)
        grad_up_weight = torch.empty_like(up_weight)
        grad_down_weight = torch.empty_like(down_weight)
        field_count = len(_SavedExpertTensors._fields)
        for expert in range(len(up_weight)):
            saved = _SavedExpertTensors(*expert_tensors[expert * field_count : (expert + 1) * field_count])
            gate, value = saved.gate_and_value.chunk(2, 1)
            grad_rows = padded_grad_output.index_select(0, saved.token_indices)
            activated_gate = F.silu(gate)
            grad_hidden = grad_rows @ saved.down_matrix.T  # not yet multiplied by the routing weights
            grad_gate_and_value = torch.empty_like(saved.gate_and_value)
            hidden = activated_gate * value
            grad_gate, grad_value = grad_gate_and_value.chunk(2, 1)

            # The order matters from here on: `hidden` and `grad_hidden` are updated in place.
            grad_routing_weights[saved.assignments] = (grad_hidden * hidden).sum(1).to(routing_weights.dtype)
            grad_down_weight[expert] = hidden.mul_(saved.row_weights).T @ grad_rows
            grad_hidden.mul_(saved.row_weights)
            torch.mul(grad_hidden, activated_gate, out=grad_value)
            grad_activated_gate = grad_hidden.mul_(value)
            torch.ops.aten.silu_backward.grad_input(grad_activated_gate, gate, grad_input=grad_gate)

            grad_up_weight[expert] = padded_x.index_select(0, saved.token_indices).T @ grad_gate_and_value
            grad_x.index_add_(0, saved.token_indices, (grad_gate_and_value @ saved.up_matrix.T).to(grad_x.dtype))
        return grad_x[:-1], None, grad_routing_weights[:-1].view_as(routing_weights), grad_up_weight, grad_down_weight
