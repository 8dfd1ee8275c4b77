"""The values of pooled features, and their embeddings in serving. It does not import torch.

A pooled feature's embedding is a weighted sum of its rows of the feature embedding table. `training.pooling` computes
the same sums with gradients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from genrec_deploy.data.chunks import concat_chunks, iterate_slices
from genrec_deploy.data.columns import PooledColumn, VectorColumn
from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.ranking.config import FIRST_VALUE_ROW, MISSING_ROW, PooledFeature
from genrec_deploy.ranking.data.features import Vocabularies


@dataclass(frozen=True)
class Bags:
    """Lists of rows of the feature embedding table. None is empty: a missing value is the feature's missing row."""

    rows: np.ndarray  # int32
    starts: np.ndarray  # (bags,), the first index of each in `rows`; several bags may share their rows
    lengths: np.ndarray  # (bags,)

    @classmethod
    def from_ragged(cls, feature: PooledFeature, rows: np.ndarray, lengths: np.ndarray) -> "Bags":
        """Divide `rows` into consecutive bags of `lengths`, which may be 0."""
        starts = np.where(lengths > 0, lengths.cumsum() - lengths, len(rows))
        return cls(np.append(rows, feature.offset + MISSING_ROW).astype(np.int32), starts, np.maximum(lengths, 1))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, indices: np.ndarray | slice) -> "Bags":
        return Bags(self.rows, self.starts[indices], self.lengths[indices])

    def concat_rows(self) -> np.ndarray:
        """Return the rows of all bags, in order."""
        return self.rows[concat_ranges(self.starts, self.lengths)]

    def find_missing(self, feature: PooledFeature) -> np.ndarray:
        """Return a mask of the missing values."""
        return self.rows[self.starts] == feature.offset + MISSING_ROW

    def embed(self, feature: PooledFeature, feature_table: np.ndarray) -> np.ndarray:
        """Return the mean of each bag's embeddings, (bags, feature_width)."""
        embeddings = feature_table.take(self.concat_rows(), 0)
        sums = np.add.reduceat(embeddings, self.lengths.cumsum() - self.lengths)
        return sums / self.lengths[:, None].astype(np.float32)


@dataclass(frozen=True)
class Vectors:
    """Pretrained vectors, as the user gave them. A row of NaN is a missing value."""

    vectors: np.ndarray  # (rows, dimensions), fp32

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, indices: np.ndarray | slice) -> "Vectors":
        return Vectors(self.vectors[indices])

    def find_missing(self, feature: PooledFeature) -> np.ndarray:
        """Return a mask of the missing values."""
        return np.isnan(self.vectors[:, 0])

    def standardize(self, feature: PooledFeature) -> np.ndarray:
        """Return the centered and scaled vectors in fp64, with zeros for a missing one."""
        standardized = (self.vectors - np.array(feature.mean)) * feature.scale
        standardized[self.find_missing(feature)] = 0
        return standardized

    def embed(self, feature: PooledFeature, feature_table: np.ndarray) -> np.ndarray:
        """Return each vector's projection, (rows, feature_width). It is in fp64, so the batch does not affect it."""
        embeddings = self.standardize(feature) @ feature_table[feature.offset + FIRST_VALUE_ROW : feature.end]
        embeddings[self.find_missing(feature)] = feature_table[feature.offset + MISSING_ROW]
        return embeddings.astype(np.float32)


PooledValues = Bags | Vectors


def build_missing_value(feature: PooledFeature) -> PooledValues:
    """Return one missing value of `feature`."""
    if feature.mean is None:
        return Bags.from_ragged(feature, np.empty(0, np.int32), np.zeros(1, np.int64))
    return Vectors(np.full((1, feature.values), np.nan, np.float32))


def concat_values(first: PooledValues, second: PooledValues, indices: np.ndarray) -> PooledValues:
    """Return the values at `indices` of the concatenation of `first` and `second`, which are of one feature."""
    if isinstance(first, Bags):
        assert isinstance(second, Bags)
        starts = np.append(first.starts, second.starts + len(first.rows))
        bags = Bags(np.append(first.rows, second.rows), starts, np.append(first.lengths, second.lengths))[indices]
        return Bags(bags.concat_rows(), bags.lengths.cumsum() - bags.lengths, bags.lengths)
    assert isinstance(second, Vectors)

    def take_vectors(chunk: slice) -> np.ndarray:
        vectors = first.vectors.take(indices[chunk], 0, mode="clip")
        is_second = indices[chunk] >= len(first)
        vectors[is_second] = second.vectors[indices[chunk][is_second] - len(first)]
        return vectors

    return Vectors(concat_chunks(map(take_vectors, iterate_slices(len(indices), first.vectors.shape[1]))))


def encode_pooled_column(
    vocabularies: Vocabularies, feature: PooledFeature, column: PooledColumn
) -> tuple[PooledValues, np.ndarray]:
    """Return the encoded values of `column`, and each of its rows' index among them."""
    if isinstance(column, VectorColumn):
        return Vectors(column.vectors), np.arange(len(column.vectors))
    rows_by_code = np.array(vocabularies.encode_values(feature, column.elements.values), np.int32)
    return Bags.from_ragged(feature, rows_by_code[column.elements.codes], np.diff(column.offsets)), column.codes


def to_arrays(values: Sequence[PooledValues]) -> dict[str, np.ndarray]:
    """Return the arrays of several features' `values`, by their keys in a checkpoint."""
    return {f"pooled_{i}_{key}": array for i, value in enumerate(values) for key, array in vars(value).items()}


def from_arrays(arrays: Mapping[str, np.ndarray], features: Sequence[PooledFeature]) -> list[PooledValues]:
    """Restore the values of `features` from the result of `to_arrays`."""
    return [
        Bags(*(arrays[f"pooled_{i}_{key}"] for key in ("rows", "starts", "lengths")))
        if feature.mean is None
        else Vectors(arrays[f"pooled_{i}_vectors"])
        for i, feature in enumerate(features)
    ]


def append_embeddings(rows: np.ndarray, embeddings: Sequence[np.ndarray]) -> np.ndarray:
    """Return `rows` (tokens, columns) as int64, followed by the bytes of the fp32 `embeddings`, each (tokens, width).

    A token then remains one row of one array, which padding, chunking and the prefix cache's key treat as a whole.
    """
    column_count = rows.shape[1]
    width = sum(embedding.shape[1] for embedding in embeddings)
    packed_rows = np.zeros((len(rows), column_count + (width + 1) // 2), np.int64)
    packed_rows[:, :column_count] = rows
    np.concatenate(embeddings, 1, out=packed_rows[:, column_count:].view(np.float32)[:, :width])
    return packed_rows


def split_embeddings(packed_rows: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Undo `append_embeddings` on the last axis: return the rows, and the embeddings of the total `width`."""
    column_count = packed_rows.shape[-1] - (width + 1) // 2
    embeddings = packed_rows[..., column_count:].view(np.float32)[..., :width]
    return np.ascontiguousarray(packed_rows[..., :column_count]), np.ascontiguousarray(embeddings)
