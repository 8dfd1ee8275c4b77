"""Compares a ranking bundle's responses with eager's, as logits. torch is imported only where it is needed."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from genrec_deploy.core.devices import Precision, to_numpy
from genrec_deploy.core.errors import GateError
from genrec_deploy.core.parity_plan import IntermediateOutputs, ParityCase
from genrec_deploy.core.parity_result import ParityResult, Tolerance, find_table_differences
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.catalog.quantized_table import QuantizedTable
from genrec_deploy.ranking.data.features import Batch
from genrec_deploy.ranking.inference.compiled import CompiledBackend
from genrec_deploy.ranking.inference.predictor import Ranker, build_batch
from genrec_deploy.ranking.inference.response_warnings import ResponseWarnings

if TYPE_CHECKING:
    from genrec_deploy.ranking.inference.eager import EagerRanker

# The fp32 tolerance is the parity limit. The others apply only to the smoke test; see docs/verify.md.
TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(worst=1e-4, p99=1e-4, mean=1e-4, rerouted=0.002),
    "fp16": Tolerance(worst=1.5, p99=0.05),
    "bf16": Tolerance(worst=1.5, p99=0.2),
    "int8": Tolerance(worst=1.5, p99=0.4),
}
TOLERANCES["tf32"] = TOLERANCES["fp16"]  # both have 10 mantissa bits

MIN_PROBABILITY = 1e-300  # keeps the logit finite
PROBABILITY_EPSILON = 1e-9  # a probability closer to 1 than this does not determine its logit within the tolerance
MAX_FLIP_ATTEMPTS = 8  # the number of near-tied routing decisions that are tried per request


def predict_requests(model: Ranker, requests: list[Json], prefilled: bool = False) -> list[Json]:
    """Return the responses from `predict`, or if `prefilled` is set, from `prefill` and `score`."""
    if prefilled:
        return [model.score(model.prefill(request), request["candidates"]) for request in requests]
    return model.predict(requests)


def predict_case(model: Ranker, case: ParityCase) -> list[Json]:
    """Return the model's responses to `case`."""
    return predict_requests(model, case.requests, **case.options)


def compare_responses(actual: list[Json], expected: list[Json]) -> ParityResult:
    """Return the logit error of every score, or a fault for a response that differs in more than its scores."""
    result = ParityResult()
    for row, (actual_response, expected_response) in enumerate(zip(actual, expected, strict=True)):
        if not _have_same_structure(actual_response, expected_response):
            result.faults.append((row, "the items, labels, unknown values or defaulted features are not eager's"))
            continue
        errors = _compute_logit_errors(actual_response, expected_response)
        result.errors += [(row, error) for error in errors.tolist()]
        for label, expected_scores in expected_response["scores"].items():
            result.label_sums.append((label, sum(actual_response["scores"][label]), sum(expected_scores)))
    return result


def compare_case(model: Ranker, eager: EagerRanker, case: ParityCase, tolerance: Tolerance) -> ParityResult:
    """Run `case` on both models and compare the responses.

    If `tolerance.rerouted` is set, a response may instead match eager's with near-tied expert selections flipped.
    The result counts the scores that match only in that way.
    """
    try:
        actual = predict_case(model, case)
    except GateError:
        return ParityResult(faults=[(0, "the bundle's scores are NaN or infinite")])
    try:
        expected = eager.predict(case.requests)
    except GateError:
        return ParityResult(faults=[(0, "the checkpoint's scores are NaN or infinite")])

    rerouted_count = 0
    for row, (request, response) in enumerate(zip(case.requests, actual, strict=True)):
        if not tolerance.rerouted or not _have_same_structure(response, expected[row]):
            continue
        mismatch_count = _count_mismatches(response, expected[row], tolerance)
        if mismatch_count == 0:
            continue
        rerouted_response = _find_rerouted_response(eager, request, response, tolerance)
        if rerouted_response is None:
            break  # the case fails, whatever the remaining rows contain
        expected[row] = rerouted_response
        rerouted_count += mismatch_count

    result = compare_responses(actual, expected)
    result.rerouted_count = rerouted_count
    result.faults += _find_encoding_mismatches(model, eager, case.requests)
    return result


def get_intermediate_outputs(model: Ranker, eager: EagerRanker, case: ParityCase, row: int) -> IntermediateOutputs:
    """Return both models' embedding rows, keys and values per layer, and logits for request `row` of `case`.

    A layer's keys and values depend on the layers before it and on its own key and value projections.
    """
    actual = _collect_intermediate_outputs(model, case.requests[row], is_eager=model is eager)
    expected = _collect_intermediate_outputs(eager, case.requests[row], is_eager=True)
    return {name: (values, expected[name]) for name, values in actual.items() if name in expected}


def diff_tables(model: Ranker, eager: EagerRanker) -> list[str]:
    """Return a message for each difference in the item table, the vocabularies, the embeddings or the schema."""
    assert isinstance(model.backend, CompiledBackend)
    differences = find_table_differences(
        _collect_tables(model, model.backend.embeddings), _collect_tables(eager, eager.backend.embeddings)
    )
    if model.config.inputs != eager.config.inputs:
        differences.append("the bundle's features are not the checkpoint's")
    elif not _have_same_pooled_embeddings(model.tables.item_embeddings, eager.tables.item_embeddings):
        differences.append("the embeddings of the bundle's lists and vectors are not the checkpoint's")
    return differences


def _have_same_pooled_embeddings(actual: QuantizedTable | None, expected: QuantizedTable | None) -> bool:
    """Compare with a tolerance, because the exporting machine may have summed a projection in another order."""
    if actual is None or expected is None:
        return actual is expected
    return (
        actual.values.shape == expected.values.shape
        and not actual.find_changed_rows(expected, len(actual.values)).any()
    )


def _have_same_structure(actual: Json, expected: Json) -> bool:
    """Return whether two responses are equal apart from the values of their scores."""
    return _replace_scores_with_counts(actual) == _replace_scores_with_counts(expected)


def _replace_scores_with_counts(response: Json) -> Json:
    return response | {"scores": [(label, len(scores)) for label, scores in response["scores"].items()]}


def _get_clipped_probabilities(response: Json) -> np.ndarray:
    return np.array(list(response["scores"].values())).clip(MIN_PROBABILITY, 1 - PROBABILITY_EPSILON)


def _compute_logit_errors(actual: Json, expected: Json) -> np.ndarray:
    """Return the absolute difference between the logits of each pair of scores, flattened."""
    actual_probabilities = _get_clipped_probabilities(actual)
    expected_probabilities = _get_clipped_probabilities(expected)
    positive_log_ratios = np.log(actual_probabilities / expected_probabilities)
    negative_log_ratios = np.log((1 - actual_probabilities) / (1 - expected_probabilities))
    return np.abs(positive_log_ratios - negative_log_ratios).ravel()


def _count_mismatches(actual: Json, expected: Json, tolerance: Tolerance) -> int:
    """Return the number of scores whose logit error exceeds `tolerance.worst`."""
    return int((_compute_logit_errors(actual, expected) > tolerance.worst).sum())


def _find_rerouted_response(eager: EagerRanker, request: Json, actual: Json, tolerance: Tolerance) -> Json | None:
    """Return eager's response with some near-tied expert selections flipped if it matches `actual`, or else None.

    The search is greedy. It tries the closest tie first, and keeps each flip that reduces the total error.
    """
    from genrec_deploy.ranking.modeling.routing import RoutingDecision, record_routing

    def predict_with_flips(decisions: set[RoutingDecision]) -> tuple[Json, dict[RoutingDecision, float]]:
        with record_routing(eager.module, decisions) as routing:
            (response,) = eager.predict([request])
        return response, routing.near_ties

    flipped: set[RoutingDecision] = set()
    attempted: set[RoutingDecision] = set()
    best_response, near_ties = predict_with_flips(flipped)
    while _count_mismatches(actual, best_response, tolerance):
        remaining_ties = near_ties.keys() - attempted
        if not remaining_ties or len(attempted) >= MAX_FLIP_ATTEMPTS:
            return None
        decision = min(remaining_ties, key=near_ties.__getitem__)
        attempted.add(decision)
        response, new_near_ties = predict_with_flips(flipped | {decision})
        if _compute_logit_errors(actual, response).sum() < _compute_logit_errors(actual, best_response).sum():
            flipped.add(decision)
            best_response = response
            near_ties = new_near_ties
    return best_response


def _find_encoding_mismatches(model: Ranker, eager: Ranker, requests: list[Json]) -> list[tuple[int, str]]:
    """Return a fault for each request that the two models encode differently, however little its scores change."""
    faults = []
    for row, request in enumerate(requests):
        actual = _encode_request(model, request)
        expected = _encode_request(eager, request)
        if not all(map(np.array_equal, actual, expected)):
            faults.append((row, "the request's embedding rows differ from eager's"))
    return faults


def _encode_request(model: Ranker, request: Json) -> Batch:
    prefix = model.encoder.encode_prefix(request, ResponseWarnings())
    candidates = model.encoder.encode_candidates(request["candidates"], ResponseWarnings())
    return build_batch([prefix], [candidates.rows])


def _collect_intermediate_outputs(model: Ranker, request: Json, is_eager: bool) -> dict[str, np.ndarray]:
    """Return the values of `get_intermediate_outputs` for one model, in the order of computation."""
    candidates = model.encoder.encode_candidates(request["candidates"], ResponseWarnings())
    candidate_rows = candidates.rows[: model.limits.max_candidates]
    prefix = model.encoder.encode_prefix(request, ResponseWarnings())
    batch = build_batch([prefix], [candidate_rows])
    logits, cache = model.backend.prefill(batch, return_cache=True)
    # Eager's cache has a (keys, values) pair per layer, and a bundle's is already flat.
    flat_cache = list(chain.from_iterable(cache)) if is_eager else cache

    outputs = {"the request's rows": np.concatenate([array.ravel() for array in batch])}
    prefix_length = len(prefix.events) + model.config.fixed_token_count
    for layer, max_key_count in enumerate(model.config.prefix_key_counts):
        key_count = min(max_key_count, prefix_length)  # excludes padding
        if key_count:
            keys = to_numpy(flat_cache[2 * layer])[0, -key_count:]
            values = to_numpy(flat_cache[2 * layer + 1])[0, -key_count:]
            outputs[f"layer {layer + 1}'s keys and values"] = np.stack([keys, values])
    outputs["the logits"] = logits[0, : len(candidate_rows)]
    outputs["the logits when prefilled"] = model.backend.score(batch, cache)[0, : len(candidate_rows)]
    return outputs


def _collect_tables(model: Ranker, embeddings: Mapping[str, np.ndarray]) -> dict[str, Mapping[Any, Any]]:
    return {
        "item table": model.tables.to_arrays(),
        "vocabulary": model.tables.vocabularies.values,
        "embedding": embeddings,
    }
