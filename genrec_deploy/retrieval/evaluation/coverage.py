"""Parity cases that reach every token in use, both in a history and in the search. Imports no torch.

A search over the full catalog visits only likely codes. The trie is an input of the graph, so these cases replace it
with small catalogs whose every live item fits in the beam.
"""

from typing import TypeVar

import numpy as np

from genrec_deploy.core.parity_plan import Coverage, ParityCase, ParityPlan
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.evaluation.parity_cases import generate_edge_cases, generate_filter_cases
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.inference.requests import parse_requests

CODE_RANGE_OPTION = "code_range"  # selects a small catalog: a start and a stop index into the codes in use
USERS_PER_CASE = 32

RetrieverT = TypeVar("RetrieverT", bound=Retriever)


def plan_parity(model: Retriever, eager: Retriever) -> ParityPlan:
    """Return the edge cases, then the cases that cover the codes and the user tokens, with the measured coverage."""
    cases = [
        *generate_edge_cases(model),
        *generate_filter_cases(eager),
        *_build_code_cases(model),
        *_build_user_cases(model),
    ]
    return ParityPlan(cases, _measure_coverage(model, cases))


def apply_case_catalog(model: RetrieverT, case: ParityCase) -> RetrieverT:
    """Return `model` over the small catalog that `case` selects, or `model` itself if it selects none."""
    if CODE_RANGE_OPTION not in case.options:
        return model
    return model.replace_catalog(_build_catalog(model.assets.catalog.codes_in_use, *case.options[CODE_RANGE_OPTION]))


def _build_catalog(codes_in_use: list[np.ndarray], start: int, stop: int) -> Catalog:
    """Give item i the ith code in use of each level, and a withdrawn sibling at each level.

    A student normalizes over siblings, so the logit of a code without one would not affect any score.
    """
    positions = np.arange(start, stop)
    live_codes = np.column_stack([codes.take(positions, mode="wrap") for codes in codes_in_use])
    blocks = [live_codes]
    for level, codes in enumerate(codes_in_use):
        siblings = live_codes.copy()
        siblings[:, level] = codes.take(positions + 1, mode="wrap")
        blocks.append(siblings)
    all_codes = np.concatenate(blocks)
    catalog = Catalog.from_codes([str(row) for row in range(len(all_codes))], all_codes)
    catalog.live[len(live_codes) :] = False
    return catalog


def _build_code_cases(model: Retriever) -> list[ParityCase]:
    """Return one case per beam-sized range of the codes in use. Its histories hold every item of its catalog."""
    code_count = max(map(len, model.assets.catalog.codes_in_use))
    beam = model.limits.beam
    max_history = model.assets.config.vocabulary.history
    cases = []
    for start in range(0, code_count, beam):
        stop = min(start + beam, code_count)
        items = [str(row) for row in range(stop - start)]
        requests: list[Json] = [{"history": items[i : i + max_history]} for i in range(0, len(items), max_history)]
        options = {"k": len(items), CODE_RANGE_OPTION: [start, stop]}
        cases.append(
            ParityCase(f"codes {start + 1} to {stop} of each level", requests, options, probe_each_request=True)
        )
    return cases


def _build_user_cases(model: Retriever) -> list[ParityCase]:
    """Return cases with one request for each user token. A model without a user table has none."""
    users = model.assets.users.find_user_per_token() if model.assets.users else []
    history = model.assets.catalog.ids.get_ids(np.arange(1))
    requests: list[Json] = [{"history": history, "user": user} for user in users]
    return [
        ParityCase(
            "user tokens", requests[start : start + USERS_PER_CASE], first_row=start + 1, probe_each_request=True
        )
        for start in range(0, len(requests), USERS_PER_CASE)
    ]


def _measure_coverage(model: Retriever, cases: list[ParityCase]) -> list[Coverage]:
    """Count the code tokens and user tokens that `cases` reach."""
    vocabulary = model.assets.config.vocabulary
    catalog = model.assets.catalog
    in_history = np.zeros(vocabulary.size, bool)
    in_search = np.zeros(vocabulary.size, bool)
    for case in cases:
        case_model = apply_case_catalog(model, case)
        in_history[case_model.encode_requests(*parse_requests(case.requests))[0].flat] = True
        if CODE_RANGE_OPTION in case.options:
            case_catalog = case_model.assets.catalog
            in_search[case_catalog.codes[case_catalog.live] + vocabulary.offsets] = True

    levels = zip(catalog.codes_in_use, vocabulary.offsets, strict=True)
    code_tokens = np.concatenate([codes + offset for codes, offset in levels])
    history_tokens = code_tokens[code_tokens != vocabulary.end_code_token]
    coverage = [
        Coverage("code tokens in histories", int(in_history[history_tokens].sum()), len(history_tokens)),
        Coverage("codes scored by the output heads", int(in_search[code_tokens].sum()), len(code_tokens)),
    ]
    if users := model.assets.users:
        user_tokens = vocabulary.first_user + users.find_tokens(users.find_user_per_token())[0]
        coverage.append(Coverage("user tokens", int(in_history[user_tokens].sum()), len(user_tokens)))
    return [*coverage, Coverage("catalog items", len(catalog), len(catalog), "direct comparison")]
