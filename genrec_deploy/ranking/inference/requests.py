"""Validates ranking requests and encodes them as rows of the embedding tables. It does not import torch.

A `location` parameter names a part of the request in error messages, such as "history.time".
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from genrec_deploy.core.errors import InputError, format_value, suggest_choices
from genrec_deploy.data.ids import convert_ids_to_strings
from genrec_deploy.data.requests.columns import (
    RequestColumn,
    concat_as_list,
    convert_to_int64,
    convert_to_list,
    parse_column,
    select_values,
)
from genrec_deploy.data.requests.parsing import MAX_LIST_LENGTH, check_request_id
from genrec_deploy.data.source import MAX_TIMESTAMP_SECONDS, MIN_TIMESTAMP_SECONDS
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import (
    CANDIDATE_COUNT_COLUMN,
    CANDIDATE_FEATURE_KINDS,
    EVENT_COUNT_COLUMN,
    EVENT_FEATURE_KINDS,
    FIRST_PROFILE_COLUMN,
    MISSING_ROW,
    UNKNOWN_ROW,
    Feature,
    FeatureKind,
    FeatureSchema,
)
from genrec_deploy.ranking.data.features import Batch, bucketize_values, normalize_category
from genrec_deploy.ranking.data.pooled_values import append_embeddings
from genrec_deploy.ranking.inference.pooled_requests import PooledEncoder
from genrec_deploy.ranking.inference.response_warnings import ResponseWarnings

REQUEST_FIELDS = ("history", "profile", "time", "candidates", "id")
EXAMPLE_REQUEST = '{"history": ["17", "4"], "candidates": ["9", "12"]}'
LABEL_VALUES = frozenset({0, 1, None})
NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_, type(None))
MAX_UNVECTORIZED_COUNT = 256  # in a longer column of numbers, further NumPy calls cost less than they save

Columns = Mapping[str, RequestColumn]  # column name -> one value per item


@dataclass(frozen=True)
class EncodedPrefix:
    """The embedding rows of a request's history and profile."""

    events: np.ndarray  # (events, 1 + event features)
    profile: list[int]  # one row per profile feature


@dataclass(frozen=True)
class EncodedCandidates:
    """The IDs and the embedding rows of a request's candidates."""

    items: list[str]
    rows: np.ndarray  # (candidates, 1 + candidate features)


class ParsedRequest(NamedTuple):
    """A request whose columns have valid names and lengths. No value is validated yet."""

    history: Columns
    time: Any
    profile: Any
    candidates: Columns


class EncodedBatch(NamedTuple):
    """The model's inputs for a batch of requests, and what each response needs besides its scores."""

    inputs: Batch
    candidate_ids: list[list[str]]
    warnings: list[ResponseWarnings]


class TokenLayout:
    """The columns of the embedding rows of a history's events or of the candidates. Column 0 is the item's.

    Attributes:
        field_name: "history" or "candidates".
        features: The feature of each column after the first.
        pooled_names: The features whose embeddings follow those columns.
        column_names: The names of the columns that a request may have.
        default_row: (1, columns), each feature's missing row.
        default_labels: For each feature that the item table lacks, by name, its entry in a response's "defaulted".
    """

    def __init__(self, field_name: str, schema: FeatureSchema, kinds: Sequence[FeatureKind]) -> None:
        self.field_name = field_name
        self.features = features = schema.get_features(*kinds)
        pooled_features = schema.get_pooled_features(*kinds)
        all_features = [*features, *pooled_features]
        self.pooled_names = {feature.name for feature in pooled_features}
        self.column_names = dict.fromkeys(["item", *(feature.name for feature in all_features)])
        self.default_row = np.array([[0, *(feature.offset + MISSING_ROW for feature in features)]], np.int32)
        prefix = "" if field_name == "candidates" else f"{field_name}."
        self.default_labels = {
            feature.name: prefix + feature.name for feature in all_features if feature.kind not in ("item", "rate")
        }


class RequestEncoder:
    """Encodes requests with a model's tables, and records unknown and missing values in `warnings`.

    Each column is encoded in one pass over all the requests of a batch. The methods raise InputError for an invalid
    request, without its index. The message is exact only for a single request, so use `check_request` to report one.
    """

    def __init__(self, tables: FeatureTables, max_history: int) -> None:
        schema = tables.schema
        self.tables = tables
        self.max_history = max_history
        self.pooled_encoder = PooledEncoder(tables)
        self.event_layout = TokenLayout("history", schema, EVENT_FEATURE_KINDS)
        self.candidate_layout = TokenLayout("candidates", schema, CANDIDATE_FEATURE_KINDS)
        self.profile_features = schema.get_features("profile")
        self.pooled_profile_features = schema.get_pooled_features("profile")
        self.profile_names = dict.fromkeys(feature.name for feature in schema.all_features if feature.kind == "profile")
        missing_profile = [feature.offset + MISSING_ROW for feature in self.profile_features]
        self.default_request_row = np.array([[0] * FIRST_PROFILE_COLUMN + missing_profile], np.int64)

    def parse_request(self, request: Any) -> ParsedRequest:
        """Check the fields and the columns of an unvalidated request."""
        history = self._parse_history(request)
        candidates = _parse_columns(request.get("candidates"), self.candidate_layout)
        return ParsedRequest(history, request.get("time"), request.get("profile"), candidates)

    def check_request(self, request: Any) -> None:
        """Raise InputError for the first invalid part of `request`, if it has one."""
        self.encode_prefix(request, ResponseWarnings())
        self.encode_candidates(request.get("candidates"), ResponseWarnings())

    def encode_batch(self, requests: Sequence[ParsedRequest]) -> EncodedBatch:
        """Encode the profile, the newest `max_history` events and the candidates of at least one request."""
        warnings = [ResponseWarnings() for _ in requests]
        request_rows, events = self._encode_prefixes(requests, warnings)
        candidate_ids, candidates = self._encode_candidate_lists([request.candidates for request in requests], warnings)
        request_rows[:, CANDIDATE_COUNT_COLUMN] = list(map(len, candidate_ids))
        return EncodedBatch(Batch.from_ragged(request_rows, events, candidates), candidate_ids, warnings)

    def encode_prefix(self, request: Any, warnings: ResponseWarnings) -> EncodedPrefix:
        """Encode the profile and the newest `max_history` events of an unvalidated request."""
        history = self._parse_history(request)
        parsed_request = ParsedRequest(history, request.get("time"), request.get("profile"), candidates={})
        request_rows, events = self._encode_prefixes([parsed_request], [warnings])
        return EncodedPrefix(events, request_rows[0, FIRST_PROFILE_COLUMN:].tolist())

    def encode_candidates(self, candidates: Any, warnings: ResponseWarnings) -> EncodedCandidates:
        """Encode the unvalidated "candidates" field of a request."""
        (items,), rows = self._encode_candidate_lists([_parse_columns(candidates, self.candidate_layout)], [warnings])
        return EncodedCandidates(items, rows)

    def _parse_history(self, request: Any) -> Columns:
        """Check the fields of `request`, and return the columns of its history."""
        if type(request) is not dict and not isinstance(request, Mapping):  # the first test is the fast path
            raise InputError(f"found {format_value(request)}, not a request such as {EXAMPLE_REQUEST}.")
        _check_names(request, REQUEST_FIELDS, "field")
        check_request_id(request)
        return _parse_columns(request.get("history"), self.event_layout)

    def _encode_prefixes(
        self, requests: Sequence[ParsedRequest], warnings: Sequence[ResponseWarnings]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `Batch.requests` without the candidate counts, and the embedding rows of all events."""
        histories = _replace_times_with_ages(requests)
        for i, history in enumerate(histories):
            if len(history["item"]) > self.max_history:
                histories[i] = {name: values[-self.max_history :] for name, values in history.items()}
        events = self._encode_tokens(histories, self.event_layout, warnings)
        request_rows = self._encode_profiles([request.profile for request in requests], warnings)
        request_rows[:, EVENT_COUNT_COLUMN] = [len(history["item"]) for history in histories]
        return request_rows, events

    def _encode_candidate_lists(
        self, candidate_lists: Sequence[Columns], warnings: Sequence[ResponseWarnings]
    ) -> tuple[list[list[str]], np.ndarray]:
        """Return each request's candidate IDs, and the embedding rows of all candidates."""
        rows = self._encode_tokens(candidate_lists, self.candidate_layout, warnings)
        return [convert_ids_to_strings(convert_to_list(columns["item"])) for columns in candidate_lists], rows

    def _encode_profiles(self, profiles: list[Any], warnings: Sequence[ResponseWarnings]) -> np.ndarray:
        """Return `Batch.requests` with counts of 0. Each of `profiles` is unvalidated, and may be None."""
        provided_names: set[str] = set()
        for i, profile in enumerate(profiles):
            if profile is None:
                profiles[i] = profile = {}
            elif type(profile) is not dict and not isinstance(profile, Mapping):
                raise InputError(
                    f'"profile" is {format_value(profile)}. Give an object, with a value for each feature.'
                )
            _check_names(profile, self.profile_names, "profile feature")
            provided_names.update(profile)
            for name in self.profile_names:
                if name not in profile:
                    warnings[i].defaulted[name] = None

        rows = self.default_request_row.repeat(len(profiles), 0)
        lengths = [1] * len(profiles)
        for column_index, feature in enumerate(self.profile_features, FIRST_PROFILE_COLUMN):
            if feature.name in provided_names:
                columns = [[profile[feature.name]] if feature.name in profile else () for profile in profiles]
                self._encode_feature(feature, columns, "profile", warnings, rows[:, column_index], lengths)
        if self.pooled_profile_features:
            return append_embeddings(rows, self.pooled_encoder.embed_profiles(profiles, warnings))
        return rows

    def _encode_tokens(
        self, token_lists: Sequence[Columns], layout: TokenLayout, warnings: Sequence[ResponseWarnings]
    ) -> np.ndarray:
        """Return the embedding rows (tokens, 1 + features) of the requests' histories or candidates, concatenated."""
        item_columns = [columns["item"] for columns in token_lists]
        try:
            # -1 selects the tables' last row, for an unknown item.
            item_indices = self.tables.ids.find_column_rows(item_columns)
        except TypeError as error:
            raise InputError(f"{layout.field_name}.item: {error}.") from None
        for i, items in select_values(item_columns, item_indices < 0):
            warnings[i].unknown |= dict.fromkeys(convert_ids_to_strings(items))
        if layout is self.candidate_layout and self.tables.withdrawn is not None:
            for i, items in select_values(item_columns, self.tables.withdrawn.take(item_indices)):
                warnings[i].withdrawn |= dict.fromkeys(convert_ids_to_strings(items))

        rows = layout.default_row.repeat(len(item_indices), 0)
        stored_rows = self.tables.item_rows.take(item_indices, 0)
        rows[:, : stored_rows.shape[1]] = stored_rows

        provided_names: set[str] = set()
        for columns, request_warnings in zip(token_lists, warnings, strict=True):
            if len(columns["item"]):
                provided_names.update(columns)
                for name, label in layout.default_labels.items():
                    if name not in columns:
                        request_warnings.defaulted[label] = None
        # A request's column also overrides the item table, so that a new item can supply its features.
        if len(provided_names) > 1:
            lengths = list(map(len, item_columns))
            for column_index, feature in enumerate(layout.features, 1):
                if feature.name in provided_names:
                    values = [columns.get(feature.name, ()) for columns in token_lists]
                    self._encode_feature(feature, values, layout.field_name, warnings, rows[:, column_index], lengths)
        if layout.pooled_names:
            embeddings = self.pooled_encoder.embed_tokens(token_lists, item_indices, layout.field_name, warnings)
            return append_embeddings(rows, embeddings)
        return rows

    def _encode_feature(
        self,
        feature: Feature,
        columns: Sequence[RequestColumn],
        field_name: str,
        warnings: Sequence[ResponseWarnings],
        output: np.ndarray,
        lengths: Sequence[int],
    ) -> None:
        """Write the row of the feature embedding table for each value into `output`.

        `output` has `lengths[i]` entries for request i. They are unchanged if `columns[i]` is empty.
        """
        location = f"{field_name}.{feature.name}"
        rows: np.ndarray | list[int]
        if feature.edges is not None:
            numbers = _parse_numbers(columns, location)
            if feature.kind == "action":
                _check_labels(columns, numbers, location)
            rows = bucketize_values(feature, numbers)
        else:
            try:
                rows = self.tables.vocabularies.encode_values(feature, concat_as_list(columns))
            except TypeError as error:
                raise InputError(f"{location}: {error}.") from None
            unknown_row = feature.offset + UNKNOWN_ROW
            if unknown_row in rows:
                for i, values in select_values(columns, np.equal(rows, unknown_row)):
                    unknown_values = warnings[i].unknown_values.setdefault(feature.name, {})
                    unknown_values |= dict.fromkeys(map(normalize_category, values))

        if len(rows) == len(output):
            output[:] = rows
        else:
            output[np.repeat([len(column) > 0 for column in columns], lengths)] = rows


def _check_names(provided: Mapping[Any, Any], known_names: Collection[str], description: str) -> None:
    """Reject a key of `provided` that is not in `known_names`. `description` says what the keys are."""
    for name in provided:
        if name not in known_names:
            hint = suggest_choices(name, known_names) if known_names else "The model has none."
            raise InputError(f"unknown {description} {format_value(name)}. {hint}")


def _check_labels(columns: Sequence[RequestColumn], numbers: np.ndarray, location: str) -> None:
    """Reject a value of `columns` that is not 0, 1 or None. `numbers` holds them all, with NaN for None."""
    if len(numbers) > MAX_UNVECTORIZED_COUNT and ((numbers == 0) | (numbers == 1)).all():
        return
    values = concat_as_list(columns)
    if not LABEL_VALUES.issuperset(values):
        invalid_value = next(value for value in values if value not in LABEL_VALUES)
        raise InputError(
            f"{location}: {format_value(invalid_value)} is not a label. Give 0 or 1, or null if it is not known."
        )


def _parse_columns(value: Any, layout: TokenLayout) -> Columns:
    """Return the history or the candidates as columns of equal length. A list of IDs becomes the "item" column."""
    field_name = layout.field_name
    items = None if type(value) is dict else parse_column(value)
    if items is not None:
        _check_length(items, field_name)
        return {"item": items}
    if type(value) is not dict and not isinstance(value, Mapping):
        problem = "is missing" if value is None else f"is {format_value(value)}"
        raise InputError(
            f'"{field_name}" {problem}. Give a list of item IDs, or lists by name, as in {{"item": [...]}}.'
        )
    _check_names(value, layout.column_names, f"{field_name} column")
    if value and "item" not in value:
        raise InputError(f'"{field_name}" has no "item" column.')

    columns: dict[str, Any] = {"item": [], **value}  # "item" is validated first: the others are compared with it
    for name, values in columns.items():
        is_matrix = type(values) is np.ndarray and values.ndim == 2 and name in layout.pooled_names
        columns[name] = column = list(values) if is_matrix else parse_column(values)
        if column is None:
            raise InputError(f"{field_name}.{name} is {format_value(values)}. Give a list, with a value for each item.")
        if name == "item":
            _check_length(column, field_name)
        elif len(column) != len(columns["item"]):
            raise InputError(
                f"{field_name}.{name} has {len(column)} values, and {field_name}.item has {len(columns['item'])}. "
                "Give one value per item."
            )
    return columns


def _check_length(items: RequestColumn, field_name: str) -> None:
    if len(items) > MAX_LIST_LENGTH:
        raise InputError(f"{field_name} has {len(items):,} items, and the limit is {MAX_LIST_LENGTH:,}.")


def _parse_numbers(columns: Sequence[RequestColumn], location: str) -> np.ndarray:
    """Return the concatenation of `columns` in fp64, with NaN for None. At least one of them is not empty."""
    if np.ndarray in map(type, columns) and all(type(column) is np.ndarray for column in filter(len, columns)):
        return np.concatenate([column for column in columns if len(column)], dtype=np.float64)
    values = concat_as_list(columns)
    integers = convert_to_int64(values) if len(values) > MAX_UNVECTORIZED_COUNT else None
    if integers is not None:
        return integers.astype(np.float64)
    for value_type in set(map(type, values)):
        if not issubclass(value_type, NUMBER_TYPES):
            invalid_value = next(value for value in values if type(value) is value_type)
            raise InputError(f"{location}: {format_value(invalid_value)} is not a number.")
    try:
        return np.fromiter(values, np.float64, len(values))
    except OverflowError:
        raise InputError(f"{location}: a number is too large.") from None


def _parse_timestamps(columns: Sequence[RequestColumn], location: str) -> np.ndarray:
    """Return the concatenation of `columns` as integer seconds since 1970."""
    timestamps = _parse_numbers(columns, location)
    is_in_range = (timestamps >= MIN_TIMESTAMP_SECONDS) & (timestamps < MAX_TIMESTAMP_SECONDS)
    if np.count_nonzero(is_in_range) < len(timestamps):
        invalid_value = concat_as_list(columns)[int(is_in_range.argmin())]
        raise InputError(f"{location}: {format_value(invalid_value)} is not a plausible time. Give seconds since 1970.")
    return timestamps.astype(np.int64)


def _replace_times_with_ages(requests: Sequence[ParsedRequest]) -> list[Columns]:
    """Validate all times, and return the histories with the seconds from each event to its request as "time"."""
    histories = [request.history for request in requests]
    request_times = [request.time for request in requests if request.time is not None]
    if request_times:
        _parse_timestamps([request_times], '"time"')
    indices = [i for i, history in enumerate(histories) if len(history.get("time", ()))]
    if not indices:
        return histories

    time_columns = [histories[i]["time"] for i in indices]
    timestamps = _parse_timestamps(time_columns, "history.time")
    if any(requests[i].time is None for i in indices):
        raise InputError('the history has times, and the request has none. Give its "time", in seconds since 1970.')
    lengths = list(map(len, time_columns))
    ends = list(accumulate(lengths))
    is_decreasing = timestamps[1:] < timestamps[:-1]
    for end in ends[:-1]:
        is_decreasing[end - 1] = False  # this pair of events spans two requests
    if np.count_nonzero(is_decreasing):
        event_number = is_decreasing.argmax() + 2  # the second event of the pair, counted from 1
        raise InputError(f"history.time decreases at event {event_number}. Give the history oldest first.")

    for i, length, end in zip(indices, lengths, ends, strict=True):
        ages = int(requests[i].time) - timestamps[end - length : end]
        if ages[-1] < 0:
            raise InputError(
                f'the last event is {-ages[-1]:,} s after the request. Give only events up to the request\'s "time".'
            )
        histories[i] = {**histories[i], "time": ages}
    return histories
