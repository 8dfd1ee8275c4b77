"""Validation and parsing of retrieval requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from genrec_deploy.core.errors import InputError, format_value, suggest_choices
from genrec_deploy.data.ids import convert_ids_to_strings
from genrec_deploy.data.requests.columns import RequestColumn, parse_column
from genrec_deploy.data.requests.parsing import MAX_LIST_LENGTH

# A batch without any of these takes a fast path.
OPTIONAL_FIELDS = frozenset(("id", "k", "exclude_seen", "exclude", "allow", "filter"))
REQUEST_FIELDS = ("history", "user", *sorted(OPTIONAL_FIELDS))
EXAMPLE_REQUEST = '{"history": ["17", "4"]}'


def parse_requests(requests: Sequence[Any]) -> tuple[list[RequestColumn], list[str]]:
    """Return each request's item IDs, which are not validated yet, and each request's user ID as a string.

    A request without a user gets "", which is never a known ID.

    Raises:
        InputError: A request is malformed. The message does not say which.
        TypeError: A user ID is neither a string nor an integer.
    """
    return _parse_histories(requests), _parse_user_ids(requests)


def _parse_histories(requests: Sequence[Any]) -> list[RequestColumn]:
    """Check the fields of each request, and return its history."""
    histories = []
    for request in requests:
        # Each `type` test is a fast path: `isinstance` is slow for an abstract class.
        if type(request) is not dict and not isinstance(request, Mapping):
            raise InputError(f"found {format_value(request)}, not a request such as {EXAMPLE_REQUEST}.")
        for field in request:
            if field not in REQUEST_FIELDS:
                raise InputError(f"unknown field {format_value(field)}. {suggest_choices(field, REQUEST_FIELDS)}")

        value = request.get("history")
        history = value if type(value) is list else parse_column(value)
        if history is None:
            problem = f"is {format_value(value)}" if "history" in request else "is missing"
            raise InputError(f'"history" {problem}. Give a list of item IDs, oldest first; it may be empty.')
        if len(history) > MAX_LIST_LENGTH:
            raise InputError(f"history has {len(history):,} items, and the limit is {MAX_LIST_LENGTH:,}.")
        histories.append(history)
    return histories


def _parse_user_ids(requests: Sequence[Mapping[str, Any]]) -> list[str]:
    return [
        "" if (user_id := request.get("user")) is None else convert_ids_to_strings([user_id])[0] for request in requests
    ]
