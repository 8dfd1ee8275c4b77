"""The in-memory types of feature columns."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from genrec_deploy.data.chunks import take_rows

DEFAULT_LIST_SEPARATOR = "|"


@dataclass(frozen=True)
class CategoricalColumn:
    """A dictionary-encoded column of strings. The empty string is a missing value."""

    values: list[str]  # the distinct values
    codes: np.ndarray  # (rows,), indices into `values`

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, codes=take_rows(self.codes, rows))

    def tolist(self) -> list[str]:
        """Return the value of each row, as `np.ndarray.tolist` does for a numeric column."""
        return [self.values[code] for code in self.codes.tolist()]


@dataclass(frozen=True)
class ListColumn:
    """A dictionary-encoded column of lists of strings. An empty list is a missing value."""

    elements: CategoricalColumn  # the distinct lists, concatenated
    offsets: np.ndarray  # (distinct lists + 1,), the start of each in `elements`, and then the end
    codes: np.ndarray  # (rows,), indices of the distinct lists
    separator: str  # between the values of a text cell

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, codes=take_rows(self.codes, rows))

    def tolist(self) -> list[list[str]]:
        """Return the list of each row."""
        bounds = zip(self.offsets[self.codes].tolist(), self.offsets[self.codes + 1].tolist(), strict=True)
        values = self.elements.values
        return [[values[code] for code in self.elements.codes[start:end].tolist()] for start, end in bounds]


@dataclass(frozen=True)
class VectorColumn:
    """A column of vectors of one length. A row of NaN is a missing value."""

    vectors: np.ndarray  # (rows, dimensions), fp32

    def __getitem__(self, rows: np.ndarray) -> Self:
        return replace(self, vectors=self.vectors[rows])

    def tolist(self) -> list[list[float]]:
        """Return the vector of each row, which is empty if it is missing."""
        return [[] if np.isnan(vector[0]) else vector.tolist() for vector in self.vectors]


ScalarColumn = CategoricalColumn | np.ndarray  # a numeric column is fp64, and NaN is a missing value
PooledColumn = ListColumn | VectorColumn
Column = ScalarColumn | PooledColumn


def describe_column_type(column: Column) -> str:
    """Return the type of the column's values, as `Feature.type_description` names a model's."""
    descriptions = {CategoricalColumn: "a category", ListColumn: "a list", VectorColumn: "a vector"}
    return descriptions.get(type(column), "a number")
