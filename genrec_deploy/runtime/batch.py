"""Predicts the calls of many clients as one batch, so that an invalid request fails only its own call.

`serve` and the Triton package both handle requests with it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from genrec_deploy.core.errors import Error, InputError, RequestError
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.schema import Json, encode_json
from genrec_deploy.data.requests.parsing import parse_request

CallResult = list[Json] | Error


def predict_calls(model: Predictor, calls: Sequence[Sequence[Any]]) -> list[CallResult]:
    """Return, for each list of unvalidated requests in `calls`, its responses or the `Error` that it raised.

    A RequestError's index counts from the start of its call.
    """
    results: dict[int, CallResult] = {}
    pending_calls = dict(enumerate(calls))
    while pending_calls:
        offsets = [0, *accumulate(map(len, pending_calls.values()))]
        try:
            responses = model.predict(list(chain(*pending_calls.values())))
            results |= zip(pending_calls, (responses[start:stop] for start, stop in pairwise(offsets)), strict=True)
            break
        except RequestError as error:
            # It is raised before the model runs, unless a call on a GPU spans several batches. So a retry is cheap.
            position = bisect_right(offsets, error.index) - 1
            call_index = list(pending_calls)[position]
            results[call_index] = RequestError(error.index - offsets[position], error.reason)
            del pending_calls[call_index]
        except Exception as error:
            # The error identifies no request, so retry each call alone: even a bug must not fail the other calls.
            if len(pending_calls) == 1:
                reported_error = error if isinstance(error, Error) else Error(f"{type(error).__name__}: {error}")
                results |= dict.fromkeys(pending_calls, reported_error)
            else:
                results |= {index: predict_calls(model, [call])[0] for index, call in pending_calls.items()}
            break
    return [results[index] for index in range(len(calls))]


def predict_json_batch(model: Predictor, texts: Sequence[bytes]) -> list[bytes | Error]:
    """Predict each JSON request in `texts` as a call. Return its encoded response, or the `Error` that it raised."""
    results: dict[int, bytes | Error] = {}
    calls = {}
    for index, text in enumerate(texts):
        try:
            calls[index] = [parse_request(text)]
        except InputError as error:
            results[index] = error
    for index, result in zip(calls, predict_calls(model, list(calls.values())), strict=True):
        if isinstance(result, RequestError):
            results[index] = InputError(result.reason)
        else:
            results[index] = result if isinstance(result, Error) else encode_json(result[0]).encode()
    return [results[index] for index in range(len(texts))]
