"""Splits an encoded impression log, and builds one sample per request. It does not import torch.

The newest tenth of the training file's requests is the validation split. Only the test split reads the test file.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.schema import Json
from genrec_deploy.data.chunks import concat_chunks, find_true_indices, iterate_slices, map_chunks, take_rows
from genrec_deploy.data.columns import Column
from genrec_deploy.data.ragged import WindowedBatches, concat_ranges, sample_indices
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import FeatureKind
from genrec_deploy.ranking.data.encoded_log import EncodedLog, PooledSource
from genrec_deploy.ranking.data.features import Batch, bucketize_values
from genrec_deploy.ranking.data.pooled_values import append_embeddings

if TYPE_CHECKING:
    from genrec_deploy.data.impressions import Impressions

MICROS_PER_SECOND = 1_000_000
VALIDATION_FRACTION = 0.1

SplitName = Literal["training", "validation", "test"]


def select_split_requests(log: Impressions, split: SplitName) -> np.ndarray:
    """Return the indices of the requests in `split`.

    Raises:
        InputError: No request of the training file is older than the start of the validation split.
    """
    first_rows = take_rows(log.request_rows, log.request_offsets[:-1])
    if split == "test":
        return find_true_indices(take_rows(log.is_test, first_rows))

    timestamps_us = map_chunks(lambda rows: log.timestamps_us[rows[~log.is_test[rows]]], first_rows)
    cutoff_index = math.ceil((len(timestamps_us) - 1) * (1 - VALIDATION_FRACTION))
    timestamps_us.partition(cutoff_index)
    cutoff_time = timestamps_us[cutoff_index]
    if timestamps_us.min() == cutoff_time:
        raise InputError(
            f"{log.spec.training_file} has too few distinct times to hold out its newest requests for validation."
        )

    def is_in_split(rows: np.ndarray) -> np.ndarray:
        return ~log.is_test[rows] & ((log.timestamps_us[rows] < cutoff_time) == (split == "training"))

    return find_true_indices(map_chunks(is_in_split, first_rows))


def get_request_rows(log: Impressions, request_indices: np.ndarray) -> np.ndarray:
    """Return the log rows of these requests, concatenated in the order of `request_indices`."""

    def get_chunk_rows(chunk: slice) -> np.ndarray:
        starts = log.request_offsets[request_indices[chunk]]
        row_counts = log.request_offsets[request_indices[chunk] + 1] - starts
        return log.request_rows[concat_ranges(starts, row_counts)]

    rows_per_request = len(log.request_rows) / (len(log.request_offsets) - 1)
    return concat_chunks(map(get_chunk_rows, iterate_slices(len(request_indices), rows_per_request)))


def select_split(
    encoded_log: EncodedLog, split: SplitName, max_requests: int | None = None, running_rates: np.ndarray | None = None
) -> Samples:
    """Return the requests of `split`, or a seeded sample of `max_requests`. See `Samples.running_rates`."""
    request_indices = sample_indices(select_split_requests(encoded_log.log, split), max_requests)
    return Samples(encoded_log, split, request_indices, running_rates)


class HistoryEvents(NamedTuple):
    """The history events of several requests, concatenated."""

    rows: np.ndarray  # (events), log rows
    labels: np.ndarray  # (events, labels), as they were known at the request's time
    request_timestamps_us: np.ndarray  # (events), the time of each event's request


@dataclass(frozen=True)
class Samples:
    """The requests of one split. A `batch` argument is an array of indices of these samples."""

    encoded_log: EncodedLog
    split: SplitName
    request_indices: np.ndarray  # each sample's index among the log's requests
    running_rates: np.ndarray | None = None  # (log rows, labels), embedding rows that replace the item table's rates

    def __len__(self) -> int:
        return len(self.request_indices)

    @cached_property
    def first_rows(self) -> np.ndarray:
        """Each request's earliest log row, whose time is the request's time."""
        log = self.encoded_log.log
        return map_chunks(lambda indices: log.request_rows[log.request_offsets[indices]], self.request_indices)

    @cached_property
    def history_lengths(self) -> np.ndarray:
        """Each request's number of history events, truncated to the log's `max_history`."""
        full_lengths = self.encoded_log.log.history_lengths
        max_history = np.int64(self.encoded_log.max_history)
        return map_chunks(lambda rows: np.minimum(full_lengths[rows], max_history), self.first_rows)

    @cached_property
    def candidate_counts(self) -> np.ndarray:
        """Each request's number of candidates."""
        offsets = self.encoded_log.log.request_offsets
        return map_chunks(lambda indices: offsets[indices + 1] - offsets[indices], self.request_indices)

    @cached_property
    def mean_candidate_count(self) -> float:
        """The mean of `candidate_counts`."""
        return float(self.candidate_counts.mean())

    @property
    def requests(self) -> LazyRequests:
        """The samples in the format that `predict` takes."""
        return LazyRequests(self)

    def make_batches(self, batch_size: int, rng: np.random.Generator) -> Sequence[np.ndarray]:
        """Return one epoch of shuffled batches, each of samples with similar history lengths."""
        return WindowedBatches(self.history_lengths, batch_size, rng)

    def get_candidate_rows(self, batch: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the concatenated log rows of the candidates of `batch`, or by default of all samples."""
        return get_request_rows(self.encoded_log.log, self.request_indices[batch])

    def get_user_indices(self, batch: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the user of each request of `batch`, or by default of all samples."""
        return take_rows(self.encoded_log.log.user_indices, self.first_rows[batch])

    def get_history_rows(self, batch: np.ndarray) -> np.ndarray:
        """Return the log rows of the history events of `batch`, oldest first within each request."""
        log = self.encoded_log.log
        lengths = self.history_lengths[batch]
        user_starts = log.user_indices.searchsorted(self.get_user_indices(batch))
        history_ends = user_starts + log.history_lengths[self.first_rows[batch]]
        return concat_ranges(history_ends - lengths, lengths)

    def get_history_events(self, batch: np.ndarray) -> HistoryEvents:
        """Return the history events of `batch`, in the order of `get_history_rows`."""
        log = self.encoded_log.log
        rows = self.get_history_rows(batch)
        request_timestamps_us = log.timestamps_us[self.first_rows[batch]].repeat(self.history_lengths[batch])
        labels = self.encoded_log.labels[rows]
        for index, label in enumerate(self.encoded_log.tables.schema.labels):
            if label in log.label_timestamps_us:
                labels[:, index] &= log.label_timestamps_us[label][rows] < request_timestamps_us
        return HistoryEvents(rows, labels, request_timestamps_us)

    def build_batch(self, batch: np.ndarray, model_tables: FeatureTables | None = None) -> Batch:
        """Return the model's inputs for `batch`. With a loaded model's tables, they include its pooled embeddings."""
        log = self.encoded_log.log
        history = self.get_history_events(batch)
        request_seconds = history.request_timestamps_us // MICROS_PER_SECOND
        ages = request_seconds - log.timestamps_us[history.rows] // MICROS_PER_SECOND
        history_features = self.encoded_log.tables.schema.get_features("action", "age")
        history_columns = [
            bucketize_values(feature, values)
            for feature, values in zip(history_features, [*history.labels.T, ages], strict=True)
        ]
        outcomes = self.encoded_log.outcomes[history.rows]
        events = np.column_stack([self._encode_impressions(history.rows), *history_columns, outcomes])
        candidate_rows = self.get_candidate_rows(batch)
        candidates = self._encode_impressions(candidate_rows)

        user_indices = self.get_user_indices(batch)
        profiles = self.encoded_log.profile[user_indices]
        requests = np.column_stack([self.history_lengths[batch], self.candidate_counts[batch], profiles])
        if model_tables and model_tables.schema.get_pooled_features("item", "context"):
            events = append_embeddings(events, self._embed_impressions(model_tables, history.rows))
            candidates = append_embeddings(candidates, self._embed_impressions(model_tables, candidate_rows))
        if model_tables and self.encoded_log.pooled_profile:
            embeddings = _embed_sources(model_tables, self.encoded_log.pooled_profile, user_indices)
            requests = append_embeddings(requests, embeddings)
        return Batch.from_ragged(requests, events, candidates)

    def _embed_impressions(self, tables: FeatureTables, log_rows: np.ndarray) -> list[np.ndarray]:
        """Return the embeddings of the pooled item features, and then of each pooled context feature."""
        embeddings = _embed_sources(tables, self.encoded_log.pooled_context, log_rows)
        if tables.item_embeddings:
            embeddings.insert(0, tables.item_embeddings.take_rows(self.encoded_log.item_indices[log_rows]))
        return embeddings

    def _encode_impressions(self, log_rows: np.ndarray) -> np.ndarray:
        """Return the embedding rows (log_rows, 1 + candidate features) that events and candidates have in common."""
        item_rows = self.encoded_log.tables.item_rows[self.encoded_log.item_indices[log_rows]]
        if self.running_rates is not None:
            rate_count = self.running_rates.shape[1]
            item_rows[:, -rate_count:] = self.running_rates[log_rows]
        return np.column_stack([item_rows, self.encoded_log.context[log_rows]])


def _embed_sources(tables: FeatureTables, sources: list[PooledSource], indices: np.ndarray) -> list[np.ndarray]:
    return [tables.embed_values(feature, values[codes[indices]]) for feature, values, codes in sources]


@dataclass(frozen=True)
class LazyRequests(Sequence[Json]):
    """Samples as `predict` requests. Each is built on access, because a list of them would copy every history."""

    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]  # resolves negative indices, and raises IndexError
        if isinstance(index, slice):
            return [self._build_request(i) for i in selection]
        return self._build_request(selection)

    def _build_request(self, index: int) -> Json:
        log = self.samples.encoded_log.log
        schema = self.samples.encoded_log.tables.schema
        batch = np.array([index])
        first_rows = self.samples.first_rows[batch]

        events = self.samples.get_history_events(batch)
        history = self._build_columns(events.rows)
        history.update(zip(schema.labels, events.labels.T.tolist(), strict=True))
        history["time"] = (log.timestamps_us[events.rows] // MICROS_PER_SECOND).tolist()
        history |= self._select_values("outcome", log.outcomes, events.rows)

        user_columns = self._select_values("profile", log.user_features, self.samples.get_user_indices(batch))
        profile = {name: value for name, (value,) in user_columns.items()}
        return {
            "history": history,
            "profile": profile,
            "time": int(log.timestamps_us[first_rows[0]] // MICROS_PER_SECOND),
            "candidates": self._build_columns(self.samples.get_candidate_rows(batch)),
        }

    def _build_columns(self, log_rows: np.ndarray) -> Json:
        """Return the item IDs and the raw context features of `log_rows`."""
        log = self.samples.encoded_log.log
        item_ids = log.item_ids.get_ids(log.item_indices[log_rows])
        return {"item": item_ids, **self._select_values("context", log.features, log_rows)}

    def _select_values(self, kind: FeatureKind, columns: dict[str, Column], indices: np.ndarray) -> Json:
        """Return the raw values at `indices` of each of the model's features of `kind`."""
        features = [feature for feature in self.samples.encoded_log.tables.schema.all_features if feature.kind == kind]
        return {feature.name: _to_json_values(columns[feature.name][indices]) for feature in features}


def _to_json_values(column: Column) -> list[Any]:
    """Return the values of `column`, with None for an empty string or NaN."""
    return [None if value == "" or value != value else value for value in column.tolist()]
