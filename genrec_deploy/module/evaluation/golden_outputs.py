"""The generated requests that a module's bundle stores for its smoke test, with a sample of eager's outputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.core.schema import Json
from genrec_deploy.module.evaluation.comparison import compare_response, compute_scaled_response, sample_indices
from genrec_deploy.module.evaluation.request_generation import RequestGenerator, list_boundary_sizes
from genrec_deploy.module.inference.predictor import CompiledModule
from genrec_deploy.module.inference.requests import format_shape

if TYPE_CHECKING:
    from genrec_deploy.module.inference.eager import EagerModule

MAX_STORED_INPUT_VALUES = 100_000  # of a request, unless it is the smallest
MAX_STORED_OUTPUT_VALUES = 256  # of each output


def build_golden_outputs(eager: EagerModule) -> Json:
    """Return requests at the boundaries of each axis. Raise InputError if the module fails at one of them.

    Each stored output has its "shape", and its scaled "values" at some flat "indices", none of which is near-tied.
    """
    from genrec_deploy.module.evaluation.ties import find_tied_values  # imports torch

    generator = RequestGenerator(eager)
    requests = []
    responses = []
    for axis_sizes in list_boundary_sizes(eager.config):
        request = generator.require_request(axis_sizes)
        value_count = sum(array.size for array in request.values())
        if value_count > MAX_STORED_INPUT_VALUES and axis_sizes != eager.config.get_axis_sizes("least"):
            continue
        response = compute_scaled_response(eager, request)
        tied_masks = find_tied_values(eager, request, response)
        requests.append(request)
        responses.append({name: _sample_output(array, tied_masks[name]) for name, array in response.items()})
    return {"requests": requests, "responses": responses}


def _sample_output(array: np.ndarray, tied_mask: np.ndarray) -> Json:
    eligible_indices = np.flatnonzero(~tied_mask & np.isfinite(array.ravel()))  # JSON has no infinity
    indices = eligible_indices[sample_indices(len(eligible_indices), MAX_STORED_OUTPUT_VALUES)]
    return {"shape": array.shape, "indices": indices, "values": array.ravel()[indices]}


def check_golden_outputs(model: CompiledModule, golden_outputs: Json, tolerance: Tolerance) -> ParityResult:
    """Run the stored requests. In reduced precision, where rounding changes selections, only floats are compared."""
    results = []
    for row, (request, stored) in enumerate(zip(golden_outputs["requests"], golden_outputs["responses"], strict=True)):
        try:
            response = compute_scaled_response(model, request)
        except InputError as error:
            results.append(ParityResult(faults=[(row, str(error).rstrip("."))]))
            continue
        for name, array in response.items():
            expected_shape = tuple(stored[name]["shape"])
            if array.shape != expected_shape:
                fault = (
                    f"{name} has the shape {format_shape(array.shape)}, and eager's has {format_shape(expected_shape)}"
                )
                results.append(ParityResult(faults=[(row, fault)]))
            elif array.dtype.kind == "f" or model.precision == "fp32":
                actual = array.ravel()[np.array(stored[name]["indices"], np.int64)]
                expected = np.array(stored[name]["values"], array.dtype)
                results.append(compare_response(row, {name: actual}, {name: expected}))
    return ParityResult.merge_results(results)


def build_warmup_request(golden_outputs: Json) -> Json:
    """Return the first stored request, which has typical sizes unless those were too large to store."""
    return golden_outputs["requests"][0]
