"""Detects the format of a log's time column, and builds SQL that sorts by it or converts it to epoch microseconds.

A time is a formatted date, a number since the Unix epoch in any unit from seconds to nanoseconds, or a number whose
digits are a date, such as 20240131. Any other number, such as a day index, is ordinal: it defines only an order.
Where a date is required, a column of numbers such as 45322.5 is read as a spreadsheet's serial dates.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import duckdb

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.io.numbers import build_number_text_sql
from genrec_deploy.data.io.tables import Table
from genrec_deploy.data.source import MAX_TIMESTAMP_SECONDS, MIN_TIMESTAMP_SECONDS

_TIME_OF_DAY_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DAY_FIRST_FORMATS = [f"%d{separator}%m{separator}{year}" for separator in "/.-" for year in ("%y", "%Y")]
_MONTH_FIRST_FORMATS = [f"%m{separator}%d{separator}{year}" for separator in "/-" for year in ("%y", "%Y")]
_MONTH_NAME_FORMATS = [
    date_format.replace("%b", month)
    for date_format in ("%d %b %Y", "%d-%b-%y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
    for month in ("%b", "%B")
]
_NUMBER_PATTERN = re.compile(r"-?\d{1,19}(\.\d{1,9})?")
_ROUNDED_TIME_PATTERN = r"\d([.,]\d{1,5})?E\+1\d"  # as a spreadsheet saves a number of 12 or more digits
# A spreadsheet's serial date counts days since 1899-12-30.
_UNIX_EPOCH_SERIAL_DATE = 25_569
_MIN_SERIAL_DATE = 32_874  # the start of 1990
_MAX_SERIAL_DATE = 73_051  # the start of 2100
# Each unit of epoch times, as the number of its ticks in a second, with SQL that converts it to microseconds.
_MICROS_SQL_BY_UNIT = {
    1: "({} * 1000000)::BIGINT",
    10**3: "({} * 1000)::BIGINT",
    10**6: "{}::BIGINT",
    10**9: "{}::BIGINT // 1000",
}
_MIN_UNAMBIGUOUS_SECONDS = 210_000_001  # in 1976; in milliseconds, an earlier time can have the digits of a date
_TIME_FORMAT_HINT = "Pass --time-format, such as '%d/%m/%Y %H:%M'."
_CUTOFF_HINT = "Pass an ISO time such as 2024-03-01T12:00, or seconds since 1970."


@dataclass(frozen=True)
class SqlExpression:
    """A SQL expression, and the values of its named parameters."""

    sql: str
    parameters: dict[str, object] = field(default_factory=dict)


def build_sort_key_sql(table: Table, column: str) -> SqlExpression:
    """Return the terms of an ORDER BY clause that sorts the rows by the time in `column`, which may be ordinal."""
    time = _detect_time_expression(table, column)
    if not _is_numeric(time, column) or _detect_single_unit(table, time):
        return time
    # A merged log can mix seconds with milli-, micro- and nanoseconds, so convert unless the numbers are ordinal.
    micros_sql = _build_number_to_micros_sql(time.sql)
    if table.has_matching_row(f"{time.sql} > 0 AND {_build_out_of_range_sql(micros_sql)}"):
        return time
    return SqlExpression(f"{micros_sql}, {time.sql}", time.parameters)  # the second term orders nanoseconds


def build_epoch_micros_sql(table: Table, column: str, row_filter: str = "true") -> SqlExpression:
    """Return SQL for the time in `column` as BIGINT microseconds since the Unix epoch.

    Only the rows that meet the SQL predicate `row_filter` are validated, and determine the format.

    Raises:
        InputError: If a time cannot be parsed, is ambiguous or is outside the plausible range.
    """
    time = _detect_time_expression(table, column, row_filter)
    if _is_numeric(time, column) and _has_serial_dates(table, time, row_filter):
        column_name = format_value(table.get_column_name(column))
        log_info(f"{table.source.path}: column {column_name} is read as spreadsheet serial dates")
        # A fraction of a day is inexact, and a spreadsheet's resolution is one millisecond.
        micros_sql = f"(round(({time.sql}::DOUBLE - {_UNIX_EPOCH_SERIAL_DATE}) * 86400000) * 1000)"
    elif _is_numeric(time, column):
        # Ten digits such as 2024013112 are also plausible epoch seconds. It is ambiguous if every value is like that.
        if not table.has_matching_row(f"{row_filter} AND {_build_date_hour_sql(time.sql)} IS NULL"):
            problem = "could be a date and an hour, or seconds since 1970. Pass --time-format '%Y%m%d%H'."
            table.reject_rows(column, row_filter, problem)
        if unit := _detect_single_unit(table, time, row_filter):
            return SqlExpression(_MICROS_SQL_BY_UNIT[unit].format(time.sql))
        micros_sql = _build_number_to_micros_sql(time.sql)
    else:
        micros_sql = f"epoch_us({time.sql})"
    problem = "is not a plausible time. Use a date, or seconds, milli-, micro- or nanoseconds since 1970."
    table.reject_rows(column, f"{row_filter} AND {_build_out_of_range_sql(micros_sql)}", problem, **time.parameters)
    return SqlExpression(f"{micros_sql}::BIGINT", time.parameters)


def build_cutoff_filter(table: Table, column: str, cutoff_time: str) -> SqlExpression:
    """Return a SQL predicate that is true if the time in `column` is at or before `cutoff_time`.

    `cutoff_time` is an ISO time, a number since the Unix epoch, or an ordinal number if the log's times are ordinal.

    Raises:
        InputError: If `cutoff_time` is invalid, or only one of it and the log's times is ordinal.
    """
    time = _detect_time_expression(table, column)
    cutoff_micros = parse_cutoff_micros(cutoff_time)
    cutoff_seconds = cutoff_micros / 1e6
    is_ordinal_cutoff = _NUMBER_PATTERN.fullmatch(cutoff_time) and cutoff_seconds < MIN_TIMESTAMP_SECONDS
    if is_ordinal_cutoff and _is_numeric(time, column):
        problem = f"is a time since 1970, and --split-at {cutoff_time} is not."
        table.reject_rows(column, f"{time.sql} >= {MIN_TIMESTAMP_SECONDS}", problem)
        return SqlExpression(f"{time.sql} <= $cutoff_time::DECIMAL(38, 9)", {"cutoff_time": cutoff_time})

    if not MIN_TIMESTAMP_SECONDS <= cutoff_seconds <= MAX_TIMESTAMP_SECONDS:
        raise InputError(f"--split-at {format_value(cutoff_time)} is not a valid time. {_CUTOFF_HINT}")
    micros = build_epoch_micros_sql(table, column)
    return SqlExpression(f"{micros.sql} <= {cutoff_micros}", micros.parameters)


def parse_cutoff_micros(cutoff_time: str, option: str = "--split-at") -> int:
    """Return `cutoff_time`, the value of `option`, in microseconds since the Unix epoch.

    An ordinal number counts as seconds, and an ISO time without a time zone is in UTC.

    Raises:
        InputError: If `cutoff_time` is neither a number nor an ISO time, or is an ambiguous number.
    """
    if _NUMBER_PATTERN.fullmatch(cutoff_time):
        number_sql = _build_decimal_sql("$cutoff_time::VARCHAR")
        query = f"SELECT {_build_number_to_micros_sql(number_sql)}, {_build_date_hour_sql(number_sql)}"
        with duckdb.connect() as db:
            micros, date_hour = db.execute(query, {"cutoff_time": cutoff_time}).fetchall()[0]
        if date_hour:
            raise InputError(
                f"{option} {cutoff_time} could be a date and an hour, or seconds since 1970. Pass an ISO time."
            )
        return int(micros)

    try:
        cutoff = datetime.fromisoformat(cutoff_time)
    except ValueError:
        raise InputError(f"{option} {format_value(cutoff_time)} is not a valid time. {_CUTOFF_HINT}") from None
    cutoff = cutoff.replace(tzinfo=cutoff.tzinfo or UTC)
    return (cutoff - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _detect_time_expression(table: Table, column: str, row_filter: str = "true") -> SqlExpression:
    """Return SQL that parses `column` as a number or a timestamp, in every row that meets `row_filter`.

    Raises:
        InputError: If no single format parses all these rows, or the order of the day and the month is ambiguous.
    """
    if table.source.time_format:
        return _apply_time_format(table, column, row_filter, table.source.time_format)

    def count_failures(expression: SqlExpression) -> int:
        query = f"SELECT count(*) FILTER ({row_filter} AND {expression.sql} IS NULL) FROM rows"
        return table.db.execute(query, expression.parameters).fetchall()[0][0]

    # The pattern is needed because a cast to BIGINT rounds a fraction.
    integer_sql = _build_integer_sql(column)
    is_integer = rf"CASE WHEN regexp_full_match({column}, '\d+') THEN {integer_sql} END IS NOT NULL"
    if not table.has_matching_row(f"{row_filter} AND NOT ({is_integer})"):
        return SqlExpression(integer_sql)

    if not table.has_matching_row(f"NOT regexp_full_match({column}, '{_ROUNDED_TIME_PATTERN}')"):
        problem = "is a time that was rounded to six digits. Export the column again, as integers or as dates."
        table.reject_rows(column, f"{row_filter} AND {column} IS NOT NULL", problem)
    is_number_text = not table.has_matching_row(rf"NOT regexp_full_match({column}, '[-0-9.,\pZ]+')")
    if is_number_text and (table.separator == ";" or table.has_matching_row(rf"regexp_matches({column}, '[,\pZ]')")):
        number_text_sql = build_number_text_sql(table, column)
        if number_text_sql != column:
            table.replace_column(column, number_text_sql)

    # The pattern is needed because DuckDB would parse 03/04/24 as a date in the year 3.
    iso_sql = rf"CASE WHEN regexp_matches({column}, '^\d{{4}}') THEN TRY_CAST({column} AS TIMESTAMPTZ) END"
    candidates = {"decimal": SqlExpression(_build_decimal_sql(column)), "iso": SqlExpression(iso_sql)}
    failure_counts = {}
    for name, candidate in candidates.items():
        failure_counts[name] = count_failures(candidate)
        if not failure_counts[name]:
            return candidate

    date_formats = {
        "day_first": _DAY_FIRST_FORMATS,
        "month_first": _MONTH_FIRST_FORMATS,
        "month_name": _MONTH_NAME_FORMATS,
    }
    for name, formats in date_formats.items():
        # The parameter's name includes the column, so that one query can parse several columns.
        candidates[name] = _build_strptime_sql(column, _add_time_of_day_formats(formats), f"{column}_{name}")
        failure_counts[name] = count_failures(candidates[name])
    if failure_counts["day_first"] == failure_counts["month_first"] == 0:
        day_first = candidates["day_first"]
        month_first = candidates["month_first"]
        problem = f"could have the day or the month first. {_TIME_FORMAT_HINT}"
        parameters = day_first.parameters | month_first.parameters
        table.reject_rows(column, f"{day_first.sql} <> {month_first.sql}", problem, **parameters)

    # If every format fails somewhere, report the first row that the best one cannot parse.
    best = candidates[min(failure_counts, key=failure_counts.__getitem__)]
    problem = f"is not a time, or is not in the format of the other rows. {_TIME_FORMAT_HINT}"
    if best is candidates["decimal"] and table.has_matching_row(f"{row_filter} AND {best.sql} IS NOT NULL"):
        problem = "is not a time in the format of the other rows, which are numbers. Write it as a number."
    table.reject_rows(column, f"{row_filter} AND {best.sql} IS NULL", problem, **best.parameters)
    return best


def _apply_time_format(table: Table, column: str, row_filter: str, time_format: str) -> SqlExpression:
    """Return SQL that parses `column` with the user's format. Raise InputError if it is invalid or a row fails."""
    try:
        table.db.execute("SELECT try_strptime('', $formats)", {"formats": [time_format]})
    except duckdb.InvalidInputException:
        raise InputError(
            f"--time-format {format_value(time_format)} is not a strptime format, such as '%d/%m/%Y'."
        ) from None
    time = _build_strptime_sql(column, [time_format], f"{column}_format")
    problem = "does not match --time-format."
    table.reject_rows(column, f"{row_filter} AND {time.sql} IS NULL", problem, **time.parameters)
    return time


def _detect_single_unit(table: Table, time: SqlExpression, row_filter: str = "true") -> int | None:
    """Return the key of `_MICROS_SQL_BY_UNIT` in which the number `time` is plausible in every row, if there is one.

    Such a column needs no test of each value's unit, which would take a third of the time to read a log.
    """
    first_row = table.db.execute(f"SELECT {time.sql} FROM rows WHERE {row_filter} LIMIT 1").fetchone()
    for unit in _MICROS_SQL_BY_UNIT:
        min_number = _MIN_UNAMBIGUOUS_SECONDS * unit
        max_number = MAX_TIMESTAMP_SECONDS * unit
        if first_row and min_number <= first_row[0] <= max_number:
            is_out_of_range = f"{time.sql} NOT BETWEEN {min_number} AND {max_number}"
            return None if table.has_matching_row(f"{row_filter} AND {is_out_of_range}") else unit
    return None


def _has_serial_dates(table: Table, time: SqlExpression, row_filter: str) -> bool:
    """Return whether some rows meet `row_filter`, and the number `time` is a plausible serial date in all of them."""
    is_out_of_range = f"{time.sql} NOT BETWEEN {_MIN_SERIAL_DATE} AND {_MAX_SERIAL_DATE}"
    return not table.has_matching_row(f"{row_filter} AND {is_out_of_range}") and table.has_matching_row(row_filter)


def _is_numeric(time: SqlExpression, column: str) -> bool:
    """Return whether `time`, a result of `_detect_time_expression`, is a number rather than a timestamp."""
    return time.sql in (_build_integer_sql(column), _build_decimal_sql(column))


def _add_time_of_day_formats(date_formats: Sequence[str]) -> list[str]:
    return [date_format + time_format for date_format in date_formats for time_format in _TIME_OF_DAY_FORMATS]


def _build_strptime_sql(column: str, formats: list[str], parameter_name: str) -> SqlExpression:
    """Return SQL that parses `column` with the first of `formats` that matches, or gives NULL."""
    return SqlExpression(f"try_strptime({column}, ${parameter_name})", {parameter_name: formats})


def _build_integer_sql(text_sql: str) -> str:
    """Return SQL that parses text as an integer, which is faster than as a decimal."""
    return f"TRY_CAST({text_sql} AS BIGINT)"


def _build_decimal_sql(text_sql: str) -> str:
    """Return SQL that parses text as a decimal. Like BIGINT and unlike DOUBLE, it represents nanoseconds exactly."""
    return f"TRY_CAST({text_sql} AS DECIMAL(38, 9))"


def _build_out_of_range_sql(micros_sql: str) -> str:
    """Return a SQL predicate that is true if epoch microseconds are outside the plausible range."""
    return f"{micros_sql} NOT BETWEEN {MIN_TIMESTAMP_SECONDS * 10**6} AND {MAX_TIMESTAMP_SECONDS * 10**6}"


def _build_date_sql(number_sql: str, *formats: str) -> str:
    """Return SQL that parses the digits of a number such as 20240131 as a date from 1900 to 2099, or gives NULL."""
    cases = []
    for date_format in formats:
        # "%Y" has two characters and four digits, so this is the number of digits after the century.
        exponent = len(date_format)
        cases.append(
            f"WHEN {number_sql}::DOUBLE BETWEEN 19e{exponent} AND 21e{exponent} "
            f"THEN try_strptime(split_part({number_sql}::VARCHAR, '.', 1), '{date_format}')"
        )
    return f"CASE {' '.join(cases)} END"


def _build_date_hour_sql(number_sql: str) -> str:
    """Return SQL that parses a number such as 2024013112 as a date and an hour, or gives NULL."""
    return _build_date_sql(number_sql, "%Y%m%d%H")


def _build_number_to_micros_sql(number_sql: str) -> str:
    """Return SQL that converts a number to epoch microseconds, or gives 0 if it cannot.

    A number whose digits are a date is that date. For any other number, the magnitude determines the unit.
    """
    date_sql = _build_date_sql(number_sql, "%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S")
    magnitude = f"abs({number_sql}::DOUBLE)"
    cases = [
        f"WHEN {magnitude} BETWEEN 19e10 AND 21e10 THEN 0",  # an invalid date or a counter, not milliseconds in 1976
    ]
    for unit, micros_sql in _MICROS_SQL_BY_UNIT.items():
        limit = min(10**11 * unit, 9 * 10**18)  # where the next unit starts, or a BIGINT overflows
        cases.append(f"WHEN {magnitude} < {limit} THEN {micros_sql.format(number_sql)}")
    return f"coalesce(epoch_us({date_sql}), CASE {' '.join(cases)} END, 0)"
