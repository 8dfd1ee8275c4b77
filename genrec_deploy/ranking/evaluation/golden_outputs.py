"""The requests and responses that a bundle stores for its smoke test. Checking them does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from genrec_deploy.core.errors import GateError
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.config import MAX_CANDIDATES, RankingLimits
from genrec_deploy.ranking.data.features import MIN_PADDED_LENGTH
from genrec_deploy.ranking.evaluation.comparison import compare_responses, predict_requests
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference.predictor import Ranker

if TYPE_CHECKING:
    from genrec_deploy.ranking.inference.eager import EagerRanker

OVERSAMPLING_FACTOR = 8  # the number of prefixes or candidates that are drawn for each one that is stored


class RoutingMargins(NamedTuple):
    """The smallest routing margins of a request over all layers, capped at 1."""

    prefix: float  # over all prefix tokens
    candidates: np.ndarray  # for each candidate


def build_golden_outputs(eager: EagerRanker) -> Json:
    """Return generated "requests" and eager's "responses".

    The requests have wide routing margins, so that rounding on another machine does not select another expert.
    """
    from genrec_deploy.ranking.inference.eager import EagerRanker

    # With this limit, each request is a single forward pass, whose last tokens are its candidates.
    single_pass_ranker = EagerRanker(eager.module, eager.tables, RankingLimits(max_candidates=MAX_CANDIDATES))
    sort = eager.config.sort
    sizes = [(0, 16), (3, 1), (9, 32), (sort.window + sort.tail + 16, 64)]
    requests = [
        _draw_stable_request(single_pass_ranker, min(event_count, sort.history), candidate_count)
        for event_count, candidate_count in sizes
    ]
    return {"requests": requests, "responses": eager.predict(requests)}


def build_warmup_request(golden_outputs: Json) -> Json:
    """Return the last stored request, reduced to the item IDs of its history and its candidates."""
    stored_request = golden_outputs["requests"][-1]
    request = {}
    for key in ("history", "candidates"):
        if key in stored_request:
            entries = stored_request[key]  # a list of item IDs, or a dictionary of columns
            request[key] = entries["item"] if isinstance(entries, dict) else entries
    return request


def check_golden_outputs(model: Ranker, golden_outputs: Json, tolerance: Tolerance) -> ParityResult:
    """Run the stored requests and compare with the stored responses. The last request also runs the "score" graph."""
    requests = golden_outputs["requests"]
    expected = golden_outputs["responses"]
    try:
        actual = predict_requests(model, requests[:-1]) + predict_requests(model, requests[-1:], prefilled=True)
    except GateError as error:
        return ParityResult(faults=[(0, str(error))])
    result = compare_responses(actual, expected)
    result.label_sums.clear()  # there are too few scores to estimate each label's mean
    return result


def _draw_stable_request(eager: EagerRanker, event_count: int, candidate_count: int) -> Json:
    """Return the drawn prefix with the widest routing margin, with the drawn candidates that have the widest."""
    prefix_draws = generate_requests(eager, [(event_count, MIN_PADDED_LENGTH)] * OVERSAMPLING_FACTOR)
    request = max(prefix_draws, key=lambda draw: _measure_margins(eager, draw).prefix)

    candidate_draws = generate_requests(eager, [(0, OVERSAMPLING_FACTOR * candidate_count)], seed=1)[0]["candidates"]
    margins = _measure_margins(eager, request | {"candidates": candidate_draws}).candidates
    selected_indices = np.argsort(-margins, kind="stable")[:candidate_count]
    candidates = {name: [values[i] for i in selected_indices] for name, values in candidate_draws.items()}
    return request | {"candidates": candidates}


def _measure_margins(eager: EagerRanker, request: Json) -> RoutingMargins:
    """Run `request`, whose candidates must need neither padding nor splitting, and return its routing margins."""
    from genrec_deploy.ranking.modeling.routing import record_routing

    candidate_count = len(request["candidates"]["item"])
    with record_routing(eager.module) as routing:
        eager.predict([request])
    prefix_margin = 1.0
    candidate_margins = np.ones(candidate_count)
    for layer_margins in routing.margins:
        prefix_margin = min(prefix_margin, layer_margins[:-candidate_count].min(initial=1))
        candidate_margins = np.minimum(candidate_margins, layer_margins[-candidate_count:])
    return RoutingMargins(prefix_margin, candidate_margins)
