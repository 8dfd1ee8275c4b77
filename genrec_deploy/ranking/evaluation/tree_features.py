"""Builds a row of numbers for each candidate, for the boosted trees that `evaluate` compares a ranker with.

Trees cannot read a sequence, so a candidate also gets aggregates of the history that the ranker reads.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from genrec_deploy.data.chunks import iterate_slices
from genrec_deploy.data.columns import CategoricalColumn, Column, ListColumn, VectorColumn
from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.ranking.data.item_rates import compute_running_rates
from genrec_deploy.ranking.data.splits import HistoryEvents, Samples

MAX_LIST_VALUES = 64  # the most frequent values of a multi-valued feature each get a column
RECENT_EVENT_COUNTS = (1, 5, 20)


class TreeFeatures:
    """Builds the features of any split of one log. Item rates count only `training_rows`, as a ranker's do."""

    def __init__(self, samples: Samples, training_rows: np.ndarray) -> None:
        self.log = log = samples.encoded_log.log
        self.item_rates = compute_running_rates(log, training_rows)
        all_columns = log.features | log.outcomes | log.item_features | log.user_features
        self.list_masks = {
            name: _build_list_masks(column) for name, column in all_columns.items() if isinstance(column, ListColumn)
        }

    def build_matrices(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return the numeric and the categorical features, each (rows, features), in the order of the candidates."""
        log = self.log
        rows = samples.get_candidate_rows()
        user_columns = {name: column[log.user_indices[rows]] for name, column in log.user_features.items()}
        numbers = [rates[rows] for rates in self.item_rates.values()]
        categories = [log.item_indices[rows]]
        for name, column in (self._select_columns(rows) | user_columns).items():
            if isinstance(column, CategoricalColumn):
                categories.append(column.codes)
            elif isinstance(column, ListColumn):
                bits = np.unpackbits(self.list_masks[name][column.codes, None].view(np.uint8), 1)
                numbers += list(bits.T)
            else:
                numbers += list(column.vectors.T) if isinstance(column, VectorColumn) else [column]

        pair_count = float(np.mean(samples.candidate_counts * samples.history_lengths))
        vector_size = max(
            (c.vectors.shape[1] for c in log.item_features.values() if isinstance(c, VectorColumn)), default=1
        )
        weight = max(pair_count, vector_size * float(samples.history_lengths.mean()))
        batches = (np.arange(chunk.start, chunk.stop) for chunk in iterate_slices(len(samples), weight))
        aggregates = np.vstack([np.column_stack(list(self._aggregate_history(samples, batch))) for batch in batches])
        numeric_matrix = np.column_stack([column.astype(np.float32) for column in (*numbers, aggregates)])
        numeric_matrix[np.isinf(numeric_matrix)] = np.nan
        return numeric_matrix, np.column_stack(categories)

    def _select_columns(self, rows: np.ndarray) -> dict[str, Column]:
        """Return the item and context features of these log rows."""
        item_indices = self.log.item_indices[rows]
        item_columns = {name: column[item_indices] for name, column in self.log.item_features.items()}
        return item_columns | {name: column[rows] for name, column in self.log.features.items()}

    def _aggregate_history(self, samples: Samples, batch: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each aggregate for the candidates of `batch`. It is NaN where no event contributes."""
        events = samples.get_history_events(batch)
        lengths = samples.history_lengths[batch]
        candidate_counts = samples.candidate_counts[batch]
        for aggregate in self._aggregate_requests(events, lengths):
            yield aggregate.repeat(candidate_counts)

        # The other aggregates are over the events that resemble the candidate, so they take every pair of the two.
        rows = samples.get_candidate_rows(batch)
        pair_counts = lengths.repeat(candidate_counts)
        pair_candidates = np.arange(len(rows)).repeat(pair_counts)
        pair_events = concat_ranges((lengths.cumsum() - lengths).repeat(candidate_counts), pair_counts)
        event_columns = self._select_columns(events.rows)
        candidate_columns = self._select_columns(rows)
        matches = [self.log.item_indices[events.rows][pair_events] == self.log.item_indices[rows][pair_candidates]]
        for name, candidate_column in candidate_columns.items():
            event_column = event_columns[name]
            if isinstance(candidate_column, CategoricalColumn) and isinstance(event_column, CategoricalColumn):
                matches.append(event_column.codes[pair_events] == candidate_column.codes[pair_candidates])
            elif isinstance(candidate_column, ListColumn) and isinstance(event_column, ListColumn):
                masks = self.list_masks[name]
                matches.append(
                    masks[event_column.codes][pair_events] & masks[candidate_column.codes][pair_candidates] > 0
                )
            elif isinstance(candidate_column, VectorColumn) and isinstance(event_column, VectorColumn):
                centroids = _sum_clicked_vectors(event_column.vectors, events, lengths).repeat(candidate_counts, 0)
                yield _compute_cosines(centroids, candidate_column.vectors)
        for is_match in matches:
            matched_candidates = pair_candidates[is_match]
            yield np.bincount(matched_candidates, minlength=len(rows))
            for labels in events.labels[pair_events[is_match]].T:
                yield _compute_means(matched_candidates, labels, len(rows))

    def _aggregate_requests(self, events: HistoryEvents, lengths: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each request's event count, and the means of its labels, ages and outcomes over its newest events."""
        request_indices = np.arange(len(lengths)).repeat(lengths)
        recencies = lengths.cumsum()[request_indices] - np.arange(len(request_indices))  # 1 for the newest event
        ages = events.request_timestamps_us - self.log.timestamps_us[events.rows]
        values = [*events.labels.T, ages, *_list_numbers(self.log.outcomes, events.rows)]
        yield lengths
        for event_count in (*RECENT_EVENT_COUNTS, np.inf):
            for event_values in values:
                is_counted = (recencies <= event_count) & ~np.isnan(event_values)
                yield _compute_means(request_indices[is_counted], event_values[is_counted], len(lengths))


def _list_numbers(columns: Mapping[str, Column], rows: np.ndarray) -> list[np.ndarray]:
    """Return each numeric or categorical column at `rows`. A category is its index in sorted order."""
    selected_columns = [column[rows] for column in columns.values()]
    arrays = [column.codes if isinstance(column, CategoricalColumn) else column for column in selected_columns]
    return [array for array in arrays if isinstance(array, np.ndarray)]


def _build_list_masks(column: ListColumn) -> np.ndarray:
    """Return, for each distinct list, a bit for each of the `MAX_LIST_VALUES` most frequent values that it has."""
    elements = column.elements
    list_indices = np.arange(len(column.offsets) - 1).repeat(np.diff(column.offsets))
    counts_by_list = np.bincount(column.codes, minlength=len(column.offsets) - 1)
    frequent_codes = np.argsort(-np.bincount(elements.codes, counts_by_list[list_indices]))[:MAX_LIST_VALUES]
    bits = np.zeros(len(elements.values), np.uint64)
    bits[frequent_codes] = np.uint64(1) << np.arange(len(frequent_codes), dtype=np.uint64)
    masks = np.zeros(len(counts_by_list), np.uint64)
    np.bitwise_or.at(masks, list_indices, bits[elements.codes])
    return masks


def _compute_means(group_indices: np.ndarray, values: np.ndarray, group_count: int) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.bincount(group_indices, values, group_count) / np.bincount(group_indices, minlength=group_count)


def _sum_clicked_vectors(vectors: np.ndarray, events: HistoryEvents, lengths: np.ndarray) -> np.ndarray:
    """Return each request's sum of the vectors of its events whose first label is 1."""
    sums = np.zeros((len(lengths), vectors.shape[1]), np.float32)
    is_click = events.labels[:, 0] == 1
    np.add.at(sums, np.arange(len(lengths)).repeat(lengths)[is_click], np.nan_to_num(vectors[is_click]))
    return sums


def _compute_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (first * second).sum(1) / (np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1))
