"""Reading a catalog from each supported file format."""

import json

import duckdb
import numpy as np
import pytest
import torch

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.retrieval.catalog.reader import read_catalog, read_catalog_source

# The same catalog in each format.
CONTENTS_BY_FILE_NAME = {
    "codes.json": '{"007": [1, 20], "7": [0, 3], "é": [1, 20]}',
    "tokens_with_bom.sem_ids": '\ufeff{"007": ["<a_1>", "<b_20>"], "7": ["<a_0>", "<b_3>"], "é": ["<a_1>", "<b_20>"]}',
    "joined_tokens.json": '{"007": "<a_1><b_20>", "7": "<a_0><b_3>", "é": "<a_1><b_20>"}',
    "level_columns.csv": "item,code_2,code_1\n007,20,1\n7,3,0\né,20,1\n",
    "spreadsheet.csv": "Our catalog;;\r\n\r\nItem ID;Code 0;Code 1\r\n007;1;20\r\n;;\r\n7;0;3\r\né;1.0;20\r\n",
    "list_column.csv": 'id,codes\n007,"[1, 20]"\n7,"[0, 3]"\né,"[1, 20]"\n',
    "hyphenated.tsv": "sku\tsemantic_id\n007\t1-20\n7\t0-3\né\t1-20\n",
    "recbole.item": "item_id:token\tsid:token_seq\n007\t1 20\n7\t0 3\né\t1 20\n",
    "records.jsonl": '{"item": "007", "sid": [1, 20]}\n{"item": 7, "sid": [0, 3]}\n{"item": "é", "sid": [1, 20]}\n',
}
MATRIX = torch.arange(60).reshape(20, 3)


def read_catalog_rows(path, **options):
    """Return each item's ID and codes, in row order."""
    catalog = read_catalog_source(CatalogSource(path, **options))
    item_ids = catalog.ids.get_ids(np.arange(len(catalog)))
    return list(zip(item_ids, catalog.codes.tolist(), strict=True))


@pytest.mark.parametrize("file_name", CONTENTS_BY_FILE_NAME)
def test_each_format_gives_the_same_catalog(tmp_path, file_name):
    path = tmp_path / file_name
    path.write_bytes(CONTENTS_BY_FILE_NAME[file_name].encode())
    assert read_catalog_rows(path) == [("007", [1, 20]), ("7", [0, 3]), ("é", [1, 20])]


def test_parquet_list_column_is_read(tmp_path):
    path = tmp_path / "catalog.parquet"
    duckdb.sql("SELECT 5 AS item_id, ['<a_1>', '<b_2>'] AS tokens").write_parquet(str(path))
    assert read_catalog_rows(path) == [("5", [1, 2])]


@pytest.mark.parametrize(
    ("file_name", "contents", "expected_message"),
    [
        ("catalog.json", '{"a": [1, 2], "b": [3]}', "item 'b' has 1 codes, and item 'a' has 2. Give every"),
        ("catalog.json", '{"a": [1, 2, 3], "b": [1]}', "Give every item the same number of codes"),
        (
            "catalog.json",
            '{"a": [1, 2], "b": [1]}',
            "Padding the shorter IDs would change an imported teacher's scores",
        ),
        ("catalog.json", '{"a": [1, -2]}', "code 2 is -2"),
        ("catalog.json", '{"a": [1.5]}', "code 1 is 1.5"),
        ("catalog.json", '{"a": [true]}', "code 1 is True"),
        ("catalog.json", '{"a": [70000]}', "from 0 to 65535"),
        ("catalog.json", '{"a": ["<b_1>", "<a_1>"]}', "a token like <a_12>"),
        ("catalog.json", '{"a": []}', "not a list of 1 to 16 codes"),
        ("catalog.json", '{"a": [1], "a": [2]}', "the key 'a' twice"),
        ("catalog.json", '{"": [1]}', "must have 1 to 256 bytes"),
        ("catalog.json", "{}", "Expected"),
        ("catalog.json", '{"a": [1],\n', "line 2"),
        ("catalog.csv", "item,codes\na,1 2\na,3 4\n", "the ID 'a' twice"),
        ("catalog.csv", "item,codes\na,1 -2\n", "code 2 is '-2'"),
        ("catalog.csv", "item,c1,c2\na,1,\n", "code 2 is empty"),
        ("catalog.csv", "item,c1,c3\na,1,2\n", 'needs one column "codes"'),
    ],
)
def test_invalid_catalog_error_names_the_file_and_the_cause(tmp_path, file_name, contents, expected_message):
    path = tmp_path / file_name
    path.write_text(contents)
    with pytest.raises(InputError) as error:
        read_catalog(path)
    assert expected_message in str(error.value)
    assert file_name in str(error.value)


@pytest.mark.parametrize(
    "contents", [MATRIX, MATRIX.T, MATRIX.float(), {"codes": MATRIX}], ids=["rows", "columns", "floats", "dictionary"]
)
def test_tensor_is_read_with_consecutive_item_ids(tmp_path, contents):
    path = tmp_path / "codes.pt"
    torch.save(contents, path)
    assert read_catalog_rows(path, first_id=1) == [(str(row + 1), codes) for row, codes in enumerate(MATRIX.tolist())]


@pytest.mark.parametrize(
    ("contents", "first_id", "expected_message"),
    [
        (MATRIX, None, "has no item IDs. Pass the first item's ID as --first-id"),
        (MATRIX[:4], 0, "either axis could be the items"),
        (torch.zeros(20, 32), 0, "If it holds embeddings"),
        (MATRIX + 0.5, 0, "code 1 is 0.5"),
        (MATRIX[0], 0, r"in the shape \(3,\)"),
        (MATRIX.to_sparse(), 0, "torch.sparse_coo"),
        ({"ids": [3, 4], "codes": MATRIX}, 0, "holds a dict, not a single tensor"),
    ],
)
def test_invalid_or_ambiguous_tensor_is_rejected(tmp_path, contents, first_id, expected_message):
    path = tmp_path / "codes.pt"
    torch.save(contents, path)
    with pytest.raises(InputError, match=expected_message):
        read_catalog_rows(path, first_id=first_id)


def test_code_in_a_tensor_file_is_not_run(tmp_path):
    marker_path = tmp_path / "marker"

    class MarkerWriter:
        def __reduce__(self):
            return marker_path.touch, ()

    torch.save(MarkerWriter(), tmp_path / "codes.pt")
    with pytest.raises(InputError, match="objects other than tensors"):
        read_catalog(tmp_path / "codes.pt", 0)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("file_name", "contents"),
    [
        ("catalog.json", '{"a": [1], "b": [2, 1], "c": [2, 2], "d": [3], "e": [3, 0]}'),
        ("catalog.csv", "item,sid\na,<a_1>\nb,<a_2><b_1>\nc,<a_2><b_2>\nd,<a_3>\ne,<a_3><b_0>\n"),
        ("catalog.csv", "item,c1,c2\na,1,\nb,2,1\nc,2,2\nd,3,\ne,3,0\n"),
    ],
)
def test_item_without_a_collision_code_gets_the_lowest_unused_one(tmp_path, file_name, contents):
    path = tmp_path / file_name
    path.write_text(contents)
    assert read_catalog_rows(path) == [("a", [1, 0]), ("b", [2, 1]), ("c", [2, 2]), ("d", [3, 1]), ("e", [3, 0])]


def test_truncated_semantic_id_is_not_padded(tmp_path):
    path = tmp_path / "catalog.json"
    path.write_text(json.dumps({"a": [1, 0], "b": [1, 1], "c": [2, 0], "d": [3, 0], "e": [4]}))
    with pytest.raises(InputError, match="item 'e' has 1 codes, and item 'a' has 2"):
        read_catalog_rows(path)


@pytest.mark.parametrize("item_role", ["item", "catalog_item"])
def test_named_columns_take_precedence_over_the_default_names(tmp_path, item_role):
    path = tmp_path / "catalog.csv"
    path.write_text("id,pid,c1,path\n0,a,9,1 2\n")
    assert read_catalog_rows(path, columns={item_role: "pid", "codes": "path"}) == [("a", [1, 2])]


@pytest.mark.parametrize("file_name", ["joined_tokens.json", "level_columns.csv"])
def test_catalog_is_read_in_the_named_encoding(tmp_path, file_name):
    path = tmp_path / file_name
    path.write_text(CONTENTS_BY_FILE_NAME[file_name], encoding="cp1252")
    assert read_catalog_rows(path, encoding="cp1252") == [("007", [1, 20]), ("7", [0, 3]), ("é", [1, 20])]


def test_first_id_is_rejected_for_a_file_with_item_ids(tmp_path):
    with pytest.raises(InputError, match="contains its item IDs"):
        read_catalog_rows(tmp_path / "catalog.json", first_id=1)


@pytest.mark.parametrize("contents", ["7,1,20\n8,0,3\n", "7,1 20\n8,0 3\n"])
def test_file_with_no_header_has_its_codes_in_the_other_columns(tmp_path, contents):
    (tmp_path / "catalog.csv").write_text(contents)
    assert read_catalog_rows(tmp_path / "catalog.csv", columns={"item": "1"}) == [("7", [1, 20]), ("8", [0, 3])]


def test_longer_semantic_id_after_the_first_row_is_not_truncated(tmp_path):
    (tmp_path / "catalog.csv").write_text("item,codes\na,1 2\nb,3 4 0\nc,3 4 1\n")
    assert read_catalog_rows(tmp_path / "catalog.csv") == [("a", [1, 2, 0]), ("b", [3, 4, 0]), ("c", [3, 4, 1])]


def test_integer_matrix_with_a_negative_code_is_rejected(tmp_path):
    np.save(tmp_path / "catalog.npy", np.array([[1, 2], [3, -1]]))
    with pytest.raises(InputError, match="item '6': code 2 is -1"):
        read_catalog(tmp_path / "catalog.npy", first_item=5)
