"""Parses the optional fields of a retrieval request: its `k` and its filters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from genrec_deploy.core.errors import InputError, format_value, suggest_choices
from genrec_deploy.data.requests.columns import RequestColumn, convert_to_list, parse_column
from genrec_deploy.retrieval.catalog.attributes import AttributeFilter, ItemAttributes, normalize_value
from genrec_deploy.retrieval.inference.filters import RequestFilter

FILTER_FIELDS = ("exclude", "allow", "filter")
MAX_FILTER_LIST_LENGTH = 100_000  # of "exclude", of "allow", and of an attribute's values


def check_k(k: object, beam_width: int, name: str = "k") -> None:
    """Raise InputError unless `k` is an integer from 1 to `beam_width`. `name` is its name in the message."""
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < 1:
        raise InputError(f"{name} is {format_value(k)}. Give an integer from 1 to {beam_width}.")
    if k > beam_width:
        raise InputError(
            f"{name} is {k}, which exceeds this model's beam width of {beam_width}. "
            f"Use a smaller {name} or a larger --beam."
        )


def parse_filter(
    request: Mapping[str, Any], history: RequestColumn, exclude_seen: bool, attributes: ItemAttributes | None
) -> RequestFilter:
    """Return the filter of `request`, whose own "exclude_seen" overrides the argument. A None field is absent.

    Raises:
        InputError: A field is malformed, or names an attribute that `attributes` lacks.
    """
    if (value := request.get("exclude_seen")) is not None:
        if type(value) is not bool:
            raise InputError(f"exclude_seen is {format_value(value)}. Pass true or false.")
        exclude_seen = value
    id_lists = (_parse_id_list(request, "exclude"), history if exclude_seen else None)
    excluded = [ids for ids in id_lists if ids is not None and len(ids)]
    allowed = _parse_id_list(request, "allow")
    return RequestFilter(excluded, allowed, _parse_attributes(request.get("filter"), attributes))


def _parse_id_list(request: Mapping[str, Any], field: str) -> RequestColumn | None:
    value = request.get(field)
    if value is None:
        return None
    ids = _parse_list(value, f'"{field}"')
    if ids is None:
        raise InputError(f'"{field}" is {format_value(value)}. Give a list of item IDs.')
    return ids


def _parse_list(value: object, title: str) -> RequestColumn | None:
    """Return a list, an array or a set as a column, and None for anything else."""
    column = list(value) if isinstance(value, set | frozenset) else parse_column(value)
    if column is not None and len(column) > MAX_FILTER_LIST_LENGTH:
        raise InputError(f"{title} has {len(column):,} entries, and the limit is {MAX_FILTER_LIST_LENGTH:,}.")
    return column


def _parse_attributes(conditions: object, attributes: ItemAttributes | None) -> AttributeFilter:
    if conditions is None:
        return frozenset()
    if not isinstance(conditions, Mapping):
        raise InputError(f'"filter" is {format_value(conditions)}. Give an object such as {{"genre": ["Drama"]}}.')
    parsed_conditions = []
    for name, value in conditions.items():
        if attributes is None:
            raise InputError('this model has no attributes for "filter". Add them with `catalog --attributes`.')
        if name not in attributes.names:
            raise InputError(f"unknown attribute {format_value(name)}. {suggest_choices(name, attributes.names)}")
        column = _parse_list(value, f"the attribute {format_value(name)}")
        values = [value] if column is None else convert_to_list(column)
        parsed_conditions.append((name, frozenset([_parse_value(name, element) for element in values])))
    return frozenset(parsed_conditions)


def _parse_value(name: str, value: object) -> str:
    if not isinstance(value, str | int | float | np.number | np.bool_):
        raise InputError(
            f"the attribute {format_value(name)} has the value {format_value(value)}. "
            "Give a string, a number, true or false, or a list of those."
        )
    return normalize_value(str(value))
