"""Counts SORT's floating-point operations, as its paper counts them."""

import numpy as np

from genrec_deploy.ranking.config import RankingConfig

FLOPS_PER_MULTIPLY_ADD = 2.0
SWIGLU_MATRIX_COUNT = 3


def count_forward_flops(config: RankingConfig, event_counts: np.ndarray, candidate_counts: np.ndarray) -> float:
    """Return the FLOPs of the blocks' matmuls in one forward pass, excluding padding and masked query-key pairs.

    `event_counts` and `candidate_counts` have one element per request.
    """
    sort = config.sort
    width = sort.width
    # Each term below counts dot products of length `width`.
    projection_count = 3 if sort.gate else 2  # query, output and gate
    expert_dots = SWIGLU_MATRIX_COUNT * (1 + sort.top_k) * sort.expert_width
    dots_per_query = projection_count * width + expert_dots + sort.experts  # the router has one per expert
    dots_per_key = 2 * width  # the key and value projections
    dots_per_pair = 2  # the score, and the weighted sum of the values

    total_flops = 0.0
    key_counts = event_counts + config.fixed_token_count
    for max_query_count in config.prefix_query_counts:
        query_counts = np.minimum(key_counts, max_query_count)
        candidate_pairs = candidate_counts * (key_counts + 1)
        pair_counts = _count_prefix_pairs(config, key_counts, query_counts) + candidate_pairs
        dot_counts = (
            dots_per_key * (key_counts + candidate_counts)
            + dots_per_query * (query_counts + candidate_counts)
            + dots_per_pair * pair_counts
        )
        total_flops += FLOPS_PER_MULTIPLY_ADD * width * dot_counts.sum()
        key_counts = query_counts
    return total_flops


def _count_prefix_pairs(config: RankingConfig, key_counts: np.ndarray, query_counts: np.ndarray) -> np.ndarray:
    """Return the unmasked query-key pairs of prefixes whose last `query_counts` tokens are queries."""
    full_window = config.max_prefix_length
    local_window = config.sort.window or full_window
    query_starts = key_counts - query_counts
    tail_starts = key_counts - np.minimum(query_counts, config.sort.tail)
    local_pairs = _count_causal_pairs(tail_starts, local_window) - _count_causal_pairs(query_starts, local_window)
    tail_pairs = _count_causal_pairs(key_counts, full_window) - _count_causal_pairs(tail_starts, full_window)
    return local_pairs + tail_pairs


def _count_causal_pairs(token_counts: np.ndarray, window: int) -> np.ndarray:
    """Return the total number of keys that the first `token_counts` queries attend to, with a causal `window`."""
    ramp_lengths = np.minimum(token_counts, window)
    return ramp_lengths * (ramp_lengths + 1) // 2 + (token_counts - ramp_lengths) * window
