"""Dynamic batching: the calls that arrive while a model runs form its next batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from genrec_deploy.runtime.batch import CallResult, predict_calls
from genrec_deploy.server.models import LoadedModel


class _QueuedCall(NamedTuple):
    requests: list[Any]
    future: "asyncio.Future[tuple[CallResult, str]]"


class Batcher:
    """Runs one model on its own thread. Only the event loop's thread may call its methods.

    Attributes:
        pending_count: The number of requests that are queued or running.
    """

    def __init__(self, get_model: Callable[[], LoadedModel], record_batch_size: Callable[[int], None]) -> None:
        """Start the thread, which calls `get_model` for each batch."""
        self.get_model = get_model
        self.record_batch_size = record_batch_size
        self.pending_count = 0
        self._queue: deque[_QueuedCall] = deque()
        self._queue_changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_batches, daemon=True)
        self._thread.start()

    async def predict(self, requests: list[Any]) -> tuple[CallResult, str]:
        """Queue one call. Return its result, and the hash of the model version that computed it."""
        call = _QueuedCall(requests, asyncio.get_running_loop().create_future())
        self.pending_count += len(requests)
        with self._queue_changed:
            self._queue.append(call)
            self._queue_changed.notify()
        try:
            return await call.future
        finally:
            self.pending_count -= len(requests)

    def close(self) -> None:
        """Discard the queued calls, and wait for the running batch."""
        with self._queue_changed:
            self._is_closed = True
            self._queue_changed.notify()
        self._thread.join()

    def _run_batches(self) -> None:
        while calls := self._take_calls():
            self._run_batch(calls)

    def _run_batch(self, calls: list[_QueuedCall]) -> None:
        """Its locals end with it, so that an idle thread keeps no replaced model in memory."""
        model = self.get_model()
        self.record_batch_size(sum(len(call.requests) for call in calls))
        results = predict_calls(model.predictor, [call.requests for call in calls])
        calls[0].future.get_loop().call_soon_threadsafe(_resolve_futures, calls, results, model.sha256)

    def _take_calls(self) -> list[_QueuedCall]:
        """Wait for a call, and return it with the following ones that fit its batch. Return none once closed."""
        with self._queue_changed:
            self._queue_changed.wait_for(lambda: self._queue or self._is_closed)
            if self._is_closed:
                return []
            calls = [self._queue.popleft()]
            free_count = self.get_model().max_batch - len(calls[0].requests)
            while self._queue and len(self._queue[0].requests) <= free_count:
                calls.append(self._queue.popleft())
                free_count -= len(calls[-1].requests)
            return calls


def _resolve_futures(calls: list[_QueuedCall], results: list[CallResult], sha256: str) -> None:
    for call, result in zip(calls, results, strict=True):
        if not call.future.cancelled():
            call.future.set_result((result, sha256))
