"""Reads each user's items in time order, from a JSON document, a log of events, or a log with lists of items."""

import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.ids import convert_ids_to_strings
from genrec_deploy.data.io.column_roles import NO_COLUMN, RoleAliases, RoleMatcher, normalize_column_name
from genrec_deploy.data.io.documents import is_json_document, read_json_source
from genrec_deploy.data.io.id_columns import check_distinct_ids
from genrec_deploy.data.source import DataSource

if TYPE_CHECKING:
    from genrec_deploy.data.io.tables import Table

_ITEM_ALIASES = ("item", "itemid", "iid", "productid", "parentasin", "asin", "movieid", "videoid", "articleid", "sku")
COLUMN_ALIASES = {
    "user": ("user", "userid", "uid", "customerid", "reviewerid", "visitorid", "sessionid", "session"),
    "item": (*_ITEM_ALIASES, "aid", "targetitem", "targetitemid", "targetid", "nextitem", "target"),
    "time": ("time", "timestamp", "ts", "timems", "eventtime", "unixreviewtime", "datetime", "createdat", "date"),
    "history": ("history", "historyitemid", "historyitemids", "historyitems", "itemhistory", "itemidlist", "previtems"),
    # In a log of events these names can mean a counter, so they apply only to a table with no item column.
    "sequence": ("sequence", "itemsequence", "itemseq", "sequenceitemids", "itemids", "items", "seq"),
}
ITEM_COLUMN_ALIASES = (*_ITEM_ALIASES, "id")  # for a table with one row per item


@dataclass(frozen=True)
class Sequences:
    """The event sequences of all users, concatenated. Users and items are in order of first appearance in the file."""

    users: list[str]  # the distinct user IDs
    items: list[str]  # the distinct item IDs
    events: np.ndarray  # (events,), indices into `items`, grouped by user and oldest first
    lengths: np.ndarray  # (users,), the event count of each user
    lengths_at_cutoff: np.ndarray | None = None  # (users,), the count at or before `DataSource.split_at`, if it is set


def read_sequences(source: DataSource) -> Sequences:
    """Read a JSON object that maps each user to a list of items, or a log in any supported format.

    Raises:
        InputError: If the file is malformed or has no events, or `source.split_at` does not apply to it.
    """
    if is_json_document(source.path):
        _check_no_cutoff(source)
        return _encode_sequences(source, _read_json_sequences(source))
    return _read_log_sequences(source)


def _check_no_cutoff(source: DataSource, hint: str = "Use a log with one event and its time in each row") -> None:
    """Raise InputError if `source`, which is not a log of events, has a cutoff time."""
    if source.split_at:
        raise InputError(
            f"{source.path} has no times for single events, so it cannot be split at {source.split_at}. "
            f"{hint}, or pass --split-at last."
        )


def _encode_sequences(source: DataSource, user_sequences: Iterable[tuple[str, list[str]]]) -> Sequences:
    """Concatenate the item IDs of each distinct user, as indices into the distinct items."""
    item_indices: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    events = array("q")
    lengths = {}
    for user, item_ids in user_sequences:
        events.extend(map(item_indices.__getitem__, item_ids))
        lengths[user] = len(item_ids)
    if not events:
        raise InputError(f"{source.path} has users but no items.")
    return Sequences(list(lengths), list(item_indices), np.asarray(events), np.array(list(lengths.values())))


def _read_json_sequences(source: DataSource) -> Iterator[tuple[str, list[str]]]:
    """Read `{"user": ["item", ...], ...}`, whose lists are oldest first."""
    for user, items in read_json_source(source, '{"user": ["item", ...], ...}').items():
        try:
            if not isinstance(items, list):
                raise TypeError(f"found {format_value(items)}, not a list of items")
            yield user, convert_ids_to_strings(items)
        except TypeError as error:
            raise InputError(f"{source.path}, user {format_value(user)}: {error}.") from None


def _build_role_aliases(source: DataSource) -> RoleAliases:
    """Return `COLUMN_ALIASES`, in which an item column such as `item_sid` selects the history `history_item_sid`."""
    if "item" not in source.columns:
        return COLUMN_ALIASES
    return {**COLUMN_ALIASES, "history": (f"history{source.columns['item']}", *COLUMN_ALIASES["history"])}


def _read_log_sequences(source: DataSource) -> Sequences:
    """Read a file of sequence lines, or a table whose columns determine whether a row is an event or has a list."""
    # These modules import DuckDB, which serving does not need.
    from genrec_deploy.data.io.tables import open_table
    from genrec_deploy.data.sequence_lists import is_sequence_lines_file, read_list_rows, read_sequence_lines

    role_aliases = _build_role_aliases(source)
    if is_sequence_lines_file(source, RoleMatcher(role_aliases, source.columns)):
        _check_no_cutoff(source)
        sequences = _encode_sequences(source, read_sequence_lines(source))
        check_distinct_ids(sequences.users, str(source.path), from_lists=False)
        check_distinct_ids(sequences.items, str(source.path), from_lists=True)
        return sequences

    with open_table(source, role_aliases, materialize=True) as table:
        list_column = _find_list_column(table)
        if list_column is None:
            return _read_event_rows(table)
        target_column = None
        if "sequence" not in source.columns and table.uses_role("item") and table.resolve_column("item") != list_column:
            _check_no_cutoff(source, f"Pass --column history={NO_COLUMN} to read each row as one event")
            target_column = table.resolve_id_column("item")
        _check_no_cutoff(source)
        sequences = _encode_sequences(source, read_list_rows(table, list_column, target_column))
        location = f"{source.path}: column {format_value(table.get_column_name(list_column))}"
        check_distinct_ids(sequences.items, location, from_lists=True)
        return sequences


def _find_list_column(table: "Table") -> str | None:
    """Return the SQL name of the column of histories or of sequences, or None if each row is one event."""
    if "sequence" in table.source.columns and table.uses_role("sequence"):
        return table.resolve_column("sequence")
    if table.uses_role("history"):
        history_column = table.resolve_column("history")
        role_column_count = sum(map(table.uses_role, ("user", "time", "history")))
        if not table.uses_role("item") and len(table.column_names) > role_column_count:
            raise InputError(
                f"{table.source.path} has the history column {format_value(table.get_column_name(history_column))}, "
                "and no column for the item that follows it. Pass --column item=NAME or, if the histories are entire "
                "sequences, name their column with --column sequence=NAME."
            )
        return history_column
    if not table.uses_role("item"):
        return table.resolve_column("sequence") if table.uses_role("sequence") else None
    item_column = table.resolve_column("item")
    if table.holds_lists(item_column):
        return item_column
    if "item" not in table.source.columns and normalize_column_name(table.get_column_name(item_column)) == "target":
        raise InputError(
            f"{table.source.path} has no history, so its column 'target' could be a label. Pass --column item=NAME."
        )

    for name in table.column_names:
        if "history" not in table.source.columns and re.search("^hist|history", normalize_column_name(name)):
            log_info(
                f"{table.source.path}: column {format_value(name)} is not read. "
                "If it lists the items before each row's item, name it with --column history=NAME."
            )
    return None


def _read_event_rows(table: "Table") -> Sequences:
    """Read a table with one row per event. A user's events with equal times keep their order in the file."""
    from genrec_deploy.data.io.timestamps import SqlExpression, build_cutoff_filter, build_sort_key_sql

    source = table.source
    user_column = table.resolve_id_column("user")
    item_column = table.resolve_id_column("item")
    time_column = table.resolve_column("time")
    table.reject_empty_cells(time_column)
    sort_key = build_sort_key_sql(table, time_column)
    if source.split_at:
        cutoff_filter = build_cutoff_filter(table, time_column, source.split_at)
    else:
        cutoff_filter = SqlExpression("true")

    db = table.db
    for table_name, column in (("users", user_column), ("items", item_column)):
        db.execute(
            f"CREATE TABLE {table_name} AS SELECT {column} AS id, count(*) AS event_count, "
            f"count(*) FILTER ({cutoff_filter.sql}) AS event_count_at_cutoff, "
            "(row_number() OVER (ORDER BY min(n)) - 1)::INTEGER AS id_index "
            f"FROM rows GROUP BY {column}",
            cutoff_filter.parameters,
        )
    users = db.execute("SELECT id, event_count, event_count_at_cutoff FROM users ORDER BY id_index").fetchnumpy()
    items = db.execute("SELECT id FROM items ORDER BY id_index").fetchnumpy()
    events = db.execute(
        "SELECT items.id_index FROM rows "
        f"JOIN users ON {user_column} = users.id JOIN items ON {item_column} = items.id "
        f"ORDER BY users.id_index, {sort_key.sql}, n",
        sort_key.parameters,
    ).fetchnumpy()
    return Sequences(
        users=users["id"].tolist(),
        items=items["id"].tolist(),
        events=np.asarray(events["id_index"]),
        lengths=np.asarray(users["event_count"]),
        lengths_at_cutoff=np.asarray(users["event_count_at_cutoff"]) if source.split_at else None,
    )
