"""The routed experts as two grouped matmuls in Triton. Shapes are static, so the host never waits for the routing.

`ops.experts` describes the arguments, and the layout of tokens in blocks of slots.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from genrec_deploy.ops.experts import EXPERT_BLOCK_SIZE, run_experts_grouped
from genrec_deploy.ops.triton.launch import KernelLaunch, TensorSpec, divide_rounding_up


@triton.jit(do_not_specialize=["row_count"])
def grouped_matmul_kernel(
    x_ptr: tl.tensor,
    slot_tokens_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    row_count: tl.tensor,
    output_ptr: tl.tensor,
    EXPERT_COUNT: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    IS_UP_PROJECTION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply one block of BLOCK_M slots by BLOCK_N columns of the weight of its expert.

    For the up projection, `x_ptr` has a row per token: the kernel gathers the rows, and applies SwiGLU to the result.
    For the down projection, it has a row per slot.
    """
    WEIGHT_STRIDE: tl.constexpr = OUT_FEATURES * (2 if IS_UP_PROJECTION else 1)
    # The programs of one block are consecutive, so that all but the first find its rows in the cache.
    block = tl.program_id(0) // tl.cdiv(OUT_FEATURES, BLOCK_N)
    column_tile = tl.program_id(0) % tl.cdiv(OUT_FEATURES, BLOCK_N)
    slots = block.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    expert = tl.load(block_experts_ptr + block).to(tl.int64)
    rows = tl.load(slot_tokens_ptr + slots).to(tl.int64) if IS_UP_PROJECTION else slots

    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)  # in the up projection, the gate
    value_accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # An empty block stores zeros, which padding tokens read. TensorRT's builder may time a plugin on arbitrary data,
    # so negative indices are excluded too.
    if (expert >= 0) & (expert < EXPERT_COUNT):
        for k_start in range(0, IN_FEATURES, BLOCK_K):
            k_indices = k_start + tl.arange(0, BLOCK_K)
            x_ptrs = x_ptr + rows[:, None] * IN_FEATURES + k_indices[None, :]
            x_mask = (rows[:, None] >= 0) & (rows[:, None] < row_count) & (k_indices[None, :] < IN_FEATURES)
            x = tl.load(x_ptrs, x_mask, 0.0)
            expert_weight_ptr = weight_ptr + expert * (IN_FEATURES * WEIGHT_STRIDE)
            weight_ptrs = expert_weight_ptr + (k_indices[:, None] * WEIGHT_STRIDE + columns[None, :])
            weight_mask = (k_indices[:, None] < IN_FEATURES) & (columns[None, :] < OUT_FEATURES)
            weight = tl.load(weight_ptrs, weight_mask, 0.0)
            accumulator = tl.dot(x, weight, accumulator, input_precision="ieee")
            if IS_UP_PROJECTION:
                value_weight = tl.load(weight_ptrs + OUT_FEATURES, weight_mask, 0.0)
                value_accumulator = tl.dot(x, value_weight, value_accumulator, input_precision="ieee")
    if IS_UP_PROJECTION:
        accumulator = accumulator * tl.sigmoid(accumulator) * value_accumulator

    output_ptrs = output_ptr + slots[:, None] * OUT_FEATURES + columns[None, :]
    tl.store(output_ptrs, accumulator.to(output_ptr.dtype.element_ty), columns[None, :] < OUT_FEATURES)


def plan_grouped_matmul(
    inputs: Sequence[Tensor | TensorSpec],
    is_plugin: bool,
    *,
    expert_count: int,
    in_features: int,
    out_features: int,
    is_up_projection: int,
) -> KernelLaunch:
    """Return the launch for the four input tensors of an `ops.experts.GroupedMatmul`.

    The tiles fit in the 99 KiB of shared memory that the smallest supported GPU has, or in a plugin's 48 KiB.
    """
    x, slot_tokens, block_experts, _ = inputs
    half_precision_block_k = 32 if is_plugin else 64
    config = {
        "BLOCK_M": EXPERT_BLOCK_SIZE,
        "BLOCK_N": 64 if is_up_projection else 128,
        "BLOCK_K": half_precision_block_k if x.dtype.itemsize == 2 else 16,
        "EXPERT_COUNT": expert_count,
        "IN_FEATURES": in_features,
        "OUT_FEATURES": out_features,
        "IS_UP_PROJECTION": bool(is_up_projection),
        "num_warps": 4,
        "num_stages": 3,
    }
    return KernelLaunch(
        grouped_matmul_kernel,
        config,
        grid=(block_experts.shape[0] * divide_rounding_up(out_features, config["BLOCK_N"]),),
        scalars=(x.shape[0],),
        output=TensorSpec((slot_tokens.shape[0], out_features), x.dtype),
        row_width=math.gcd(in_features, out_features),
    )


def _launch_grouped_matmul(inputs: Sequence[Tensor], /, **attributes: int) -> Tensor:
    return plan_grouped_matmul(inputs, is_plugin=False, **attributes).run(inputs, torch.library.wrap_triton)


@torch.library.triton_op("genrec_deploy::grouped_experts", mutates_args=())
def run_experts_triton(
    x: Tensor, expert_indices: Tensor, routing_weights: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """Run the experts with the kernel. This is AOTInductor's GPU lowering of `ops.experts.OPERATOR`."""
    return run_experts_grouped(x, expert_indices, routing_weights, up_weight, down_weight, _launch_grouped_matmul)
