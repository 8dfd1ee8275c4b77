"""Attribute tables, as users save them."""

import duckdb
import pytest

from genrec_deploy import InputError
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.attribute_reader import read_attributes

ITEM_IDS = IdIndex.from_strings(["1", "2", "3"], "the test")
EXPECTED_ROWS = {"genre": {"Drama": [0, 1], "Kid's": [0]}, "year": {"1999": [0], "2001": [2]}, "new": {"true": [1]}}


def read_rows_by_value(path, **columns):
    attributes = read_attributes(DataSource(path, columns), ITEM_IDS)

    def list_rows(name, value):
        return attributes.compute_item_mask({(name, (value,))}, len(ITEM_IDS)).nonzero()[0].tolist()

    return {
        name: {value: list_rows(name, value) for value in attributes.list_values(name, 9)} for name in attributes.names
    }


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("pipes.csv", "item,genre,year,new\n1,Drama|Kid's,1999,\n2,Drama,,true\n3,,2001,\n"),
        ("pandas.csv", 'item,genre,year,new\n1,"[\'Drama\', ""Kid\'s""]",1999.0,\n2,[\'Drama\'],,True\n3,[],2001.0,\n'),
        ("numpy.tsv", "item\tgenre\tyear\tnew\n1\t['Drama' 'Kid\\'s']\t1999\t\n2\t[Drama]\t\tTRUE\n3\t[]\t2001\t\n"),
        ("long.csv", "Items\n\nItem ID;genre;year;new\n1;Drama;1999;\n1; Kid's ;;\n\n2;Drama;;true\n3;;2001;\n"),
        (
            "recbole.item",
            "item_id:token\tgenre:token_seq\tyear:float\tnew:token\n"
            "1\tDrama Kid's\t1999\t\n2\tDrama\t\ttrue\n3\t\t2001\t\n",
        ),
        (
            "lines.jsonl",
            '{"item": 1, "genre": ["Drama", "Kid\'s"], "year": 1999, "new": null}\n'
            '{"item": 2, "genre": ["Drama", null], "new": true}\n{"item": 3, "year": 2001}\n',
        ),
    ],
)
def test_each_form_gives_the_same_attributes(tmp_path, file_name, text):
    (tmp_path / file_name).write_text(text)
    assert read_rows_by_value(tmp_path / file_name) == EXPECTED_ROWS


def test_parquet_lists_keep_their_separators_and_unknown_items_are_skipped(tmp_path):
    rows = duckdb.sql("FROM (VALUES (3, ['a|b', 'c, d']), (9, ['a|b']), (1, NULL)) t(sku, tag)")
    rows.write_parquet(str(tmp_path / "items.parquet"))
    assert read_rows_by_value(tmp_path / "items.parquet", item="sku") == {"tag": {"a|b": [2], "c, d": [2]}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,genre\n7,Drama\n", "none of the bundle's items"),
        ("item\n1\n", "0 columns beside"),
        ("item,genre\n1,\n", "no attribute values"),
        (f"item,description\n1,{'x' * 251}\n", "'description' has over 250 bytes"),
        ("genre,year\nDrama,1999\n", "--column item=NAME"),
    ],
)
def test_unusable_table_is_rejected(tmp_path, text, message):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_rows_by_value(tmp_path / "items.csv")
