"""Serving under load: requests of mixed sizes through `load()`, Triton Inference Server and the `predict` command."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import genrec_deploy
from benchmarks import server
from benchmarks.common import Row, generate_mixed_requests
from benchmarks.sections import models
from benchmarks.workspace import REPOSITORY_ROOT, MissingInputError, Workspace
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.inference.predictor import Ranker

LOAD_SECONDS = 30
SERVER_CLIENT_COUNT = 16
SERVER_THREAD_COUNT = 1  # of each model
SERVER_REQUEST_RATES = (0, 150)  # per second; 0 sends requests back to back
STREAM_LINE_COUNTS = (10_000, 1_000_000)
STREAM_REQUEST_COUNT = 100_000  # distinct requests; a longer stream repeats them
STREAM_BATCH_SIZE = 1024  # of the in-process reference


class _ArrivalScenario(NamedTuple):
    label: str
    checkpoint: str
    request_rate: int  # per second
    handle_request: Callable[..., object]  # takes the model and one request


def _predict_request(model: Predictor, request: Json) -> object:
    return model.predict([request])


def _prefill_and_score(model: Ranker, request: Json) -> object:
    return model.score(model.prefill(request), request["candidates"])


def _serve_poisson_arrivals(handle_request: Callable[[Json], object], requests: list[Json], request_rate: float) -> Row:
    """Serve `requests` on one worker as they arrive at random, and return the latency and memory cells.

    Latency counts from the scheduled arrival time. Otherwise a stall would delay the next requests, and so hide itself.
    """
    process = psutil.Process()
    initial_bytes = process.memory_info().rss
    intervals = np.random.default_rng(0).exponential(1 / request_rate, len(requests))
    arrival_times = time.perf_counter() + intervals.cumsum()
    latencies = []
    for request, arrival_time in zip(requests, arrival_times, strict=True):
        time.sleep(max(0, arrival_time - time.perf_counter()))
        handle_request(request)
        latencies.append(time.perf_counter() - arrival_time)
    p50_ms, p99_ms = np.percentile(latencies, [50, 99]) * 1e3
    growth_megabytes = (process.memory_info().rss - initial_bytes) / 1e6
    return {"p50": f"{p50_ms:.1f} ms", "p99": f"{p99_ms:.1f} ms", "Memory growth": f"{growth_megabytes:.0f} MB"}


def measure_random_arrivals(workspace: Workspace) -> Iterator[Row]:
    """Yield the latency and the memory growth of each newly loaded bundle under Poisson arrivals."""
    student = models.init_random_student(workspace)
    sort_small = models.init_random_ranker(workspace, "sort-small")
    sort_base = models.init_random_ranker(workspace, "sort-base")
    for scenario in (
        _ArrivalScenario("student", student, 250, _predict_request),
        _ArrivalScenario("`sort-small`", sort_small, 150, _predict_request),
        _ArrivalScenario("`sort-base`", sort_base, 2, _predict_request),
        _ArrivalScenario("`sort-base`, as `prefill` and `score`", sort_base, 2, _prefill_and_score),
    ):
        model = genrec_deploy.load(workspace.export_bundle(scenario.checkpoint), workspace.threads, prefix_cache_mb=0)
        requests = generate_mixed_requests(model, scenario.request_rate * LOAD_SECONDS)
        cells = _serve_poisson_arrivals(partial(scenario.handle_request, model), requests, scenario.request_rate)
        yield {"Bundle": scenario.label, "Requests/s": scenario.request_rate, **cells}


def get_server_environment() -> Path:
    """Return the virtual environment of Triton Inference Server. Raise MissingInputError if it is absent."""
    environment = REPOSITORY_ROOT / server.DEFAULT_ENVIRONMENT
    if not environment.exists():
        raise MissingInputError(f"the server's environment (run `make {server.DEFAULT_ENVIRONMENT}/installed`)")
    return environment


def measure_triton_server(workspace: Workspace) -> Iterator[Row]:
    """Yield the throughput and the latency of two bundles under Triton Inference Server, at each request rate."""
    environment = get_server_environment()
    checkpoints = {
        "student": models.init_random_student(workspace),
        "`sort-small`": models.init_random_ranker(workspace, "sort-small"),
    }
    bundle_paths = [workspace.export_bundle(checkpoint) for checkpoint in checkpoints.values()]
    for request_rate in SERVER_REQUEST_RATES:
        rows = server.measure_server_load(
            bundle_paths, environment, SERVER_CLIENT_COUNT, LOAD_SECONDS, SERVER_THREAD_COUNT, request_rate
        )
        for label, row in zip(checkpoints, rows, strict=True):
            yield {
                "Bundle": label,
                "Request rate": f"{request_rate}/s" if request_rate else "back to back",
                "Responses/s": row["per_second"],
                "p50": f"{row['p50_ms']} ms",
                "p99": f"{row['p99_ms']} ms",
                "Mean batch size": row["mean_batch"],
                "Wrong or lost": row["wrong"] + row["lost"],
                "Memory: early; final": f"{row['early_mb']} MB; {row['late_mb']} MB",
            }


def _time_batched_predict(model: Predictor, requests: list[Json]) -> float:
    """Return the seconds that `model` takes for `requests`, in batches of `STREAM_BATCH_SIZE`."""
    start = time.perf_counter()
    for offset in range(0, len(requests), STREAM_BATCH_SIZE):
        model.predict(requests[offset : offset + STREAM_BATCH_SIZE])
    return time.perf_counter() - start


def measure_predict_stream(workspace: Workspace) -> Iterator[Row]:
    """Yield the throughput of the `predict` command on a short and a long file, beside that of `load()`.

    `load()` is timed both before and after the command, to average out a drift in the machine's speed.
    """
    bundle_path = workspace.export_bundle(models.init_random_student(workspace), "onnx", "int8")
    model = genrec_deploy.load(bundle_path, workspace.threads)
    requests = generate_mixed_requests(model, STREAM_REQUEST_COUNT)
    lines = [f"{json.dumps(request)}\n" for request in requests]
    requests_path = workspace.directory / "requests.jsonl"
    options = ("--requests", requests_path, "--threads", workspace.threads)

    seconds_before = _time_batched_predict(model, requests)
    jobs = {}
    for line_count in STREAM_LINE_COUNTS:
        requests_path.write_text("".join(islice(cycle(lines), line_count)))
        jobs[line_count] = workspace.run_python("-m", "genrec_deploy", "predict", bundle_path, *options)
    seconds_after = _time_batched_predict(model, requests)

    reference_rate = 2 * len(requests) / (seconds_before + seconds_after)
    yield {"Interface": f"`load()`, batch size {STREAM_BATCH_SIZE:,}", "Requests/s": f"{reference_rate:,.0f}"}
    for line_count, job in jobs.items():
        command_rate = line_count / job.seconds
        yield {
            "Interface": f"`predict`, {line_count:,} lines",
            "Requests/s": f"{command_rate:,.0f} ({command_rate / reference_rate:.0%})",
            **job.format_cost(),
        }
