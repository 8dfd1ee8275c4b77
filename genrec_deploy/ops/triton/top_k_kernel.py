"""A row-wise top-k for GPUs. `torch.topk` takes up to a dozen launches, and a beam search or a router waits for all."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

OPERATOR = torch.ops.aten.topk.default
MAX_ITERATIVE_K = 8  # the largest k for `compute_top_k_iterative`
MAX_KERNEL_K = 256  # the largest k that the kernel sorts
BLOCK_SIZES = [1 << power for power in range(8, 15)]  # the row lengths that one program can hold in registers
MAX_SMALL_BLOCK_SIZE = 2048  # the longest row that takes the kernel's short path
ELEMENTS_PER_WARP = 2048
MIN_WARP_COUNT = 4


@triton.jit
def _compute_sort_keys(x: tl.tensor, valid_mask: tl.tensor) -> tl.tensor:
    """Return int32 keys that sort as the fp32 values in `x` do, with elements outside `valid_mask` lowest.

    NaN sorts highest, as in PyTorch, so that it is never hidden.
    """
    INT32_MAX: tl.constexpr = 0x7FFFFFFF
    bits = x.to(tl.int32, bitcast=True)
    is_number = x == x
    keys = bits ^ ((bits >> 31) & INT32_MAX)  # inverts the magnitude bits of negative values
    return tl.where(valid_mask, tl.where(is_number, keys, INT32_MAX), -INT32_MAX)


@triton.jit
def _select_top_k(
    row_ptr: tl.tensor, indices_ptr: tl.tensor, column_count: tl.tensor, K: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    """Store the column indices of the K largest values of one row, unsorted."""
    INT32_MIN: tl.constexpr = -0x7FFFFFFF - 1
    TIE_SHIFT: tl.constexpr = 16
    LOW_BITS: tl.constexpr = (1 << TIE_SHIFT) - 1
    columns = tl.arange(0, BLOCK_SIZE)
    row = tl.load(row_ptr + columns, columns < column_count)
    keys = _compute_sort_keys(row, columns < column_count)

    # Find the highest threshold that at least K keys reach, from the sign bit down. Stop early if exactly K do.
    selected_count = tl.sum((keys >= 0).to(tl.int32))
    bit = 1 << 30
    threshold = tl.where(selected_count >= K, 0, INT32_MIN)
    while (bit > 0) & (selected_count != K):
        selected_count = tl.sum((keys >= threshold + bit).to(tl.int32))
        threshold = tl.where(selected_count >= K, threshold + bit, threshold)
        bit >>= 1

    # Select the keys above the threshold, and then the first of those that tie with it. One cumulative sum counts
    # both: the former in its low bits, and the ties in its high bits.
    increments = tl.where(keys > threshold, 1, tl.where(keys == threshold, 1 << TIE_SHIFT, 0))
    running_counts = tl.cumsum(increments, 0)
    is_above = keys > threshold
    above_ranks = running_counts & LOW_BITS
    tie_ranks = (tl.sum(increments) & LOW_BITS) + (running_counts >> TIE_SHIFT)
    slots = tl.where(is_above, above_ranks, tie_ranks) - 1
    tl.store(indices_ptr + slots, columns, (keys >= threshold) & (slots < K))


@triton.jit
def store_sorted_top_k(
    row_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    column_count: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SMALL_BLOCK_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tuple:
    """Store the K largest values of one row in descending order, and their indices.

    Also return the indices, unsorted, and the rank of each. Only the first K of their BLOCK_K entries are selections.
    """
    # BLOCK_SIZE allows for any catalog, but most have far fewer children per trie node.
    if column_count <= SMALL_BLOCK_SIZE:
        _select_top_k(row_ptr, indices_ptr, column_count, K, SMALL_BLOCK_SIZE)
    else:
        _select_top_k(row_ptr, indices_ptr, column_count, K, BLOCK_SIZE)
    tl.debug_barrier()  # other threads read the stored indices

    # Sort the selection: the rank of a value is the number of greater keys, and the lower slot wins a tie.
    slots = tl.arange(0, BLOCK_K)
    indices = tl.load(indices_ptr + slots, slots < K, 0)
    values = tl.load(row_ptr + indices)
    unique_keys = _compute_sort_keys(values, slots < K).to(tl.int64) * BLOCK_K - slots
    ranks = tl.sum((unique_keys[None, :] > unique_keys[:, None]).to(tl.int32), 1)
    tl.debug_barrier()  # every thread must load the unsorted indices before they are overwritten
    tl.store(values_ptr + ranks, values, slots < K)
    tl.store(indices_ptr + ranks, indices, slots < K)
    return indices, ranks


@triton.jit(do_not_specialize=["column_count"])
def top_k_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    column_count: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SMALL_BLOCK_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Store the K largest values of one row in descending order, and their indices. The grid is (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    store_sorted_top_k(
        x_ptr + row * column_count, values_ptr + row * K, indices_ptr + row * K,
        column_count, K, BLOCK_K, SMALL_BLOCK_SIZE, BLOCK_SIZE,
    )  # fmt: skip


def get_kernel_config(k: int, block_size: int) -> dict[str, int]:
    """Return the kernel's compile-time constants and launch options, for rows of up to `block_size` columns."""
    return {
        "K": k,
        "BLOCK_K": triton.next_power_of_2(k),
        "SMALL_BLOCK_SIZE": min(block_size, MAX_SMALL_BLOCK_SIZE),
        "BLOCK_SIZE": block_size,
        "num_warps": max(MIN_WARP_COUNT, block_size // ELEMENTS_PER_WARP),
    }


@torch.library.triton_op("genrec_deploy::selected", mutates_args=())
def compute_top_k_triton(x: Tensor, k: int, block_size: int) -> tuple[Tensor, Tensor]:
    """Return the top-k values and indices of fp32 rows of up to `block_size` columns. The lower index wins a tie."""
    row_count, column_count = x.shape
    values = x.new_empty(row_count, k)
    indices = x.new_empty(row_count, k, dtype=torch.long)
    config = get_kernel_config(k, block_size)
    torch.library.wrap_triton(top_k_kernel)[(row_count,)](x.contiguous(), values, indices, column_count, **config)
    return values, indices


def compute_top_k_iterative(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the top-k values and indices by `k` argmax steps, which Inductor fuses into the kernel that makes `x`."""
    remaining = x.clamp(min=torch.finfo(x.dtype).min)  # so that only selected columns hold -inf
    indices = []
    for _ in range(k):
        index = remaining.argmax(1, keepdim=True)
        indices.append(index)
        remaining = remaining.masked_fill(torch.arange(x.shape[1], device=x.device) == index, -torch.inf)
    values = x.gather(1, torch.cat(indices, 1))
    return values, torch.cat(indices, 1)


def lower_top_k(x: Tensor, k: int, *options: Any) -> Any:
    """Lower `aten.topk` for a GPU, or return NotImplemented to keep PyTorch's implementation.

    Only fp32 matrices are lowered, with no `options` (dim, largest, sorted), and with rows that are statically known
    to fit in one of `BLOCK_SIZES`.
    """
    block_size = next((size for size in BLOCK_SIZES if statically_known_true(x.shape[-1] <= size)), None)
    if options or x.ndim != 2 or x.dtype != torch.float32 or k > MAX_KERNEL_K or block_size is None:
        return NotImplemented
    if k <= MAX_ITERATIVE_K and block_size == BLOCK_SIZES[0]:
        return compute_top_k_iterative(x, k)
    return compute_top_k_triton(x, k, block_size)
