"""The baseline gate: a bundle's speed and quality against a previous bundle, measured side by side.

A loss fails only if it exceeds its margin and its 95% confidence interval is above zero.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.errors import InputError, RequestError
from genrec_deploy.core.family import Family, MetricDelta, Predictor
from genrec_deploy.core.logging import log_info
from genrec_deploy.runtime.loader import open_model
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.latency import build_workload
from genrec_deploy.verify.options import VerifyOptions
from genrec_deploy.verify.quality import EvalData
from genrec_deploy.verify.schema import BaselineGate, Slowdown
from genrec_deploy.verify.timing import TimedCall, compute_round_means, time_interleaved

MAX_ROUNDS = 60
Z_SCORE_95 = 1.96  # of a two-sided 95% confidence interval


def check_baseline(
    model: Predictor, baseline: Bundle, eval_data: EvalData | None, threads: int, options: VerifyOptions
) -> BaselineGate:
    """Compare the speed of `model` with that of `baseline`, and with `eval_data` also its quality.

    `eval_data` must have been loaded for `model`.

    Raises:
        InputError: The two models cannot run the same requests.
    """
    log_info(f"comparing with {baseline.path}")
    family = get_family(baseline.manifest.family)
    baseline_model = open_model(baseline, threads)

    slowdowns = _compare_speed(family, model, baseline, baseline_model, eval_data, options)
    failures = _list_speed_failures(slowdowns, options.max_slowdown)
    deltas = None
    if eval_data:
        deltas = _compare_quality(family, model, baseline_model, eval_data, options)
        failures += _list_quality_failures(deltas)
    return BaselineGate(
        failures=failures,
        baseline=str(baseline.path),
        sha256=baseline.manifest.sha256,
        max_slowdown=options.max_slowdown,
        speed=slowdowns,
        quality=deltas,
    )


def _compare_speed(
    family: Family,
    model: Predictor,
    baseline: Bundle,
    baseline_model: Predictor,
    eval_data: EvalData | None,
    options: VerifyOptions,
) -> list[Slowdown]:
    """Time both models side by side, and return the slowdown at each batch size."""
    data_requests = eval_data.eval_set.requests if eval_data else None
    workload = build_workload(baseline, baseline_model, model, data_requests, options)
    # The options are sizes, such as k. The smaller ones are within the limits of both models.
    predict_options = min(
        workload.predict_options,
        family.serving.get_predict_options(model),
        key=lambda candidate: list(candidate.values()),
    )
    bundle_call = partial(model.predict, **predict_options)
    baseline_call = partial(baseline_model.predict, **predict_options)
    try:
        return [measure_slowdown(bundle_call, baseline_call, batches, options) for batches in workload.batches.values()]
    except RequestError:
        raise InputError(
            f"{baseline.path} takes other features than the bundle, so they cannot run the same requests. "
            "Verify the bundle with no baseline."
        ) from None


def measure_slowdown(
    bundle_call: TimedCall, baseline_call: TimedCall, batches: Sequence[Any], options: VerifyOptions
) -> Slowdown:
    """Time both calls on `batches`, in both orders, and return how much longer `bundle_call` takes.

    Rounds are added, up to `MAX_ROUNDS`, while the 95% confidence interval contains `options.max_slowdown`. A noisy
    host therefore makes the measurement longer, and rarely changes its outcome.
    """
    bundle_first = {"bundle": bundle_call, "baseline": baseline_call}
    baseline_first = {"baseline": baseline_call, "bundle": bundle_call}
    bundle_means: list[float] = []
    baseline_means: list[float] = []
    while True:
        for calls in (bundle_first, baseline_first):
            rounds = time_interleaved(calls, batches, options.seconds / 2)
            bundle_means.extend(compute_round_means(rounds["bundle"]))
            baseline_means.extend(compute_round_means(rounds["baseline"]))
        slowdowns = np.divide(bundle_means, baseline_means) - 1
        lower_bound, upper_bound = _compute_median_interval(slowdowns)
        if len(slowdowns) >= MAX_ROUNDS or not lower_bound <= options.max_slowdown <= upper_bound:
            return Slowdown(
                batch=len(batches[0]),
                bundle_ms=float(np.median(bundle_means)) * 1e3,
                baseline_ms=float(np.median(baseline_means)) * 1e3,
                slowdown=float(np.median(slowdowns)),
                least=lower_bound,
                most=upper_bound,
                rounds=len(slowdowns),
            )


def _compute_median_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the bounds of the 95% confidence interval of the median, by the sign test."""
    sorted_values = np.sort(values)
    tail_count = int((len(values) - Z_SCORE_95 * len(values) ** 0.5) / 2)  # values outside the interval, on each side
    return sorted_values[tail_count], sorted_values[-1 - tail_count]


def _list_speed_failures(slowdowns: list[Slowdown], margin: float) -> list[str]:
    failures = []
    for speed in slowdowns:
        if speed.slowdown > margin and speed.least > 0:
            failure = (
                f"batch {speed.batch} takes {speed.slowdown:.1%} longer than on the baseline "
                f"(95% confidence interval: {speed.least:.1%} to {speed.most:.1%}; the margin is {margin:.1%})"
            )
            if speed.least <= margin:
                failure += ". The interval contains the margin: run verify again, or with more --seconds"
            failures.append(failure)
    return failures


def _compare_quality(
    family: Family, model: Predictor, baseline_model: Predictor, eval_data: EvalData, options: VerifyOptions
) -> list[MetricDelta]:
    """Return the difference in each metric. `options.max_quality_loss`, if set, replaces the family's margins."""
    deltas = family.evaluation.compare_with_baseline(
        model, eval_data.eval_set, baseline_model, eval_data.source, eval_data.max_requests, options.exclude_seen
    )
    if options.max_quality_loss is None:
        return deltas
    return [dataclasses.replace(delta, margin=options.max_quality_loss) for delta in deltas]


def _list_quality_failures(deltas: list[MetricDelta]) -> list[str]:
    if not deltas:
        return ["quality cannot be compared: no label of both models has both positive and negative rows in the data"]
    return [
        f"{delta.measure} is {delta.bundle:.5f}, and the baseline's is {delta.baseline:.5f} "
        f"(a loss of {delta.loss:.2%}, 95% confidence interval: +/-{delta.noise:.2%}; the margin is {delta.margin:.2%})"
        for delta in deltas
        if not delta.loss <= max(delta.margin, delta.noise)  # a NaN loss also fails
    ]
