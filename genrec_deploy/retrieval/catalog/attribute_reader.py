"""Reads the table of `catalog --attributes`: an item column, and a column of values or lists for each attribute."""

import re

import numpy as np

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.family import CATALOG_ITEM_ROLE
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.ids import IdIndex
from genrec_deploy.data.io.list_cells import build_cell_text_sql, split_cell
from genrec_deploy.data.io.tables import Table, open_table
from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.data.sequences import ITEM_COLUMN_ALIASES
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.attributes import (
    MAX_ATTRIBUTES,
    MAX_VALUE_BYTES,
    ItemAttributes,
    format_key,
    normalize_value,
)

RECBOLE_SUFFIX_PATTERN = re.compile(r":(token|float)(_seq)?$")


def read_attributes(source: DataSource, item_ids: IdIndex) -> ItemAttributes:
    """Return the attributes of the items in `item_ids`. An item with several rows has the values of all of them.

    Raises:
        InputError: If the file is malformed, has none of the items, or has no attribute.
    """
    item_name = source.columns.get(CATALOG_ITEM_ROLE) or source.columns.get("item")
    source = DataSource(source.path, {"item": item_name} if item_name else {}, encoding=source.encoding)
    with open_table(source, {"item": ITEM_COLUMN_ALIASES}) as table:
        item_column = table.resolve_id_column("item")
        names_by_column = _find_attribute_columns(table, item_column)
        item_rows = _find_item_rows(table, item_column, item_ids)
        keys: list[str] = []
        row_groups: list[np.ndarray] = []
        key_groups: list[np.ndarray] = []
        for attribute_index, column in enumerate(names_by_column):
            values, value_indices, file_indices = _read_column(table, column)
            key_groups.append(value_indices + len(keys))
            row_groups.append(item_rows[file_indices])
            keys += [format_key(attribute_index, value) for value in values]
            log_info(f"the attribute {format_value(names_by_column[column])} has {len(values):,} values")
    if not keys:
        raise InputError(f"{source.path} has no attribute values. Fill in the columns beside the item's.")

    rows = np.concatenate(row_groups)
    row_keys = np.concatenate(key_groups)[rows >= 0]
    starts = np.append(0, np.bincount(row_keys, minlength=len(keys)).cumsum())
    grouped_rows = rows[rows >= 0][row_keys.argsort(kind="stable")]
    return ItemAttributes(list(names_by_column.values()), IdIndex.from_strings(keys, source.path), starts, grouped_rows)


def _find_attribute_columns(table: Table, item_column: str) -> dict[str, str]:
    """Return each attribute's name by the SQL name of its column."""
    path = table.source.path
    if table.list_unnamed_columns(item_column):
        raise InputError(f"{path} has no header. Add one, because a filter selects an attribute by its column's name.")
    names = {f"c{index}": RECBOLE_SUFFIX_PATTERN.sub("", name.strip()) for index, name in enumerate(table.column_names)}
    del names[item_column]
    if not 0 < len(names) <= MAX_ATTRIBUTES:
        raise InputError(f"{path} has {len(names):,} columns beside the item's. Give it 1 to {MAX_ATTRIBUTES:,}.")
    if len(set(names.values())) < len(names):
        raise InputError(f"{path} has two columns for one attribute. Give each column its own name.")
    return names


def _find_item_rows(table: Table, item_column: str, item_ids: IdIndex) -> np.ndarray:
    """Return the catalog row of each row of the file, or -1 for an item that the catalog lacks."""
    (file_ids,) = table.db.execute(f"SELECT {item_column} FROM rows ORDER BY n").fetchnumpy().values()
    item_rows = item_ids.find_rows(file_ids.tolist()).astype(np.int32)
    unknown_ids = file_ids[item_rows < 0]
    if len(unknown_ids) == len(file_ids):
        raise InputError(
            f"{table.source.path} has none of the bundle's items; its first ID is {format_value(file_ids[0])}. "
            "Use the catalog's item IDs."
        )
    if len(unknown_ids):
        log_info(
            f"{table.source.path}: {len(unknown_ids):,} rows are skipped, because the catalog lacks their items, "
            f"such as {format_value(unknown_ids[0])}"
        )
    return item_rows


def _read_column(table: Table, column: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the column's distinct values and, for each occurrence of one, its index and the index of its row."""
    column_type = table.get_column_type(column)
    if column_type in ("struct", "map"):
        name = format_value(table.get_column_name(column))
        raise InputError(f"{table.source.path}: column {name} holds objects. Give each of their fields a column.")
    text_sql = build_cell_text_sql(table, column)
    # Only the distinct cells are parsed in Python.
    table.db.execute(
        f"CREATE OR REPLACE TEMP TABLE cells AS SELECT n, coalesce({text_sql}, '') AS text FROM rows;"
        "CREATE OR REPLACE TEMP TABLE texts AS SELECT text, row_number() OVER (ORDER BY text) - 1 AS text_index "
        "FROM (SELECT DISTINCT text FROM cells)"
    )
    texts = [text for (text,) in table.db.execute("SELECT text FROM texts ORDER BY text_index").fetchall()]
    query = "SELECT text_index FROM cells JOIN texts USING (text) ORDER BY n"
    text_indices = np.asarray(table.db.execute(query).fetchnumpy()["text_index"])

    is_space_separated = table.get_column_name(column).endswith("_seq") and table.holds_lists(column)
    separator = None if is_space_separated else "|"
    values_by_text = [list(map(normalize_value, split_cell(text, separator))) for text in texts]
    value_indices: dict[str, int] = {}
    flat_indices = [value_indices.setdefault(value, len(value_indices)) for cell in values_by_text for value in cell]
    _check_values(table, column, value_indices)

    lengths = np.array(list(map(len, values_by_text)))
    row_lengths = lengths[text_indices]
    positions = concat_ranges((lengths.cumsum() - lengths)[text_indices], row_lengths)
    file_indices = np.arange(len(text_indices), dtype=np.int32).repeat(row_lengths)
    return list(value_indices), np.array(flat_indices, np.int32)[positions], file_indices


def _check_values(table: Table, column: str, values: dict[str, int]) -> None:
    for value in values:
        if len(value.encode(errors="surrogatepass")) > MAX_VALUE_BYTES or "\0" in value:
            raise InputError(
                f"{table.source.path}: {format_value(value)} in column {format_value(table.get_column_name(column))} "
                f"has over {MAX_VALUE_BYTES} bytes, or a NUL. Keep only the columns that requests filter by."
            )
