"""Plans the parity check, with cases that route tokens to every expert. torch is imported only where it is needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from genrec_deploy.core.errors import Error
from genrec_deploy.core.parity_plan import Coverage, ParityCase, ParityPlan
from genrec_deploy.ranking.evaluation.parity_cases import generate_edge_cases, generate_requests
from genrec_deploy.ranking.inference.predictor import Ranker

if TYPE_CHECKING:
    from genrec_deploy.ranking.inference.eager import EagerRanker

MIN_TOKENS_PER_EXPERT = 16  # requests are drawn until each expert has received this many tokens
MAX_DRAWS = 256
FIRST_SEED = 1000  # above the seeds of the edge cases


def plan_parity(model: Ranker, eager: EagerRanker) -> ParityPlan:
    """Return the edge cases, then the drawn requests that reach more experts, with the measured coverage."""
    schema = model.config.inputs
    expert_cases, token_counts = _draw_expert_cases(model, eager)
    coverage = [
        Coverage("experts", int(np.count_nonzero(token_counts)), token_counts.size),
        Coverage("label heads", len(schema.labels), len(schema.labels)),  # every response has every label
        Coverage("feature embedding rows", schema.feature_row_count, schema.feature_row_count, "direct comparison"),
        Coverage("item embedding rows", schema.items, schema.items, "direct comparison"),
    ]
    return ParityPlan(generate_edge_cases(model) + expert_cases, [part for part in coverage if part.total])


def _draw_expert_cases(model: Ranker, eager: EagerRanker) -> tuple[list[ParityCase], np.ndarray]:
    """Return single-request cases, and the number of tokens that they route to each expert (layers, experts)."""
    from genrec_deploy.ranking.modeling.routing import record_routing

    config = eager.config.sort
    token_counts = np.zeros((config.layers, config.experts))
    cases: list[ParityCase] = []
    for draw in range(MAX_DRAWS):
        is_undercovered = token_counts < MIN_TOKENS_PER_EXPERT
        if not is_undercovered.any():
            break
        # Lengths vary, because some experts take only the tokens that follow a short or a long history.
        event_count = config.history >> (draw % config.history.bit_length())
        requests = generate_requests(model, [(event_count, model.limits.max_candidates)], FIRST_SEED + draw)
        try:
            with record_routing(eager.module) as routing:
                eager.predict(requests)
        except Error:
            break  # the edge cases report a checkpoint that fails on the bundle's requests
        if np.array(routing.loads)[is_undercovered].any():
            token_counts += routing.loads
            cases.append(ParityCase("every expert in use", requests, first_row=len(cases) + 1))
    return cases, token_counts
