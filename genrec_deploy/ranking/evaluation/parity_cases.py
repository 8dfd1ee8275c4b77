"""Generates seeded ranking requests from a model's tables alone. It does not import torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import TYPICAL_CANDIDATE_COUNT, Feature, FeatureKind, PooledFeature, RankingConfig
from genrec_deploy.ranking.inference.predictor import MAX_CPU_BATCH_TOKENS, Ranker

REQUEST_TIME = 1_700_000_000  # the "time" of every generated request
MAX_LOG2_AGE_SECONDS = 22  # event ages are log-uniform, up to about 49 days
MAX_TYPICAL_REQUESTS = 32
MAX_LIST_LENGTH = 4  # of a multi-valued feature
TILE_SIZES = (16, 32, 64, 128)  # of the attention kernels and lowerings
BOUNDARY_OFFSETS = (-1, 0, 1)
UNKNOWN_VALUE = "\0unknown"

RequestSize = tuple[int, int]  # the event count and the candidate count


class EdgeCase(NamedTuple):
    """The request sizes of one parity case."""

    name: str
    sizes: list[RequestSize]
    also_prefilled: bool = False  # add a case that runs the same requests through `prefill` and `score`


def generate_requests(model: Ranker, sizes: Sequence[RequestSize], seed: int = 0) -> list[Json]:
    """Return a request for each (event count, candidate count), with random items and feature values."""
    rng = np.random.default_rng(seed)
    tables = model.tables
    requests = []
    for event_count, candidate_count in sizes:
        history = _draw_columns(rng, tables, event_count, "context", "action", "outcome")
        ages = 2 ** rng.uniform(0, MAX_LOG2_AGE_SECONDS, event_count)
        history["time"] = np.sort(REQUEST_TIME - ages).astype(int).tolist()
        profile = {
            feature.name: _draw_values(rng, tables, feature, 1)[0]
            for feature in tables.schema.all_features
            if feature.kind == "profile"
        }
        candidates = _draw_columns(rng, tables, candidate_count, "context")
        requests.append({"history": history, "profile": profile, "time": REQUEST_TIME, "candidates": candidates})
    return requests


def generate_typical_requests(model: Ranker, count: int) -> list[Json]:
    """Return up to `count` requests with full histories. Active users have those, and send most of the requests."""
    candidate_count = min(TYPICAL_CANDIDATE_COUNT, model.limits.max_candidates)
    size = (model.config.sort.history, candidate_count)
    return generate_requests(model, [size] * min(count, MAX_TYPICAL_REQUESTS))


def generate_edge_cases(model: Ranker) -> list[ParityCase]:
    """Return cases at the serving limits, at the boundaries of masks and tiles, and with unknown values."""
    cases = []
    prefilled_cases = []
    for seed, edge_case in enumerate(_list_limit_cases(model) + _list_boundary_cases(model.config)):
        requests = generate_requests(model, edge_case.sizes, seed)
        cases.append(ParityCase(edge_case.name, requests))
        if edge_case.also_prefilled:
            prefilled_cases.append(ParityCase(f"{edge_case.name}, prefilled", requests, {"prefilled": True}))
    return [*cases, *prefilled_cases, _build_unknown_values_case(model)]


def _draw_columns(rng: np.random.Generator, tables: FeatureTables, count: int, *kinds: FeatureKind) -> Json:
    """Return `count` random items, with a column of random values for each feature of `kinds`."""
    columns: Json = {"item": tables.ids.get_ids(rng.integers(len(tables.ids), size=count))}
    for feature in (*tables.schema.get_features(*kinds), *tables.schema.get_pooled_features(*kinds)):
        columns[feature.name] = _draw_values(rng, tables, feature, count)
    return columns


def _draw_values(rng: np.random.Generator, tables: FeatureTables, feature: Feature, count: int) -> list[Any]:
    """Draw `count` values, which are lists for a pooled feature."""
    if not isinstance(feature, PooledFeature):
        return _draw_scalars(rng, tables, feature, count)
    if feature.mean is None:
        return [_draw_scalars(rng, tables, feature, length) for length in rng.integers(MAX_LIST_LENGTH + 1, size=count)]
    return rng.normal(feature.mean, feature.values**-0.5 / feature.scale, (count, feature.values)).tolist()


def _draw_scalars(rng: np.random.Generator, tables: FeatureTables, feature: Feature, count: int) -> list[Any]:
    """Draw from the feature's vocabulary or bucket edges. A feature that has none gets None."""
    if feature.kind == "action":
        return rng.integers(2, size=count).tolist()
    choices: Sequence[Any] = tables.vocabularies.values[feature.name] if feature.edges is None else feature.edges
    if not choices:
        return [None] * count
    return [choices[i] for i in rng.integers(len(choices), size=count)]


def _list_limit_cases(model: Ranker) -> list[EdgeCase]:
    """Return cases at and beyond the limits on the history length, the candidate count and the batch size."""
    max_history = model.config.sort.history
    max_candidates = model.limits.max_candidates
    max_batch = model.limits.max_batch
    mixed_sizes = [
        (0, 5),
        (1, 1),
        (max_history // 3, 9),
        (max_history // 2, 0),
        (max_history, 2),
        (max_history - 1, 17),
    ]

    # The longest history with which a batch of `max_batch` requests is still one graph call on a CPU.
    candidate_count = 4
    event_budget = MAX_CPU_BATCH_TOKENS // max_batch - model.config.fixed_token_count - candidate_count
    event_count = min(max_history, max(0, event_budget))

    return [
        EdgeCase("a full history and the most candidates", [(max_history, max_candidates)], also_prefilled=True),
        EdgeCase("a full history and one candidate", [(max_history, 1)], also_prefilled=True),
        EdgeCase("an empty history and one candidate", [(0, 1)], also_prefilled=True),
        EdgeCase("an empty history and the most candidates", [(0, max_candidates)], also_prefilled=True),
        EdgeCase("an over-long history", [(2 * max_history, 8)]),
        EdgeCase("unequal lengths together", mixed_sizes, also_prefilled=True),
        EdgeCase("the largest batch, empty", [(0, 2)] * max_batch),
        EdgeCase("the largest batch", [(event_count, candidate_count)] * max_batch),
        EdgeCase("a batch past the limit", [(i % 7, 1 + i % 5) for i in range(2 * max_batch + 1)]),
        EdgeCase("candidates past the limit", [(max_history // 4, 2 * max_candidates + 1)], also_prefilled=True),
    ]


def _list_boundary_cases(config: RankingConfig) -> list[EdgeCase]:
    """Return cases around each prefix length and candidate count at which a mask, lowering or kernel changes."""
    sort = config.sort
    lengths_before_tail = (0, *TILE_SIZES[2:], sort.window)
    prefix_boundaries = {
        *TILE_SIZES,
        sort.window,
        *(sort.tail + length for length in lengths_before_tail),
        *config.prefix_query_counts,
    }
    event_counts = {
        boundary + offset - config.fixed_token_count for boundary in prefix_boundaries for offset in BOUNDARY_OFFSETS
    }
    candidate_counts = [tile_size + offset for tile_size in TILE_SIZES for offset in BOUNDARY_OFFSETS]
    history_cases = [
        EdgeCase(f"a history of {count}", [(count, 16)]) for count in sorted(event_counts) if 0 < count < sort.history
    ]
    candidate_cases = [EdgeCase(f"{count} candidates", [(3, count)]) for count in candidate_counts]
    return history_cases + candidate_cases


def _build_unknown_values_case(model: Ranker) -> ParityCase:
    """Return a request that omits every feature, and a request with an unknown item and unknown categories."""
    known_items = model.tables.ids.get_ids(np.arange(1))
    unknown_columns: Json = {"item": [UNKNOWN_VALUE, *known_items]}
    for feature in model.config.inputs.get_features("item", "context"):
        if feature.edges is None:
            unknown_columns[feature.name] = [UNKNOWN_VALUE, None]
    for feature in model.config.inputs.get_pooled_features("item", "context"):
        (drawn_value,) = _draw_values(np.random.default_rng(0), model.tables, feature, 1)
        unknown_columns[feature.name] = [drawn_value if feature.mean else [*drawn_value, UNKNOWN_VALUE], []]
    requests: list[Json] = [
        {"history": known_items, "candidates": known_items},
        {"history": unknown_columns, "candidates": unknown_columns},
    ]
    return ParityCase("unknown and missing values", requests)
