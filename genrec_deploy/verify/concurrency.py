"""Measurements that sequential wall-clock timing does not give: GPU time, and throughput with concurrent callers."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from genrec_deploy.core import devices
from genrec_deploy.verify.timing import TimedCall


def measure_device_milliseconds(call: TimedCall, batches: Sequence[Any]) -> float:
    """Return the median over `batches` of a call's time between CUDA events.

    This is separate from the timing rounds, because recording the events would slow them.
    """
    call_times_ms = []
    for batch in batches:
        with devices.collect_device_times() as span_times_ms:
            call(batch)
        call_times_ms.append(sum(span_times_ms))
    return float(np.median(call_times_ms))


def measure_calls_per_second(call: TimedCall, batches: Sequence[Any], caller_count: int, total_seconds: float) -> float:
    """Return the total rate of `caller_count` threads, each of which sends a call as soon as its last one returns.

    The first half of `total_seconds` warms up each thread's CUDA stream, and the second half is measured.
    """

    def count_calls(deadline: float) -> int:
        call_count = 0
        for batch in itertools.cycle(batches):
            call(batch)
            call_count += 1
            if time.perf_counter() > deadline:
                break
        return call_count

    def measure_rate(pool: ThreadPoolExecutor) -> float:
        start = time.perf_counter()
        call_count = sum(pool.map(count_calls, [start + total_seconds / 2] * caller_count))
        return call_count / (time.perf_counter() - start)

    with ThreadPoolExecutor(caller_count) as pool:
        measure_rate(pool)  # warm-up
        return measure_rate(pool)
