"""The co-visitation baseline, which recommends the items that occur near a history's items in the training split.

docs/retrieval.md describes the method. Each sparse matrix has one column per live item, in descending order of
popularity. All weights are integers, so a tie is exact and does not depend on the order of summation.
"""

from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csr_array, vstack

from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.retrieval.config import DEFAULT_K
from genrec_deploy.retrieval.data.splits import EncodedSplit, ItemSequences

WINDOW_WEIGHTS = (1, 2, 3, 4, 5, 0, 10, 8, 6, 4, 2)  # of the events at offsets -5 to 5 from an event
WINDOW_RADIUS = len(WINDOW_WEIGHTS) // 2
MAX_NEIGHBOR_COUNT = 100  # per item
MAX_HISTORY_LENGTH = 10
RECENCY_DECAY = 0.7  # the weight of a history item, relative to the next newer one
WEIGHT_SCALE = 1 << 30  # of the fixed-point history weights
EVENT_CHUNK_SIZE = 1 << 17
USER_CHUNK_SIZE = 2048


def compute_covisitation_ranks(split: EncodedSplit, exclude_seen: bool = False) -> np.ndarray:
    """Return the rank of each user's target among the baseline's top `DEFAULT_K` items, or infinity for a miss."""
    histories = split.histories
    recent_lengths = np.minimum(histories.lengths, MAX_HISTORY_LENGTH)
    recent_rows = histories.rows[concat_ranges(histories.lengths.cumsum() - recent_lengths, recent_lengths)]
    source_rows, source_indices = np.unique(recent_rows, return_inverse=True)

    # Multiplying by this matrix maps catalog rows to columns, sums duplicates, and drops withdrawn items. Its extra
    # last row is empty, and drops the padding between sequences.
    live_count = len(split.popular_rows)
    projection = csr_array(
        (np.ones(live_count, np.int64), (split.popular_rows, np.arange(live_count))),
        shape=(split.catalog_size + 1, live_count),
    )
    neighbors, total_counts = _count_neighbors(split.training, source_rows, projection)

    ages = -concat_ranges(1 - recent_lengths, recent_lengths)  # 0 for the newest item
    weights = WEIGHT_SCALE * RECENCY_DECAY**ages / np.sqrt(np.maximum(total_counts[source_indices], 1))
    queries = _build_matrix(weights.round().astype(np.int64), source_indices, recent_lengths, len(source_rows))

    columns_by_row = np.full(split.catalog_size, -1)
    columns_by_row[split.popular_rows] = np.arange(live_count)
    target_columns = np.where(split.target_rows >= 0, columns_by_row[split.target_rows], -1)
    history_offsets = np.pad(histories.lengths.cumsum(), (1, 0))

    ranks = np.empty(len(target_columns))
    for start in range(0, len(ranks), USER_CHUNK_SIZE):
        stop = min(start + USER_CHUNK_SIZE, len(ranks))
        scores = queries[start:stop] @ neighbors
        if exclude_seen:
            seen_rows = histories.rows[history_offsets[start] : history_offsets[stop]]
            seen_counts = np.ones(len(seen_rows), np.int64)
            seen = _build_matrix(seen_counts, seen_rows, histories.lengths[start:stop], projection.shape[0])
            seen_mask = (seen @ projection).sign()
            scores = scores - scores.multiply(seen_mask) - seen_mask  # -1 for a seen item
        ranks[start:stop] = _rank_targets(scores, target_columns[start:stop])
    return ranks


def _build_matrix(values: np.ndarray, columns: np.ndarray, row_lengths: np.ndarray, column_count: int) -> csr_array:
    """Return the matrix whose consecutive rows have `row_lengths` entries. A column may repeat within a row."""
    offsets = np.pad(row_lengths.cumsum(), (1, 0))
    return csr_array((values, columns, offsets), shape=(len(row_lengths), column_count))


def _count_neighbors(
    training: ItemSequences, source_rows: np.ndarray, projection: csr_array
) -> tuple[csr_array, np.ndarray]:
    """Return the pruned co-visitation counts (sources, live items), and each source's total count before pruning.

    Sources are processed in chunks of about `EVENT_CHUNK_SIZE` events, so all pairs are never in memory at once.
    """
    padding_row = projection.shape[0] - 1
    # The start is padded twice, so that a training split with no event still fills one window.
    padding_positions = np.pad(training.lengths.cumsum(), (2, 0)).repeat(WINDOW_RADIUS)
    padded_rows = np.insert(training.rows, padding_positions, padding_row)
    windows = sliding_window_view(padded_rows, len(WINDOW_WEIGHTS))

    is_source = np.zeros(padding_row + 1, bool)
    is_source[source_rows] = True
    center_rows = windows[:, WINDOW_RADIUS]
    window_indices = np.flatnonzero(is_source[center_rows])
    event_rows = center_rows[window_indices]
    window_indices = window_indices[event_rows.argsort()]
    event_counts = np.bincount(event_rows, minlength=padding_row)[source_rows]
    event_offsets = np.pad(event_counts.cumsum(), (1, 0))

    _, chunk_starts = np.unique(event_offsets[:-1] // EVENT_CHUNK_SIZE, return_index=True)
    chunks = [csr_array((0, projection.shape[1]), dtype=np.int64)]  # the result if every history is empty
    total_counts = np.empty(len(source_rows), np.int64)
    for start, stop in pairwise([*chunk_starts, len(source_rows)]):
        chunk_windows = windows[window_indices[event_offsets[start] : event_offsets[stop]]]
        weights = np.tile(WINDOW_WEIGHTS, len(chunk_windows))
        pair_counts = event_counts[start:stop] * len(WINDOW_WEIGHTS)
        counts = _build_matrix(weights, chunk_windows.ravel(), pair_counts, projection.shape[0]) @ projection
        total_counts[start:stop] = counts.sum(axis=1)
        _prune_neighbors(counts)
        chunks.append(counts.copy())  # releases the memory of the pruned entries
    return vstack(chunks, format="csr"), total_counts


def _prune_neighbors(counts: csr_array) -> None:
    """Keep the `MAX_NEIGHBOR_COUNT` largest entries of each row, in place. A tie across that limit is dropped whole."""
    row_lengths = np.diff(counts.indptr)
    row_indices = np.arange(len(row_lengths)).repeat(row_lengths)
    sort_keys = row_indices * (counts.data.max(initial=0) + 1) - counts.data  # by row, then by descending count
    is_long_row = row_lengths > MAX_NEIGHBOR_COUNT
    first_dropped_keys = np.full(len(row_lengths), np.iinfo(np.int64).max)
    first_dropped_keys[is_long_row] = np.sort(sort_keys)[counts.indptr[:-1][is_long_row] + MAX_NEIGHBOR_COUNT]
    counts.data[sort_keys >= first_dropped_keys[row_indices]] = 0
    counts.eliminate_zeros()


def _rank_targets(scores: csr_array, target_columns: np.ndarray) -> np.ndarray:
    """Return each target's rank by descending score and then by column, or infinity if it exceeds `DEFAULT_K`.

    An absent entry has score 0. A negative score excludes an item, and a negative target column is a miss.
    """
    user_count = len(target_columns)
    user_indices = np.arange(user_count).repeat(np.diff(scores.indptr))
    is_target = scores.indices == target_columns[user_indices]
    target_scores = np.zeros(user_count, np.int64)
    target_scores[user_indices[is_target]] = scores.data[is_target]

    is_more_popular = scores.indices < target_columns[user_indices]
    score_differences = scores.data - target_scores[user_indices]
    outranks_target = (score_differences > 0) | ((score_differences == 0) & is_more_popular)
    ranks = 1 + np.bincount(user_indices[outranks_target], minlength=user_count)
    # A target with no score also ranks below the more popular items with no score.
    unscored_counts = target_columns - np.bincount(user_indices[is_more_popular], minlength=user_count)
    ranks += np.where(target_scores == 0, unscored_counts, 0)
    is_hit = (target_columns >= 0) & (target_scores >= 0) & (ranks <= DEFAULT_K)
    return np.where(is_hit, ranks, np.inf)
