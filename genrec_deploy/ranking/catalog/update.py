"""Updates a ranker's item table without changing its weights. DuckDB is imported only when a table is read."""

from dataclasses import replace

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.family import CatalogDiff
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.columns import Column
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.sequences import ITEM_COLUMN_ALIASES
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.catalog.quantized_table import QuantizedTable
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import UNKNOWN_ROW, Feature, FeatureSchema, RankingConfig, TablePrecision
from genrec_deploy.ranking.data.encoded_log import encode_feature, get_column
from genrec_deploy.ranking.data.pooled_values import Bags, PooledValues, encode_pooled_column


def apply_catalog_update(
    tables: FeatureTables, source: DataSource, item_column: str | None, precision: TablePrecision
) -> tuple[FeatureTables, CatalogDiff]:
    """Return tables whose live items and item features are those of `source`, and the counts of what changed.

    `item_column` is the name of the ID column in the training data. It is tried before the standard names.
    """
    item_ids, columns = _read_items(tables.schema, source, item_column)
    features = tables.schema.get_features("item")
    feature_rows = np.empty((len(item_ids), len(features)), np.int32)
    for index, feature in enumerate(features):
        rows = encode_feature(tables.vocabularies, feature, get_column(columns, feature, source.path))
        feature_rows[:, index] = rows
        _log_unknown_values(feature, rows == feature.offset + UNKNOWN_ROW)

    item_values = []
    for feature in tables.schema.get_pooled_features("item"):
        values, codes = encode_pooled_column(tables.vocabularies, feature, get_column(columns, feature, source.path))
        item_values.append(values := values[codes])
        if isinstance(values, Bags):
            is_unknown = values.concat_rows() == feature.offset + UNKNOWN_ROW
            _log_unknown_values(feature, np.logical_or.reduceat(is_unknown, values.lengths.cumsum() - values.lengths))

    new_tables, live_indices = _merge_live_items(tables, IdIndex.from_strings(item_ids, source.path), feature_rows)
    known_count = len(tables.ids)
    is_updated = (new_tables.item_rows[:known_count] != tables.item_rows[:known_count]).any(1)
    if tables.item_embeddings:
        embeddings = _update_embeddings(tables, len(new_tables.item_rows), live_indices, item_values, precision)
        new_tables = replace(new_tables, item_embeddings=embeddings)
        is_updated |= embeddings.find_changed_rows(tables.item_embeddings, known_count)
    diff = CatalogDiff.from_masks(_get_live_mask(tables), _get_live_mask(new_tables), updated=int(is_updated.sum()))
    return new_tables, diff


def _read_items(
    schema: FeatureSchema, source: DataSource, item_column: str | None
) -> tuple[list[str], dict[str, Column]]:
    """Return the IDs in `source`, and its column for each item feature of `schema`."""
    from genrec_deploy.data.features import FeatureTypes, read_item_table

    features = schema.get_features("item")
    pooled_features = schema.get_pooled_features("item")
    types = FeatureTypes(
        numeric=[feature.name for feature in features if feature.edges is not None],
        separators={feature.name: feature.separator for feature in pooled_features if feature.separator},
        vectors=[feature.name for feature in pooled_features if feature.mean],
    )
    id_column_names = [item_column, *ITEM_COLUMN_ALIASES] if item_column else list(ITEM_COLUMN_ALIASES)
    return read_item_table(source, id_column_names, types, [feature.name for feature in (*features, *pooled_features)])


def _log_unknown_values(feature: Feature, is_unknown: np.ndarray) -> None:
    if is_unknown.any():
        log_info(
            f"{is_unknown.sum():,} of {len(is_unknown):,} items have a {feature.name} that the model does not know"
        )


def _update_embeddings(
    tables: FeatureTables,
    row_count: int,
    live_indices: np.ndarray,
    item_values: list[PooledValues],
    precision: TablePrecision,
) -> QuantizedTable:
    """Return `tables.item_embeddings` extended to `row_count` rows, with `item_values` embedded at `live_indices`."""
    stored_embeddings = tables.item_embeddings
    assert stored_embeddings
    value_indices = np.full(row_count, -1)
    value_indices[live_indices] = np.arange(len(live_indices))

    def build_chunk(chunk: slice) -> np.ndarray:
        rows = np.minimum(np.arange(chunk.start, chunk.stop), len(tables.ids))  # a new row repeats the unknown item's
        embeddings = stored_embeddings.take_rows(rows)
        is_live = value_indices[chunk] >= 0
        if is_live.any():
            indices = value_indices[chunk][is_live]
            embeddings[is_live] = tables.embed_item_values([values[indices] for values in item_values])
        return embeddings

    return QuantizedTable.from_chunks(map(build_chunk, tables.iterate_item_slices(row_count)), precision)


def sync_catalog_from_bundle(tables: FeatureTables, bundle: Bundle) -> FeatureTables:
    """Return a checkpoint's `tables` with the catalog update of `bundle`, if it has one and the schemas match.

    Only what the `catalog` command may change is copied, so that `diff_tables` reports any other difference.
    """
    manifest = bundle.manifest
    if not manifest.catalogue or RankingConfig.model_validate(manifest.config).inputs != tables.schema:
        return tables
    with bundle.snapshot.guard_reads():
        bundle_tables = FeatureTables.load(bundle.directory, tables.schema)
    item_feature_count = len(tables.schema.get_features("item"))
    feature_rows = bundle_tables.item_rows[:-1, 1 : 1 + item_feature_count]
    new_tables, _ = _merge_live_items(tables, bundle_tables.ids, feature_rows)
    if len(new_tables.ids) != len(bundle_tables.ids):  # the bundle lacks items of the checkpoint
        rows = np.minimum(np.arange(len(new_tables.item_rows)), len(tables.ids))
        return replace(new_tables, item_values=[values[rows] for values in tables.item_values])
    return replace(new_tables, withdrawn=bundle_tables.withdrawn, item_embeddings=bundle_tables.item_embeddings)


def _merge_live_items(
    tables: FeatureTables, live_ids: IdIndex, feature_rows: np.ndarray
) -> tuple[FeatureTables, np.ndarray]:
    """Add the new items of `live_ids`, store their `feature_rows` (live items, item features), and withdraw the rest.

    A new item gets the unknown item's embedding and rates. A withdrawn item keeps its embedding and features.

    Returns:
        The tables without their pooled features, and the index of each of `live_ids` in them.
    """
    ids, live_indices = tables.ids.merge_with(live_ids)
    new_item_count = len(ids) - len(tables.ids)
    item_rows = np.pad(tables.item_rows, ((0, new_item_count), (0, 0)), "edge")  # repeats the unknown item's row
    item_rows[live_indices, 1 : 1 + feature_rows.shape[1]] = feature_rows
    withdrawn = np.ones(len(item_rows), bool)
    withdrawn[live_indices] = False
    withdrawn[-1] = False  # the unknown item
    return FeatureTables(tables.vocabularies, ids, item_rows, withdrawn), live_indices


def _get_live_mask(tables: FeatureTables) -> np.ndarray:
    if tables.withdrawn is None:
        return np.ones(len(tables.ids), bool)
    return ~tables.withdrawn[:-1]
