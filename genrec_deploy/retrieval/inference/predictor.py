"""The request encoding and response building that the eager and compiled backends share. It does not import torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from genrec_deploy.core.devices import Device
from genrec_deploy.core.errors import InputError, NonFiniteScoresError
from genrec_deploy.core.schema import Json
from genrec_deploy.core.warm_up import WarmUpResult, list_doubling_sizes, resolve_sizes, run_warm_up
from genrec_deploy.data.ids import convert_ids_to_strings
from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.data.requests.columns import RequestColumn, concat_as_list, select_values
from genrec_deploy.data.requests.parsing import attach_request_ids, check_batch, check_each_request, check_request_id
from genrec_deploy.data.requests.stages import run_stages
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.catalog.trie import MASKED_SCORE, Trie
from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.tokens import Tokens
from genrec_deploy.retrieval.inference.filters import (
    FilterCompiler,
    ListedItems,
    RequestFilter,
    SearchSpace,
    get_max_filter_rows,
)
from genrec_deploy.retrieval.inference.request_options import FILTER_FIELDS, check_k, parse_filter
from genrec_deploy.retrieval.inference.requests import EXAMPLE_REQUEST, OPTIONAL_FIELDS, parse_requests

# Runs the beam search on the tokens, the trie's tables on the device, and the filter tables. It returns the trie's
# leaves and their scores: (batch, beams) each, best first.
SearchFunction = Callable[[Tokens, Sequence[Any], Sequence[np.ndarray]], Sequence[np.ndarray]]
SEARCH_OUTPUT_COUNT = 2
# The IDs in the filters of one batch, unless a single request has more. It bounds the size of the filter tables.
MAX_BATCH_FILTER_IDS = 1 << 16


class _ParsedRequests(NamedTuple):
    """Each field has one entry for each request, except that `filters` is empty if no request has an option."""

    histories: list[RequestColumn]
    user_ids: list[str]
    result_counts: list[int]
    filters: list[RequestFilter]


class _EncodedBatch(NamedTuple):
    tokens: Tokens
    warnings: list[Json]
    result_counts: list[int]
    space: SearchSpace
    listed_items: ListedItems | None
    filter_tables: list[np.ndarray]


class Retriever:
    """The predictor that `load` returns for a retrieval model. It is safe to call from several threads.

    Attributes:
        requests_per_call: The maximum number of requests in one call of `search`.
        supports_filters: Whether `search` reads the filter tables. The graph of a format 1 or 2 bundle has none.
    """

    def __init__(
        self,
        assets: RetrievalAssets,
        trie: Trie,
        limits: RetrievalLimits,
        search: SearchFunction,
        device: Device = "cpu",
        to_device: Callable[[np.ndarray], Any] = np.asarray,
    ) -> None:
        """Build the catalog's lookup tables, in time linear in its size, and pass the trie's tables to `to_device`."""
        assets.catalog.ids.build_lookup_tables()
        self.assets = assets
        self.trie = trie
        self.limits = limits
        self.search = search
        self.device = device
        self.requests_per_call = limits.max_batch
        self.supports_filters = True
        self.filter_compiler = FilterCompiler(assets, trie, to_device)
        self._max_filter_ids = get_max_filter_rows(assets.config.vocabulary.codebooks) - 1

    def replace_catalog(self, catalog: Catalog) -> Self:
        """Return a model with the same weights that searches `catalog`, and has no attributes."""
        raise NotImplementedError

    def predict(
        self, requests: Sequence[Mapping[str, Any]], k: int | None = None, exclude_seen: bool = False
    ) -> list[dict[str, Any]]:
        """Return the most probable next items for each request.

        Args:
            requests: Mappings with a "history" of item IDs, oldest first. Each may have a "user" ID, an "id" for its
                response, the filters of docs/filters.md, and its own "k" and "exclude_seen".
            k: The maximum number of items in a response. The default is 10, or the beam width if that is smaller.
            exclude_seen: Whether to omit the items in a request's history from its response.

        Returns:
            For each request, its "items", best first; their log-probabilities as "scores"; and the IDs in its history
            that the catalog lacks as "unknown". "defaulted" is ["user"] if the model needs a user and has no token for
            this one.

        Raises:
            InputError: `k` is not an integer from 1 to the beam width, or a request is malformed.
            NonFiniteScoresError: The model produced a NaN or an infinite score.
        """
        k = self.limits.default_k if k is None else k
        check_k(k, self.limits.beam)
        check_batch(requests, EXAMPLE_REQUEST)
        try:
            parsed = self._parse_requests(requests, k, exclude_seen)
            responses = run_stages(
                self._group_requests(parsed),
                encode=partial(self._encode_group, parsed),
                run=self._run_batch,
                decode=self._build_responses,
                device=self.device,
            )
            return attach_request_ids(requests, responses) if parsed.filters else responses
        except Exception:
            check_each_request(requests, partial(self._check_request, k, exclude_seen))
            raise

    def warm_up_shapes(
        self,
        batch_sizes: Sequence[int] | None = None,
        history_lengths: Sequence[int] | None = None,
        *,
        max_seconds: float = math.inf,
        max_memory_fraction: float = math.inf,
    ) -> WarmUpResult:
        """Run generated requests of each combination of the sizes. None selects sizes that cover the shape buckets.

        docs/gpu.md describes the budgets.
        """
        max_history = self.assets.config.vocabulary.history
        sizes = product(
            resolve_sizes("batch_sizes", batch_sizes, list_doubling_sizes(1, self.limits.max_batch)),
            resolve_sizes("history_lengths", history_lengths, list_doubling_sizes(1, max_history)),
        )
        return run_warm_up((partial(self._run_shape, *size) for size in sizes), max_seconds, max_memory_fraction)

    def _run_shape(self, batch_size: int, history_length: int) -> None:
        (item_id,) = self.assets.catalog.ids.get_ids(np.zeros(1, np.int64))
        longest_request = {"history": [item_id] * history_length}
        # Sid-Mlp++'s shapes depend on a batch's total length too. For other models, only the longest history counts.
        is_total_length_an_axis = self.assets.config.model == "sid-mlp-pp" and batch_size > 1
        for length in list_doubling_sizes(1, history_length) if is_total_length_an_axis else [history_length]:
            self.predict([longest_request, *[{"history": [item_id] * length}] * (batch_size - 1)])

    def encode_requests(self, histories: list[RequestColumn], user_ids: list[str]) -> tuple[Tokens, list[Json]]:
        """Tokenize the result of `parse_requests`, without the items that the catalog lacks.

        Returns:
            The tokens, and for each request the "unknown" and "defaulted" fields of its response.

        Raises:
            TypeError: An item ID is neither a string nor an integer.
        """
        item_rows = self.assets.catalog.ids.find_column_rows(histories)
        lengths = np.array(list(map(len, histories)))
        warnings: list[Json] = [{"unknown": []} for _ in histories]

        is_unknown = item_rows < 0
        if np.count_nonzero(is_unknown):
            for i, unknown_ids in select_values(histories, is_unknown):
                warnings[i]["unknown"] = list(dict.fromkeys(convert_ids_to_strings(unknown_ids)))
                lengths[i] -= len(unknown_ids)
            item_rows = item_rows[~is_unknown]

        if self.assets.users:
            user_tokens, is_known_user = self.assets.users.find_tokens(user_ids)
            for i in np.flatnonzero(~is_known_user).tolist():
                warnings[i]["defaulted"] = ["user"]
        else:
            user_tokens = np.zeros(len(user_ids), np.int64)
        return self.assets.tokenize_histories(item_rows, lengths.cumsum(), lengths, user_tokens), warnings

    def _parse_requests(self, requests: Sequence[Mapping[str, Any]], k: int, exclude_seen: bool) -> _ParsedRequests:
        """Check everything but the item IDs. An InputError does not say which request is malformed."""
        histories, user_ids = parse_requests(requests)
        if not exclude_seen and all(map(OPTIONAL_FIELDS.isdisjoint, requests)):
            return _ParsedRequests(histories, user_ids, [k] * len(requests), [])

        result_counts = []
        filters = []
        for request, history in zip(requests, histories, strict=True):
            check_request_id(request)
            result_counts.append(k if request.get("k") is None else request["k"])
            check_k(result_counts[-1], self.limits.beam)
            if not self.supports_filters and any(request.get(field) is not None for field in FILTER_FIELDS):
                raise InputError("this bundle's search was exported without filters. Export it again.")
            filters.append(parse_filter(request, history, exclude_seen, self.assets.attributes))
            id_count = filters[-1].count_ids()
            if self.supports_filters and id_count > self._max_filter_ids:
                raise InputError(
                    f"the filters list {id_count:,} items, and this model's limit is {self._max_filter_ids:,}."
                )
        return _ParsedRequests(histories, user_ids, result_counts, filters)

    def _check_request(self, k: int, exclude_seen: bool, request: Any) -> None:
        """Raise InputError if `request` is malformed or has an invalid ID."""
        try:
            id_lists, _, _, filters = self._parse_requests([request], k, exclude_seen)
            for excluded, allowed, _ in filters:
                id_lists += [*excluded, () if allowed is None else allowed]
            convert_ids_to_strings(concat_as_list(id_lists))
        except TypeError as error:
            raise InputError(f"{error}.") from None

    def _group_requests(self, parsed: _ParsedRequests) -> list[Sequence[int]]:
        """Return the request indices of each batch. The requests of a batch have the same attribute filter."""
        request_count = len(parsed.histories)
        if not parsed.filters:
            order = self._sort_by_length(range(request_count), parsed)
            batch_size = self.requests_per_call
            return [order[start : start + batch_size] for start in range(0, request_count, batch_size)]

        indices_by_filter = defaultdict(list)
        for index, request_filter in enumerate(parsed.filters):
            indices_by_filter[request_filter.attributes].append(index)
        max_id_count = min(MAX_BATCH_FILTER_IDS, self._max_filter_ids)
        groups: list[list[int]] = []
        for indices in indices_by_filter.values():
            group_id_count = math.inf
            for index in self._sort_by_length(indices, parsed):
                id_count = parsed.filters[index].count_ids()
                if group_id_count + id_count > max_id_count or len(groups[-1]) == self.requests_per_call:
                    groups.append([])
                    group_id_count = 0
                groups[-1].append(index)
                group_id_count += id_count
        return [range(request_count)] if len(groups) == 1 else list(groups)

    def _sort_by_length(self, indices: Sequence[int], parsed: _ParsedRequests) -> Sequence[int]:
        """Sort requests that need several batches, because similar history lengths need the least padding."""
        if len(indices) <= self.requests_per_call:
            return indices
        return sorted(indices, key=lambda index: len(parsed.histories[index]))

    def _encode_group(self, parsed: _ParsedRequests, group: Sequence[int]) -> _EncodedBatch:
        if len(group) < len(parsed.histories):  # a single group is in request order
            parsed = _ParsedRequests._make(values and [values[i] for i in group] for values in parsed)
        tokens, warnings = self.encode_requests(parsed.histories, parsed.user_ids)

        compiler = self.filter_compiler
        space = compiler.full_space
        listed_items = None
        if parsed.filters:
            space = compiler.get_search_space(parsed.filters[0].attributes)
            listed_items = compiler.find_listed_items(parsed.filters, space)
        filter_tables = compiler.build_tables(len(group), listed_items, space) if self.supports_filters else []
        return _EncodedBatch(tokens, warnings, parsed.result_counts, space, listed_items, filter_tables)

    def get_unfiltered_tables(self, batch_size: int) -> tuple[list[Any], list[np.ndarray]]:
        """Return the trie's tables and the filter tables with which `search` may return any live item."""
        space = self.filter_compiler.full_space
        filter_tables = self.filter_compiler.build_tables(batch_size, None, space) if self.supports_filters else []
        return space.device_tables, filter_tables

    def _run_batch(self, batch: _EncodedBatch) -> Sequence[np.ndarray]:
        return self.search(batch.tokens, batch.space.device_tables, batch.filter_tables)

    def _build_responses(self, batch: _EncodedBatch, outputs: Sequence[np.ndarray]) -> list[Json]:
        leaves, leaf_scores = outputs
        if np.count_nonzero(np.isfinite(leaf_scores)) < leaf_scores.size:
            raise NonFiniteScoresError
        item_rows, item_scores, item_counts = self._expand_leaves(batch, leaves, leaf_scores)
        item_ids = self.assets.catalog.ids.get_ids(item_rows)
        scores = item_scores.tolist()

        responses = []
        start = 0
        for k, item_count, warning_fields in zip(batch.result_counts, item_counts, batch.warnings, strict=True):
            stop = start + min(item_count, k)
            responses.append({"items": item_ids[start:stop], "scores": scores[start:stop], **warning_fields})
            start += item_count
        return responses

    def _expand_leaves(
        self, batch: _EncodedBatch, leaves: np.ndarray, leaf_scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Look up the eligible items of the leaves (batch, beams), enough for each request's `k`.

        Returns:
            The catalog rows of all requests, concatenated; the score of each item; and each request's number of items.
        """
        trie = batch.space.trie
        max_k = max(batch.result_counts)
        is_search_exact = self.supports_filters or batch.listed_items is None
        if is_search_exact:  # each leaf that is not masked has an eligible item
            leaves = leaves[:, :max_k]
            leaf_scores = leaf_scores[:, :max_k]
        is_live = leaf_scores > MASKED_SCORE / 2
        starts = trie.leaf_first.take(leaves)
        counts = (trie.leaf_first[1:].take(leaves) - starts) * is_live
        if is_search_exact and not np.count_nonzero(counts != 1):  # most leaves are live and have one item
            return trie.leaf_items.take(starts.ravel()), leaf_scores.ravel(), [leaves.shape[1]] * len(leaves)

        if batch.listed_items is None:
            counts = np.minimum(counts, max_k)
        item_rows = trie.leaf_items.take(concat_ranges(starts.ravel(), counts.ravel()))
        scores = leaf_scores.ravel().repeat(counts.ravel())
        item_counts = counts.sum(1)
        if batch.listed_items is None:
            return item_rows, scores, item_counts.tolist()
        # The search filters semantic IDs, and the items that share one may differ in whether they are eligible.
        request_indices = np.arange(len(leaves)).repeat(item_counts)
        is_eligible = self.filter_compiler.mark_eligible_items(batch.listed_items, request_indices, item_rows)
        item_counts = np.bincount(request_indices[is_eligible], minlength=len(leaves))
        return item_rows[is_eligible], scores[is_eligible], item_counts.tolist()
