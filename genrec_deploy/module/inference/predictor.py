"""The predictor that a module's eager and compiled backends share, and the compiled backend."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.errors import Error, InputError, NonFiniteScoresError, RequestError, get_first_line
from genrec_deploy.core.graph import Runners
from genrec_deploy.core.schema import Json
from genrec_deploy.data.requests.parsing import attach_request_ids, check_batch, check_request_id
from genrec_deploy.module.config import GRAPH_NAME, ModuleConfig
from genrec_deploy.module.inference.requests import Arrays, RequestEncoder


class ModulePredictor(ABC):
    """Runs a module once for each request.

    An arbitrary module may mix the rows of a batch, and may attend to padding. Requests are therefore never merged or
    padded, so that a response cannot depend on the other requests.
    """

    def __init__(self, config: ModuleConfig) -> None:
        self.config = config
        self.input_names = tuple(config.inputs)
        self.encoder = RequestEncoder(config)
        self._example_request = "{" + ", ".join(f'"{name}": array' for name in config.inputs) + "}"

    @abstractmethod
    def run_inputs(self, inputs: list[np.ndarray]) -> Arrays:
        """Return the outputs for one encoded request. Raise InputError if the module fails on it."""

    def name_outputs(self, outputs: Sequence[np.ndarray]) -> Arrays:
        """Return the response for a graph's `outputs`, in which a scalar has the shape (1,)."""
        return {
            name: output if spec.rank else output.reshape(())
            for (name, spec), output in zip(self.config.outputs.items(), outputs, strict=False)
        }

    def predict(self, requests: Sequence[Mapping[str, Any]], **options: Any) -> list[Json]:
        """Return a dictionary of named arrays for each request. Every request is validated before any of them runs.

        Raises:
            InputError: `options` is not empty, or `requests` is not a list of requests.
            RequestError: A request is invalid, or makes the module index out of range. The error gives its position.
            NonFiniteScoresError: An output contains NaN. Infinity is allowed, because modules use it as a mask.
        """
        if options:
            raise InputError(f"a module's predict takes no options. Remove {', '.join(options)}.")
        check_batch(requests, self._example_request)
        index = 0
        encoded_requests = []
        responses = []
        try:
            for index, request in enumerate(requests):  # noqa: B007  the error reports `index`
                encoded_requests.append(self.encoder.encode_request(self._remove_request_id(request)))
            for index, inputs in enumerate(encoded_requests):  # noqa: B007
                responses.append(self.run_inputs(inputs))
        except InputError as error:
            raise RequestError(index, str(error)) from error.__cause__
        for index, response in enumerate(responses):
            _check_no_nan(index, response)
        return attach_request_ids(requests, responses) if self._accepts_request_id else responses

    @cached_property
    def _accepts_request_id(self) -> bool:
        return "id" not in (*self.input_names, *self.config.outputs)

    def _remove_request_id(self, request: Any) -> Any:
        if not (isinstance(request, Mapping) and "id" in request and self._accepts_request_id):
            return request
        check_request_id(request)
        return {name: value for name, value in request.items() if name != "id"}


class NanOutputError(NonFiniteScoresError):
    """A module returned NaN, which its input can cause as well as its weights."""

    def __str__(self) -> str:
        return self.args[0]


def _check_no_nan(index: int, response: Arrays) -> None:
    for name, array in response.items():
        if array.dtype.kind == "f" and math.isnan(array.max(initial=0)):  # `max` propagates NaN, and allocates nothing
            raise NanOutputError(
                f"request {index}: the output {name} contains NaN. The module is undefined for this input, or its "
                "weights are corrupt or overflow its precision."
            )


class CompiledModule(ModulePredictor):
    """Runs a bundle's graph. An output after the module's own is the number of indices that were out of range."""

    def __init__(self, bundle: Bundle, runners: Runners) -> None:
        super().__init__(ModuleConfig.model_validate(bundle.manifest.config))
        self.precision = bundle.manifest.precision
        self.runner = runners[GRAPH_NAME]
        self.graph_output_count = len(bundle.manifest.graphs[GRAPH_NAME].model_outputs)

    def run_inputs(self, inputs: list[np.ndarray]) -> Arrays:
        try:
            outputs = self.runner.run(inputs, self.graph_output_count)
        except Error:
            raise
        except Exception as error:  # such as an assertion of the module, which each runtime raises as its own type
            raise InputError(f"the compiled module fails on this request: {get_first_line(error)}") from error
        if len(outputs) > len(self.config.outputs) and outputs[-1][0]:
            raise InputError(
                "its values make the module index a tensor out of range. Check them against the module's table "
                "sizes, and any lengths or positions against the request's shapes."
            )
        return self.name_outputs(outputs)
