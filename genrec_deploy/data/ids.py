"""Maps user and item IDs to row indices. IDs are strings: 7 and "7" are the same ID, and "007" is a different one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.data.id_lookup import CHUNK_SIZE, IdLookup, gather_fixed_width
from genrec_deploy.data.requests.columns import (
    RequestColumn,
    concat_arrow_strings,
    concat_as_list,
    convert_to_int64,
    convert_to_list,
)

MAX_ID_BYTES = 256
# Up to this many IDs are also held in a dict, at about 150 bytes each. It is the fastest index for a few queries.
MAX_DICT_INDEX_SIZE = 1 << 19
# With more queries than these, the fixed cost of `IdLookup` is less than the cost of looking up each one.
MAX_DICT_QUERY_COUNT = 512
MAX_SEARCH_QUERY_COUNT = 48
MAX_FORMATTED_INTEGER_COUNT = 32


def convert_ids_to_strings(values: Sequence[Any]) -> list[str]:
    """Return each ID as a string.

    Raises:
        TypeError: If a value is neither a string nor an integer. The message quotes the value.
    """
    value_types = set(map(type, values))
    if value_types <= {str}:
        return list(values)
    if value_types <= {str, int}:
        return [f"{value}" for value in values]  # faster than `str`
    return list(map(_convert_id_to_string, values))


def _convert_id_to_string(value: object) -> str:
    if isinstance(value, str):
        return str.__str__(value)  # the characters that `str.join` reads, whatever a subclass overrides
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return str(value)
    raise TypeError(f"{format_value(value)} is not an ID: an ID is a string or an integer")


@dataclass(frozen=True)
class IdIndex:
    """Distinct IDs, each with a row index. It is stored as arrays, so that a large index can be memory-mapped."""

    encoded_ids: np.ndarray  # (rows,), UTF-8 bytes of a fixed width
    sorted_rows: np.ndarray  # (rows,), the argsort of `encoded_ids`

    @classmethod
    def from_strings(cls, ids: Sequence[str], location: object) -> "IdIndex":
        """Index `ids` in their order. `location`, such as a path, names their origin in an error message.

        Raises:
            InputError: If an ID is repeated, is empty, is longer than `MAX_ID_BYTES` or contains NUL.
        """
        encoded_list = [id_string.encode(errors="surrogatepass") for id_string in ids]
        for id_string, id_bytes in zip(ids, encoded_list, strict=True):
            if not 0 < len(id_bytes) <= MAX_ID_BYTES or 0 in id_bytes:
                raise InputError(
                    f"{location}: the ID {format_value(id_string)} must have 1 to {MAX_ID_BYTES} bytes, and no NUL."
                )
        encoded_ids = np.array(encoded_list, dtype=np.bytes_)
        sorted_rows = np.argsort(encoded_ids, kind="stable")
        duplicate_positions = np.flatnonzero(encoded_ids[sorted_rows[1:]] == encoded_ids[sorted_rows[:-1]])
        if duplicate_positions.size:
            duplicate_id = ids[sorted_rows[duplicate_positions[0]]]
            raise InputError(f"{location} has the ID {format_value(duplicate_id)} twice. Keep one.")
        return cls(encoded_ids, sorted_rows)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "IdIndex":
        """Restore an index from the result of `to_arrays`."""
        return cls(arrays["ids"], arrays["order"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the index's arrays, by their keys in an artifact."""
        return {"ids": self.encoded_ids, "order": self.sorted_rows}

    def __len__(self) -> int:
        return len(self.encoded_ids)

    @cached_property
    def _decoded_ids(self) -> np.ndarray:
        return np.array(_decode_ids(self.encoded_ids), object)

    @cached_property
    def _rows_by_id(self) -> dict[str, int]:
        return {id_string: row for row, id_string in enumerate(self._decoded_ids.tolist())}

    @cached_property
    def _lookup(self) -> IdLookup:
        return IdLookup(self.encoded_ids)

    def build_lookup_tables(self) -> None:
        """Build now the tables that the first queries would otherwise build."""
        _ = self._lookup
        if len(self) <= MAX_DICT_INDEX_SIZE:
            _ = self._rows_by_id

    def find_rows(self, ids: Sequence[str]) -> np.ndarray:
        """Return the row of each of `ids`, or -1 for an unknown ID."""
        if len(self) <= MAX_DICT_INDEX_SIZE:
            if len(ids) <= MAX_DICT_QUERY_COUNT:
                return np.fromiter(_look_up_rows(self._rows_by_id, ids), np.int64, len(ids))
        elif len(ids) <= MAX_SEARCH_QUERY_COUNT:
            # NumPy truncates a long string and drops a trailing NUL, so such an ID is replaced by "", which no row has.
            width = self.encoded_ids.itemsize
            encoded_list = [id_string.encode(errors="surrogatepass") for id_string in ids]
            queries = [id_bytes if len(id_bytes) <= width and 0 not in id_bytes else b"" for id_bytes in encoded_list]
            return self._search_rows(np.array(queries, self.encoded_ids.dtype))

        rows = self._find_joined_rows("\0".join(ids), len(ids))
        if rows is None:  # replace each ID that contains NUL by "", which no row has either
            return self.find_rows(["" if "\0" in id_string else id_string for id_string in ids])
        return rows

    def find_column_rows(self, columns: Sequence[RequestColumn]) -> np.ndarray:
        """Return the row of each unvalidated ID in the concatenation of `columns`, or -1 for an unknown ID.

        Raises:
            TypeError: As in `convert_ids_to_strings`.
        """
        id_count = sum(map(len, columns))
        if id_count > MAX_FORMATTED_INTEGER_COUNT:
            columns = list(filter(len, columns))  # an empty column may have any type
            integers = _concat_integer_ids(columns)
            if integers is not None:
                return self._lookup.find_integer_rows(integers)
            rows = self._find_string_column_rows(columns, id_count) if id_count > MAX_DICT_QUERY_COUNT else None
            if rows is not None:
                return rows
        return self.find_rows(convert_ids_to_strings(concat_as_list(columns)))

    def _find_string_column_rows(self, columns: Sequence[RequestColumn], id_count: int) -> np.ndarray | None:
        """Return the rows of the IDs in non-empty `columns`, or None unless all are strings without NUL."""
        arrow_strings = concat_arrow_strings(columns)
        if arrow_strings is not None:
            data, offsets = arrow_strings
            return None if 0 in data else self._find_slice_rows(data, offsets[:-1], np.diff(offsets))
        try:
            text = "\0".join(["\0".join(convert_to_list(column)) for column in columns])
        except TypeError:
            return None
        return self._find_joined_rows(text, id_count)

    def _find_joined_rows(self, text: str, id_count: int) -> np.ndarray | None:
        """Return the rows of the `id_count` IDs that NUL separates in `text`, or None if an ID contains NUL too."""
        data = f"\0{text}\0".encode(errors="surrogatepass")
        is_separator = np.frombuffer(data, np.uint8) == 0
        if np.count_nonzero(is_separator) > id_count + 1:
            return None
        separators = is_separator.nonzero()[0]
        starts = separators[:-1] + 1
        return self._find_slice_rows(data, starts, separators[1:] - starts)

    def _find_slice_rows(self, data: bytes, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the row of each ID `data[start : start + length]`, none of which contains NUL."""
        rows = np.empty(len(starts), np.int64)
        for first in range(0, len(starts), CHUNK_SIZE):
            chunk = slice(first, first + CHUNK_SIZE)
            queries = gather_fixed_width(data, starts[chunk], lengths[chunk], self.encoded_ids.itemsize)
            rows[chunk] = self._lookup.find_text_rows(queries)
        return rows

    def _search_rows(self, queries: np.ndarray) -> np.ndarray:
        """Return the row of each encoded ID in `queries`, or -1, by binary search."""
        positions = self.encoded_ids.searchsorted(queries, sorter=self.sorted_rows)
        rows = self.sorted_rows.take(positions, mode="clip")
        rows[self.encoded_ids[rows] != queries] = -1
        return rows

    def find_index_rows(self, other: "IdIndex") -> np.ndarray:
        """Return the row of each ID of `other`, or -1 for an unknown ID."""
        rows = np.empty(len(other), np.int64)
        # Sorted queries keep the binary search in the CPU cache.
        rows[other.sorted_rows] = self._search_rows(other.encoded_ids[other.sorted_rows])
        return rows

    def merge_with(self, other: "IdIndex") -> tuple["IdIndex", np.ndarray]:
        """Return this index with the new IDs of `other` appended, and the merged row of each ID of `other`."""
        merged_rows = self.find_index_rows(other)
        new_indices = np.flatnonzero(merged_rows < 0)
        if not new_indices.size:
            return self, merged_rows

        merged_rows[new_indices] = len(self) + np.arange(len(new_indices))
        encoded_ids = np.concatenate([self.encoded_ids, other.encoded_ids[new_indices]])
        rows_in_id_order = merged_rows[other.sorted_rows]
        added_rows = rows_in_id_order[rows_in_id_order >= len(self)]
        insert_positions = self.encoded_ids.searchsorted(encoded_ids[added_rows], sorter=self.sorted_rows)
        sorted_rows = np.insert(self.sorted_rows, insert_positions, added_rows)
        return IdIndex(encoded_ids, sorted_rows), merged_rows

    def get_ids(self, rows: np.ndarray) -> list[str]:
        """Return the ID at each of `rows`, a one-dimensional array.

        A negative row counts from the end, so the -1 that `find_rows` returns for an unknown ID gives the last ID, with
        no error. Remove such rows first. A row of `len(self)` or more raises IndexError.
        """
        if len(self) <= MAX_DICT_INDEX_SIZE:
            return self._decoded_ids.take(rows).tolist()
        return _decode_ids(self.encoded_ids[rows])


def _look_up_rows(rows_by_id: dict[str, int], ids: Sequence[str]) -> Iterable[int]:
    """Return the row of each of `ids`, or -1 for an unknown ID.

    `itemgetter` is twice as fast as `dict.get` on a long history, where cache misses dominate, but has no default.
    """
    try:
        if len(ids) > 1:  # `itemgetter` returns a tuple only for several keys
            return itemgetter(*ids)(rows_by_id)
        return [rows_by_id[id_string] for id_string in ids]
    except KeyError:
        return map(rows_by_id.get, ids, repeat(-1))


def _concat_integer_ids(columns: Sequence[RequestColumn]) -> np.ndarray | None:
    """Return the IDs of non-empty `columns` as one int64 array, or None unless all are integers in its range."""
    if type(columns[0][0]) is str:
        return None
    if all(type(column) is np.ndarray and column.dtype.kind in "iu" for column in columns):
        values = np.concatenate(columns, dtype=np.int64, casting="unsafe")
        has_wrapped = values.min() < 0 and any(column.dtype.kind == "u" for column in columns)
        return None if has_wrapped else values
    if all(isinstance(column[0], int | np.integer) for column in columns):
        return convert_to_int64(concat_as_list(columns))
    return None


def _decode_ids(encoded_ids: np.ndarray) -> list[str]:
    if not len(encoded_ids):
        return []
    return b"\0".join(encoded_ids.tolist()).decode(errors="surrogatepass").split("\0")
