"""Reads logs that hold a list of items in each row: (history, target) rows, sequence columns and sequence lines."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from operator import attrgetter, itemgetter
from typing import NamedTuple

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.io.column_roles import NO_COLUMN, RoleMatcher
from genrec_deploy.data.io.csv_reader import HEADER_SEARCH_LINES
from genrec_deploy.data.io.documents import convert_read_errors, get_format_suffix, open_text
from genrec_deploy.data.io.tables import Table
from genrec_deploy.data.io.timestamps import SqlExpression, build_sort_key_sql
from genrec_deploy.data.source import DataSource

FETCH_ROW_COUNT = 10_000
_ELEMENT_PATTERN = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s]+)""")
_INTEGER_LIST_PATTERN = re.compile(r"\[\d+(?:, \d+)*\]")
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
# A time or a rating, which mark a line as one event.
_EVENT_VALUE_PATTERN = re.compile(r"\d{9,}(\.\d+)?|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}.*|\d\d?:\d\d.*|\d\.\d")

UserSequence = tuple[str, list[str]]  # a user ID, and the user's item IDs from oldest to newest


class _ListRow(NamedTuple):
    """A row of a table with a column of lists."""

    row_number: int
    user: str
    items: list[str]
    target: str | None
    item_times: str | None  # the text of a list with the time of each item


def is_sequence_lines_file(source: DataSource, matcher: RoleMatcher) -> bool:
    """Return whether `source` is a .txt file of lines such as `user item item ...`, rather than a table."""
    if source.columns or get_format_suffix(source.path) != ".txt" or not source.path.is_file():
        return False
    with convert_read_errors(source), open_text(source.path, source.encoding) as file:
        lines = [line.strip() for line in itertools.islice(file, HEADER_SEARCH_LINES) if line.strip()]
    if not lines or any(re.search(r"[,;|\0]|::", line.split()[0]) for line in lines):
        return False
    has_header = any(matcher.count_matches(line.split(separator)) for line in lines for separator in (None, "\t"))
    has_unknown_header = not re.search(r"\d", lines[0]) and any(re.search(r"\d", line) for line in lines)
    is_event_log = len({len(line.split()) for line in lines}) == 1 and all(
        len(line.split()) > 2 and any(map(_EVENT_VALUE_PATTERN.fullmatch, line.split()[2:])) for line in lines
    )
    return not (has_header or has_unknown_header or is_event_log)


def read_sequence_lines(source: DataSource) -> Iterator[UserSequence]:
    """Read lines of a user followed by items. A user may have several lines only if every line has one item."""
    items_by_user: dict[str, list[str]] = {}
    has_long_line = False
    repeated_user = None
    with convert_read_errors(source), open_text(source.path, source.encoding) as file:
        for line in filter(str.strip, file):
            user, *remainder = line.split(maxsplit=1)
            items = _parse_list("".join(remainder).strip())
            has_long_line |= len(items) > 1
            if user in items_by_user:
                repeated_user = user
            if has_long_line and repeated_user is not None:
                raise InputError(
                    f"{source.path} has several lines that start with {format_value(repeated_user)}. Start each "
                    "sequence with its own user ID or, if each line is an event, pass the positions of its columns, "
                    "such as --column user=1 --column item=2 --column time=3."
                )
            items_by_user.setdefault(user, []).extend(items)
    log_info(f"{source.path}: each line is read as a user ID, followed by items from oldest to newest")
    yield from items_by_user.items()


def read_list_rows(table: Table, list_column: str, target_column: str | None) -> Iterator[UserSequence]:
    """Read a table whose `list_column` holds histories or, if `target_column` is None, entire sequences.

    Without a user column, each row is a sequence whose user ID is its row number.
    """
    path = table.source.path
    user_sql = table.resolve_id_column("user") if table.uses_role("user") else "n::VARCHAR"
    sort_key = SqlExpression("n")
    item_times_sql = "NULL"
    has_time = table.uses_role("time")
    if has_time:
        time_column = table.resolve_column("time")
        if table.holds_lists(time_column) and target_column is None:
            item_times_sql = time_column
        else:
            table.reject_empty_cells(time_column)
            sort_key = build_sort_key_sql(table, time_column)
    list_sql = list_column
    if table.get_column_type(list_column) in ("list", "array"):
        list_sql = f"to_json({list_column}::VARCHAR[])"  # DuckDB's own text does not quote an ID with a space

    cursor = table.db.execute(
        f"SELECT n, {user_sql}, {list_sql}, {target_column or 'NULL'}, {item_times_sql} FROM rows "
        f"ORDER BY min(n) OVER (PARTITION BY {user_sql}), {sort_key.sql}, n",
        sort_key.parameters,
    )
    records = itertools.chain.from_iterable(iter(lambda: cursor.fetchmany(FETCH_ROW_COUNT), []))
    rows = (_ListRow(number, user, _parse_list(text), target, times) for number, user, text, target, times in records)
    has_merged_rows = False
    for user, group in itertools.groupby(rows, attrgetter("user")):
        user_rows = list(group)
        if target_column:
            has_merged_rows |= len(user_rows) > 1
            yield user, _merge_histories(table, user_rows)
        elif item_times_sql != "NULL":
            yield user, _sort_by_item_times(table, user_rows)
        elif has_time or len(user_rows) == 1:
            yield user, [item for row in user_rows for item in row.items]
        else:
            raise InputError(
                f"{path}, data row {user_rows[1].row_number}: the user {format_value(user)} has several sequences. "
                f"Add a time column to concatenate them, or pass --column user={NO_COLUMN} to keep them separate."
            )
    if has_merged_rows:
        log_info(
            f"{path}: each user's rows are merged into one sequence, whose last target is for testing. "
            f"To evaluate on every row, pass --column user={NO_COLUMN}."
        )


def _parse_list(text: str | None) -> list[str]:
    """Return the elements of a JSON, Python or NumPy list, or of text with a separator. No code is evaluated."""
    if not text:
        return []
    if _INTEGER_LIST_PATTERN.fullmatch(text):  # the most common form, which this reads several times as fast as JSON
        return text[1:-1].split(", ")
    if text[0] + text[-1] in ("[]", "()"):
        if not text.startswith("['"):  # a Python list of strings, for which a JSON error would only cost time
            with suppress(ValueError, RecursionError):
                return ["" if element is None else str(element).strip() for element in _JSON_DECODER.decode(text)]
        return list(map("".join, _ELEMENT_PATTERN.findall(text[1:-1])))
    for separator in ",|;":
        if separator in text:
            return list(map(str.strip, text.split(separator)))
    return text.split()


def _merge_histories(table: Table, rows: list[_ListRow]) -> list[str]:
    """Return the sequence from which a user's (history, target) rows were cut. A history may be a sliding window."""
    for ordered_rows in (rows, rows[::-1]):  # some files list a user's newest target first
        sequence: list[str] = []
        for row in sorted(ordered_rows, key=lambda row: len(row.items)):
            if row.items[: len(sequence)] == sequence:
                sequence = list(row.items)
            elif row.items and sequence[-len(row.items) :] != row.items:
                break
            sequence.append(str(row.target))
        else:
            return sequence
    raise InputError(
        f"{table.source.path}, data row {rows[0].row_number}: the histories of the user {format_value(rows[0].user)} "
        f"do not continue each other. Pass --column user={NO_COLUMN} to read each row as a separate sequence, "
        f"or --column history={NO_COLUMN} to read each row as one event."
    )


def _sort_by_item_times(table: Table, rows: list[_ListRow]) -> list[str]:
    """Return the items of a user's rows in the order of their times, which are in parallel lists."""
    events: list[tuple[Decimal, str]] = []
    for row in rows:
        try:
            events += zip(map(Decimal, _parse_list(row.item_times)), row.items, strict=True)
            is_valid = all(time.is_finite() for time, _ in events[len(events) - len(row.items) :])
        except (InvalidOperation, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{table.source.path}, data row {row.row_number}: the list of times must have one number for each "
                f"item. If the items are ordered from oldest to newest, pass --column time={NO_COLUMN}."
            )
    return [item for _, item in sorted(events, key=itemgetter(0))]
