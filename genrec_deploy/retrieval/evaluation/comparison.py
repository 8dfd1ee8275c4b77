"""Compares a retrieval bundle's responses, tables and intermediate outputs with eager's. Imports no torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from genrec_deploy.core.devices import Precision, to_numpy
from genrec_deploy.core.errors import GateError
from genrec_deploy.core.parity_plan import IntermediateOutputs, ParityCase
from genrec_deploy.core.parity_result import ParityResult, Tolerance, find_table_differences
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.catalog.trie import MASKED_SCORE
from genrec_deploy.retrieval.evaluation.coverage import CODE_RANGE_OPTION, apply_case_catalog
from genrec_deploy.retrieval.inference.compiled import CompiledRetriever
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.inference.requests import parse_requests
from genrec_deploy.retrieval.inference.signature import list_intermediate_outputs

if TYPE_CHECKING:
    from genrec_deploy.retrieval.inference.eager import EagerRetriever

# The fp32 tolerance applies to the parity check. The others apply only to the smoke test; see docs/verify.md.
TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(worst=1e-4, p99=1e-4, overlap=0.999),
    "fp16": Tolerance(worst=0.05, p99=0.006, overlap=0.995),
    "bf16": Tolerance(worst=0.2, p99=0.05, overlap=0.99),
    "int8": Tolerance(worst=0.6, p99=0.2, overlap=0.99),
}
TOLERANCES["tf32"] = TOLERANCES["fp16"]  # both have 10 mantissa bits


def compare_by_score(
    actual: list[Json], expected: list[Json], eager_scores: list[dict[str, float]], tolerance: Tolerance
) -> ParityResult:
    """Compare responses by each item's score and not by its position, so that near-ties may resolve differently.

    This applies no limit: the caller passes a tolerance to the result's `list_failures`. The result has each score's
    error, the missed items, and the faults that no tolerance allows, such as a repeated item or unsorted scores.

    Args:
        actual: The responses under test.
        expected: Eager's responses to the same requests.
        eager_scores: For each request, eager's score for each item in the actual response, where it has one.
        tolerance: Only its `p99` is read, as the largest score difference that counts as a near-tie.
    """
    result = ParityResult()
    for row, (response, expected_response, item_scores) in enumerate(zip(actual, expected, eager_scores, strict=True)):
        result.faults += [(row, fault) for fault in _find_response_faults(response, expected_response, item_scores)]
        for item, score in zip(response["items"], response["scores"], strict=True):
            if item in item_scores:
                result.errors.append((row, abs(score - item_scores[item])))
        result.expected_count += len(expected_response["items"])
        result.missed_rows += [row] * _count_missed_items(response, expected_response, item_scores, tolerance.p99)
    return result


def _find_response_faults(actual: Json, expected: Json, eager_scores: dict[str, float]) -> list[str]:
    """Return the defects of one response that no tolerance allows."""
    items = actual["items"]
    scores = actual["scores"]
    faults = []
    if len(set(items)) < len(items):
        faults.append("an item is returned twice")
    if scores != sorted(scores, reverse=True):
        faults.append("the scores are not in descending order")
    if len(items) != len(expected["items"]):
        faults.append(f"{len(items)} items are returned, but eager returns {len(expected['items'])}")
    if _get_warning_fields(actual) != _get_warning_fields(expected):
        faults.append("the unknown items or defaulted fields differ from eager's")
    if not all(map(math.isfinite, [*scores, *eager_scores.values()])):
        faults.append("a score is not finite")
    return faults


def _get_warning_fields(response: Json) -> Json:
    return {key: value for key, value in response.items() if key not in ("items", "scores")}


def _count_missed_items(actual: Json, expected: Json, eager_scores: dict[str, float], tie_margin: float) -> int:
    """Count the expected items that `actual` lacks, except those replaced by a near-tie in eager's scores."""
    missing_scores = [
        score for item, score in zip(expected["items"], expected["scores"], strict=True) if item not in actual["items"]
    ]
    extra_items = set(actual["items"]) - set(expected["items"])
    extra_scores = sorted((eager_scores.get(item, -math.inf) for item in extra_items), reverse=True)
    near_tie_count = sum(
        extra_score >= missing_score - tie_margin
        for missing_score, extra_score in zip(missing_scores, extra_scores, strict=False)
    )
    return len(missing_scores) - near_tie_count


def compare_responses(actual: list[Json], expected: list[Json]) -> ParityResult:
    """Compare two runs with the same beam selections, which must therefore return the same items in the same order."""
    expected_scores = [dict(zip(response["items"], response["scores"], strict=True)) for response in expected]
    result = compare_by_score(actual, expected, expected_scores, TOLERANCES["fp32"])
    for row, (actual_response, expected_response) in enumerate(zip(actual, expected, strict=True)):
        if actual_response["items"] != expected_response["items"]:
            result.faults.append((row, "the items are not those that the bundle's beam selections lead to"))
    return result


def find_token_mismatches(model: Retriever, eager: Retriever, requests: list[Json]) -> list[tuple[int, str]]:
    """Return a fault for each request that the two models tokenize differently, however little its scores change."""
    histories, users = parse_requests(requests)
    actual = model.encode_requests(histories, users)[0].split_histories()
    expected = eager.encode_requests(histories, users)[0].split_histories()
    return [
        (row, "the request's tokens differ from eager's")
        for row in range(len(requests))
        if not np.array_equal(actual[row], expected[row])
    ]


def diff_tables(model: Retriever, eager: Retriever) -> list[str]:
    """Return a message for each of the catalog, the trie and the user table that differs between the models."""
    return find_table_differences(_collect_tables(model), _collect_tables(eager))


def _collect_tables(model: Retriever) -> dict[str, dict[str, np.ndarray]]:
    return {
        "catalog": model.assets.catalog.to_arrays(),
        "trie": model.trie.to_arrays(),
        "user table": model.assets.users.to_arrays() if model.assets.users else {},
    }


def predict_case(model: Retriever, case: ParityCase) -> list[Json]:
    """Return the model's responses to `case`, over the small catalog that the case selects, if any."""
    options: Json = {"k": model.limits.default_k} | case.options
    options.pop(CODE_RANGE_OPTION, None)
    return apply_case_catalog(model, case).predict(case.requests, **options)


def compare_case(model: Retriever, eager: EagerRetriever, case: ParityCase, tolerance: Tolerance) -> ParityResult:
    """Run `case` on both models, and compare each score of the bundle with eager's score for the same item."""
    responses = {}
    for name, retriever in (("bundle", model), ("checkpoint", eager)):
        try:
            responses[name] = predict_case(retriever, case)
        except GateError:
            return ParityResult(faults=[(0, f"the {name}'s scores are NaN or infinite")])
    model = apply_case_catalog(model, case)
    eager = apply_case_catalog(eager, case)
    eager_scores = eager.rescore_items(case.requests, [response["items"] for response in responses["bundle"]])
    result = compare_by_score(responses["bundle"], responses["checkpoint"], eager_scores, tolerance)
    for row, (response, scores) in enumerate(zip(responses["bundle"], eager_scores, strict=True)):
        if not scores.keys() >= set(response["items"]):
            result.faults.append((row, "an item is not in the checkpoint's catalog"))
    result.faults += find_token_mismatches(model, eager, case.requests)
    result.faults += _find_filter_violations(case.requests, responses["bundle"])
    return result


def _find_filter_violations(requests: list[Json], responses: list[Json]) -> list[tuple[int, str]]:
    """Check "exclude" and "allow" directly, because eager builds its filter tables with the same code as the bundle."""
    return [
        (row, "an item is returned that the request's filter forbids")
        for row, (request, response) in enumerate(zip(requests, responses, strict=True))
        if any(
            item in request.get("exclude", ()) or item not in request.get("allow", [item]) for item in response["items"]
        )
    ]


def get_intermediate_outputs(
    model: Retriever, eager: EagerRetriever, case: ParityCase, row: int
) -> IntermediateOutputs:
    """Return both models' tokens, encoder output, read-out and per-level beam scores for request `row` of `case`."""
    assert isinstance(model, CompiledRetriever)
    model = apply_case_catalog(model, case)
    eager = apply_case_catalog(eager, case)
    batch_row = row % model.limits.max_batch
    batch_start = row - batch_row
    histories, users = parse_requests(case.requests[batch_start : batch_start + model.limits.max_batch])
    actual_tokens = model.encode_requests(histories, users)[0]
    expected_tokens = eager.encode_requests(histories, users)[0]
    actual = model.get_intermediate_outputs(actual_tokens)
    expected = eager.get_intermediate_outputs(expected_tokens)

    config = eager.assets.config
    titles = list_intermediate_outputs(config) | {"scores": f"level {config.vocabulary.level_count}"}
    outputs = {"the tokens": (actual_tokens.flat, expected_tokens.flat)}
    min_score = MASKED_SCORE / 2  # makes the scores of all masked beams equal
    for name, title in titles.items():
        if name in actual:  # a teacher's bundle has no read-out, and a format 1 bundle has only the scores
            outputs[title] = (
                to_numpy(actual[name])[batch_row].clip(min_score),
                expected[name][batch_row].clip(min_score),
            )
    return outputs
