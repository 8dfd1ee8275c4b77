"""The latency gate: a bundle's speed against eager PyTorch on the same device, threads and precision."""

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.gates import GateCheck, check_threshold, list_failures
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.runtime.loader import SupportsPrefixCache
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.concurrency import measure_calls_per_second, measure_device_milliseconds
from genrec_deploy.verify.options import VerifyOptions
from genrec_deploy.verify.schema import LatencyComparison, LatencyGate, Throughput, TimingStatistics
from genrec_deploy.verify.timing import (
    Rounds,
    TimedCall,
    compute_round_means,
    compute_speedup,
    extend_for_p99,
    sample_batches,
    time_interleaved,
)

GENERATED_REQUEST_COUNT = 512
CACHE_HIT_REQUEST_COUNT = 8
DEFAULT_GPU_CALLER_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Workload:
    """The requests on which a model is timed."""

    batches: dict[int, list[list[Json]]]  # by batch size, in ascending order
    predict_options: Json  # the keyword options of each `predict` call
    is_from_data: bool  # False if the requests were generated
    requests: Sequence[Json]  # that the batches were drawn from


def build_workload(
    bundle: Bundle,
    model: Predictor,
    other_model: Predictor,
    data_requests: Sequence[Json] | None,
    options: VerifyOptions,
) -> Workload:
    """Return seeded batches of each size, from `data_requests` or else from requests generated for `model`.

    `other_model` is timed on the same batches.
    """
    family = get_family(bundle.manifest.family)
    requests = data_requests or family.verification.generate_shared_requests(
        model, other_model, GENERATED_REQUEST_COUNT
    )
    batch_sizes = sorted(set(options.batches or family.verification.default_batch_sizes))
    return Workload(
        batches={batch_size: sample_batches(requests, batch_size) for batch_size in batch_sizes},
        predict_options=family.serving.get_predict_options(model),
        is_from_data=data_requests is not None,
        requests=requests,
    )


def check_latency(
    bundle: Bundle, model: Predictor, eager: Predictor, workload: Workload, threads: int, options: VerifyOptions
) -> LatencyGate:
    """Time `model` and `eager` side by side on `workload`, and apply the latency limits in `options`.

    `model` runs `bundle`, and `eager` runs its checkpoint in the same precision, or in fp32 for an int8 bundle.
    """
    calls = {
        "bundle": partial(model.predict, **workload.predict_options),
        "eager": partial(eager.predict, **workload.predict_options),
    }
    is_gpu = bundle.manifest.device == "cuda"
    comparisons = [_compare_latency(calls, workload, batch_size, options, is_gpu) for batch_size in workload.batches]

    default_caller_counts = DEFAULT_GPU_CALLER_COUNTS if is_gpu else ()
    caller_counts = sorted(set(options.concurrency or default_caller_counts))
    throughputs = [_compare_throughput(calls, workload, count, options.seconds) for count in caller_counts]

    checks = [check for comparison in comparisons for check in _check_limits(comparison, options)]
    return LatencyGate(
        failures=list_failures(checks),
        gated=bool(checks),
        checks=checks,
        threads=threads,
        real_requests=workload.is_from_data,
        batches=comparisons,
        concurrency=throughputs,
        prefix_cache_hit_ms=_time_prefix_cache_hits(model, workload, options.seconds),
    )


def _time_prefix_cache_hits(model: Predictor, workload: Workload, seconds: float) -> float | None:
    """Return the median milliseconds of a repeated request, or None if the model has no prefix cache."""
    if not isinstance(model, SupportsPrefixCache):
        return None
    cached_model = copy.copy(model)
    cached_model.enable_prefix_cache(sys.maxsize)
    batches = sample_batches(workload.requests, 1)[:CACHE_HIT_REQUEST_COUNT]
    rounds = time_interleaved({"bundle": cached_model.predict}, batches, seconds)  # its warm-up fills the cache
    return float(np.median(np.concatenate(rounds["bundle"]))) * 1e3


def _compare_latency(
    calls: Mapping[str, TimedCall], workload: Workload, batch_size: int, options: VerifyOptions, is_gpu: bool
) -> LatencyComparison:
    """Time the "bundle" and "eager" calls at one batch size."""
    log_info(f"timing batches of {batch_size}")
    batches = workload.batches[batch_size]
    rounds = time_interleaved(calls, batches, options.seconds)

    device_ms = {}
    if is_gpu:
        timed_batches = batches[: len(rounds["bundle"][0])]  # a slow model was timed on only a prefix
        device_ms = {name: measure_device_milliseconds(call, timed_batches) for name, call in calls.items()}

    bundle_seconds = np.concatenate(rounds["bundle"])
    eager_seconds = np.concatenate(rounds["eager"])
    if options.max_p99_ms is not None:
        limit_seconds = options.max_p99_ms / 1e3
        bundle_seconds = extend_for_p99(calls["bundle"], workload.requests, batch_size, bundle_seconds, limit_seconds)
    return LatencyComparison(
        batch=batch_size,
        bundle=_compute_statistics(bundle_seconds, rounds["bundle"], batch_size, device_ms.get("bundle")),
        eager=_compute_statistics(eager_seconds, rounds["eager"], batch_size, device_ms.get("eager")),
        speedup=compute_speedup(rounds["bundle"], rounds["eager"]),
    )


def _compare_throughput(
    calls: Mapping[str, TimedCall], workload: Workload, caller_count: int, seconds_per_model: float
) -> Throughput:
    """Measure the requests per second of the "bundle" and "eager" calls, at the smallest batch size."""
    log_info(f"timing {caller_count} concurrent callers")
    batch_size = min(workload.batches)
    batches = workload.batches[batch_size]
    return Throughput(
        callers=caller_count,
        bundle=batch_size * measure_calls_per_second(calls["bundle"], batches, caller_count, seconds_per_model),
        eager=batch_size * measure_calls_per_second(calls["eager"], batches, caller_count, seconds_per_model),
    )


def _compute_statistics(
    call_seconds: np.ndarray, rounds: Rounds, batch_size: int, device_ms: float | None
) -> TimingStatistics:
    """Summarize `call_seconds`, which has the calls of `rounds` and any that `extend_for_p99` added."""
    call_ms = call_seconds * 1e3
    round_means = compute_round_means(rounds)
    p50, p95, p99 = np.percentile(call_ms, [50, 95, 99])
    return TimingStatistics(
        calls=len(call_ms),
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        mean_ms=call_ms.mean(),
        requests_per_second=batch_size / call_ms.mean() * 1e3,
        spread=np.ptp(round_means) / np.median(round_means),
        percentiles_ms=np.percentile(call_ms, range(101)).round(4).tolist(),
        device_ms=device_ms,
    )


def _check_limits(comparison: LatencyComparison, options: VerifyOptions) -> list[GateCheck]:
    """Return one check for each latency limit that `options` sets."""
    label = f"batch {comparison.batch}"
    checks = []
    if options.min_speedup is not None:
        speedup = comparison.speedup
        failure = f"{label} runs at {speedup:.2f} times eager's speed, below the minimum of {options.min_speedup:g}"
        checks.append(check_threshold(f"{label}: speed-up", speedup, ">=", options.min_speedup, failure))
    if options.max_p99_ms is not None:
        p99_ms = comparison.bundle.p99_ms
        name = f"{label}: p99 in ms, of {comparison.bundle.calls:,} calls"
        failure = f"{label} has a p99 of {p99_ms:.2f} ms, above the limit of {options.max_p99_ms:g} ms"
        checks.append(check_threshold(name, p99_ms, "<=", options.max_p99_ms, failure))
    return checks
