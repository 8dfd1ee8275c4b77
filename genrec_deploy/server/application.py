"""The server's routes: authentication, size limits, JSON, and the HTTP status of each outcome."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import numpy as np
import orjson
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from genrec_deploy.core.errors import Error, InputError, format_value, suggest_choices
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.requests.parsing import MAX_REQUEST_BYTES, MAX_REQUEST_MIB
from genrec_deploy.server.batching import Batcher
from genrec_deploy.server.metrics import ServerMetrics, StateCollector
from genrec_deploy.server.models import ModelStore
from genrec_deploy.server.openapi import build_openapi_document

RECOMMENDER_NAME = "/recommend"  # its label in metrics; no directory has this name
MAX_PENDING_BYTES = 4 * MAX_REQUEST_BYTES  # the bodies of all calls that are arriving, queued or running
BODY_TIMEOUT_SECONDS = 30
CLIENT_DISCONNECTED_STATUS = 499  # as nginx logs it
BODY_HINT = 'Send {"requests": [...]}, with any option inside each request.'


class Endpoints:
    """Handles each route. All methods run on the event loop's thread, so its counters need no lock."""

    def __init__(self, store: ModelStore, metrics: ServerMetrics, token: str | None, max_queue: int) -> None:
        """Start a batcher for each model. `max_queue` limits the pending requests of each."""
        self.store = store
        self.metrics = metrics
        self.token = token
        self.max_queue = max_queue
        self.pending_bytes = 0
        model_getters = {name: partial(store.get_model, name) for name in store.models}
        if store.stage_names:
            model_getters[RECOMMENDER_NAME] = partial(store.get_recommender)
        self.batchers = {
            name: Batcher(get_model, metrics.batch_size.labels(name).observe)
            for name, get_model in model_getters.items()
        }
        metrics.registry.register(StateCollector(store, self.batchers))  # type: ignore[arg-type]

    async def predict_with_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in self.store.models:
            self._check_token(request)
            raise HTTPException(
                404, f"no model is named {format_value(name)}. {suggest_choices(name, self.store.models)}"
            )
        return await self._handle_call(request, name)

    async def predict_in_two_stages(self, request: Request) -> Response:
        if not self.store.stage_names:
            self._check_token(request)
            raise HTTPException(404, "/v1/recommend needs a server with one retrieval bundle and one ranker.")
        return await self._handle_call(request, RECOMMENDER_NAME)

    async def get_health(self, _: Request) -> Response:
        return _build_json_response({"status": "ok"})

    async def get_readiness(self, _: Request) -> Response:
        if any(batcher.pending_count >= self.max_queue for batcher in self.batchers.values()):
            raise _build_overload_error()
        return _build_json_response({"status": "ready"})

    async def get_metrics(self, request: Request) -> Response:
        self._check_token(request)
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def get_openapi_document(self, request: Request) -> Response:
        self._check_token(request)
        store = self.store
        return _build_json_response(build_openapi_document(store.families, bool(store.stage_names), bool(self.token)))

    def _check_token(self, request: Request) -> None:
        if self.token is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(token.strip().encode(), self.token.encode()):
            raise HTTPException(401, "send the header Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})

    async def _handle_call(self, request: Request, name: str) -> Response:
        """Answer one call, and count its status."""
        start = time.perf_counter()
        status = 500
        body = bytearray()
        try:
            self._check_token(request)
            await self._read_body(request, body)
            response = await self._predict(name, _parse_body(body))
            status = response.status_code
            self.metrics.call_seconds.labels(name).observe(time.perf_counter() - start)
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            self.pending_bytes -= len(body)
            self.metrics.calls.labels(name, status).inc()

    async def _read_body(self, request: Request, body: bytearray) -> None:
        """Append the request's body to `body`, and add its size to `pending_bytes`, even if this raises."""
        declared_size = int(request.headers.get("content-length", 0))  # the HTTP parser has validated it
        _check_body_size(declared_size)
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    _check_body_size(len(body) + len(chunk))
                    if self.pending_bytes + len(chunk) > MAX_PENDING_BYTES:
                        raise _build_overload_error()
                    body += chunk
                    self.pending_bytes += len(chunk)
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from None
        except ClientDisconnect:
            raise HTTPException(CLIENT_DISCONNECTED_STATUS, "the client disconnected.") from None

    async def _predict(self, name: str, requests: list[Any]) -> Response:
        batcher = self.batchers[name]
        if len(requests) > self.max_queue:
            raise HTTPException(413, f"the call has {len(requests):,} requests, and the limit is {self.max_queue:,}.")
        if batcher.pending_count + len(requests) > self.max_queue:
            raise _build_overload_error()
        result, sha256 = await batcher.predict(requests)
        if isinstance(result, InputError):
            raise HTTPException(400, str(result))
        if isinstance(result, Error):
            log_info(f"{name}: a call failed with {type(result).__name__}")  # its message may quote the request
            raise HTTPException(500, str(result))
        return _build_json_response({"responses": result}, headers={"Bundle-SHA256": sha256})


def build_application(endpoints: Endpoints) -> Starlette:
    """Return the ASGI application. Its shutdown closes the batchers."""

    @asynccontextmanager
    async def close_batchers_at_shutdown(_: Starlette) -> AsyncIterator[None]:
        yield
        for batcher in endpoints.batchers.values():
            batcher.close()

    routes = [
        Route("/v1/models/{name}/predict", endpoints.predict_with_model, methods=["POST"]),
        Route("/v1/recommend", endpoints.predict_in_two_stages, methods=["POST"]),
        Route("/health", endpoints.get_health),
        Route("/ready", endpoints.get_readiness),
        Route("/metrics", endpoints.get_metrics),
        Route("/openapi.json", endpoints.get_openapi_document),
    ]
    handlers = {HTTPException: _build_error_response}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=close_batchers_at_shutdown)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_REQUEST_BYTES:
        raise HTTPException(413, f"the body is over {MAX_REQUEST_MIB} MiB.")


def _parse_body(body: bytearray) -> list[Any]:
    """Return the unvalidated requests of a call."""
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not JSON in UTF-8 ({error}).") from None
    if type(document) is not dict or document.keys() != {"requests"} or type(document["requests"]) is not list:
        raise HTTPException(400, f"the body is {format_value(document)}. {BODY_HINT}")
    return document["requests"]


def _build_overload_error() -> HTTPException:
    return HTTPException(503, "the server's queue is full. Try again later.", {"Retry-After": "1"})


async def _build_error_response(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _build_json_response({"error": error.detail}, error.status_code, error.headers)


def _build_json_response(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(document, default=np.ndarray.tolist), status, headers, "application/json")
