"""Encodes the columns of an impression log with a model's tables. It does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.chunks import concat_chunks, iterate_slices, map_chunks, take_rows
from genrec_deploy.data.columns import CategoricalColumn, Column, ScalarColumn, VectorColumn, describe_column_type
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import Feature, FeatureKind, PooledFeature
from genrec_deploy.ranking.data import pooled_values
from genrec_deploy.ranking.data.features import Vocabularies, bucketize_values
from genrec_deploy.ranking.data.pooled_values import PooledValues, encode_pooled_column

if TYPE_CHECKING:
    from genrec_deploy.data.impressions import Impressions


def encode_feature(vocabularies: Vocabularies, feature: Feature, column: ScalarColumn) -> np.ndarray:
    """Return the row of the feature embedding table for each value of `column`, as int32."""
    if isinstance(column, CategoricalColumn):
        return take_rows(np.array(vocabularies.encode_values(feature, column.values), np.int32), column.codes)
    return map_chunks(lambda numbers: bucketize_values(feature, numbers).astype(np.int32), column)


def get_column(columns: Mapping[str, Column], feature: Feature, location: object) -> Any:
    """Return the column of `feature`. Raise InputError, which names `location`, unless it has the feature's type."""
    column = columns.get(feature.name)
    expectation = f'the model reads "{feature.name}" as {feature.type_description}'
    if column is None:
        raise InputError(f"{expectation}, but the data has no such feature in {location}.")
    if describe_column_type(column) != feature.type_description:
        raise InputError(f"{expectation}, but in {location} it is {describe_column_type(column)}.")
    if isinstance(column, VectorColumn) and column.vectors.shape[1] != feature.values:
        raise InputError(
            f"{expectation} of {feature.values} numbers, but in {location} it has {column.vectors.shape[1]}."
        )
    return column


class PooledSource(NamedTuple):
    """A pooled feature's values in a log."""

    feature: PooledFeature
    values: PooledValues
    codes: np.ndarray  # each log row's index in `values`, or each user's for a profile feature


class EncodedLog:
    """An impression log, encoded with a model's tables. As in serving, item features come from those tables.

    Attributes:
        item_indices: (log rows), each row's index in the model's item table, or -1 for an unknown item.
        labels: (log rows, labels), in the model's label order.
        context: (log rows, context features), rows of the feature embedding table.
        outcomes: (log rows, outcome features), likewise.
        profile: (users, profile features), likewise.
        pooled_context: The pooled features of the log.
        pooled_profile: The pooled features of the user table.

    Raises:
        InputError: The log lacks one of the model's labels, or one of its features apart from the item table's.
    """

    def __init__(self, log: Impressions, tables: FeatureTables, max_history: int) -> None:
        schema = tables.schema
        for label in schema.labels:
            if label not in log.spec.labels:
                raise InputError(f'the model has the label "{label}", but the data does not. Add it to `labels`.')
        label_indices = [log.spec.labels.index(label) for label in schema.labels]
        row_count = len(log.user_indices)
        user_count = log.user_indices[-1] + 1

        self.log = log
        self.tables = tables
        self.max_history = max_history
        self.item_indices = take_rows(tables.ids.find_index_rows(log.item_ids).astype(np.int32), log.item_indices)
        self.labels = map_chunks(lambda labels: labels[:, label_indices], log.labels)
        self.context = self._encode_columns("context", log.features, row_count, "`features`")
        self.outcomes = self._encode_columns("outcome", log.outcomes, row_count, "`features` that a label rule reads")
        self.profile = self._encode_columns("profile", log.user_features, user_count, "[users]")
        self.pooled_context = self._encode_pooled_columns("context", log.features, "`features`")
        self.pooled_profile = self._encode_pooled_columns("profile", log.user_features, "[users]")

    @property
    def cache_key_parts(self) -> tuple[np.ndarray, ...]:
        """Every array that determines the model's inputs and targets."""
        log = self.log
        pooled_sources = self.pooled_context + self.pooled_profile
        all_values = [*self.tables.item_values, *(source.values for source in pooled_sources)]
        return (
            self.tables.item_rows,
            self.item_indices,
            self.labels,
            self.context,
            self.outcomes,
            self.profile,
            log.user_indices,
            log.request_rows,
            log.request_offsets,
            log.timestamps_us,
            *log.label_timestamps_us.values(),
            *pooled_values.to_arrays(all_values).values(),
            *(source.codes for source in pooled_sources),
        )

    def _encode_columns(
        self, kind: FeatureKind, columns: Mapping[str, Column], row_count: int, spec_key: str
    ) -> np.ndarray:
        """Return embedding rows (row_count, features). `spec_key` is where the data's TOML file lists `columns`."""
        encoded_columns = [
            encode_feature(self.tables.vocabularies, feature, get_column(columns, feature, spec_key))
            for feature in self.tables.schema.get_features(kind)
        ]
        if not encoded_columns:
            return np.empty((row_count, 0), np.int32)
        chunks = iterate_slices(row_count, len(encoded_columns))
        return concat_chunks(np.column_stack([rows[chunk] for rows in encoded_columns]) for chunk in chunks)

    def _encode_pooled_columns(
        self, kind: FeatureKind, columns: Mapping[str, Column], spec_key: str
    ) -> list[PooledSource]:
        vocabularies = self.tables.vocabularies
        return [
            PooledSource(feature, *encode_pooled_column(vocabularies, feature, get_column(columns, feature, spec_key)))
            for feature in self.tables.schema.get_pooled_features(kind)
        ]
