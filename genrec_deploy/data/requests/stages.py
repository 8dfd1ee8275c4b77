"""Passes the batches of one `predict` call through a family's three stages: encode, run and decode."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from genrec_deploy.core.devices import Device, call_at_launch
from genrec_deploy.core.schema import Json

BatchT = TypeVar("BatchT")
OutputT = TypeVar("OutputT")


def run_stages(
    groups: Sequence[Sequence[int]],
    encode: Callable[[Sequence[int]], BatchT],
    run: Callable[[BatchT], OutputT],
    decode: Callable[[BatchT, OutputT], list[Json]],
    device: Device,
) -> list[Json]:
    """Return the responses of all `groups`, in request order.

    `run` is always called on the calling thread, for one batch at a time, so a call uses one CUDA stream. On a GPU, a
    second thread meanwhile encodes the next batch and decodes the previous one. On a CPU, that thread would compete
    with the model for cores, so every batch is encoded first, and an invalid request fails before the model runs.

    Args:
        groups: The request indices of each batch. Each index from 0 to the request count is in exactly one.
        encode: Returns the encoded batch of a group.
        run: Returns the model's output for a batch. It launches the model within `record_device_time`, and releases
            the GIL while it waits for the device.
        decode: Returns the responses of a batch, in the order of its group.
        device: The device on which `run` computes.
    """
    if len(groups) == 1 and groups[0] == range(len(groups[0])):  # the responses need no reordering
        batch = encode(groups[0])
        return decode(batch, run(batch))

    # An executor accepts no task once the main thread has exited, although other threads may still be serving.
    if device != "cpu" and len(groups) > 1 and threading.main_thread().is_alive():
        group_responses = _run_overlapped(groups, encode, run, decode)
    else:
        batches = list(map(encode, groups))
        group_responses = [decode(batch, run(batch)) for batch in batches]

    responses: list[Json] = [{}] * sum(map(len, groups))
    for index, response in zip(chain(*groups), chain(*group_responses), strict=True):
        responses[index] = response
    return responses


def _run_overlapped(
    groups: Sequence[Sequence[int]],
    encode: Callable[[Sequence[int]], BatchT],
    run: Callable[[BatchT], OutputT],
    decode: Callable[[BatchT, OutputT], list[Json]],
) -> list[list[Json]]:
    """Return each group's responses. The worker thread has ended when this returns or raises."""
    batches = {0: encode(groups[0])}
    outputs: dict[int, OutputT] = {}
    group_responses = []

    def run_host_stages(running_index: int, is_launched: threading.Event) -> None:
        is_launched.wait()  # an earlier start would take the GIL from the launch, and leave the device idle
        if running_index > 0:
            group_responses.append(decode(batches.pop(running_index - 1), outputs.pop(running_index - 1)))
        if running_index + 1 < len(groups):
            batches[running_index + 1] = encode(groups[running_index + 1])

    with ThreadPoolExecutor(max_workers=1) as worker:
        for index in range(len(groups)):
            is_launched = threading.Event()
            try:
                host_stages = worker.submit(run_host_stages, index, is_launched)
                with call_at_launch(is_launched.set):
                    outputs[index] = run(batches[index])
            finally:
                is_launched.set()
            host_stages.result()
    return [*group_responses, decode(batches[index], outputs[index])]
