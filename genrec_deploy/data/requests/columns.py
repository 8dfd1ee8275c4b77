"""Converts the columns of requests, which may be lists, NumPy arrays or Arrow arrays. It never imports pyarrow."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import countOf
from typing import Any

import numpy as np

# A list, a tuple, a one-dimensional numeric NumPy array, or an Arrow string array without nulls.
RequestColumn = Any

LIST_TYPES = (list, tuple)
NUMERIC_DTYPE_KINDS = "biuf"


def parse_column(value: object) -> RequestColumn | None:
    """Return `value` as a `RequestColumn`, or None if it is not a list or an array. A numeric array is not copied."""
    if isinstance(value, LIST_TYPES):
        return value
    if isinstance(value, np.ndarray):
        # A subclass may have other values than its buffer, as a masked array does.
        if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in NUMERIC_DTYPE_KINDS:
            return value
        return value.tolist() if value.ndim else None
    pyarrow = sys.modules.get("pyarrow")  # a caller that has an Arrow array has imported it
    return pyarrow and _parse_arrow_column(pyarrow, value)


def _parse_arrow_column(pyarrow: Any, value: Any) -> RequestColumn | None:
    if isinstance(value, pyarrow.ListScalar):  # one row of a column of lists
        value = value.values
    elif isinstance(value, pyarrow.ChunkedArray):
        value = value.combine_chunks()
    if not isinstance(value, pyarrow.Array):
        return None
    if isinstance(value, pyarrow.DictionaryArray):
        value = value.dictionary_decode()

    if value.null_count == 0:
        if isinstance(value, (pyarrow.IntegerArray, pyarrow.FloatingPointArray)):
            return value.to_numpy()
        if isinstance(value, (pyarrow.StringArray, pyarrow.LargeStringArray)):
            return value
    return value.to_pylist()


def convert_to_list(column: RequestColumn) -> Sequence[Any]:
    """Return the values of `column` as Python objects. A list or a tuple is returned without a copy."""
    return column if isinstance(column, LIST_TYPES) else column.tolist()


def concat_as_list(columns: Sequence[RequestColumn]) -> Sequence[Any]:
    """Return the values of all `columns` as Python objects. The result may be one of `columns`."""
    if len(columns) == 1:
        return convert_to_list(columns[0])
    values: list[Any] = []
    for column in columns:
        values += column if isinstance(column, LIST_TYPES) else column.tolist()
    return values


def convert_to_int64(values: Sequence[Any]) -> np.ndarray | None:
    """Return `values`, which is not empty, as an array. The result is None unless each is an `int` that fits int64."""
    if type(values[0]) is not int or countOf(map(type, values), int) < len(values):
        return None
    try:
        return np.fromiter(values, np.int64, len(values))
    except OverflowError:
        return None


def select_values(columns: Sequence[RequestColumn], mask: np.ndarray) -> Iterator[tuple[int, list[Any]]]:
    """Yield the index and the selected values of each column that has any. `mask` covers the concatenated columns."""
    positions = mask.nonzero()[0].tolist()
    if not positions:
        return
    first = 0
    start = 0
    for column_index, column in enumerate(columns):
        end = start + len(column)
        last = bisect_left(positions, end, first)
        if last > first:
            indices = [position - start for position in positions[first:last]]
            is_list = isinstance(column, LIST_TYPES)
            yield column_index, [column[i] for i in indices] if is_list else column.take(indices).tolist()
        first = last
        start = end


def concat_arrow_strings(columns: Sequence[RequestColumn]) -> tuple[bytes, np.ndarray] | None:
    """Return the UTF-8 bytes of all values, and the (values + 1) offsets that delimit them.

    The result is None unless `columns` are Arrow string arrays of one type. There must be at least one value.
    """
    if any(isinstance(column, (*LIST_TYPES, np.ndarray)) for column in columns) or len(set(map(type, columns))) > 1:
        return None
    pyarrow = sys.modules["pyarrow"]
    strings = pyarrow.concat_arrays(columns)
    _, offset_buffer, data_buffer = strings.buffers()
    offset_dtype = np.int64 if isinstance(strings, pyarrow.LargeStringArray) else np.int32
    offsets = np.frombuffer(offset_buffer, offset_dtype)[strings.offset : strings.offset + len(strings) + 1]
    return data_buffer.to_pybytes(), offsets
