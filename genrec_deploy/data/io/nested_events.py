"""Flattens a table whose rows each hold a list of event objects, such as a file of sessions."""

import duckdb

from genrec_deploy.data.io.column_roles import RoleMatcher

SAMPLE_ROW_COUNT = 1000  # the number of rows in which the keys of JSON events are collected


def unnest_events(relation: duckdb.DuckDBPyRelation, matcher: RoleMatcher) -> tuple[duckdb.DuckDBPyRelation, list[str]]:
    """Return one row per event, and the column names: those of the enclosing row, and then the keys of an event.

    The relation is returned as it is if it has an item column, or unless exactly one column has events with items.
    """
    names = relation.columns
    if "item" not in matcher.role_aliases or matcher.find_columns(names, "item"):
        return relation, names
    keys_by_index = {index: _list_event_keys(relation, index) for index in range(len(names))}
    event_indices = [index for index, keys in keys_by_index.items() if matcher.find_columns(keys, "item")]
    if len(event_indices) != 1:
        return relation, names
    (event_index,) = event_indices
    keys = keys_by_index[event_index]

    # An event's own values take precedence over those of its row, such as the start time of a session.
    outer_indices = [index for index, name in enumerate(names) if index != event_index and name not in keys]
    if matcher.find_columns(keys, "time"):
        outer_indices = [index for index in outer_indices if not matcher.find_columns([names[index]], "time")]

    events_sql = f"#{event_index + 1}"
    if relation.types[event_index].id == "varchar":
        events_sql = f"json_extract({events_sql}, '$[*]')"
        pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for key in keys]
        function_name, arguments = "json_extract_string", pointers
    else:
        function_name, arguments = "struct_extract", keys
    outer_projections = [f"#{index + 1} AS outer{index}" for index in outer_indices]
    events = relation.project(", ".join([*outer_projections, f"unnest({events_sql}) AS event"]))

    columns = [duckdb.ColumnExpression(f"outer{index}") for index in outer_indices]
    for index, argument in enumerate(arguments):
        event = duckdb.ColumnExpression("event")
        value = duckdb.FunctionExpression(function_name, event, duckdb.ConstantExpression(argument))
        columns.append(value.alias(f"inner{index}"))
    return events.project(*columns), [names[index] for index in outer_indices] + keys


def _list_event_keys(relation: duckdb.DuckDBPyRelation, column_index: int) -> list[str]:
    """Return the keys of the objects in a column of lists, or no key for any other column."""
    column_type = relation.types[column_index]
    if column_type.id == "list":
        element_type = column_type.child
        return [name for name, _ in element_type.children] if element_type.id == "struct" else []
    if column_type.id != "varchar":
        return []
    sample = relation.limit(SAMPLE_ROW_COUNT).project(f"#{column_index + 1} AS cell")
    key_lists = sample.project("CASE WHEN json_valid(cell) THEN flatten(json_keys(cell, '$[*]')) END").fetchall()
    return list(dict.fromkeys(key for (keys,) in key_lists for key in keys or ()))
