"""Times several models side by side, from request to response."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

ROUND_COUNT = 5
MAX_PASS_SECONDS = 1.0  # for one pass over the inputs, unless the timing duration is longer
COOLDOWN_SECONDS = 0.1  # for the previous model's threads to stop spinning
MIN_WARM_UP_CALLS = 2
MIN_SAMPLED_BATCHES = 8
SAMPLED_REQUEST_COUNT = 128  # over all batches of one size, unless MIN_SAMPLED_BATCHES requires more
# If over 1% of calls exceeded a limit, 300 in a row would all meet it with a probability under 5%.
MIN_P99_CALLS = 300
MAX_P99_CALLS = 1000  # once any call has exceeded the limit

TimedCall = Callable[[Any], object]  # runs a model on one input, which is usually a batch of requests
Rounds = list[np.ndarray]  # for each round, the duration of each call in seconds


def sample_batches(requests: Sequence[Any], batch_size: int) -> list[list[Any]]:
    """Return seeded batches of `requests`, drawn with replacement.

    There are enough that one atypical batch cannot decide a result, and few enough to repeat all of them in each round.
    """
    batch_count = max(MIN_SAMPLED_BATCHES, SAMPLED_REQUEST_COUNT // batch_size)
    indices = np.random.default_rng(0).choice(len(requests), (batch_count, batch_size))
    return [[requests[index] for index in batch_indices] for batch_indices in indices]


def time_interleaved(
    calls: Mapping[str, TimedCall], inputs: Sequence[Any], seconds_per_model: float
) -> dict[str, Rounds]:
    """Time each of `calls` for about `seconds_per_model` over all rounds, and return its rounds by name.

    The calls alternate for `ROUND_COUNT` rounds, so that a change in the host's load affects all of them. Each makes
    complete passes over the same inputs. If any call is too slow for one pass, all use only a prefix of `inputs`.
    """
    for call in calls.values():
        inputs = _warm_up(call, inputs, max(seconds_per_model, MAX_PASS_SECONDS))
    rounds: dict[str, Rounds] = {name: [] for name in calls}
    for _ in range(ROUND_COUNT):
        for name, call in calls.items():
            rounds[name].append(_time_round(call, inputs, seconds_per_model / ROUND_COUNT))
    return rounds


def _warm_up(call: TimedCall, inputs: Sequence[Any], max_seconds: float) -> Sequence[Any]:
    """Run `call` on `inputs` for up to `max_seconds`, but at least `MIN_WARM_UP_CALLS` times. Return those it ran."""
    deadline = time.perf_counter() + max_seconds
    for call_count, call_input in enumerate(inputs, 1):
        call(call_input)
        if call_count >= MIN_WARM_UP_CALLS and time.perf_counter() > deadline:
            return inputs[:call_count]
    return inputs


def _time_round(call: TimedCall, inputs: Sequence[Any], min_seconds: float) -> np.ndarray:
    """Return each call's duration, over as many complete passes over `inputs` as take at least `min_seconds`."""
    time.sleep(COOLDOWN_SECONDS)
    call(inputs[-1])  # untimed: wakes this model's threads, and refills the CPU caches
    durations: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while not durations or time.perf_counter() < deadline:
        for call_input in inputs:
            start = time.perf_counter()
            call(call_input)
            durations.append(time.perf_counter() - start)
    return np.array(durations)


def extend_for_p99(
    call: TimedCall, requests: Sequence[Any], batch_size: int, call_seconds: np.ndarray, limit_seconds: float
) -> np.ndarray:
    """Return `call_seconds`, with as many further calls as it takes to compare their p99 with `limit_seconds`.

    Each further call draws a new batch, because the slowest requests are rare.
    """
    durations = call_seconds.tolist()
    slow_count = int((call_seconds > limit_seconds).sum())
    generator = np.random.default_rng(1)
    while len(durations) < (MAX_P99_CALLS if slow_count else MIN_P99_CALLS):
        if slow_count > MAX_P99_CALLS // 100:
            break  # no further call could bring the p99 under the limit
        batch = [requests[index] for index in generator.integers(len(requests), size=batch_size)]
        start = time.perf_counter()
        call(batch)
        durations.append(time.perf_counter() - start)
        if durations[-1] > limit_seconds:
            slow_count += 1
    return np.array(durations)


def compute_round_means(rounds: Rounds) -> np.ndarray:
    """Return the mean duration of a call in each round, in seconds."""
    return np.array([durations.mean() for durations in rounds])


def compute_speedup(rounds: Rounds, baseline_rounds: Rounds) -> float:
    """Return the baseline's mean time divided by the mean time in `rounds`, as the median over the rounds."""
    return float(np.median(compute_round_means(baseline_rounds) / compute_round_means(rounds)))
