"""Parses JSON requests and streams of JSON Lines, and enforces their size limits."""

import json
import select
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping, Sequence
from io import BufferedIOBase
from typing import Any

from genrec_deploy.core.errors import InputError, RequestError, format_value
from genrec_deploy.core.schema import Json

MAX_REQUEST_MIB = 16
MAX_REQUEST_BYTES = MAX_REQUEST_MIB << 20
MAX_LIST_LENGTH = 1_000_000  # of the requests in one call, and of the events or the candidates in one request
READ_BLOCK_BYTES = 1 << 16


def check_batch(requests: object, example: str) -> None:
    """Raise InputError unless `requests` is a list or tuple of at most `MAX_LIST_LENGTH` elements.

    `example` is the text of a valid request, for the message.
    """
    if not isinstance(requests, list | tuple):
        raise InputError(f"predict takes a list of requests, such as [{example}], not a {type(requests).__name__}.")
    if len(requests) > MAX_LIST_LENGTH:
        raise InputError(
            f"the call has {len(requests):,} requests, and the limit is {MAX_LIST_LENGTH:,}. Send them in parts."
        )


def check_each_request(requests: Sequence[Any], check_request: Callable[[Any], object]) -> None:
    """Raise RequestError for the first of `requests` for which `check_request` raises InputError.

    A batch is validated as a whole while it is encoded, so this is needed only to locate the cause of a failure.
    """
    for index, request in enumerate(requests):
        try:
            check_request(request)
        except InputError as error:
            raise RequestError(index, str(error)) from None


def check_request_id(request: Mapping[str, Any]) -> None:
    """Raise InputError unless the request's "id" is absent, None, an integer or a string."""
    request_id = request.get("id")
    if request_id is not None and type(request_id) not in (str, int):
        raise InputError(f'"id" is {format_value(request_id)}. Give a string or an integer.')


def attach_request_ids(requests: Sequence[Mapping[str, Any]], responses: list[Json]) -> list[Json]:
    """Return `responses`, each of which starts with its request's "id" if that has one."""
    return [
        response if request.get("id") is None else {"id": request["id"], **response}
        for request, response in zip(requests, responses, strict=True)
    ]


def parse_request(text: bytes) -> Any:
    """Return the JSON value in the UTF-8 `text`. Raise InputError if it is too long or malformed."""
    if len(text) > MAX_REQUEST_BYTES:
        raise InputError(f"the request is over {MAX_REQUEST_MIB} MiB.")
    try:
        return json.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"not JSON ({cause}).") from None


def read_request_batches(
    stream: BufferedIOBase, stream_name: str, max_block_count: int = 1
) -> Iterator[list[tuple[int, Any]]]:
    """Yield batches of `(line number, request)` from a stream of JSON Lines. Blank lines are skipped.

    A batch holds the complete lines that have arrived, so a request on a pipe never waits for later ones. They come
    from up to `max_block_count` reads, unless a line is longer than that.

    Raises:
        InputError: If a line is too long or malformed, after all the requests before it have been yielded.
    """
    line_number = 0
    partial_line = b""
    batch = []
    block_count = 0
    is_at_end = False
    while not is_at_end:
        block = stream.read1(READ_BLOCK_BYTES)
        block_count += 1
        if not block:
            is_at_end = True
            block = b"\n"  # terminates a last line that has no newline
        *lines, partial_line = (partial_line + block).split(b"\n")

        problem = None
        for line in lines:
            line_number += 1
            if not line.removeprefix(BOM_UTF8).strip():
                continue
            try:
                batch.append((line_number, parse_request(line)))
            except InputError as error:
                problem = f"line {line_number}: {error} Write one request per line, in UTF-8."
                break
        if not problem and len(partial_line) > MAX_REQUEST_BYTES:
            problem = f"line {line_number + 1} is over {MAX_REQUEST_MIB} MiB. Write one request per line."
        if batch and (problem or is_at_end or block_count >= max_block_count or not _has_pending_input(stream)):
            yield batch
            batch = []
            block_count = 0
        if problem:
            raise InputError(f"{stream_name}, {problem}")


def _has_pending_input(stream: BufferedIOBase) -> bool:
    """Return whether a read of `stream` is certain not to block."""
    try:
        readable_streams, _, _ = select.select([stream], [], [], 0)
    except (OSError, ValueError):  # it has no file descriptor, or one that `select` does not support
        return False
    return bool(readable_streams)
