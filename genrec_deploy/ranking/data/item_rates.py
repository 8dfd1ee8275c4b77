"""Each label's rate among an item's impressions. It is a feature of the model, and the baseline that it must beat."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from genrec_deploy.data.chunks import ArrayBuilder, count_values, iterate_group_slices, map_chunks, take_rows
from genrec_deploy.ranking.data.splits import MICROS_PER_SECOND

if TYPE_CHECKING:
    from genrec_deploy.data.impressions import Impressions

PRIOR_IMPRESSION_COUNT = 10  # smoothing adds this many impressions at the overall rate to each item
TIMESTAMP_BITS = 33  # enough for any accepted timestamp, in seconds


def compute_smoothed_rate(positive_counts: np.ndarray, impression_counts: np.ndarray, overall_rate: Any) -> np.ndarray:
    """Return `positive_counts / impression_counts`, smoothed toward `overall_rate`."""
    return (positive_counts + PRIOR_IMPRESSION_COUNT * overall_rate) / (impression_counts + PRIOR_IMPRESSION_COUNT)


def _select_positive_rows(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return map_chunks(lambda chunk: chunk[labels[chunk] == 1], rows)


def compute_item_rates(log: Impressions, labels: np.ndarray, counted_rows: np.ndarray) -> np.ndarray:
    """Return the smoothed rates (items, labels) of `labels` (log rows, labels) in the `counted_rows` of `log`."""

    def count_items(rows: np.ndarray) -> np.ndarray:
        return count_values(take_rows(log.item_indices, rows), len(log.item_ids))

    positive_counts = np.column_stack([count_items(_select_positive_rows(column, counted_rows)) for column in labels.T])
    overall_rates = positive_counts.sum(0) / len(counted_rows)
    return compute_smoothed_rate(positive_counts, count_items(counted_rows)[:, None], overall_rates)


def compute_running_rates(log: Impressions, counted_rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return, by feature name, the smoothed rate of each log row's item before that row's request.

    Only `counted_rows` contribute. A positive label that has a separate timestamp counts from that time.
    """
    impressions = EventIndex(log, counted_rows, log.timestamps_us)
    positives = [
        EventIndex(
            log, _select_positive_rows(column, counted_rows), log.label_timestamps_us.get(label, log.timestamps_us)
        )
        for label, column in zip(log.spec.labels, log.labels.T, strict=True)
    ]
    rates = [ArrayBuilder() for _ in positives]
    for chunk in iterate_group_slices(log.user_indices):
        query_keys = _pack_keys(log.item_indices[chunk], _get_request_timestamps(log, chunk))
        # A binary search for sorted keys stays in the CPU's cache.
        query_order = query_keys.argsort()
        query_keys = query_keys[query_order]
        impression_counts = impressions.count_prior_events(query_keys)
        for builder, events in zip(rates, positives, strict=True):
            overall_rate = len(events.keys) / len(counted_rows)
            positive_counts = events.count_prior_events(query_keys)
            chunk_rates = np.empty(len(query_keys))
            chunk_rates[query_order] = compute_smoothed_rate(positive_counts, impression_counts, overall_rate)
            builder.append(chunk_rates)
    return {f"rate of {label}": builder.finish() for label, builder in zip(log.spec.labels, rates, strict=True)}


class EventIndex:
    """Some rows of a log, sorted by item and time."""

    def __init__(self, log: Impressions, event_rows: np.ndarray, timestamps_us: np.ndarray) -> None:
        """Index `event_rows`. Each occurs at its entry of `timestamps_us`, but not before its impression."""

        def build_keys(rows: np.ndarray) -> np.ndarray:
            return _pack_keys(log.item_indices[rows], np.maximum(timestamps_us[rows], log.timestamps_us[rows]))

        self.keys = map_chunks(build_keys, event_rows)
        self.keys.sort()
        self.item_starts = self.keys.searchsorted(np.arange(len(log.item_ids)) << TIMESTAMP_BITS)

    def count_prior_events(self, query_keys: np.ndarray) -> np.ndarray:
        """Return, for each result of `_pack_keys`, the number of its item's events in an earlier second."""
        return self.keys.searchsorted(query_keys) - self.item_starts[query_keys >> TIMESTAMP_BITS]


def _pack_keys(item_indices: np.ndarray, timestamps_us: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort by item, then by second."""
    return (item_indices.astype(np.int64) << TIMESTAMP_BITS) + timestamps_us // MICROS_PER_SECOND


def _get_request_timestamps(log: Impressions, chunk: slice) -> np.ndarray:
    """Return the time of each row's request, which is that of its earliest row. `chunk` holds entire users."""
    first_request, end_request = log.request_offsets.searchsorted([chunk.start, chunk.stop])
    offsets = log.request_offsets[first_request : end_request + 1]
    request_timestamps_us = log.timestamps_us[log.request_rows[offsets[:-1]]]
    timestamps_us = np.empty(chunk.stop - chunk.start, np.int64)
    timestamps_us[log.request_rows[chunk] - chunk.start] = request_timestamps_us.repeat(np.diff(offsets))
    return timestamps_us
