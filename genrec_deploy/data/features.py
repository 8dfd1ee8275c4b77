"""Reads feature columns from a log, or from a side table, which has one row per user or item.

In the database, the i-th of a list of features is the column `feature_{i}`.
"""

import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from duckdb import DuckDBPyConnection

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.chunks import concat_chunks, iterate_slices
from genrec_deploy.data.columns import DEFAULT_LIST_SEPARATOR, CategoricalColumn, Column, ListColumn, VectorColumn
from genrec_deploy.data.io.list_cells import build_cell_text_sql, is_quoted_list, split_cell
from genrec_deploy.data.io.numbers import build_number_text_sql
from genrec_deploy.data.io.tables import Table, open_table
from genrec_deploy.data.source import DataSource

MISSING_VALUES_SQL = r"('na', 'n/a', 'null', 'none', '\n')"  # in lower case; the last is a database dump's \N
COMMON_SEPARATORS = "|;,"
MIN_SEPARATED_FRACTION = 0.5  # of a feature's distinct cells, for a warning that they may be lists


@dataclass(frozen=True)
class FeatureTypes:
    """The declared types of features, by name. Any other is categorical, unless all its cells are lists."""

    numeric: Collection[str]
    separators: Mapping[str, str]  # of the multi-valued features
    vectors: Collection[str]


def read_item_table(
    source: DataSource, id_aliases: Sequence[str], types: FeatureTypes, feature_names: Sequence[str]
) -> tuple[list[str], dict[str, Column]]:
    """Read a table with one row per item.

    Args:
        source: The file. Its `columns` may map "item", or a feature, to a column with a different name.
        id_aliases: The default names of the item ID column, in order of preference.
        types: The types of the features.
        feature_names: The features to read.

    Returns:
        The item IDs, and each feature's column in the same row order.
    """
    source = replace(source, columns={name: name for name in feature_names} | dict(source.columns))
    role_aliases = {"item": id_aliases} | {name: [name] for name in feature_names}
    with open_table(source, role_aliases) as table:
        create_side_table(table, "item", types, feature_names)
        item_ids = fetch_column(table.db, "SELECT id FROM side_table").tolist()
        return item_ids, read_features(table.db, "side_table", types, feature_names)


def create_side_table(table: Table, id_role: str, types: FeatureTypes, feature_names: Sequence[str]) -> None:
    """Create or replace the database table `side_table`, with the column `id` and one column per feature.

    Raises:
        InputError: If an ID is invalid or repeated, or a feature has a value that is not of its type.
    """
    id_column = table.resolve_id_column(id_role)
    is_duplicate = f"n IN (SELECT max(n) FROM rows GROUP BY {id_column} HAVING count(*) > 1)"
    table.reject_rows(id_column, is_duplicate, "is a duplicate. Keep one row for each key.")
    projections = [f"{id_column} AS id", *build_feature_projections(table, types, feature_names)]
    table.db.execute(f"CREATE OR REPLACE TABLE side_table AS SELECT {', '.join(projections)} FROM rows")


def read_features(
    db: DuckDBPyConnection, table_name: str, types: FeatureTypes, feature_names: Sequence[str]
) -> dict[str, Column]:
    """Return the feature columns of a database table that was created with `build_feature_projections`."""
    columns: dict[str, Column] = {}
    for i, name in enumerate(feature_names):
        column = f"feature_{i}"
        if name in types.numeric:
            columns[name] = fetch_table_column(db, table_name, f"coalesce({column}, 'NaN')")
        elif name in types.vectors:
            columns[name] = _read_vectors(db, table_name, column, name)
        else:
            columns[name] = _read_text_column(db, table_name, column, name, types.separators.get(name))
    return columns


def _read_vectors(db: DuckDBPyConnection, table_name: str, column: str, name: str) -> VectorColumn:
    (dimension_count,) = db.execute(f"SELECT max(len({column})) FROM {table_name}").fetchall()[0]
    if not dimension_count:
        raise InputError(f"the feature {format_value(name)} has no vector in any row that is used.")
    elements_sql = f"unnest(coalesce({column}, list_resize([]::FLOAT[], {dimension_count}, 'NaN'::FLOAT)))"
    chunks = _fetch_chunks(db, table_name, elements_sql, dimension_count)
    return VectorColumn(concat_chunks(chunk.reshape(-1, dimension_count) for chunk in chunks))


def _read_text_column(
    db: DuckDBPyConnection, table_name: str, column: str, name: str, separator: str | None
) -> CategoricalColumn | ListColumn:
    """Read a categorical feature, or a multi-valued one if it has a `separator` or all its cells are lists."""
    codes = encode_column(db, table_name, column)
    texts = fetch_column(db, "SELECT id FROM distinct_values").tolist()
    if separator is None and not (any(texts) and all(map(is_quoted_list, filter(None, texts)))):
        _log_unsplit_values(name, texts)
        _log_similar_values(name, texts)
        return CategoricalColumn(texts, codes)

    separator = separator or DEFAULT_LIST_SEPARATOR
    code_by_value: dict[str, int] = {}
    element_codes: list[int] = []
    offsets = [0]
    for text in texts:
        element_codes += [code_by_value.setdefault(value, len(code_by_value)) for value in split_cell(text, separator)]
        offsets.append(len(element_codes))
    elements = CategoricalColumn(list(code_by_value), np.array(element_codes, np.int32))
    _log_unsplit_values(name, elements.values)
    _log_similar_values(name, elements.values)
    return ListColumn(elements, np.array(offsets), codes, separator)


def _log_unsplit_values(feature_name: str, values: list[str]) -> None:
    """Warn if most of the distinct `values` contain one of `COMMON_SEPARATORS`."""
    for separator in COMMON_SEPARATORS:
        separated_values = [value for value in values if separator in value]
        if len(separated_values) > MIN_SEPARATED_FRACTION * len(values):
            log_info(
                f"feature {format_value(feature_name)} has values such as {format_value(separated_values[0])}, each of "
                f'which is read as one category. If they are lists, give it the separator "{separator}" in '
                "`multi_valued`, or name it in `vectors`."
            )
            return


def _log_similar_values(feature_name: str, values: list[str]) -> None:
    """Warn of the first two `values` that differ only in letter case, Unicode form or a final period."""
    values_by_key: dict[str, str] = {}
    for value in values:
        key = unicodedata.normalize("NFKC", value).casefold().removesuffix(".")
        similar_value = values_by_key.setdefault(key, value)
        if similar_value != value and key not in ("true", "false"):  # a ranker ignores the case of these two
            # The escapes show a difference in Unicode form, which is otherwise invisible.
            log_info(
                f"feature {format_value(feature_name)} has the values {similar_value!a} and {value!a}, which are read "
                "as different categories. If they are one category, spell them the same way."
            )
            return


def build_feature_projections(table: Table, types: FeatureTypes, feature_names: Sequence[str]) -> list[str]:
    """Return the SQL `<expression> AS feature_{i}` for each feature: DOUBLE, FLOAT[] for a vector, or text.

    Raises:
        InputError: If a number or a vector is invalid, and is not a marker of a missing value.
    """
    projections = []
    for i, name in enumerate(feature_names):
        column = table.resolve_column(name)
        if name in types.numeric:
            expression = build_number_sql(table, column, "the feature is numeric")
        elif name in types.vectors:
            expression = _build_vector_sql(table, column)
        else:
            if name not in types.separators and table.get_column_type(column) in ("list", "array"):
                is_float_list = f"regexp_matches(typeof(raw{column[1:]}), '^(FLOAT|DOUBLE|DECIMAL)')"
                problem = "has fractions. Name the feature in `vectors`, or in `multi_valued` if they are categories."
                table.reject_rows(column, rf"{is_float_list} AND regexp_matches({column}, '\.\d*[1-9]')", problem)
            expression = build_cell_text_sql(table, column)
        projections.append(f"{expression} AS feature_{i}")
    return projections


def build_number_sql(table: Table, column: str, reason: str) -> str:
    """Return SQL that reads `column` as DOUBLE. `reason` says, in the error for another value, why it must be one."""
    expression = f"TRY_CAST({build_number_text_sql(table, column)} AS DOUBLE)"
    is_invalid = f"{expression} IS NULL AND lower({column}) NOT IN {MISSING_VALUES_SQL}"
    table.reject_rows(
        column, is_invalid, f"is not a number, and {reason}. Write it as 1234.5, or leave the cell empty."
    )
    return expression


def _build_vector_sql(table: Table, column: str) -> str:
    """Return SQL that reads `column` as FLOAT[], with NULL for a missing vector, after validating every cell."""
    index = int(column.removeprefix("c"))
    if table.get_column_type(column) in ("list", "array"):
        is_present = f"len(raw{index}) > 0"
    else:
        is_present = f"{column} != '[]' AND lower({column}) NOT IN {MISSING_VALUES_SQL}"
    vector = table.build_float_list_sql(index)
    is_valid = f"list_count({vector}) = len({vector}) AND isfinite(list_sum({vector}))"
    problem = (
        "is not a list of finite numbers. Write every number of a vector, as in [0.1, -2], or leave the cell empty."
    )
    table.reject_rows(column, f"{is_present} AND NOT coalesce({is_valid}, false)", problem)
    for (length,) in table.db.execute(f"SELECT len({vector}) FROM rows WHERE {is_present} LIMIT 1").fetchall():
        problem = f"does not have {length} numbers, as the first vector does. Give vectors of one length."
        table.reject_rows(column, f"{is_present} AND len({vector}) != {length}", problem)
    return f"CASE WHEN {is_present} THEN {vector} END"


def fetch_column(db: DuckDBPyConnection, query: str) -> np.ndarray:
    """Run a query that selects one column, and return its values."""
    (values,) = db.execute(query).fetchnumpy().values()
    return np.asarray(values)


def _iterate_row_filters(db: DuckDBPyConnection, table_name: str, values_per_row: int = 1) -> Iterator[str]:
    """Yield SQL predicates that select consecutive chunks of a table's rows."""
    (row_count,) = db.execute(f"SELECT count(*) FROM {table_name}").fetchall()[0]
    for chunk in iterate_slices(row_count, values_per_row):
        yield f"rowid >= {chunk.start} AND rowid < {chunk.stop}"


def _fetch_chunks(
    db: DuckDBPyConnection, table_name: str, expression: str, values_per_row: int
) -> Iterator[np.ndarray]:
    for row_filter in _iterate_row_filters(db, table_name, values_per_row):
        yield fetch_column(db, f"SELECT {expression} FROM {table_name} WHERE {row_filter}")


def fetch_table_column(db: DuckDBPyConnection, table_name: str, expression: str) -> np.ndarray:
    """Return the value of the numeric SQL `expression` in each row of a table, which may be larger than memory."""
    return concat_chunks(_fetch_chunks(db, table_name, expression, 1))


def encode_column(db: DuckDBPyConnection, table_name: str, column: str) -> np.ndarray:
    """Dictionary-encode a text column: return each row's index into the sorted distinct values.

    The values remain in the column `id` of the database table `distinct_values`, until the next call. NULL is the
    empty string.
    """
    db.execute(
        "CREATE OR REPLACE TABLE distinct_values AS "
        f"SELECT DISTINCT coalesce({column}, '') AS id FROM {table_name} ORDER BY 1;"
        f"CREATE OR REPLACE TABLE codes AS SELECT lookup.rowid::INTEGER AS code FROM {table_name} AS source "
        f"JOIN distinct_values AS lookup ON coalesce(source.{column}, '') = lookup.id ORDER BY source.rowid"
    )
    return fetch_table_column(db, "codes", "code")
