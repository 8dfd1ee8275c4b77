"""Batches requests and builds responses, for the eager backend and for every target. It does not import torch."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, Protocol

import numpy as np

from genrec_deploy.core.devices import Device
from genrec_deploy.core.errors import InputError, NonFiniteScoresError, format_value
from genrec_deploy.core.schema import Json
from genrec_deploy.core.warm_up import WarmUpResult, list_doubling_sizes, resolve_sizes, run_warm_up
from genrec_deploy.data.lru_cache import SizedLruCache
from genrec_deploy.data.requests.parsing import attach_request_ids, check_batch, check_each_request
from genrec_deploy.data.requests.stages import run_stages
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import (
    CANDIDATE_COUNT_COLUMN,
    EVENT_COUNT_COLUMN,
    FIRST_PROFILE_COLUMN,
    TYPICAL_CANDIDATE_COUNT,
    RankingConfig,
    RankingLimits,
)
from genrec_deploy.ranking.data.features import Batch
from genrec_deploy.ranking.inference.requests import (
    EXAMPLE_REQUEST,
    EncodedBatch,
    EncodedPrefix,
    ParsedRequest,
    RequestEncoder,
)
from genrec_deploy.ranking.inference.response_warnings import ResponseWarnings
from genrec_deploy.ranking.inference.signature import FIRST_CANDIDATE_BUCKET, FIRST_HISTORY_BUCKET

MAX_CPU_BATCH_TOKENS = 4096  # per graph call; a larger batch exceeds a CPU's caches and gains nothing
MIN_UNBATCHED_EVENTS = 256  # on a CPU, batching gains little from this length on, and the prefix cache gains much
TENSOR_OVERHEAD_BYTES = 512  # so that a cache of many tiny prefixes stays within its limit too
MAX_EXPONENT = 700  # `exp` overflows fp64 above 709


class RankingBackend(Protocol):
    """Runs the model on an encoded batch."""

    def prefill(self, batch: Batch, return_cache: bool) -> tuple[np.ndarray, Any]:
        """Return the logits (batch, candidates, labels) and a cache.

        If `return_cache` is set, the cache holds the prefix's keys and values, which stay on the device.
        """

    def score(self, batch: Batch, cache: Any) -> np.ndarray:
        """Return the logits for a batch of one request, whose prefix is in `cache`. `batch.events` is not read.

        On a GPU, the candidate axis may be padded, and the caller must slice it.
        """


@dataclass(frozen=True, eq=False)
class PrefillContext:
    """A prefilled history and profile. Its cache is freed when the last reference to it is dropped."""

    model: "Ranker" = field(repr=False)
    prefix: EncodedPrefix = field(repr=False)
    warnings: ResponseWarnings = field(repr=False)
    cache: Any = field(repr=False)


class Ranker:
    """What `load` returns for a ranking model. Several threads may share a ranker and its contexts.

    If `allow_padding` is False, each graph call takes only requests of the same shape. Padding changes the order of
    attention's sums. In int8, a last-bit difference can change a quantized activation and then an expert selection,
    so a response would depend on the rest of its batch.

    Attributes:
        prefix_cache: The KV caches of recent prefixes, or None. It serves the requests that run alone in a graph call.
    """

    def __init__(
        self,
        config: RankingConfig,
        tables: FeatureTables,
        limits: RankingLimits,
        backend: RankingBackend,
        device: Device,
        allow_padding: bool = True,
    ) -> None:
        """Build the item table's lookup tables, in time linear in its size."""
        tables.ids.build_lookup_tables()
        self.config = config
        self.tables = tables
        self.limits = limits
        self.backend = backend
        self.device = device
        self.allow_padding = allow_padding
        self.labels = config.inputs.labels
        self.encoder = RequestEncoder(tables, config.sort.history)
        self.prefix_cache: SizedLruCache[Any] | None = None

    def enable_prefix_cache(self, max_bytes: int) -> None:
        """Make `predict` keep up to `max_bytes` of keys and values, for later requests with the same prefix."""
        self.prefix_cache = SizedLruCache(max_bytes)

    def predict(self, requests: Sequence[Mapping[str, Any]], **options: Any) -> list[Json]:
        """Return a response for each request: its candidates in their order, and each label's probabilities.

        Raises:
            InputError: `options` is not empty, or `requests` is not a list of requests.
            RequestError: A request is invalid. The error gives its index.
            NonFiniteScoresError: The model returned NaN or infinity.
        """
        reject_options(options)
        check_batch(requests, EXAMPLE_REQUEST)
        try:
            parsed_requests = list(map(self.encoder.parse_request, requests))
            responses = run_stages(
                self._group_parsed_requests(parsed_requests),
                encode=partial(self._encode_group, parsed_requests),
                run=self._run_batch,
                decode=self._build_responses,
                device=self.device,
            )
            return attach_request_ids(requests, responses)
        except Exception:
            check_each_request(requests, self.encoder.check_request)
            raise

    def prefill(self, request: Mapping[str, Any]) -> PrefillContext:
        """Run the request's history and profile once, for any number of `score` calls. Its candidates are ignored."""
        warnings = ResponseWarnings()
        prefix = self.encoder.encode_prefix(request, warnings)
        no_candidates = self.encoder.encode_candidates([], warnings)
        _, cache = self.backend.prefill(build_batch([prefix], [no_candidates.rows]), return_cache=True)
        return PrefillContext(self, prefix, warnings, cache)

    def score(self, context: PrefillContext, candidates: Any) -> Json:
        """Return the response that `predict` would give for the prefilled request with these `candidates`.

        Raises:
            InputError: `context` is not a result of this ranker's `prefill`, or `candidates` is invalid.
        """
        if not isinstance(context, PrefillContext):
            raise InputError(f"found {format_value(context)}, not a context. Pass what `prefill` returned.")
        if context.model is not self:
            raise InputError("this context is from another model, or another `load` of it. Prefill it with this one.")
        warnings = context.warnings.copy()
        encoded_candidates = self.encoder.encode_candidates(candidates, warnings)
        request_row = np.array([len(context.prefix.events), 0, *context.prefix.profile])
        logits = self._score_in_chunks(request_row, encoded_candidates.rows, context.cache)
        return self._build_response(encoded_candidates.items, compute_probabilities(logits).T, warnings)

    def warm_up_shapes(
        self,
        batch_sizes: Sequence[int] | None = None,
        history_lengths: Sequence[int] | None = None,
        candidate_counts: Sequence[int] | None = None,
        *,
        max_seconds: float = math.inf,
        max_memory_fraction: float = math.inf,
    ) -> WarmUpResult:
        """Run generated requests of each combination of the sizes. None selects one size for each shape bucket.

        With a batch size of 1, this also runs `prefill` and `score`. docs/gpu.md describes the budgets.
        """
        slot_buckets = list_doubling_sizes(FIRST_HISTORY_BUCKET, self.config.sort.history + 1)
        candidate_buckets = list_doubling_sizes(FIRST_CANDIDATE_BUCKET, self.limits.max_candidates)
        candidate_buckets.sort(key=lambda count: count != TYPICAL_CANDIDATE_COUNT)
        sizes = product(
            resolve_sizes("candidate_counts", candidate_counts, candidate_buckets),
            resolve_sizes("batch_sizes", batch_sizes, list_doubling_sizes(1, self.limits.max_batch)),
            resolve_sizes("history_lengths", history_lengths, [slot_count - 1 for slot_count in slot_buckets]),
        )
        return run_warm_up((partial(self._run_shape, *size) for size in sizes), max_seconds, max_memory_fraction)

    def _run_shape(self, candidate_count: int, batch_size: int, history_length: int) -> None:
        # An unknown item takes a token as a known one does, so any ID gives the shape.
        request = {"history": ["0"] * history_length, "candidates": ["0"] * candidate_count}
        uncached_ranker = copy.copy(self)  # a hit would skip the prefill graph's shape
        uncached_ranker.prefix_cache = None
        uncached_ranker.predict([request] * batch_size)
        if batch_size == 1:
            self.score(self.prefill(request), request["candidates"])

    def group_requests(self, event_counts: Sequence[int], candidate_counts: Sequence[int]) -> Iterator[list[int]]:
        """Yield batches of request indices that have similar lengths and are within the limits.

        A request without candidates is skipped. A request with over `max_candidates` is in a batch by itself, and so
        is one with a long history if a CPU has a prefix cache.
        """
        max_events = MIN_UNBATCHED_EVENTS - 1 if self.prefix_cache and self.device == "cpu" else np.inf
        max_tokens = MAX_CPU_BATCH_TOKENS if self.device == "cpu" else np.inf
        fixed_token_count = self.config.fixed_token_count
        shapes = list(zip(event_counts, candidate_counts, strict=True))
        group: list[int] = []
        group_max_candidates = 0
        for index in sorted(range(len(shapes)), key=shapes.__getitem__):
            event_count, candidate_count = shapes[index]
            if candidate_count == 0:
                continue
            if candidate_count > self.limits.max_candidates or event_count > max_events:
                yield [index]
                continue
            if group:
                # The requests are sorted, so this one has the longest history so far.
                padded_length = fixed_token_count + event_count + max(group_max_candidates, candidate_count)
                is_full = len(group) == self.limits.max_batch or (len(group) + 1) * padded_length > max_tokens
                needs_padding = shapes[index] != shapes[group[0]]
                if is_full or (needs_padding and not self.allow_padding):
                    yield group
                    group = []
                    group_max_candidates = 0
            group.append(index)
            group_max_candidates = max(group_max_candidates, candidate_count)
        if group:
            yield group

    def compute_logits(self, batch: Batch) -> np.ndarray:
        """Return the logits (batch, candidates, labels) of one group from `group_requests`."""
        if self.prefix_cache and len(batch.requests) == 1:
            return self._compute_cached_logits(batch, self.prefix_cache)
        if batch.candidates.shape[1] > self.limits.max_candidates:
            return self._prefill_in_chunks(batch)[0]
        logits, _ = self.backend.prefill(batch, return_cache=False)
        _check_finite(logits)
        return logits

    def _compute_cached_logits(self, batch: Batch, prefix_cache: SizedLruCache[Any]) -> np.ndarray:
        """Return the logits of a batch of one request. The key is the prefix itself, so a hit is never a collision."""
        request_row = batch.requests[0]
        event_count, candidate_count = request_row[[EVENT_COUNT_COLUMN, CANDIDATE_COUNT_COLUMN]].tolist()
        event_bytes = batch.events.tobytes()
        key = (event_count, request_row[FIRST_PROFILE_COLUMN:].tobytes(), event_bytes)
        cache = prefix_cache.get(key)
        if cache is not None:
            return self._score_in_chunks(request_row, batch.candidates[0, :candidate_count], cache)[None]
        logits, cache = self._prefill_in_chunks(batch)
        prefix_cache.put(key, cache, len(event_bytes) + sum(map(_count_bytes, cache)))
        return logits

    def _prefill_in_chunks(self, batch: Batch) -> tuple[np.ndarray, Any]:
        """Prefill a batch of one request with its first chunk of candidates, and score the rest from the KV cache."""
        max_candidates = self.limits.max_candidates
        requests = batch.requests.copy()
        requests[0, CANDIDATE_COUNT_COLUMN] = min(max_candidates, requests[0, CANDIDATE_COUNT_COLUMN])
        first_batch = Batch(requests, batch.events, batch.candidates[:, :max_candidates])
        first_logits, cache = self.backend.prefill(first_batch, return_cache=True)
        _check_finite(first_logits)
        remaining_logits = self._score_in_chunks(requests[0], batch.candidates[0, max_candidates:], cache)
        return np.concatenate([first_logits[0], remaining_logits])[None], cache

    def _score_in_chunks(self, request_row: np.ndarray, candidate_rows: np.ndarray, cache: Any) -> np.ndarray:
        """Return the logits (candidates, labels) of a prefilled request. `request_row` is a row of `Batch.requests`."""
        chunk_size = self.limits.max_candidates
        chunk_logits = [np.empty((0, len(self.labels)), np.float32)]
        for start in range(0, len(candidate_rows), chunk_size):
            chunk = candidate_rows[start : start + chunk_size]
            # `score` reads the event count but not the events, so pad without them and then set the count.
            requests = np.array([[0, len(chunk), *request_row[FIRST_PROFILE_COLUMN:]]])
            batch = Batch.from_ragged(requests, events=chunk[:0], candidates=chunk)
            batch.requests[0, EVENT_COUNT_COLUMN] = request_row[EVENT_COUNT_COLUMN]
            logits = self.backend.score(batch, cache)
            _check_finite(logits)
            chunk_logits.append(logits[0, : len(chunk)])
        return np.concatenate(chunk_logits)

    def _group_parsed_requests(self, requests: list[ParsedRequest]) -> Sequence[Sequence[int]]:
        """Return the groups of `group_requests`, and groups of the requests that it skips, which have warnings too."""
        if len(requests) == 1:
            return [range(1)]
        event_counts = [min(len(request.history["item"]), self.encoder.max_history) for request in requests]
        candidate_counts = [len(request.candidates["item"]) for request in requests]
        groups = list(self.group_requests(event_counts, candidate_counts))
        skipped = [index for index, count in enumerate(candidate_counts) if count == 0]
        group_size = self.limits.max_batch
        return groups + [skipped[start : start + group_size] for start in range(0, len(skipped), group_size)]

    def _encode_group(self, requests: list[ParsedRequest], group: Sequence[int]) -> EncodedBatch:
        return self.encoder.encode_batch([requests[i] for i in group])

    def _run_batch(self, batch: EncodedBatch) -> np.ndarray:
        if not any(batch.candidate_ids):
            return np.empty((len(batch.candidate_ids), 0, len(self.labels)))
        return self.compute_logits(batch.inputs)

    def _build_responses(self, batch: EncodedBatch, logits: np.ndarray) -> list[Json]:
        probabilities = compute_probabilities(logits).transpose(0, 2, 1)
        return list(map(self._build_response, batch.candidate_ids, probabilities, batch.warnings))

    def _build_response(self, items: list[str], probabilities: np.ndarray, warnings: ResponseWarnings) -> Json:
        """`probabilities` is (labels, candidates), and may be padded."""
        scores = dict(zip(self.labels, probabilities[:, : len(items)].tolist(), strict=True))
        return {"items": items, "scores": scores, **warnings.to_json()}


def compute_probabilities(logits: np.ndarray) -> np.ndarray:
    """Return the sigmoid of `logits` in fp64, in which probabilities near 1 remain distinct."""
    return 1 / (1 + np.exp(np.minimum(-logits, MAX_EXPONENT, dtype=np.float64)))


def reject_options(options: Mapping[str, Any]) -> None:
    """Raise InputError if `options` is not empty. Only a retriever's `predict` has options."""
    if options:
        name = next(iter(options))
        raise InputError(f"a ranker scores every candidate, and has no option {name}. Remove it.")


def build_batch(prefixes: Sequence[EncodedPrefix], candidate_rows: Sequence[np.ndarray]) -> Batch:
    """Return the padded batch of requests with these prefixes and these `EncodedCandidates.rows`."""
    requests = [
        [len(prefix.events), len(rows), *prefix.profile] for prefix, rows in zip(prefixes, candidate_rows, strict=True)
    ]
    events = np.concatenate([prefix.events for prefix in prefixes])
    return Batch.from_ragged(np.array(requests), events, np.concatenate(candidate_rows))


def _count_bytes(tensor: Any) -> int:
    """Return the size of a runner's resident output: an array, a tensor, or a value of ONNX Runtime."""
    return (tensor.nbytes if hasattr(tensor, "nbytes") else tensor.tensor_size_in_bytes()) + TENSOR_OVERHEAD_BYTES


def _check_finite(logits: np.ndarray) -> None:
    if np.count_nonzero(np.isfinite(logits)) < logits.size:
        raise NonFiniteScoresError
