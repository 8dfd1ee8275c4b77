"""Serves the bundle in this directory, with the adjacent copy of genrec_deploy. Written by `genrec-deploy package`."""

import json
import sys
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

VERSION_DIRECTORY = Path(__file__).parent
sys.path.insert(0, str(VERSION_DIRECTORY))  # the Python backend ignores PYTHONPATH
sys.dont_write_bytecode = True  # a server that polls the repository would treat new .pyc files as a model change

from genrec_deploy import Error, InputError, load  # noqa: E402
from genrec_deploy.core.devices import select_gpu  # noqa: E402
from genrec_deploy.runtime.batch import predict_json_batch  # noqa: E402


class TritonPythonModel:
    """The entry point of Triton's Python backend, which requires this class name and these method names."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Load the bundle on this instance's device, with the thread count from config.pbtxt if it sets one."""
        _check_numpy_compatibility()
        if arguments["model_instance_kind"] == "GPU":  # each instance is a separate process
            select_gpu(int(arguments["model_instance_device_id"]))
        parameters = json.loads(arguments["model_config"]).get("parameters", {})
        threads = int(parameters["threads"]["string_value"]) if "threads" in parameters else None
        self.model = load(VERSION_DIRECTORY / "bundle", threads=threads)
        # The Python backend sets one status for a whole batch, so nv_inference_request_success counts failed calls too.
        self.call_family = triton.MetricFamily(
            name="genrec_deploy_calls_total",
            description="Prediction calls, by HTTP status.",
            kind=triton.MetricFamily.COUNTER,
        )
        self.call_counters = {
            status: self.call_family.Metric(labels={"model": arguments["model_name"], "status": status})
            for status in ("200", "400", "500")
        }

    def execute(self, calls: list[Any]) -> list[Any]:
        """Predict the JSON requests of all `calls` as one batch, and return one InferenceResponse for each call."""
        texts_by_call = [triton.get_input_tensor_by_name(call, "request").as_numpy().ravel().tolist() for call in calls]
        all_texts = [text for texts in texts_by_call for text in texts]
        results = iter(predict_json_batch(self.model, all_texts))
        statuses, responses = zip(
            *[_build_inference_response(list(islice(results, len(texts)))) for texts in texts_by_call], strict=True
        )
        for status, count in Counter[str](statuses).items():
            self.call_counters[status].increment(count)
        return list(responses)


def _check_numpy_compatibility() -> None:
    """Raise RuntimeError for numpy 2 in a server whose pybind11 predates it, which would corrupt every tensor."""
    if np.__version__.startswith("1."):
        return
    # A pybind11 that supports numpy 2 leaves this module name in the executable.
    if b"numpy._core" not in Path("/proc/self/exe").read_bytes():
        raise RuntimeError(f"this server cannot work with numpy {np.__version__}. Install 'numpy<2' for it.")


def _build_inference_response(results: list[bytes | Error]) -> tuple[str, Any]:
    """Return one call's HTTP status, and an InferenceResponse with its first error or else its JSON responses."""
    for row, result in enumerate(results):
        if isinstance(result, Error):
            is_invalid = isinstance(result, InputError)
            code = triton.TritonError.INVALID_ARG if is_invalid else triton.TritonError.INTERNAL
            error = triton.TritonError(f"request {row}: {result}", code)
            return "400" if is_invalid else "500", triton.InferenceResponse(error=error)
    return "200", triton.InferenceResponse([triton.Tensor("response", np.array(results, object)[:, None])])
