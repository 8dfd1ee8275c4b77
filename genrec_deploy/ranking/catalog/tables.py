"""A ranker's vocabularies and item table, and their files in a checkpoint or bundle."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from genrec_deploy.artifacts.arrays import load_arrays, save_arrays
from genrec_deploy.data.chunks import iterate_slices
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.ranking.catalog.quantized_table import QuantizedTable
from genrec_deploy.ranking.config import MISSING_ROW, FeatureSchema, PooledFeature, TablePrecision
from genrec_deploy.ranking.data import pooled_values
from genrec_deploy.ranking.data.features import Vocabularies
from genrec_deploy.ranking.data.pooled_values import PooledValues

ITEMS_DIRECTORY = "items"
VOCABULARIES_FILENAME = "vocabularies.json"
POOLED_ARRAY_NAME = "pooled"
TYPICAL_BAG_SIZE = 128  # the elements of the embeddings of one item's list


@dataclass(frozen=True)
class FeatureTables:
    """The tables that map raw item IDs and feature values to embedding rows.

    Each array has a row per ID and a last row for unknown items, which the index -1 from `ids.find_rows` selects.

    Attributes:
        vocabularies: The schema, and the values of each categorical feature.
        ids: The item IDs.
        item_rows: (items + 1, 1 + item and rate features). Column 0 is the item's row of the item embedding table,
            or 0 if it has none. The other columns are rows of the feature embedding table.
        withdrawn: (items + 1), True for items that a catalog update removed. None if there was no update.
        item_values: The values of each pooled item feature. Only a checkpoint stores them.
        item_embeddings: The concatenated embeddings of those values, which a bundle stores in their place.
        feature_table: The feature embedding table, with which a loaded model embeds other pooled values.
    """

    vocabularies: Vocabularies
    ids: IdIndex
    item_rows: np.ndarray
    withdrawn: np.ndarray | None = None
    item_values: Sequence[PooledValues] = ()
    item_embeddings: QuantizedTable | None = None
    feature_table: np.ndarray | None = None

    @property
    def schema(self) -> FeatureSchema:
        return self.vocabularies.schema

    @classmethod
    def from_columns(cls, vocabularies: Vocabularies, ids: IdIndex, columns: Sequence[np.ndarray]) -> "FeatureTables":
        """Build `item_rows` from `columns`, which have one value per ID, and append the row for unknown items."""
        features = vocabularies.schema.get_features("item", "rate")
        unknown_item_row = [0, *(feature.offset + MISSING_ROW for feature in features)]
        item_rows = np.vstack([np.column_stack(columns), unknown_item_row]).astype(np.int32)
        return cls(vocabularies, ids, item_rows)

    @classmethod
    def load(cls, artifact_directory: Path, schema: FeatureSchema) -> "FeatureTables":
        """Read the tables of a checkpoint or bundle. `schema` is from its manifest."""
        arrays = load_arrays(artifact_directory / ITEMS_DIRECTORY)
        vocabulary_values = json.loads((artifact_directory / VOCABULARIES_FILENAME).read_bytes())
        tables = cls(
            Vocabularies(schema, vocabulary_values),
            IdIndex.from_arrays(arrays),
            arrays["rows"],
            arrays.get("withdrawn"),
        )
        if POOLED_ARRAY_NAME in arrays:
            return replace(tables, item_embeddings=QuantizedTable.from_arrays(arrays, POOLED_ARRAY_NAME))
        return replace(tables, item_values=pooled_values.from_arrays(arrays, schema.get_pooled_features("item")))

    def attach_embeddings(self, feature_table: np.ndarray, precision: TablePrecision) -> "FeatureTables":
        """Return the tables for inference with `feature_table`. Any `item_values` are embedded again with it."""
        tables = replace(self, feature_table=feature_table)
        if not self.item_values:
            return tables
        chunks = (
            tables.embed_item_values([values[chunk] for values in self.item_values])
            for chunk in self.iterate_item_slices(len(self.item_rows))
        )
        return replace(tables, item_embeddings=QuantizedTable.from_chunks(chunks, precision))

    def iterate_item_slices(self, row_count: int) -> Iterator[slice]:
        """Yield chunks of `row_count` items whose pooled values can be embedded in little memory."""
        row_sizes = [len(feature.mean or ()) for feature in self.schema.get_pooled_features("item")]
        return iterate_slices(row_count, max(TYPICAL_BAG_SIZE, *row_sizes))

    def embed_values(self, feature: PooledFeature, values: PooledValues) -> np.ndarray:
        """Return the embeddings (values, feature_width) of a pooled feature's `values`."""
        assert self.feature_table is not None
        return values.embed(feature, self.feature_table)

    def embed_item_values(self, item_values: Sequence[PooledValues]) -> np.ndarray:
        """Return rows of `item_embeddings` for the values of each pooled item feature."""
        return np.hstack(list(map(self.embed_values, self.schema.get_pooled_features("item"), item_values)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the item table's arrays apart from the pooled features', by the names under which they are stored."""
        arrays = self.ids.to_arrays() | {"rows": self.item_rows}
        if self.withdrawn is not None:
            arrays["withdrawn"] = self.withdrawn
        return arrays

    def save_to_checkpoint(self, directory: Path) -> None:
        """Write the tables with `item_values`. The schema is not written, because the manifest holds it."""
        self._save(directory, pooled_values.to_arrays(self.item_values))

    def save_to_bundle(self, directory: Path) -> None:
        """Write the tables with `item_embeddings`."""
        self._save(directory, self.item_embeddings.to_arrays(POOLED_ARRAY_NAME) if self.item_embeddings else {})

    def _save(self, directory: Path, pooled_arrays: dict[str, np.ndarray]) -> None:
        save_arrays(directory / ITEMS_DIRECTORY, self.to_arrays() | pooled_arrays)
        (directory / VOCABULARIES_FILENAME).write_text(json.dumps(self.vocabularies.values))
