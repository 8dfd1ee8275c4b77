"""Validates the files of an impression log, and loads them into three database tables.

log             is_test, user_id, item_id, timestamp_us, request_key_{i}, feature_{i}, label_{i}, label_time_{i}
users, items    id, and feature_{i} for each feature of the side table
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from duckdb import DuckDBPyConnection

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.features import FeatureTypes, build_feature_projections, build_number_sql, create_side_table
from genrec_deploy.data.impression_spec import ImpressionSpec, LabelRule, SideTable
from genrec_deploy.data.io.numbers import build_number_text_sql
from genrec_deploy.data.io.tables import Table, open_table
from genrec_deploy.data.io.timestamps import SqlExpression, build_epoch_micros_sql, parse_cutoff_micros
from genrec_deploy.data.source import DataSource


def get_feature_types(spec: ImpressionSpec) -> FeatureTypes:
    """Return the types that `spec` declares."""
    return FeatureTypes(spec.numeric, spec.multi_valued, spec.vectors)


def load_impression_tables(db: DuckDBPyConnection, spec: ImpressionSpec, with_test: bool) -> None:
    """Create the three tables. Without `with_test`, `log` has nothing that happened in the test period.

    Raises:
        InputError: If a file is malformed, lacks a column of `spec` or has an invalid value, or a split is empty.
    """
    _load_log_file(db, spec, spec.training_file, "CREATE TABLE log AS", with_test)
    if spec.test and with_test:
        _load_log_file(db, spec, spec.test, "INSERT INTO log", with_test)
    if spec.log:
        _check_splits(db, spec, with_test)
    _create_entity_table(db, spec, "users", "user_id", spec.users, spec.user)
    _create_entity_table(db, spec, "items", "item_id", spec.items, spec.item)


def _check_splits(db: DuckDBPyConnection, spec: ImpressionSpec, with_test: bool) -> None:
    has_training_rows, has_test_rows = db.execute("SELECT bool_or(NOT is_test), bool_or(is_test) FROM log").fetchall()[
        0
    ]
    if not has_training_rows:
        raise InputError(f"{spec.log} has no row up to {spec.split_at}, so there is nothing to train on. Split later.")
    if with_test and not has_test_rows:
        raise InputError(f"{spec.log} has no row after {spec.split_at}, so there is nothing to test on. Split earlier.")


@contextmanager
def _open_columns(
    db: DuckDBPyConnection, spec: ImpressionSpec, path: Path, column_names: Iterable[str]
) -> Iterator[Table]:
    """Open a file as a materialized table in which each of `column_names` is a role of the same name."""
    columns = {name: name for name in column_names}
    role_aliases = {name: [name] for name in columns}
    source = DataSource(path, columns, spec.time_format, encoding=spec.encoding)
    with open_table(source, role_aliases, db, materialize=True) as table:
        yield table


def _load_log_file(db: DuckDBPyConnection, spec: ImpressionSpec, path: Path, statement: str, with_test: bool) -> None:
    """Validate a file of impressions, and pass its rows to the SQL `statement`, which creates or extends `log`."""
    key_names = [spec.user, spec.item, spec.time, *(spec.request or [])]
    column_names = [*key_names, *spec.label_columns, *spec.features]
    with _open_columns(db, spec, path, column_names) as table:
        time_column = table.resolve_column(spec.time)
        id_columns = {name: table.resolve_id_column(name) for name in dict.fromkeys(key_names) if name != spec.time}
        table.reject_empty_cells(time_column)
        timestamp = build_epoch_micros_sql(table, time_column)
        _check_no_label_leak(table, spec)
        cutoff_us = parse_cutoff_micros(spec.split_at, "split_at") if spec.split_at else None
        is_test = path == spec.test if cutoff_us is None else f"{timestamp.sql} > {cutoff_us}"

        projections = [
            f"{is_test} AS is_test",
            f"{table.resolve_column(spec.user)} AS user_id",
            f"{table.resolve_column(spec.item)} AS item_id",
            f"{timestamp.sql} AS timestamp_us",
        ]
        for i, name in enumerate(spec.extra_request_columns):
            projections.append(f"{id_columns[name]} AS request_key_{i}")
        projections += build_feature_projections(table, get_feature_types(spec), spec.features)
        labels = _build_label_projections(table, spec, None if with_test else cutoff_us)

        query = f"SELECT {', '.join(projections)}, {labels.sql} FROM rows"
        row_filter = "true" if with_test else "NOT is_test"
        db.execute(f"{statement} FROM ({query}) WHERE {row_filter}", timestamp.parameters | labels.parameters)


def _check_no_label_leak(table: Table, spec: ImpressionSpec) -> None:
    """Reject a candidate's feature that is a label's column under another spelling, or by its position."""
    names_by_column = {table.resolve_column(name): name for name in spec.label_columns}
    for feature in spec.context_features:
        label_column = names_by_column.get(table.resolve_column(feature))
        if label_column:
            raise InputError(
                f"{table.source.path}: the feature {format_value(feature)} is the column {format_value(label_column)}, "
                "which gives a label away. Remove it from `features`."
            )


def _build_label_projections(table: Table, spec: ImpressionSpec, cutoff_us: int | None) -> SqlExpression:
    """Return the projections `label_{i}` and `label_time_{i}`. A label that became 1 after `cutoff_us` is 0."""
    projections = []
    parameters: dict[str, object] = {}
    for i, label in enumerate(spec.labels):
        rule = spec.label_rules.get(label)
        label_sql = _build_rule_sql(table, rule, i) if rule else _build_label_sql(table, table.resolve_column(label))
        if label in spec.label_time:
            time = _build_label_time_sql(table, table.resolve_column(spec.label_time[label]), label, label_sql)
            projections.append(f"{time.sql} AS label_time_{i}")
            parameters |= time.parameters
            if cutoff_us is not None:
                label_sql = f"({label_sql} = 1 AND {time.sql} <= {cutoff_us})"
        projections.append(f"{label_sql}::UTINYINT AS label_{i}")
    return SqlExpression(", ".join(projections), parameters)


def _build_label_sql(table: Table, column: str) -> str:
    """Return SQL that parses a label column as 0 or 1. Raise InputError if it has any other value."""
    label_sql = f"coalesce(TRY_CAST({column} AS DOUBLE), TRY_CAST({column} AS BOOLEAN)::DOUBLE, -1)"
    problem = "is not a label. Use 0 or 1, or derive the label from this column with `label_rules`."
    table.reject_rows(column, f"{label_sql} NOT IN (0, 1)", problem)
    return label_sql


def _build_rule_sql(table: Table, rule: LabelRule, label_index: int) -> str:
    """Return SQL that is 1 where `rule` holds, and otherwise 0, as it is for an empty cell."""
    column = table.resolve_column(rule.column)
    if table.get_column_type(column) in ("list", "array"):
        raise InputError(
            f"{table.source.path}: a label rule cannot read {format_value(rule.column)}, which holds lists."
        )
    if rule.equals is None:
        number = f"nullif({build_number_sql(table, column, 'a label rule compares it with one')}, 'NaN'::DOUBLE)"
        bounds = [(">=", rule.min), ("<=", rule.max)]
        condition = " AND ".join(f"{number} {sign} {bound!r}::DOUBLE" for sign, bound in bounds if bound is not None)
    else:
        # The user's values reach the database as a parameter, and never as SQL.
        values_table = f"rule_values_{label_index}"
        query = f"CREATE OR REPLACE TABLE {values_table} AS SELECT lower(trim(unnest(?::VARCHAR[]))) AS value"
        table.db.execute(query, [list(map(str, rule.equals))])
        condition = f"lower({column}) IN (FROM {values_table})"
        numbers = [float(value) for value in rule.equals if not isinstance(value, str)]
        if numbers:
            number = f"TRY_CAST({build_number_text_sql(table, column)} AS DOUBLE)"
            condition += f" OR {number} IN ({', '.join(map(repr, numbers))})"
    return f"coalesce({condition}, false)::INTEGER"


def _build_label_time_sql(table: Table, column: str, label: str, label_sql: str) -> SqlExpression:
    """Return SQL for a delayed label's time in epoch microseconds, which is 0 in rows where the label is 0."""
    is_positive = f"{label_sql} = 1"
    problem = f"is empty, but {format_value(label)} is 1. Fill it in."
    table.reject_rows(column, f"{is_positive} AND {column} IS NULL", problem)
    timestamp = build_epoch_micros_sql(table, column, is_positive)
    return SqlExpression(f"CASE WHEN {is_positive} THEN {timestamp.sql} ELSE 0 END", timestamp.parameters)


def _create_entity_table(
    db: DuckDBPyConnection,
    spec: ImpressionSpec,
    table_name: str,
    log_column: str,
    side_table: SideTable | None,
    default_key: str,
) -> None:
    """Create the database table `users` or `items`, with one row per ID, sorted by ID.

    Args:
        db: The database, which has the table `log`.
        spec: The description of the log.
        table_name: "users" or "items".
        log_column: The column of `log` with the IDs.
        side_table: The file of features to join, if there is one.
        default_key: The name of that file's ID column, unless `side_table.key` is set.
    """
    log_ids_query = f"SELECT DISTINCT {log_column} AS id FROM log"
    if side_table is None:
        db.execute(f"CREATE TABLE {table_name} AS {log_ids_query} ORDER BY id")
        return
    key = side_table.key or default_key
    with _open_columns(db, spec, side_table.file, [key, *side_table.features]) as table:
        create_side_table(table, key, get_feature_types(spec), side_table.features)

    missing_query = f"SELECT count(*), min(id) FROM ({log_ids_query}) ANTI JOIN side_table USING (id)"
    missing_count, missing_id = db.execute(missing_query).fetchall()[0]
    total_count = db.execute(f"SELECT count(*) FROM ({log_ids_query})").fetchall()[0][0]
    message = (
        f"{side_table.file} lacks {missing_count:,} of the log's {total_count:,} {table_name}, "
        f"such as {format_value(missing_id)}."
    )
    if missing_count == total_count:
        raise InputError(f"{message} Use the same IDs in both.")
    if missing_count:
        log_info(f"{message} Their features count as missing.")

    # An item that is not in the log can still be a candidate, so every item of the side table is included.
    join_type = "FULL" if table_name == "items" else "LEFT"
    db.execute(
        f"CREATE TABLE {table_name} AS "
        f"SELECT * FROM ({log_ids_query}) {join_type} JOIN side_table USING (id) ORDER BY id"
    )
