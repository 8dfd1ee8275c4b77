"""Predicts a stream of requests in the JSON Lines format."""

from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any

from genrec_deploy.core.errors import InputError, RequestError
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.schema import Json
from genrec_deploy.data.requests.parsing import read_request_batches

# A call on a GPU takes up to 4 MiB of the input that has arrived, so that it has several batches to overlap.
MAX_GPU_BLOCK_COUNT = 64


def predict_json_lines(model: Predictor, stream: BufferedIOBase, name: str, **options: Any) -> Iterator[list[Json]]:
    """Yield batches of responses, in request order, as requests arrive on `stream`.

    `name` identifies the stream in error messages, and `options` are passed to `model.predict`.

    Raises:
        InputError: If an option is invalid, or at the first malformed request, after the responses to all earlier
            requests have been yielded.
    """
    model.predict([], **options)  # rejects invalid options before the first blocking read
    max_block_count = MAX_GPU_BLOCK_COUNT if getattr(model, "device", "cpu") == "cuda" else 1
    for batch in read_request_batches(stream, name, max_block_count):
        requests = [request for _, request in batch]
        try:
            yield model.predict(requests, **options)
        except RequestError as error:
            if error.index > 0:
                yield model.predict(requests[: error.index], **options)
            line_number, _ = batch[error.index]
            raise InputError(f"{name}, line {line_number}: {error.reason}") from None
