"""Finds many IDs at a time with NumPy, in tables that take 4 to 20 bytes per ID of a large index.

An ID is an integer ID if its text is the decimal form of an int64, as "7" and "-7" are and "007" and "+7" are not.
Integer IDs are indexed by value, so that an integer query needs no text. All other IDs are indexed by their bytes.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

CHUNK_SIZE = 1 << 13  # IDs per pass; it bounds the temporary arrays, and keeps them in the CPU cache
MAX_DENSE_SLOTS_PER_ID = 4  # at this density, a `DenseTable` is as large as a `HashTable` with its keys
MIN_HASH_SLOTS_PER_ID = 2
# A sparser hash table needs fewer probes, so a small one gets more slots per ID, up to a size that the cache holds.
MAX_HASH_SLOTS_PER_ID = 16
CACHED_HASH_SLOT_COUNT = 1 << 19

MAX_INT64_DIGITS = 19
MAX_INT64 = np.uint64(2**63 - 1)
# By digit count, the smallest number that needs no leading zero.
MIN_MAGNITUDES = np.array([0, 0, *(10**exponent for exponent in range(1, MAX_INT64_DIGITS))], np.uint64)

WORD_BYTES = 8
HALF_WORD_BITS = np.uint64(32)
# 2**64 divided by the golden ratio. It is 1 modulo 4, so `hash * HASH_MULTIPLIER + 1` has a period of 2**64.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def parse_integer_ids(encoded_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int64 value of each ID, and whether it is an integer ID. The value of any other ID is arbitrary.

    `encoded_ids` is a contiguous array of fixed-width bytes, with NUL only as padding.
    """
    id_bytes = encoded_ids.view(np.uint8).reshape(len(encoded_ids), encoded_ids.itemsize)
    # The bytes of a sign and of one digit too many are enough to reject a longer ID.
    characters = np.ascontiguousarray(id_bytes[:, : MAX_INT64_DIGITS + 2].T)  # (characters, IDs)
    digits = characters - np.uint8(ord("0"))
    is_digit = (digits < 10).view(np.uint8)
    is_negative = characters[0] == ord("-")
    digit_counts = is_digit.sum(0, np.uint8)
    lengths = (characters != 0).view(np.uint8).sum(0, np.uint8)
    is_integer = (digit_counts + is_negative == lengths) & (digit_counts > 0) & (digit_counts <= MAX_INT64_DIGITS)

    magnitudes = np.zeros(len(encoded_ids), np.uint64)
    if is_integer.any():
        # Horner's method, in which a sign or padding multiplies by 1 and adds 0.
        for multiplier, addend in zip(is_digit * np.uint8(9) + np.uint8(1), digits * is_digit, strict=True):
            magnitudes *= multiplier
            magnitudes += addend
        is_integer &= magnitudes >= MIN_MAGNITUDES.take(digit_counts, mode="clip")
        is_integer &= magnitudes - is_negative <= MAX_INT64  # this wraps around for "-0"
    values = magnitudes.view(np.int64)
    return np.negative(values, out=values, where=is_negative), is_integer


def gather_fixed_width(data: bytes, starts: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    """Return each `data[start : start + length]` as `width` bytes, padded with NUL. A longer one becomes empty.

    `starts` is sorted and not empty.
    """
    dtype = np.dtype((np.bytes_, width))
    first = int(starts[0])
    last = int(starts[-1])
    padded_data = data[first : last + width] + bytes(width)
    windows = np.ndarray(last - first + 1, dtype, padded_data, strides=(1,))  # one from each byte
    strings = windows[starts - first]
    string_bytes = strings.view(np.uint8)
    string_bytes &= _build_length_masks(width).take(lengths, 0, mode="clip").ravel()
    return strings


@cache
def _build_length_masks(width: int) -> np.ndarray:
    """Return (width + 2, width) byte masks. Row n keeps the first n bytes, and the last row keeps none."""
    masks = np.tri(width + 2, width, -1, np.uint8) * np.uint8(0xFF)
    masks[-1] = 0
    return masks


class DenseTable:
    """Maps integers in a narrow range to rows, by indexing an array."""

    def __init__(self, keys: np.ndarray, is_included: np.ndarray, min_key: int, max_key: int) -> None:
        """Index the rows of `keys` where `is_included` is True. Their keys are from `min_key` to `max_key`."""
        self.min_key = np.int64(min_key)
        self.rows = np.full(max_key - min_key + 2, -1, np.int32)  # the last slot is for every key outside the range
        for rows in _iterate_included_rows(is_included):
            self.rows[keys[rows] - self.min_key] = rows

    def find_rows(self, queries: np.ndarray) -> np.ndarray:
        """Return the row of each of the int64 `queries`, or -1."""
        offsets = (queries - self.min_key).view(np.uint64)  # a smaller key wraps around to a large offset
        slots = np.minimum(offsets, np.uint64(len(self.rows) - 1)).view(np.int64)
        return self.rows.take(slots).astype(np.int64)


class HashTable:
    """Maps int64 or fixed-width byte keys to rows, by open addressing. Each round probes for all pending keys."""

    def __init__(self, keys: np.ndarray, is_included: np.ndarray) -> None:
        """Index the rows of `keys` where `is_included` is True. Their keys are distinct. `keys` is not copied."""
        self.keys = keys
        key_count = int(np.count_nonzero(is_included))
        cached_slot_count = min(MAX_HASH_SLOTS_PER_ID * key_count, CACHED_HASH_SLOT_COUNT)
        self.rows = np.full(max(MIN_HASH_SLOTS_PER_ID * key_count, cached_slot_count), -1, np.int32)
        for rows in _iterate_included_rows(is_included):
            hashes = _hash_keys(keys.take(rows))
            while rows.size:
                slots = self._compute_slots(hashes)
                occupants = self.rows.take(slots)
                self.rows[slots] = np.where(occupants < 0, rows, occupants)  # one of the rows for a free slot gets it
                pending = (self.rows.take(slots) != rows).nonzero()[0]
                rows = rows.take(pending)
                hashes = _rehash(hashes.take(pending))

    def find_rows(self, queries: np.ndarray) -> np.ndarray:
        """Return the row of each of `queries`, or -1. They have the dtype of the keys."""
        hashes = _hash_keys(queries)
        result = np.empty(len(queries), np.int64)
        positions = np.arange(len(queries))
        while positions.size:
            rows = self.rows.take(self._compute_slots(hashes))
            result[positions] = rows
            pending = ((rows >= 0) & (self.keys.take(rows) != queries)).nonzero()[0]
            positions = positions.take(pending)
            queries = queries.take(pending)
            hashes = _rehash(hashes.take(pending))
        return result

    def _compute_slots(self, hashes: np.ndarray) -> np.ndarray:
        """Scale the high half of each hash to the slot count, which is faster than a division."""
        return ((hashes >> HALF_WORD_BITS) * np.uint64(len(self.rows)) >> HALF_WORD_BITS).view(np.int64)


class SubsetHashTable(HashTable):
    """A `HashTable` that copies the included keys, and keeps no others. They may be a small part of all keys."""

    def __init__(self, keys: np.ndarray, is_included: np.ndarray) -> None:
        included_keys = keys[is_included]
        super().__init__(included_keys, np.ones(len(included_keys), bool))
        self.included_rows = np.append(is_included.nonzero()[0], -1).astype(np.int32)  # a miss selects the last

    def find_rows(self, queries: np.ndarray) -> np.ndarray:
        return self.included_rows.take(super().find_rows(queries)).astype(np.int64)


class IdLookup:
    """The tables of an `IdIndex`. Each ID is in exactly one of them."""

    def __init__(self, encoded_ids: np.ndarray) -> None:
        """Index `encoded_ids`, in time linear in its size."""
        values = np.zeros(len(encoded_ids), np.int64)  # its pages are not allocated until they are written
        is_integer = np.empty(len(encoded_ids), bool)
        bounds = []
        for start in range(0, len(encoded_ids), CHUNK_SIZE):
            chunk = slice(start, start + CHUNK_SIZE)
            chunk_values, is_integer[chunk] = parse_integer_ids(encoded_ids[chunk])
            integers = chunk_values[is_integer[chunk]]
            if integers.size:
                values[chunk] = chunk_values
                bounds += [int(integers.min()), int(integers.max())]

        integer_count = np.count_nonzero(is_integer)
        self.integer_table: DenseTable | HashTable | None
        if integer_count == 0:
            self.integer_table = None
        elif max(bounds) - min(bounds) < MAX_DENSE_SLOTS_PER_ID * integer_count:
            self.integer_table = DenseTable(values, is_integer, min(bounds), max(bounds))
        elif integer_count == len(encoded_ids):
            self.integer_table = HashTable(values, is_integer)
        else:
            self.integer_table = SubsetHashTable(values, is_integer)
        self.text_table = HashTable(encoded_ids, ~is_integer) if integer_count < len(encoded_ids) else None

    def find_integer_rows(self, values: np.ndarray) -> np.ndarray:
        """Return the row of the ID that is the decimal form of each of the int64 `values`, or -1."""
        return _find_rows(self.integer_table, values)

    def find_text_rows(self, queries: np.ndarray) -> np.ndarray:
        """Return the row of each of `queries`, or -1. They have the dtype of the indexed IDs."""
        if self.integer_table is None:
            return _find_rows(self.text_table, queries)
        values, is_integer = parse_integer_ids(queries)
        rows = self.integer_table.find_rows(values)
        others = (~is_integer).nonzero()[0]
        rows[others] = _find_rows(self.text_table, queries.take(others))
        return rows


def _find_rows(table: DenseTable | HashTable | None, queries: np.ndarray) -> np.ndarray:
    """Return the row of each of `queries`, or -1. None stands for a table without keys."""
    return np.full(len(queries), -1, np.int64) if table is None else table.find_rows(queries)


def _iterate_included_rows(is_included: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices where `is_included` is True, in chunks."""
    for start in range(0, len(is_included), CHUNK_SIZE):
        yield start + is_included[start : start + CHUNK_SIZE].nonzero()[0]


def _hash_keys(keys: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each int64 or fixed-width byte key."""
    word_count = -(-keys.itemsize // WORD_BYTES)
    if keys.itemsize % WORD_BYTES:
        keys = keys.astype((np.bytes_, word_count * WORD_BYTES))
    hashes = np.zeros(len(keys), np.uint64)
    for words in keys.view(np.uint64).reshape(len(keys), word_count).T:
        hashes ^= words
        hashes *= HASH_MULTIPLIER
        hashes ^= hashes >> HALF_WORD_BITS  # a product's low bits do not depend on the factor's high bits
    return _rehash(hashes)


def _rehash(hashes: np.ndarray) -> np.ndarray:
    """Return the next hash in each probe sequence."""
    return hashes * HASH_MULTIPLIER + np.uint64(1)
