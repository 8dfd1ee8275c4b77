"""`IdIndex`, which maps IDs to row indices."""

from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genrec_deploy.data.id_lookup import DenseTable, HashTable, SubsetHashTable
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.requests.columns import parse_column
from tests.data.column_forms import force_vectorization

INT64_BOUNDARIES = [-(2**63), 1 - 2**63, -1, 0, 2**63 - 2, 2**63 - 1]
WIDE_INTEGERS = [-(2**63) - 1, 2**63, 2**64 - 1, 2**64, 2**64 + 7, 10**19, 10**30]
NON_CANONICAL_IDS = ["007", "07", "+7", "-07", "7.0", " 7", "7 ", "7-", "--7", "-", "-0", "00", "\u0667", "1e1", "1_0"]
CATALOGS = {
    "dense": [*range(-20, 20, 3)],
    "dense at the minimum": [-(2**63), 2 - 2**63],
    "dense at the maximum": [2**63 - 1, 2**63 - 3],
    "sparse": [7, *INT64_BOUNDARIES],
    "text": NON_CANONICAL_IDS + WIDE_INTEGERS,
    "dense and text": [*NON_CANONICAL_IDS[::2], 6, 7, 9],
    "sparse and text": [*NON_CANONICAL_IDS[1::2], *WIDE_INTEGERS[::2], *INT64_BOUNDARIES[::2], 7],
    "empty": [],
}


def find_expected_rows(known_ids, queries):
    rows = {str(known_id): row for row, known_id in enumerate(known_ids)}
    return [rows.get(str(query), -1) for query in queries]


@given(
    known_ids=st.lists(st.text("07-aé \ud800", min_size=1, max_size=3), min_size=1, unique=True),
    other_ids=st.lists(st.text("07-aé \0", max_size=5)),
)
def test_dict_lookup_binary_search_and_lookup_tables_match_list_index(known_ids, other_ids):
    index = IdIndex.from_strings(known_ids, "a test")
    nul_terminated_ids = [known_id + "\0" for known_id in known_ids]  # NumPy drops a trailing NUL
    queries = known_ids + other_ids + nul_terminated_ids
    expected_rows = [known_ids.index(query) if query in known_ids else -1 for query in queries]
    # These select the dict, the binary search and the lookup tables.
    for max_dict_size, max_search_count in ((1000, 0), (0, 1000), (0, 0)):
        limits = {"MAX_DICT_INDEX_SIZE": max_dict_size, "MAX_SEARCH_QUERY_COUNT": max_search_count}
        with patch.multiple("genrec_deploy.data.ids", **limits):
            assert index.find_rows(queries).tolist() == expected_rows
            assert index.get_ids(index.find_rows(known_ids)) == known_ids


@pytest.mark.parametrize("catalog_name", CATALOGS)
def test_integer_matches_only_its_decimal_form(catalog_name, monkeypatch):
    force_vectorization(monkeypatch)
    known_ids = CATALOGS[catalog_name]
    index = IdIndex.from_strings(list(map(str, known_ids)), "a test")
    integers = [*range(-25, 25), *INT64_BOUNDARIES]
    strings = ["", "7" * 300, *map(str, integers + WIDE_INTEGERS), *NON_CANONICAL_IDS]
    unsigned_integers = [7, 2**63, 2**64 - 1]
    columns = [
        integers,
        integers + WIDE_INTEGERS,
        integers + strings,
        strings,
        np.array(integers),
        np.array(integers, ">i8"),
        np.arange(-25, 25, dtype=np.int8),
        np.array(unsigned_integers, np.uint64),
        pa.array(integers),
        pa.array(unsigned_integers, pa.uint64()),
        pa.array(strings),
        pa.array(strings, pa.large_string())[3:],
        pa.array(["", ""]),
        pa.array(["7", "7\0", "\0" + "7"]),
    ]
    for column in columns:
        values = column if isinstance(column, list) else column.tolist()
        actual_rows = index.find_column_rows([parse_column(column), [], parse_column(column)])
        assert actual_rows.tolist() == find_expected_rows(known_ids, values) * 2


@pytest.mark.parametrize(
    ("id_format", "stride", "table_type"),
    [("{}", 2, DenseTable), ("{}", 2**40, HashTable), ("item-{:032}", 1, type(None)), ("{:x}", 999, SubsetHashTable)],
)
def test_large_index_finds_every_id_despite_hash_collisions(id_format, stride, table_type, monkeypatch):
    monkeypatch.setattr("genrec_deploy.data.id_lookup.CACHED_HASH_SLOT_COUNT", 0)  # fills half of the slots
    queries = [id_format.format(number * stride) for number in np.random.default_rng(0).permutation(30_000).tolist()]
    index = IdIndex.from_strings(queries[:20_000], "a test")
    assert index.find_rows(queries).tolist() == [*range(20_000), *[-1] * 10_000]
    assert type(index._lookup.integer_table) is table_type


@pytest.mark.parametrize(
    ("column", "invalid_value"),
    [
        ([1, True], "True"),
        ([1, 2.0], "2.0"),
        (["1", b"2"], "b'2'"),
        (np.array([1.0]), "1.0"),
        (np.array([True]), "True"),
        (np.array([[1]]), r"\[1\]"),
        (np.ma.array([1, 2], mask=[False, True]), "None"),
        (pa.array([1, None]), "None"),
        (pa.array(["1", None]), "None"),
        (pa.array(["1", None]).dictionary_encode(), "None"),
        (pa.array([1.0]), "1.0"),
        (pa.array([b"1"]), "b'1'"),
    ],
)
def test_vectorized_lookup_rejects_values_that_are_not_ids(column, invalid_value, monkeypatch):
    force_vectorization(monkeypatch)
    with pytest.raises(TypeError, match=f"^{invalid_value} is not an ID"):
        IdIndex.from_strings(["1", "2"], "a test").find_column_rows([parse_column(column)])
