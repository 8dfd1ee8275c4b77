"""Encodes raw feature values as embedding rows, for impression logs and for requests. It does not import torch."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, get_args

import numpy as np

from genrec_deploy.core.errors import format_value
from genrec_deploy.ranking.config import (
    CANDIDATE_COUNT_COLUMN,
    EVENT_COUNT_COLUMN,
    FIRST_VALUE_ROW,
    MISSING_ROW,
    UNKNOWN_ROW,
    Feature,
    FeatureKind,
    FeatureSchema,
    PooledFeature,
)

AGE_EDGES = sorted({int(2 ** (step / 2)) for step in range(57)})  # seconds; two buckets per doubling, up to 8 years
ACTION_EDGES = (1,)  # one bucket for the label 0, and one for 1
EDGE_CACHE_SIZE = 1024  # in numeric features
INTEGRAL_FLOAT_PATTERN = re.compile(r"-?\d+(?=\.0+$)")  # matches the "7" of "7.0"

# In a longer column, each distinct category is normalized only once.
MAX_UNDEDUPLICATED_VALUE_COUNT = 32
DEDUPLICATED_TYPES = frozenset({str, int, type(None)})  # others can be equal with different texts, as 1 and True are

# Tracing assumes that every dynamic axis has at least this size. A batch size of 1 is the only tested exception.
MIN_PADDED_LENGTH = 2


def normalize_category(value: object) -> str:
    """Return the canonical text of a categorical value.

    7, 7.0 and "7.0" become "7". True and "TRUE" become "true". None and NaN become "", which means missing.

    Raises:
        TypeError: `value` is not a string, a number or None.
    """
    if value is None or value != value:
        return ""
    if not isinstance(value, str | int | float | np.number | np.bool_):
        raise TypeError(f"{format_value(value)} is not a category: give text, a number, or null")
    text = str(value).strip()
    integer_match = INTEGRAL_FLOAT_PATTERN.match(text)
    if integer_match:
        return integer_match[0]
    return text.lower() if text.lower() in ("true", "false") else text


def build_numeric_feature(name: str, kind: FeatureKind, edges: Sequence[float]) -> Feature:
    """Return a feature with the buckets that the increasing `edges` delimit. `build_schema` assigns its offset."""
    return Feature(name=name, kind=kind, values=len(edges) + 1, edges=tuple(edges))


def build_schema(embedded_item_count: int, labels: Sequence[str], features: Iterable[Feature]) -> FeatureSchema:
    """Add an action feature per label and the age feature, sort by kind, and assign consecutive embedding rows."""
    action_features = [build_numeric_feature(label, "action", ACTION_EDGES) for label in labels]
    age_feature = build_numeric_feature("time", "age", AGE_EDGES)
    kind_order = get_args(FeatureKind)
    all_features = [*features, *action_features, age_feature]
    all_features.sort(key=lambda feature: (isinstance(feature, PooledFeature), kind_order.index(feature.kind)))

    schema_features = []
    offset = 0
    for feature in all_features:
        schema_feature = feature.model_copy(update={"offset": offset})
        schema_features.append(schema_feature)
        offset = schema_feature.end
    pooled = tuple(feature for feature in schema_features if isinstance(feature, PooledFeature))
    unpooled = tuple(feature for feature in schema_features if not isinstance(feature, PooledFeature))
    return FeatureSchema(items=embedded_item_count, features=unpooled, pooled=pooled)


_get_edge_array = lru_cache(EDGE_CACHE_SIZE)(np.array)  # converting the edges takes longer than searching a few numbers


def bucketize_values(feature: Feature, numbers: np.ndarray) -> np.ndarray:
    """Return the embedding row of each number's bucket. NaN gets the feature's missing row."""
    rows = _get_edge_array(feature.edges).searchsorted(numbers, "right") + (feature.offset + FIRST_VALUE_ROW)
    rows[np.isnan(numbers)] = feature.offset + MISSING_ROW
    return rows


@dataclass(frozen=True)
class Vocabularies:
    """The known values of each categorical or multi-valued feature in `schema`."""

    schema: FeatureSchema
    values: Mapping[str, list[str]]  # feature name -> normalized values, in the order of their embedding rows

    @cached_property
    def _row_indexes(self) -> dict[str, dict[str, int]]:
        """For each categorical feature, the embedding row of each normalized value."""
        indexes = {}
        for feature in self.schema.all_features:
            if feature.edges is None and feature.name in self.values:
                first_row = feature.offset + FIRST_VALUE_ROW
                value_rows = {value: row for row, value in enumerate(self.values[feature.name], first_row)}
                indexes[feature.name] = {"": feature.offset + MISSING_ROW} | value_rows
        return indexes

    def encode_values(self, feature: Feature, values: Sequence[Any]) -> list[int]:
        """Return the embedding row of each value. A value outside the vocabulary gets the feature's unknown row.

        Raises:
            TypeError: A value is not a string, a number or None.
        """
        row_index = self._row_indexes[feature.name]
        unknown_row = feature.offset + UNKNOWN_ROW
        if len(values) > MAX_UNDEDUPLICATED_VALUE_COUNT and set(map(type, values)) <= DEDUPLICATED_TYPES:
            rows_by_value = {
                value: row_index.get(value) or row_index.get(normalize_category(value), unknown_row)
                for value in set(values)
            }
            return list(map(rows_by_value.__getitem__, values))
        # Most values are strings that are already normalized, so look them up directly first.
        return [
            (type(value) is str and row_index.get(value)) or row_index.get(normalize_category(value), unknown_row)
            for value in values
        ]


class Batch(NamedTuple):
    """The model's int64 inputs.

    A token's first column is a row of the item embedding table, and its other columns are rows of the feature
    embedding table. Padding is 0 in every column. In inference, the last axis of each array ends with the embeddings
    of any pooled features, which `pooled_values.append_embeddings` adds.

    Attributes:
        requests: (batch, 2 + profile features): the event count, the candidate count, and the profile's rows.
        events: (batch, slots, 1 + event features), left-padded by at least one slot, which BOS takes.
        candidates: (batch, candidates, 1 + candidate features), right-padded.
    """

    requests: np.ndarray
    events: np.ndarray
    candidates: np.ndarray

    @classmethod
    def from_ragged(cls, requests: np.ndarray, events: np.ndarray, candidates: np.ndarray) -> "Batch":
        """Pad `events` and `candidates`, each of which concatenates the tokens of all requests as (tokens, columns)."""
        event_counts = requests[:, EVENT_COUNT_COLUMN].tolist()
        slot_count = max(max(event_counts) + 1, MIN_PADDED_LENGTH)
        padded_events = np.zeros((len(requests), slot_count, events.shape[1]), np.int64)
        for row, (end, count) in enumerate(zip(accumulate(event_counts), event_counts, strict=True)):
            padded_events[row, slot_count - count :] = events[end - count : end]

        candidate_counts = requests[:, CANDIDATE_COUNT_COLUMN].tolist()
        max_candidates = max(*candidate_counts, MIN_PADDED_LENGTH)
        padded_candidates = np.zeros((len(requests), max_candidates, candidates.shape[1]), np.int64)
        for row, (end, count) in enumerate(zip(accumulate(candidate_counts), candidate_counts, strict=True)):
            padded_candidates[row, :count] = candidates[end - count : end]
        return cls(requests.astype(np.int64, copy=False), padded_events, padded_candidates)

    @property
    def candidate_mask(self) -> np.ndarray:
        """A (batch, candidates) mask that is False for padding."""
        return np.arange(self.candidates.shape[1]) < self.requests[:, CANDIDATE_COUNT_COLUMN, None]
