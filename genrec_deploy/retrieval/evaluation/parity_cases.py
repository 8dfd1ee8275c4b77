"""Seeded retrieval requests, generated from a model's catalog, for parity checks and timing. Imports no torch."""

import operator
from collections.abc import Sequence

import numpy as np

from genrec_deploy.core.errors import NonFiniteScoresError
from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.inference.predictor import Retriever

MEAN_HISTORY_LENGTH = 7  # items; the mean in the Amazon review logs that the papers use
MAX_EXHAUSTIVE_LENGTH = 32  # every history length up to this one has a case to itself
LONG_LENGTH_STRIDE = 8  # the step between the longer lengths that have one, down from the maximum
OPTION_CASE_REQUEST_COUNT = 32
FILTER_CASE_REQUEST_COUNT = 8
FILTER_CASE_ATTRIBUTE_COUNT = 4
ALLOW_LIST_LENGTHS = (1000, 100, 10, 2, 0)
UNKNOWN_ITEM_ID = "\0unknown"


def generate_requests(model: Retriever, lengths: Sequence[int], seed: int = 0) -> list[Json]:
    """Return one request for each of `lengths`, with a history of that many random items.

    The requests have no "user", because a bundle stores some of them and a stored request must not hold a user's ID.
    """
    rng = np.random.default_rng(seed)
    ids = model.assets.catalog.ids
    return [{"history": ids.get_ids(rng.integers(len(ids), size=length))} for length in lengths]


def generate_typical_requests(model: Retriever, count: int) -> list[Json]:
    """Return `count` requests whose history lengths have a geometric distribution."""
    lengths = np.random.default_rng(0).geometric(1 / MEAN_HISTORY_LENGTH, count)
    return generate_requests(model, lengths.tolist())


def generate_edge_cases(model: Retriever) -> list[ParityCase]:
    """Return cases at the limits of history length and batch size, with unknown items, and for each option."""
    max_history = model.assets.config.vocabulary.history
    max_batch = model.limits.max_batch
    all_lengths = list(range(max_history + 1))
    lengths_by_case = {
        "every length together": all_lengths,
        "an over-long history": [3 * max_history],
        "the largest batch, empty": [0] * max_batch,
        "the largest batch, full": [max_history] * max_batch,
        "a batch past the limit": np.resize(all_lengths, 2 * max_batch + 1).tolist(),
    }
    # A single history's length sets the width of the graph's input, so these cases cross every kernel's tile size.
    short_lengths = all_lengths[: MAX_EXHAUSTIVE_LENGTH + 1]
    long_lengths = range(max_history, MAX_EXHAUSTIVE_LENGTH, -LONG_LENGTH_STRIDE)
    for length in (*short_lengths, *long_lengths):
        lengths_by_case[f"one history of {length}"] = [length]
    length_cases = [
        ParityCase(name, generate_requests(model, lengths, seed))
        for seed, (name, lengths) in enumerate(lengths_by_case.items())
    ]

    unknown_item_requests = [
        {"history": [UNKNOWN_ITEM_ID, *request["history"]]} for request in generate_requests(model, [0, 1, max_history])
    ]
    typical_requests = generate_typical_requests(model, OPTION_CASE_REQUEST_COUNT)
    return [
        *length_cases,
        ParityCase("unknown items", unknown_item_requests),
        ParityCase("k equal to the beam width", typical_requests, {"k": model.limits.beam}),
        ParityCase("seen items excluded", typical_requests, {"exclude_seen": True}),
    ]


def generate_filter_cases(eager: Retriever) -> list[ParityCase]:
    """Return batches that mix filtered and unfiltered requests, or none if the bundle has no filters."""
    if not eager.supports_filters:
        return []
    requests = generate_typical_requests(eager, FILTER_CASE_REQUEST_COUNT)
    # Excluding a request's whole beam forces the search down other paths.
    try:
        beam_items = [response["items"] for response in eager.predict(requests, eager.limits.beam)]
    except NonFiniteScoresError:
        return [ParityCase("requests for the filter cases", requests)]  # its comparison reports the error
    rng = np.random.default_rng(0)
    ids = eager.assets.catalog.ids
    allow_lists = [ids.get_ids(rng.integers(len(ids), size=length)) for length in ALLOW_LIST_LENGTHS]
    filters_by_case: dict[str, list[Json]] = {
        "excluded items": [{"exclude": items} for items in beam_items[:-1]],
        "allowed items": [{"allow": items, "exclude": items[:1]} for items in allow_lists],
    }
    if attributes := eager.assets.attributes:
        conditions = [
            {name: attributes.list_values(name, 2)} for name in attributes.names[:FILTER_CASE_ATTRIBUTE_COUNT]
        ]
        filters_by_case["attribute filters"] = [
            *({"filter": condition} for condition in conditions),
            {"filter": conditions[0] | conditions[-1], "exclude": beam_items[len(conditions)]},
        ]
    return [
        ParityCase(name, [*map(operator.or_, requests, filters), *requests[len(filters) :]])
        for name, filters in filters_by_case.items()
    ]
