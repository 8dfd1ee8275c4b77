"""Validates and embeds the lists and vectors of ranking requests. It does not import torch."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from genrec_deploy.core.errors import InputError, format_value
from genrec_deploy.data.requests.columns import RequestColumn, convert_to_list, parse_column
from genrec_deploy.data.requests.parsing import MAX_LIST_LENGTH
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import MISSING_ROW, UNKNOWN_ROW, PooledFeature
from genrec_deploy.ranking.data.features import Vocabularies, normalize_category
from genrec_deploy.ranking.data.pooled_values import Bags, Vectors
from genrec_deploy.ranking.inference.response_warnings import ResponseWarnings

NUMBER_TYPES = (int, float, np.integer, np.floating)


class PooledEncoder:
    """Returns the embeddings of pooled features. A value of None, like an absent one, leaves the default in place."""

    def __init__(self, tables: FeatureTables) -> None:
        self.tables = tables
        self.item_features = tables.schema.get_pooled_features("item")
        self.context_features = tables.schema.get_pooled_features("context")
        self.profile_features = tables.schema.get_pooled_features("profile")

    def embed_profiles(
        self, profiles: Sequence[Mapping[str, Any]], warnings: Sequence[ResponseWarnings]
    ) -> list[np.ndarray]:
        """Return the embeddings (requests, feature_width) of each pooled profile feature."""
        embeddings = [self._embed_missing_values(feature, len(profiles)) for feature in self.profile_features]
        for feature, output in zip(self.profile_features, embeddings, strict=True):
            for i, profile in enumerate(profiles):
                self._write_embeddings(feature, [profile.get(feature.name)], "profile", warnings[i], output[i:])
        return embeddings

    def embed_tokens(
        self,
        token_lists: Sequence[Mapping[str, RequestColumn]],
        item_indices: np.ndarray,
        field_name: str,
        warnings: Sequence[ResponseWarnings],
    ) -> list[np.ndarray]:
        """Return the embeddings (tokens, feature_width) of each pooled item feature, and then of each context one."""
        embeddings = [self._embed_missing_values(feature, len(item_indices)) for feature in self.context_features]
        if self.tables.item_embeddings:
            embeddings[:0] = np.hsplit(self.tables.item_embeddings.take_rows(item_indices), len(self.item_features))
        for feature, output in zip(self.item_features + self.context_features, embeddings, strict=True):
            start = 0
            for columns, request_warnings in zip(token_lists, warnings, strict=True):
                if feature.name in columns:
                    values = convert_to_list(columns[feature.name])
                    self._write_embeddings(feature, values, field_name, request_warnings, output[start:])
                start += len(columns["item"])
        return embeddings

    def _embed_missing_values(self, feature: PooledFeature, count: int) -> np.ndarray:
        assert self.tables.feature_table is not None
        return self.tables.feature_table[feature.offset + MISSING_ROW, None].repeat(count, 0)

    def _write_embeddings(
        self,
        feature: PooledFeature,
        values: Sequence[Any],
        field_name: str,
        warnings: ResponseWarnings,
        output: np.ndarray,
    ) -> None:
        """Write the embedding of each of one request's `values` that is not None to the same index of `output`."""
        location = f"{field_name}.{feature.name}"
        lists = {i: _parse_list(feature, value, location) for i, value in enumerate(values) if value is not None}
        # An empty list is not encoded, since a request of many would take far more memory as vectors than as text.
        output[list(lists)] = self._embed_missing_values(feature, 1)
        lists = {i: elements for i, elements in lists.items() if len(elements)}
        if not lists:
            return
        if feature.mean is not None:
            output[list(lists)] = self.tables.embed_values(
                feature, _parse_vectors(feature, [*lists.values()], location)
            )
            return
        bags, unknown_values = _parse_bags(self.tables.vocabularies, feature, [*lists.values()], location)
        output[list(lists)] = self.tables.embed_values(feature, bags)
        if unknown_values:
            warnings.unknown_values.setdefault(feature.name, {}).update(dict.fromkeys(unknown_values))


def _parse_list(feature: PooledFeature, value: Any, location: str) -> RequestColumn:
    elements = parse_column(value)
    if elements is None:
        example = '["a", "b"]' if feature.mean is None else f"one of {feature.values} numbers"
        raise InputError(f"{location}: {format_value(value)} is not a list. Each value is a list, such as {example}.")
    return elements


def _parse_bags(
    vocabularies: Vocabularies, feature: PooledFeature, lists: list[RequestColumn], location: str
) -> tuple[Bags, list[str]]:
    """Encode lists of unvalidated categories. Also return those that are not in the vocabulary."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    if lengths.sum() > MAX_LIST_LENGTH:
        raise InputError(f"{location} has {lengths.sum():,} values in all, and the limit is {MAX_LIST_LENGTH:,}.")
    elements = list(chain.from_iterable(map(convert_to_list, lists)))
    try:
        rows = np.array(vocabularies.encode_values(feature, elements), np.int32)
    except TypeError as error:
        raise InputError(f"{location}: {error}.") from None
    unknown_values = [normalize_category(elements[i]) for i in np.flatnonzero(rows == feature.offset + UNKNOWN_ROW)]
    is_present = rows != feature.offset + MISSING_ROW  # as in a table, a list's empty elements are dropped
    lengths = np.add.reduceat(is_present, lengths.cumsum() - lengths, dtype=np.int64)
    return Bags.from_ragged(feature, rows[is_present], lengths), unknown_values


def _parse_vectors(feature: PooledFeature, lists: list[RequestColumn], location: str) -> Vectors:
    for numbers in lists:
        if len(numbers) != feature.values:
            raise InputError(
                f"{location}: a vector has {len(numbers):,} numbers, and the model reads {feature.values}."
            )
    vectors = np.empty((len(lists), feature.values), np.float32)
    for vector, numbers in zip(vectors, lists, strict=True):
        if not _copy_finite_numbers(numbers, vector):
            raise InputError(f"{location}: {format_value(convert_to_list(numbers))} is not a list of finite numbers.")
    return Vectors(vectors)


def _copy_finite_numbers(numbers: RequestColumn, output: np.ndarray) -> bool:
    """Write `numbers` to `output`, and return whether each is a number that is finite in its dtype."""
    if type(numbers) is not np.ndarray and not all(issubclass(kind, NUMBER_TYPES) for kind in set(map(type, numbers))):
        return False
    try:
        with np.errstate(over="ignore"):
            output[:] = numbers
    except OverflowError:
        return False
    return bool(np.isfinite(output).all())
