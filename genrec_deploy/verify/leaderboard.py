"""Ranks the verified bundles of each family by speed.

The bundles are timed again, side by side, because their latency checks may have run minutes apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.logging import log_info
from genrec_deploy.runtime.loader import load_bundle_unchecked
from genrec_deploy.verify.latency import Workload
from genrec_deploy.verify.schema import BundleResult, Leaderboard, LeaderboardEntry
from genrec_deploy.verify.timing import compute_round_means, time_interleaved

BatchKey = tuple[int, int]  # a batch size, and an index into a workload's batches of that size


@dataclass(frozen=True)
class VerifiedBundle:
    """A bundle with the results of its checks."""

    bundle: Bundle
    result: BundleResult
    workload: Workload | None  # of its latency check; None if that did not run


def measure_leaderboards(
    verified_bundles: Sequence[VerifiedBundle], threads: int, seconds_per_model: float
) -> list[Leaderboard]:
    """Load and time the passing bundles again, and return a leaderboard for each family that has several bundles.

    `threads` is each bundle's CPU thread count. Each bundle is timed for `seconds_per_model` at each batch size.
    """
    bundles_by_family: dict[str, list[VerifiedBundle]] = {}
    for verified in verified_bundles:
        bundles_by_family.setdefault(verified.result.family, []).append(verified)
    return [
        _measure_leaderboard(group, threads, seconds_per_model)
        for group in bundles_by_family.values()
        if len(group) > 1
    ]


def _measure_leaderboard(
    verified_bundles: Sequence[VerifiedBundle], threads: int, seconds_per_model: float
) -> Leaderboard:
    """Return one family's leaderboard. If several of its bundles pass, load and time those, to order them by speed."""
    passing_bundles = {
        verified.result.bundle: (verified.bundle, verified.workload)
        for verified in verified_bundles
        if verified.result.passed and verified.workload
    }
    if len(passing_bundles) > 1:
        passing_entries = _time_bundles(passing_bundles, threads, seconds_per_model)
    else:
        passing_entries = [LeaderboardEntry(bundle=path, passed=True) for path in passing_bundles]
    failing_entries = [
        LeaderboardEntry(bundle=verified.result.bundle, passed=False)
        for verified in verified_bundles
        if not verified.result.passed
    ]
    return Leaderboard(
        family=verified_bundles[0].result.family,
        places=passing_entries + failing_entries,
        fastest=passing_entries[0].bundle if passing_entries else None,
    )


def _time_bundles(
    bundles: dict[str, tuple[Bundle, Workload]], threads: int, seconds_per_model: float
) -> list[LeaderboardEntry]:
    """Load and time `bundles`, which are keyed by path, and return their entries, fastest first."""
    log_info(f"timing the {len(bundles)} bundles that pass side by side")
    calls = {path: _load_timed_call(bundle, workload, threads) for path, (bundle, workload) in bundles.items()}
    _, first_workload = next(iter(bundles.values()))

    mean_ms: dict[str, dict[int, float]] = {path: {} for path in bundles}
    for batch_size, batches in first_workload.batches.items():
        batch_keys = [(batch_size, index) for index in range(len(batches))]
        for path, rounds in time_interleaved(calls, batch_keys, seconds_per_model).items():
            mean_ms[path][batch_size] = float(np.median(compute_round_means(rounds))) * 1e3

    geometric_means = {path: np.exp(np.log(list(times.values())).mean()) for path, times in mean_ms.items()}
    fastest_mean = min(geometric_means.values())
    return [
        LeaderboardEntry(bundle=path, passed=True, mean_ms=mean_ms[path], time=geometric_means[path] / fastest_mean)
        for path in sorted(geometric_means, key=lambda path: geometric_means[path])
    ]


def _load_timed_call(bundle: Bundle, workload: Workload, threads: int) -> Callable[[BatchKey], object]:
    """Load `bundle`, and return a function that predicts one batch of `workload`.

    Each bundle runs its own workload. Workloads are seeded, so bundles with the same items get the same requests.
    """
    model = load_bundle_unchecked(bundle, threads)

    def predict_batch(batch_key: BatchKey) -> object:
        batch_size, index = batch_key
        return model.predict(workload.batches[batch_size][index], **workload.predict_options)

    return predict_batch
