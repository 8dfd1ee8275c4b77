"""The load generator of `benchmarks.server`: `python server_clients.py REPOSITORY JOB_FILE`.

It runs in the server's environment and uses the model repository's client.py, so it imports nothing from this project.
"""

import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from runpy import run_path
from typing import Any

import numpy as np

MALFORMED_REQUESTS: tuple[Any, ...] = (
    {"histroy": []},
    {"history": [1.5], "candidates": []},
    {"history": [], "k": 10**6},
    "text",
)
MALFORMED_FRACTION = 0.05
INVALID_ARGUMENT_STATUSES = ("400", "StatusCode.INVALID_ARGUMENT")  # of HTTP and gRPC

# These are keys of the `--json` output of `benchmarks.server`.
OUTCOMES = (
    "answered",  # a valid request got the expected response
    "refused",  # a malformed request got an invalid-argument error
    "wrong",  # any other response
    "lost",  # any other error
)


@dataclass(frozen=True)
class LoadJob:
    """The content of the job file."""

    model_name: str
    urls: dict[str, str]  # by protocol
    client_count: int
    seconds: float
    request_rate: float  # per second, over all clients; 0 sends requests back to back
    requests: list[Any]
    expected_responses: list[Any]  # one for each of `requests`
    tolerance: float  # the maximum absolute error of a score


def is_expected_response(actual: Any, expected: Any, tolerance: float) -> bool:
    """Return whether a ranker's or a retriever's response matches `expected`, with scores within `tolerance`."""
    if actual.keys() != expected.keys() or actual["unknown"] != expected["unknown"]:
        return False
    is_close = partial(np.allclose, rtol=0, atol=tolerance)
    expected_scores = expected["scores"]
    if isinstance(expected_scores, dict):  # a ranker has a list of scores for each label
        actual_scores = [actual["scores"][label] for label in expected_scores]
        return actual["items"] == expected["items"] and is_close(actual_scores, list(expected_scores.values()))

    # Nearly tied items may swap ranks, or replace the last item. So compare the scores both by rank and by item.
    if len(actual["items"]) != len(expected_scores):
        return False
    score_by_item = dict(zip(expected["items"], expected_scores, strict=True))
    expected_item_scores = [score_by_item.get(item, expected_scores[-1]) for item in actual["items"]]
    return is_close(actual["scores"], expected_scores) and is_close(actual["scores"], expected_item_scores)


def run_client(client_class: Any, job: LoadJob, deadline: float, client_index: int) -> tuple[Counter[str], list[float]]:
    """Send requests until `deadline`. Return the count of each outcome, and each response's latency in seconds."""
    from tritonclient.utils import InferenceServerException  # only the server's environment has it

    use_grpc = client_index % 2 == 1
    client = client_class(job.model_name, job.urls["grpc" if use_grpc else "http"], use_grpc)
    rng = random.Random(client_index)
    outcome_counts: Counter[str] = Counter()
    latencies: list[float] = []
    scheduled_time = time.perf_counter()
    while True:
        # At a fixed rate, latency counts from the scheduled time. Otherwise a stall would delay the next requests, and
        # so hide itself (coordinated omission).
        if job.request_rate:
            scheduled_time += rng.expovariate(job.request_rate / job.client_count)
        else:
            scheduled_time = time.perf_counter()
        if scheduled_time >= deadline:
            return outcome_counts, latencies
        time.sleep(max(0, scheduled_time - time.perf_counter()))

        index = rng.randrange(len(job.requests))
        is_malformed = rng.random() < MALFORMED_FRACTION
        request = rng.choice(MALFORMED_REQUESTS) if is_malformed else job.requests[index]
        try:
            (response,) = client.predict([request])
        except InferenceServerException as error:
            is_refused = is_malformed and error.status() in INVALID_ARGUMENT_STATUSES
            outcome_counts["refused" if is_refused else "lost"] += 1
            continue
        latencies.append(time.perf_counter() - scheduled_time)
        is_correct = not is_malformed and is_expected_response(response, job.expected_responses[index], job.tolerance)
        outcome_counts["answered" if is_correct else "wrong"] += 1


def main(repository: str, job_path: str) -> None:
    """Run the job's clients in threads, and print the outcome counts, the throughput and the latency as JSON."""
    job = LoadJob(**json.loads(Path(job_path).read_text()))
    client_class = run_path(f"{repository}/client.py")["Client"]
    start = time.perf_counter()
    with ThreadPoolExecutor(job.client_count) as pool:
        results = list(pool.map(partial(run_client, client_class, job, start + job.seconds), range(job.client_count)))
    elapsed_seconds = time.perf_counter() - start

    outcome_counts: Counter[str] = Counter()
    latencies = []
    for client_counts, client_latencies in results:
        outcome_counts += client_counts
        latencies += client_latencies
    p50_ms, p99_ms = np.percentile(np.array(latencies) * 1e3, [50, 99]).round(1).tolist()
    summary = {
        **{outcome: outcome_counts[outcome] for outcome in OUTCOMES},
        "per_second": round(outcome_counts["answered"] / elapsed_seconds),
        "p50_ms": p50_ms,
        "p99_ms": p99_ms,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
