"""A table of embeddings that is stored in fp32, in fp16, or in int8 with a scale for each row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.chunks import ArrayBuilder, iterate_slices
from genrec_deploy.ranking.config import TablePrecision

INT8_MAX = 127
# A scale keeps 16 bits, so its product with an int8 value is exact in fp32. Quantizing a restored table therefore
# changes nothing, however many catalog updates do so.
SCALE_BIT_MASK = np.uint32(0xFFFFFF00)
STORAGE_DTYPES: dict[TablePrecision, str] = {"fp32": "float32", "fp16": "float16", "int8": "int8"}


@dataclass(frozen=True)
class QuantizedTable:
    """Row i is `values[i] * scales[i]`, or `values[i]` if there are no scales."""

    values: np.ndarray  # (rows, width)
    scales: np.ndarray | None = None  # (rows, 1), in fp32

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, precision: TablePrecision) -> "QuantizedTable":
        """Round the fp32 `matrix` as `from_chunks` does. In fp32 it is not copied."""
        if precision == "fp32":
            return cls(matrix)
        return cls.from_chunks((matrix[chunk] for chunk in iterate_slices(*matrix.shape)), precision)

    @classmethod
    def from_chunks(cls, chunks: Iterable[np.ndarray], precision: TablePrecision) -> "QuantizedTable":
        """Round consecutive fp32 rows to `precision`. Raise InputError for a value that it cannot represent."""
        values = ArrayBuilder()
        scales = ArrayBuilder()
        for chunk in chunks:
            max_magnitudes = np.abs(chunk).max(1, keepdims=True, initial=0)
            limit = np.finfo(np.float16 if precision == "fp16" else np.float32).max
            if precision != "fp32" and not (max_magnitudes <= limit).all():
                raise InputError(
                    f"an item embedding has a value that {precision} cannot represent. Keep the table fp32."
                )
            if precision == "int8":
                chunk_scales = ((max_magnitudes / INT8_MAX).view(np.uint32) & SCALE_BIT_MASK).view(np.float32)
                chunk_scales[chunk_scales < np.finfo(np.float32).tiny] = 1  # such a row rounds to zeros
                scales.append(chunk_scales)
                chunk = np.rint(chunk / chunk_scales)
            values.append(chunk.astype(STORAGE_DTYPES[precision], copy=False))
        return cls(values.finish(), scales.finish() if precision == "int8" else None)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], name: str) -> "QuantizedTable":
        """Restore a table from the result of `to_arrays`."""
        return cls(arrays[name], arrays.get(f"{name}_scales"))

    def to_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays by their keys in a bundle."""
        return {name: self.values} | ({} if self.scales is None else {f"{name}_scales": self.scales})

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return a copy of these rows, in fp32."""
        rows = self.values.take(indices, 0).astype(np.float32, copy=False)
        if self.scales is not None:
            rows *= self.scales.take(indices, 0)
        return rows

    def find_changed_rows(self, other: "QuantizedTable", row_count: int) -> np.ndarray:
        """Return a mask of the first `row_count` rows, True where `other` differs by more than one rounding in fp32."""

        def compare_rows(indices: np.ndarray) -> np.ndarray:
            return ~np.isclose(self.take_rows(indices), other.take_rows(indices), rtol=1e-6, atol=1e-12).all(1)

        chunks = iterate_slices(row_count, self.values.shape[1])
        return np.concatenate([compare_rows(np.arange(chunk.start, chunk.stop)) for chunk in chunks])
