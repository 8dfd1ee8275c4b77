"""Reads an impression log into arrays: sorted by user and time, grouped into requests, with user and item features.

The log may be larger than memory. DuckDB sorts it, and each array with a value per row is built by `chunks`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection

from genrec_deploy.data.chunks import ArrayBuilder, iterate_group_slices, map_chunks
from genrec_deploy.data.columns import Column
from genrec_deploy.data.features import encode_column, fetch_column, fetch_table_column, read_features
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.impression_spec import ImpressionSpec
from genrec_deploy.data.impression_tables import get_feature_types, load_impression_tables
from genrec_deploy.data.io.tables import open_database
from genrec_deploy.data.ragged import find_run_starts


@dataclass(frozen=True)
class Impressions:
    """An impression log. The rows are sorted by user and time, so each row's history is a slice of them."""

    spec: ImpressionSpec
    user_indices: np.ndarray  # (rows,), indices into the columns of `user_features`
    item_indices: np.ndarray  # (rows,), indices into `item_ids`
    timestamps_us: np.ndarray  # (rows,), microseconds since the Unix epoch
    is_test: np.ndarray  # (rows,), whether the row is in the test split
    labels: np.ndarray  # (rows, labels), 0 or 1
    label_timestamps_us: dict[str, np.ndarray]  # (rows,) for each delayed label: when it became 1, or 0 if it did not
    features: dict[str, Column]  # (rows,) each, known before the impression
    outcomes: dict[str, Column]  # (rows,) each, the features that labels are derived from
    user_features: dict[str, Column]  # (users,) each
    item_ids: IdIndex  # the items of the log and of the item table, sorted
    item_features: dict[str, Column]  # (items,) each
    history_lengths: np.ndarray  # (rows,), the number of the same user's rows with a strictly earlier time
    request_rows: np.ndarray  # (rows,), row indices grouped by request, with each request's earliest row first
    request_offsets: np.ndarray  # (requests + 1,), the start of each request in `request_rows`, and then the end


class _RequestIndex(NamedTuple):
    """The last three fields of `Impressions`."""

    history_lengths: np.ndarray
    request_rows: np.ndarray
    request_offsets: np.ndarray


def read_impressions(spec: ImpressionSpec, with_test: bool) -> Impressions:
    """Read the training rows, the side tables and, if `with_test` is set, the test rows.

    Raises:
        InputError: If a table is malformed, lacks a column of `spec` or has an invalid value.
    """
    with open_database() as db:
        load_impression_tables(db, spec, with_test)
        # Equal times keep their order in the files.
        db.execute(
            "CREATE TABLE sorted_log AS SELECT log.* EXCLUDE (user_id, item_id), "
            "users.rowid::INTEGER AS user_index, items.rowid::INTEGER AS item_index "
            "FROM log JOIN users ON user_id = users.id JOIN items ON item_id = items.id "
            "ORDER BY user_index, timestamp_us, log.rowid; DROP TABLE log"
        )
        return _fetch_impressions(db, spec)


def _fetch_impressions(db: DuckDBPyConnection, spec: ImpressionSpec) -> Impressions:
    """Convert the database tables `sorted_log`, `users` and `items` to arrays."""

    def fetch_log_column(column: str) -> np.ndarray:
        return fetch_table_column(db, "sorted_log", column)

    user_indices = fetch_log_column("user_index")
    timestamps_us = fetch_log_column("timestamp_us")
    is_test = fetch_log_column("is_test")
    extra_keys = [encode_column(db, "sorted_log", f"request_key_{i}") for i in range(len(spec.extra_request_columns))]
    label_columns = [fetch_log_column(f"label_{i}") for i in range(len(spec.labels))]
    types = get_feature_types(spec)
    features = read_features(db, "sorted_log", types, spec.features)
    return Impressions(
        spec,
        user_indices=user_indices,
        item_indices=fetch_log_column("item_index"),
        timestamps_us=timestamps_us,
        is_test=is_test,
        labels=map_chunks(lambda *columns: np.column_stack(columns), *label_columns),
        label_timestamps_us={
            label: fetch_log_column(f"label_time_{spec.labels.index(label)}") for label in spec.label_time
        },
        features={name: features[name] for name in spec.context_features},
        outcomes={name: features[name] for name in spec.outcome_features},
        user_features=read_features(db, "users", types, spec.users.features if spec.users else []),
        item_ids=IdIndex.from_strings(fetch_column(db, "SELECT id FROM items").tolist(), spec.training_file),
        item_features=read_features(db, "items", types, spec.items.features if spec.items else []),
        **_index_requests(spec, user_indices, timestamps_us, is_test, extra_keys)._asdict(),
    )


def _index_requests(
    spec: ImpressionSpec,
    user_indices: np.ndarray,
    timestamps_us: np.ndarray,
    is_test: np.ndarray,
    extra_keys: list[np.ndarray],
) -> _RequestIndex:
    """Find each row's history and request, for a chunk of users at a time."""
    groups_by_time = spec.request is None or spec.time in spec.request
    keys = [is_test, *extra_keys, *([timestamps_us] if groups_by_time else []), user_indices]
    history_lengths = ArrayBuilder()
    request_rows = ArrayBuilder()
    request_offsets = ArrayBuilder()
    for chunk in iterate_group_slices(user_indices):
        history_lengths.append(_compute_history_lengths(user_indices[chunk], timestamps_us[chunk]))
        rows, starts = _group_requests([key[chunk] for key in keys], is_contiguous=groups_by_time and not extra_keys)
        request_rows.append(rows + chunk.start)
        request_offsets.append(starts + chunk.start)
    request_offsets.append(np.array([len(user_indices)]))
    return _RequestIndex(history_lengths.finish(), request_rows.finish(), request_offsets.finish())


def _compute_history_lengths(user_indices: np.ndarray, timestamps_us: np.ndarray) -> np.ndarray:
    """Return, for each of the sorted rows, the number of its user's rows with a strictly earlier time."""
    return (find_run_starts([user_indices, timestamps_us]) - find_run_starts([user_indices])).astype(np.int32)


def _group_requests(keys: list[np.ndarray], is_contiguous: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows grouped by request and the start of each group, with the requests ordered by their first rows.

    Args:
        keys: Columns of shape `(rows,)`. A request is a set of rows that are equal in all of them.
        is_contiguous: Whether the rows of each request are known to be adjacent, which saves two sorts.
    """
    if is_contiguous:
        rows = np.arange(len(keys[0]))
        first_rows = find_run_starts(keys)
    else:
        rows = np.lexsort(keys)
        first_rows = rows[find_run_starts(key[rows] for key in keys)]
        order = np.argsort(first_rows, kind="stable")
        rows = rows[order]
        first_rows = first_rows[order]
    return rows, np.flatnonzero(rows == first_rows)
