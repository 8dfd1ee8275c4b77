"""Fits a model's vocabularies, bucket edges and item table on the training split only."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.chunks import count_values, iterate_slices, map_chunks, take_rows
from genrec_deploy.data.columns import CategoricalColumn, Column, ListColumn, VectorColumn
from genrec_deploy.data.impressions import Impressions
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import Feature, FeatureKind, PooledFeature
from genrec_deploy.ranking.data.encoded_log import encode_feature, get_column
from genrec_deploy.ranking.data.features import Vocabularies, build_numeric_feature, build_schema, normalize_category
from genrec_deploy.ranking.data.item_rates import compute_item_rates, compute_running_rates
from genrec_deploy.ranking.data.pooled_values import (
    PooledValues,
    build_missing_value,
    concat_values,
    encode_pooled_column,
)
from genrec_deploy.ranking.data.splits import get_request_rows, select_split_requests
from genrec_deploy.ranking.presets import InputConfig


class FittedTables(NamedTuple):
    """The result of `fit_tables`.

    Attributes:
        tables: The model's tables, whose item rates cover the entire training split.
        running_rates: (log rows, labels), the embedding rows of the item rates as they were before each log row.
            Training uses these, because the rates in `tables` would leak a row's label. None if rates are disabled.
    """

    tables: FeatureTables
    running_rates: np.ndarray | None


class FeatureSource(NamedTuple):
    """The raw columns of one kind of feature."""

    kind: FeatureKind
    columns: Mapping[str, Column]
    training_indices: np.ndarray  # for each training row of the log, its index in the columns


def fit_tables(log: Impressions, config: InputConfig, previous: FeatureTables | None = None) -> FittedTables:
    """Fit the tables on the training split of `log`. Only items that occur in that split get an embedding.

    For a warm start, the features of `previous` keep their order, their bucket edges and the order of their values.
    """
    training_rows = get_request_rows(log, select_split_requests(log, "training"))
    training_items = take_rows(log.item_indices, training_rows)
    running_rates = compute_running_rates(log, training_rows) if config.item_rates else {}
    sources = [
        FeatureSource("item", log.item_features, training_items),
        FeatureSource("rate", running_rates, training_rows),
        FeatureSource("context", log.features, training_rows),
        FeatureSource("outcome", log.outcomes, training_rows),
        FeatureSource("profile", log.user_features, take_rows(log.user_indices, training_rows)),
    ]
    features, vocabulary_values = _fit_features(sources, config.buckets, previous)
    has_embedding = count_values(training_items, len(log.item_ids)) > 0
    schema = build_schema(int(has_embedding.sum()), log.spec.labels, features)
    vocabularies = Vocabularies(schema, vocabulary_values)

    item_columns = dict(log.item_features)
    if running_rates:
        item_columns.update(zip(running_rates, compute_item_rates(log, log.labels, training_rows).T, strict=True))
    embedding_rows = np.where(has_embedding, has_embedding.cumsum(), 0)
    feature_rows = [
        encode_feature(vocabularies, feature, get_column(item_columns, feature, "[items]"))
        for feature in schema.get_features("item", "rate")
    ]
    tables = FeatureTables.from_columns(vocabularies, log.item_ids, [embedding_rows, *feature_rows])
    item_values = [_encode_item_values(vocabularies, feature, log) for feature in schema.get_pooled_features("item")]

    rate_rows = [
        encode_feature(vocabularies, feature, running_rates[feature.name]) for feature in schema.get_features("rate")
    ]
    stacked_rate_rows = map_chunks(lambda *rows: np.column_stack(rows), *rate_rows) if rate_rows else None
    return FittedTables(replace(tables, item_values=item_values), stacked_rate_rows)


def _encode_item_values(vocabularies: Vocabularies, feature: PooledFeature, log: Impressions) -> PooledValues:
    """Return each item's value of `feature`, and then a missing value for unknown items."""
    values, codes = encode_pooled_column(vocabularies, feature, get_column(log.item_features, feature, "[items]"))
    return concat_values(values, build_missing_value(feature), np.append(codes, len(values)))


def _fit_features(
    sources: list[FeatureSource], bucket_count: int, previous: FeatureTables | None
) -> tuple[list[Feature], dict[str, list[str]]]:
    """Return a feature for each column of `sources`, and the vocabulary of each that has categories."""
    previous_features = {feature.name: feature for feature in previous.schema.all_features} if previous else {}
    vocabulary_values = dict(previous.vocabularies.values) if previous else {}
    features = []
    for kind, columns, training_indices in sources:
        names = list(columns)
        if previous_features:
            names.sort(key=list(previous_features).index)
        for name in names:
            column = columns[name]
            feature: Feature
            if isinstance(column, CategoricalColumn | ListColumn):
                values = _extend_vocabulary(vocabulary_values.get(name, []), column[training_indices])
                vocabulary_values[name] = values
                feature = Feature(name=name, kind=kind, values=len(values))
                if isinstance(column, ListColumn):
                    feature = PooledFeature(**dict(feature), separator=column.separator)
            elif name in previous_features:
                feature = previous_features[name]
            elif isinstance(column, VectorColumn):
                feature = _fit_vector_feature(name, kind, column, training_indices)
            else:
                edges = _compute_bucket_edges(take_rows(column, training_indices), bucket_count)
                feature = build_numeric_feature(name, kind, edges)
            features.append(feature)
    return features, vocabulary_values


def _extend_vocabulary(known_values: list[str], column: CategoricalColumn | ListColumn) -> list[str]:
    """Return `known_values`, then the new values of `column` in sorted order."""
    if isinstance(column, ListColumn):
        is_observed = count_values(column.codes, len(column.offsets) - 1) > 0
        column = column.elements[np.flatnonzero(is_observed.repeat(np.diff(column.offsets)))]
    observed_codes = np.flatnonzero(count_values(column.codes, len(column.values)))
    observed_values = {normalize_category(column.values[code]) for code in observed_codes}
    return known_values + sorted(observed_values - {"", *known_values})


def _fit_vector_feature(name: str, kind: FeatureKind, column: VectorColumn, indices: np.ndarray) -> PooledFeature:
    """Center the distinct rows at `indices`, and scale them to a mean squared norm of 1, as one embedding row has."""
    vectors = column.vectors
    rows = np.flatnonzero((count_values(indices, len(vectors)) > 0) & ~np.isnan(vectors[:, 0]))
    if not rows.size:
        raise InputError(
            f'"{name}" has no vector for any {"user" if kind == "profile" else kind} of the training split.'
        )
    chunks = list(iterate_slices(len(rows), vectors.shape[1]))
    mean = np.sum([vectors[rows[chunk]].sum(0, np.float64) for chunk in chunks], 0) / len(rows)
    variance = sum(np.square(vectors[rows[chunk]] - mean).sum() for chunk in chunks) / len(rows)
    scale = variance**-0.5 if variance else 1
    return PooledFeature(name=name, kind=kind, values=len(mean), mean=tuple(mean.tolist()), scale=scale)


def _compute_bucket_edges(numbers: np.ndarray, bucket_count: int) -> list[float]:
    """Return the edges of up to `bucket_count` quantile buckets of the finite `numbers`.

    Each edge is the smallest observed value above a quantile. So no bucket is empty, but a rare 1 among 0s gets a
    separate bucket.
    """
    numbers = map_chunks(lambda chunk: chunk[np.isfinite(chunk)], numbers)
    numbers.sort()
    if not numbers.size:
        return []
    edge_count = bucket_count - 1
    quantiles = numbers[np.arange(edge_count) * len(numbers) // edge_count]
    edge_indices = numbers.searchsorted(quantiles, "right")
    return sorted({float(numbers[index]) for index in edge_indices if index < len(numbers)})
