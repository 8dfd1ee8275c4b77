"""Starts training from a previous ranker, and adds embedding rows for new items and new categorical values."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from genrec_deploy.artifacts.manifest import Checkpoint
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.columns import describe_column_type
from genrec_deploy.data.impressions import Impressions
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.checkpoint import read_model
from genrec_deploy.ranking.config import MISSING_ROW, UNKNOWN_ROW, FeatureSchema, RankingConfig
from genrec_deploy.ranking.data.feature_fitting import FittedTables, fit_tables
from genrec_deploy.ranking.data.features import Vocabularies
from genrec_deploy.ranking.data.pooled_values import Bags, concat_values
from genrec_deploy.ranking.modeling.sort import Sort
from genrec_deploy.ranking.presets import InputConfig


def read_init_model(checkpoint: Checkpoint, max_history: int | None) -> tuple[Sort, FeatureTables]:
    """Return the ranker in `checkpoint` and its tables. Its item embeddings are memory-mapped.

    Raises:
        InputError: `checkpoint` is not a ranker, or its history length is not `max_history`.
    """
    location = f"--from {checkpoint.path}"
    if checkpoint.manifest.family != "ranking":
        raise InputError(f"{location} is a {checkpoint.manifest.model} model. Give a ranker.")
    model, tables = read_model(checkpoint)
    init_history = model.config.sort.history
    if max_history not in (None, init_history):
        raise InputError(
            f"{location} reads {init_history} events, and its query pruning depends on that length. "
            "Remove --max-history."
        )
    return model, tables


def extend_tables(init_tables: FeatureTables, init_path: Path, log: Impressions, config: InputConfig) -> FittedTables:
    """Return the tables of the checkpoint at `init_path`, extended to cover `log`.

    Raises:
        InputError: The labels or the features of `log` do not match.
    """
    init_schema = init_tables.schema
    _check_inputs_match(init_schema, log, f"--from {init_path}")
    config = config.model_copy(update={"item_rates": bool(init_schema.get_features("rate"))})
    fitted_tables, running_rates = fit_tables(log, config, init_tables)
    tables = _merge_item_tables(init_tables, fitted_tables, _map_feature_rows(init_schema, fitted_tables.schema))
    log_info(f"warm start from {init_path}, with {tables.schema.items - init_schema.items:,} new items")
    return FittedTables(tables, running_rates)


def _check_inputs_match(schema: FeatureSchema, log: Impressions, location: str) -> None:
    """Reject a log whose labels, or whose features' names, kinds or types, differ from those of `schema`."""
    columns_by_kind = {
        "item": log.item_features,
        "context": log.features,
        "outcome": log.outcomes,
        "profile": log.user_features,
    }
    expected = {
        (feature.name, feature.kind, feature.type_description)
        for feature in schema.all_features
        if feature.kind in columns_by_kind
    }
    actual = {
        (name, kind, describe_column_type(column))
        for kind, columns in columns_by_kind.items()
        for name, column in columns.items()
    }
    if expected != actual:
        difference = ", ".join(sorted({name for name, _, _ in expected ^ actual}))
    elif schema.labels != log.spec.labels:
        difference = f"the labels, {', '.join(schema.labels)}"
    else:
        return
    raise InputError(f"{location} and the data differ in {difference}. Give the same inputs, or train without --from.")


def _map_feature_rows(init_schema: FeatureSchema, schema: FeatureSchema) -> np.ndarray:
    """Return the index in `schema` of each feature embedding row of `init_schema`. New values shift the offsets."""
    row_ranges = [
        feature.offset + np.arange(init_feature.end - init_feature.offset)
        for init_feature, feature in zip(init_schema.all_features, schema.all_features, strict=True)
    ]
    return np.concatenate(row_ranges)


def _merge_item_tables(
    init_tables: FeatureTables, fitted_tables: FeatureTables, feature_row_map: np.ndarray
) -> FeatureTables:
    """Return the items of `fitted_tables`, then those only in `init_tables`. A known item keeps its embedding row."""
    init_rows = np.column_stack([init_tables.item_rows[:, 0], feature_row_map[init_tables.item_rows[:, 1:]]])
    init_indices = init_tables.ids.find_index_rows(fitted_tables.ids)  # -1 for a new item selects the unknown item

    rows = fitted_tables.item_rows[:-1].copy()
    is_in_training_split = rows[:, 0] > 0
    rows[:, 0] = init_rows[init_indices, 0]
    needs_embedding = is_in_training_split & (rows[:, 0] == 0)
    new_embedding_count = int(needs_embedding.sum())
    rows[needs_embedding, 0] = init_tables.schema.item_row_count + np.arange(new_embedding_count)

    # A known item keeps its rates if it has no training impression, and keeps a feature whose new value is missing.
    for column, feature in enumerate(fitted_tables.schema.get_features("item", "rate"), 1):
        if feature.kind == "rate":
            has_no_value = ~is_in_training_split
        else:
            has_no_value = rows[:, column] == feature.offset + MISSING_ROW
        keeps_value = (init_indices >= 0) & has_no_value
        rows[keeps_value, column] = init_rows[init_indices[keeps_value], column]

    ids, merged_indices = fitted_tables.ids.merge_with(init_tables.ids)
    absent_indices = np.flatnonzero(merged_indices >= len(rows))
    rows = np.vstack([rows, init_rows[absent_indices]])
    schema = fitted_tables.schema.model_copy(update={"items": init_tables.schema.items + new_embedding_count})
    tables = FeatureTables.from_columns(Vocabularies(schema, fitted_tables.vocabularies.values), ids, list(rows.T))

    item_values = []
    for feature, values, init_values in zip(
        schema.get_pooled_features("item"), fitted_tables.item_values, init_tables.item_values, strict=True
    ):
        if isinstance(init_values, Bags):
            init_values = replace(init_values, rows=feature_row_map[init_values.rows].astype(np.int32))
        keeps_value = (init_indices >= 0) & values.find_missing(feature)[:-1]
        fitted_indices = np.where(keeps_value, len(values) + init_indices, np.arange(len(init_indices)))
        indices = np.concatenate([fitted_indices, len(values) + absent_indices, [len(values) - 1]])
        item_values.append(concat_values(values, init_values, indices))
    return replace(tables, item_values=item_values)


@torch.no_grad()
def extend_model(init_model: Sort, schema: FeatureSchema) -> Sort:
    """Copy `init_model`, without its item table, into a model for `schema`. A new value starts as the unknown one."""
    init_schema = init_model.config.inputs
    model = Sort(RankingConfig(sort=init_model.config.sort, inputs=schema), with_item_table=False)
    model.network.load_state_dict(init_model.network.state_dict())
    for init_feature, feature in zip(init_schema.all_features, schema.all_features, strict=True):
        model.features[feature.offset : feature.end] = init_model.features[init_feature.offset + UNKNOWN_ROW]
    model.features[_map_feature_rows(init_schema, schema)] = init_model.features
    return model
