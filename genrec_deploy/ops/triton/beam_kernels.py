"""One level of the beam search in two launches. `ops.beams` describes the arguments.

The first launch gathers, normalizes and masks the scores of each beam's children. The second selects each request's
best candidates, and follows them in the trie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from genrec_deploy.ops import beams
from genrec_deploy.ops.triton import top_k_kernel
from genrec_deploy.ops.triton.top_k_kernel import store_sorted_top_k

DENSE_TABLE_COUNT = 3
ELEMENTS_PER_WARP = 256
MAX_WARP_COUNT = 8


@triton.jit
def _find_children(first_ptr: tl.tensor, nodes: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """Return the child in each slot of a sparse level's node, and whether the slot is past the node's last child."""
    children = tl.load(first_ptr + nodes) + slots
    last_children = tl.load(first_ptr + nodes + 1) - 1
    return tl.minimum(children, last_children), children > last_children


@triton.jit(do_not_specialize=["candidate_count"])
def score_candidates_kernel(
    logits_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    absent_or_first_ptr: tl.tensor,
    child_or_code_ptr: tl.tensor,
    closed_ptr: tl.tensor,
    filter_rows_ptr: tl.tensor,
    filter_table_ptr: tl.tensor,
    output_ptr: tl.tensor,
    candidate_count: tl.tensor,
    CODEBOOK_SIZE: tl.constexpr,
    IS_DENSE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    MASKED_SCORE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Store the total score of each of one beam's `candidate_count` candidates. The grid is (batch * beams,)."""
    beam = tl.program_id(0).to(tl.int64)
    node = tl.load(nodes_ptr + beam)
    slots = tl.arange(0, BLOCK_SIZE)
    is_slot = slots < candidate_count
    if IS_DENSE:
        codes = slots
        absent_bias = tl.load(absent_or_first_ptr + node * CODEBOOK_SIZE + slots, is_slot, 0.0)
        withdrawn_bias = tl.load(closed_ptr + node * CODEBOOK_SIZE + slots, is_slot, 0.0)
    else:
        children, is_absent = _find_children(absent_or_first_ptr, node, slots)
        codes = tl.load(child_or_code_ptr + children)
        absent_bias = tl.where(is_absent, MASKED_SCORE, 0.0).to(tl.float32)
        withdrawn_bias = tl.load(closed_ptr + children) + absent_bias

    log_probabilities = tl.load(logits_ptr + beam * CODEBOOK_SIZE + codes, is_slot, float("-inf"))
    if NORMALIZE:
        log_probabilities += absent_bias
        log_probabilities -= tl.max(log_probabilities)
        log_probabilities -= tl.log(tl.sum(tl.exp(log_probabilities)))
    filter_entries = tl.load(filter_table_ptr + tl.load(filter_rows_ptr + beam) * candidate_count + slots, is_slot, 0.0)
    scores = log_probabilities + tl.minimum(withdrawn_bias, filter_entries) + tl.load(scores_ptr + beam)
    tl.store(output_ptr + beam * candidate_count + slots, scores, is_slot)


@triton.jit(do_not_specialize=["batch_size", "candidate_count"])
def select_beams_kernel(
    candidate_scores_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    prefix_codes_ptr: tl.tensor,
    absent_or_first_ptr: tl.tensor,
    child_or_code_ptr: tl.tensor,
    filter_rows_ptr: tl.tensor,
    filter_table_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    batch_size: tl.tensor,
    candidate_count: tl.tensor,
    BEAM_COUNT: tl.constexpr,
    LEVEL: tl.constexpr,
    IS_DENSE: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SMALL_BLOCK_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Store one request's K best candidates, with the rows that `ops.beams` lists for each. The grid is (batch,)."""
    request = tl.program_id(0).to(tl.int64)
    column_count = BEAM_COUNT * candidate_count
    selected, ranks = store_sorted_top_k(
        candidate_scores_ptr + request * column_count, scores_ptr + request * K, indices_ptr + request * K,
        column_count, K, BLOCK_K, SMALL_BLOCK_SIZE, BLOCK_SIZE,
    )  # fmt: skip

    parents = selected // candidate_count
    slots = selected - parents * candidate_count
    parent_nodes = tl.load(nodes_ptr + request * BEAM_COUNT + parents)
    if IS_DENSE:
        codes = slots
        children = tl.load(child_or_code_ptr + parent_nodes * candidate_count + slots)
    else:
        children, _ = _find_children(absent_or_first_ptr, parent_nodes, slots)
        codes = tl.load(child_or_code_ptr + children)

    parent_filter_rows = tl.load(filter_rows_ptr + request * BEAM_COUNT + parents)
    filter_entries = tl.load(filter_table_ptr + parent_filter_rows * candidate_count + slots)

    is_beam = tl.arange(0, BLOCK_K) < K
    row_stride = batch_size * K
    output_ptrs = indices_ptr + request * K + ranks
    tl.store(output_ptrs + row_stride, parents, is_beam)
    tl.store(output_ptrs + 2 * row_stride, children, is_beam)
    tl.store(output_ptrs + 3 * row_stride, tl.maximum(filter_entries, 0.0).to(tl.int64), is_beam)
    code_ptrs = output_ptrs + 4 * row_stride
    for level in tl.static_range(LEVEL):
        prefix_codes = tl.load(prefix_codes_ptr + (level * batch_size + request) * BEAM_COUNT + parents)
        tl.store(code_ptrs + level * row_stride, prefix_codes, is_beam)
    tl.store(code_ptrs + LEVEL * row_stride, codes, is_beam)


def get_score_config(codebook_size: int, is_dense: bool, normalize: bool, masked_score: float) -> dict[str, float]:
    """Return the compile-time constants and launch options of `score_candidates_kernel`."""
    block_size = triton.next_power_of_2(codebook_size)
    return {
        "CODEBOOK_SIZE": codebook_size,
        "IS_DENSE": is_dense,
        "NORMALIZE": normalize,
        "MASKED_SCORE": masked_score,
        "BLOCK_SIZE": block_size,
        "num_warps": min(max(1, block_size // ELEMENTS_PER_WARP), MAX_WARP_COUNT),
    }


def get_select_config(beam_count: int, codebook_size: int, level: int, is_dense: bool, k: int) -> dict[str, int]:
    """Return the compile-time constants and launch options of `select_beams_kernel`."""
    block_size = max(top_k_kernel.BLOCK_SIZES[0], triton.next_power_of_2(beam_count * codebook_size))
    constants = {"BEAM_COUNT": beam_count, "LEVEL": level, "IS_DENSE": is_dense}
    return constants | top_k_kernel.get_kernel_config(k, block_size)


@torch.library.triton_op("genrec_deploy::fused_beams", mutates_args=())
def advance_beams_triton(
    logits: Tensor,
    scores: Tensor,
    nodes: Tensor,
    prefix_codes: Tensor,
    tables: list[Tensor],
    filter_rows: Tensor,
    filter_table: Tensor,
    beam_width: int,
    normalize: bool,
    masked_score: float,
) -> tuple[Tensor, Tensor]:
    """Run both kernels. This is AOTInductor's GPU lowering of `ops.beams.OPERATOR`."""
    batch_size = logits.shape[0]
    beam_count, codebook_size = map(int, logits.shape[1:])
    level = int(prefix_codes.shape[0])
    is_dense = len(tables) == DENSE_TABLE_COUNT
    if is_dense:
        absent_or_first, closed, child_or_code = tables
        candidate_count = codebook_size
    else:
        absent_or_first, child_or_code, closed, slots = tables
        candidate_count = slots.shape[0]

    nodes = nodes.contiguous()
    filter_inputs = (filter_rows.contiguous(), filter_table.contiguous())
    candidate_scores = logits.new_empty(batch_size * beam_count * candidate_count)
    torch.library.wrap_triton(score_candidates_kernel)[(batch_size * beam_count,)](
        logits.contiguous(), scores.contiguous(), nodes, absent_or_first, child_or_code, closed, *filter_inputs,
        candidate_scores, candidate_count, **get_score_config(codebook_size, is_dense, normalize, masked_score),
    )  # fmt: skip
    new_scores, indices = beams.allocate_outputs(
        logits, scores, nodes, prefix_codes, tables, *filter_inputs, beam_width
    )
    prefix_codes = prefix_codes.contiguous() if level else nodes  # an empty tensor has no address, and is not read
    torch.library.wrap_triton(select_beams_kernel)[(batch_size,)](
        candidate_scores, nodes, prefix_codes, absent_or_first, child_or_code, *filter_inputs, new_scores, indices,
        batch_size, candidate_count, **get_select_config(beam_count, codebook_size, level, is_dense, beam_width),
    )  # fmt: skip
    return new_scores, indices
