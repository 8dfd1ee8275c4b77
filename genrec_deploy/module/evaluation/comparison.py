"""Compares a module bundle's responses and weights with those of the eager module."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from genrec_deploy.core.devices import Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.parity_plan import IntermediateOutputs, ParityCase
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.core.schema import Json
from genrec_deploy.module.inference.predictor import ModulePredictor
from genrec_deploy.module.inference.requests import Arrays, format_shape

if TYPE_CHECKING:
    from genrec_deploy.module.inference.eager import EagerModule

TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(worst=1e-4, p99=1e-4),
    "tf32": Tolerance(worst=0.01, p99=0.005),
    "fp16": Tolerance(worst=0.01, p99=0.005),
    "bf16": Tolerance(worst=0.05, p99=0.03),
    "int8": Tolerance(worst=0.1, p99=0.05),
}
# Every value is compared, but only this many errors of each output are recorded. They include the largest.
MAX_RECORDED_ERRORS = 1024
MAX_KEYS_SHOWN = 3


def compute_scaled_response(model: ModulePredictor, request: Json) -> Arrays:
    """Return the response to `request` with each float output divided by its scale. It may contain NaN."""
    response = model.run_inputs(model.encoder.encode_request(request))
    return {
        name: np.asarray(array / np.float64(model.config.outputs[name].scale), np.float64)
        if array.dtype.kind == "f"
        else array
        for name, array in response.items()
    }


def compute_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the error of each value of a scaled output, flattened. It is relative where `expected` exceeds 1.

    It is infinite for unequal integers or booleans, and for a value that is not finite and not equal to the other.
    """
    actual = actual.ravel()
    expected = expected.ravel()
    if expected.dtype.kind != "f":
        return np.where(actual == expected, 0, np.inf)
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
    errors[actual == expected] = 0
    errors[np.isnan(errors)] = np.inf
    return errors


def compare_response(row: int, actual: Arrays, expected: Arrays, ignored_masks: Arrays | None = None) -> ParityResult:
    """Compare two scaled responses, except for the values that `ignored_masks` marks in each flattened output."""
    result = ParityResult()
    for name, expected_array in expected.items():
        if actual[name].shape != expected_array.shape:
            shapes = format_shape(actual[name].shape), format_shape(expected_array.shape)
            result.faults.append((row, f"{name} has the shape {shapes[0]}, and eager's has {shapes[1]}"))
            continue
        errors = compute_errors(actual[name], expected_array)
        if ignored_masks:
            errors = errors[~ignored_masks[name]]
        mismatch_mask = np.isinf(errors)
        if mismatch_mask.any():
            problem = "are NaN or infinite, unlike" if expected_array.dtype.kind == "f" else "differ from"
            result.faults.append(
                (row, f"{mismatch_mask.sum():,} of {errors.size:,} values of {name} {problem} eager's")
            )
            errors = errors[~mismatch_mask]
        if errors.size > MAX_RECORDED_ERRORS:
            errors = np.append(errors[sample_indices(errors.size, MAX_RECORDED_ERRORS - 1)], errors.max())
        result.errors += [(row, error) for error in errors.tolist()]
    return result


def sample_indices(size: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced indices below `size`."""
    return np.linspace(0, size - 1, min(size, count)).astype(np.int64)


def predict_case(model: ModulePredictor, case: ParityCase) -> list[Json]:
    """Return the scaled responses to `case`."""
    return [compute_scaled_response(model, request) for request in case.requests]


def compare_responses(actual: list[Json], expected: list[Json]) -> ParityResult:
    """Compare two results of `predict_case`."""
    pairs = enumerate(zip(actual, expected, strict=True))
    return ParityResult.merge_results(compare_response(row, *pair) for row, pair in pairs)


def compare_case(model: ModulePredictor, eager: EagerModule, case: ParityCase, tolerance: Tolerance) -> ParityResult:
    """Run `case` on both models. A value may differ if it depends on a near-tie in one of the module's selections."""
    from genrec_deploy.module.evaluation.ties import find_tied_values  # imports torch

    results = []
    for row, request in enumerate(case.requests):
        try:
            expected = compute_scaled_response(eager, request)
            actual = compute_scaled_response(model, request)
        except InputError as error:
            results.append(ParityResult(faults=[(row, str(error).rstrip("."))]))
            continue
        result = compare_response(row, actual, expected)
        if result.get_row_failures(tolerance):
            result = compare_response(row, actual, expected, find_tied_values(eager, request, expected))
        results.append(result)
    return ParityResult.merge_results(results)


def get_intermediate_outputs(
    model: ModulePredictor, eager: EagerModule, case: ParityCase, row: int
) -> IntermediateOutputs:
    """Return each scaled output of both models, with zeros where they are equal and infinite."""
    try:
        actual = compute_scaled_response(model, case.requests[row])
        expected = compute_scaled_response(eager, case.requests[row])
    except InputError:
        return {}
    stages = {}
    for name in expected:
        pair = actual[name], expected[name]
        if pair[0].shape == pair[1].shape:
            is_masked = np.isinf(pair[1]) & (pair[0] == pair[1])
            pair = np.where(is_masked, 0, pair[0]), np.where(is_masked, 0, pair[1])
        stages[f"the output {name}"] = pair
    return stages


def diff_weights(model: ModulePredictor, eager: EagerModule) -> list[str]:
    """Return a message if the bundle has a tensor that the module lacks under any key. Requests miss rows of tables."""
    digests = set(eager.config.weights.values())
    keys = [key for key, digest in model.config.weights.items() if digest not in digests]
    if not keys:
        return []
    shown_keys = ", ".join(keys[:MAX_KEYS_SHOWN]) + (", ..." if len(keys) > MAX_KEYS_SHOWN else "")
    return [
        f"{len(keys):,} of the bundle's {len(model.config.weights):,} weight tensors are not the module's "
        f"({shown_keys}). The factory must load the same weights in every call"
    ]
