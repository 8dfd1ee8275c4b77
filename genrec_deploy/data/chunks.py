"""Computes arrays that may be larger than memory, a chunk at a time.

A large result is written to an unnamed file in the temporary directory and memory-mapped. The system can then evict
its pages, and frees the file with the array or the process.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

CHUNK_LENGTH = 1 << 20
MAX_BUFFERED_BYTES = 1 << 24  # of one result; a larger one is written to a file


def iterate_slices(length: int, weight: float = 1) -> Iterator[slice]:
    """Yield consecutive slices that cover `length` elements, each of which expands to `weight` others on average.

    There is one empty slice for a length of 0.
    """
    step = max(1, int(CHUNK_LENGTH / max(weight, 1)))
    for start in range(0, max(length, 1), step):
        yield slice(start, min(start + step, length))


def iterate_group_slices(sorted_keys: np.ndarray) -> Iterator[slice]:
    """Yield consecutive slices of `sorted_keys` that split no run of equal keys."""
    start = 0
    while start < len(sorted_keys):
        last_key = sorted_keys[min(start + CHUNK_LENGTH, len(sorted_keys)) - 1]
        end = int(sorted_keys.searchsorted(last_key, "right"))
        yield slice(start, end)
        start = end


class ArrayBuilder:
    """Concatenates chunks of one dtype along their first axis. It needs at least one chunk."""

    def __init__(self) -> None:
        self.length = 0
        self._chunks: list[np.ndarray] = []
        self._byte_count = 0
        self._file: IO[bytes] | None = None

    def append(self, chunk: np.ndarray) -> None:
        """Add `chunk`, which the caller must not modify afterward."""
        self.length += len(chunk)
        self._byte_count += chunk.nbytes
        self._chunks.append(chunk)
        if self._byte_count > MAX_BUFFERED_BYTES and len(self._chunks) > 1:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115  `finish` closes it
            self._file.writelines(np.ascontiguousarray(buffered).data for buffered in self._chunks)
            self._chunks = [chunk[:0].copy()]  # keeps the dtype and the other axes

    def finish(self) -> np.ndarray:
        """Return the concatenation. A single chunk is returned without a copy."""
        first_chunk = self._chunks[0]
        if self._file is None:
            return first_chunk if len(self._chunks) == 1 else np.concatenate(self._chunks)
        with self._file:
            self._file.flush()
            # `np.asarray` drops the `np.memmap` subclass, whose indexing is slow.
            return np.asarray(np.memmap(self._file, first_chunk.dtype, shape=(self.length, *first_chunk.shape[1:])))


def concat_chunks(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """Return the concatenation of at least one chunk."""
    builder = ArrayBuilder()
    for chunk in chunks:
        builder.append(chunk)
    return builder.finish()


def _apply_to_chunks(function: Callable[..., Any], arrays: tuple[np.ndarray, ...]) -> Iterator[Any]:
    return (function(*(array[chunk] for array in arrays)) for chunk in iterate_slices(len(arrays[0])))


def map_chunks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Return the concatenated results of `function` on the corresponding chunks of `arrays`."""
    return concat_chunks(_apply_to_chunks(function, arrays))


def sum_chunks(function: Callable[..., Any], *arrays: np.ndarray) -> Any:
    """Return the sum of the results of `function` on the corresponding chunks of `arrays`."""
    return sum(_apply_to_chunks(function, arrays))


def take_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `array[indices]`."""
    return map_chunks(array.__getitem__, indices)


def find_true_indices(mask: np.ndarray) -> np.ndarray:
    """Return `np.flatnonzero(mask)`."""
    return concat_chunks(np.flatnonzero(mask[chunk]) + chunk.start for chunk in iterate_slices(len(mask)))


def count_values(values: np.ndarray, value_count: int) -> np.ndarray:
    """Return how often each integer below `value_count` occurs in `values`."""
    counts = np.zeros(value_count, np.int64)
    for chunk in iterate_slices(len(values)):
        np.add.at(counts, values[chunk], 1)
    return counts
