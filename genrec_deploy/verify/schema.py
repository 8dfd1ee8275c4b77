"""The result of `verify`, as typed models. Each field name is a released key of the JSON report.

Reports cite row numbers, never user IDs or histories.
"""

from datetime import UTC, datetime
from typing import Any

from pydantic import Field, computed_field

from genrec_deploy.core.family import MetricDelta
from genrec_deploy.core.gates import GateCheck
from genrec_deploy.core.parity_plan import Coverage
from genrec_deploy.core.parity_result import Tolerance
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.runtime.machine import describe_environment
from genrec_deploy.verify.reports.terms import REPORT_MARKER, TERMS


class Gate(StrictModel):
    """The base class of each check's result."""

    failures: list[str]  # one message for each failure

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether the check has no failures."""
        return not self.failures


class StageComparison(StrictModel):
    """One intermediate value of the bundle compared with eager's, to locate a parity failure in fp32.

    Attributes:
        name: The stage of the model that produces the value.
        error: The largest difference, relative where eager's magnitude exceeds 1. For integers, the fraction of
            elements that differ. None if the shapes differ or a value is not finite.
        parts: Whether the two models diverge at this stage.
    """

    name: str
    error: float | None
    parts: bool


class ProbeCheck(StrictModel):
    """The statistic of one probe that has the highest ratio of error to limit.

    Attributes:
        name: The probe's name, or "scores" for the model's final scores.
        statistic: The statistic's name, such as "RMS error".
        error: The statistic's value.
        limit: The largest value that rounding explains.
    """

    name: str
    statistic: str
    error: float
    limit: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether `error` is within `limit`."""
        return self.error <= self.limit


class ParityGate(Gate):
    """Whether a bundle computes the same function as its checkpoint.

    Attributes:
        tolerance: The limits on the score errors. In reduced precision they derive from the measured rounding error.
        generated_requests: The number of generated requests.
        real_requests: The number of requests from `--data` or `--replay`.
        scores: The number of scores that were compared.
        worst_error: The largest absolute error of a score.
        p99_error: The 99th percentile of the absolute errors.
        overlap: The fraction of eager's top items that the bundle returns. None if `tolerance` does not limit it.
        mean_shifts: By label, the relative difference of the bundle's mean prediction from eager's.
        rerouted: The number of scores that match only with a near-tied expert flipped.
        kept_batch: The directory in which the first failing batch was saved for `--replay`, if there is one.
        errors_by_power: A histogram of the errors by power of ten: the key -6 counts those from 1e-6 to 1e-5. The key
            -9 also counts all smaller errors.
        first_parts_at: After a failure, the first stage or probe at which the two models diverge, if it is known.
        stages: After a failure in fp32, the intermediate values of one failing request.
        coverage: How much of each part of the model the check reached.
        probes: One check for each probe, in the order of the sublayers. Empty in fp32.
    """

    tolerance: Tolerance
    generated_requests: int
    real_requests: int
    scores: int
    worst_error: float
    p99_error: float
    overlap: float | None
    mean_shifts: dict[str, float]
    rerouted: int
    kept_batch: str | None
    errors_by_power: dict[int, int]
    first_parts_at: str | None
    stages: list[StageComparison]
    coverage: list[Coverage]
    probes: list[ProbeCheck]


class DataFile(StrictModel):
    """A file or directory on which quality was measured."""

    path: str  # from `--data` or the recipe
    sha256: str  # of its content


class QualityGate(Gate):
    """Whether a bundle ranks held-out data as well as its checkpoint, and better than a trivial baseline.

    Attributes:
        figures: The metrics from the family's `check_quality`. Only that family interprets them.
        checks: Each comparison with a threshold.
        data: The evaluated data.
        carried_from: The released bundle on which the quality was measured, if it was not measured on this one.
    """

    figures: dict[str, Any] = {}
    checks: list[GateCheck] = []
    data: list[DataFile] = []
    carried_from: str | None = None


class TimingStatistics(StrictModel):
    """One model's latency at one batch size, from request to response.

    Attributes:
        calls: The number of timed calls.
        p50_ms: The median time of a call.
        p95_ms: The 95th percentile.
        p99_ms: The 99th percentile.
        mean_ms: The mean time of a call.
        requests_per_second: The batch size divided by the mean time.
        spread: The range of the rounds' mean times, divided by their median.
        percentiles_ms: Every percentile from 0 to 100.
        peak_memory_mb: The peak memory of a process that serves only this model. None if the system cannot report it.
        device_ms: On a GPU, the median time of a call between CUDA events. None on a CPU.
    """

    calls: int
    p50_ms: float
    p95_ms: float
    p99_ms: float
    mean_ms: float
    requests_per_second: float
    spread: float
    percentiles_ms: list[float]
    peak_memory_mb: float | None = None
    device_ms: float | None = None


class LatencyComparison(StrictModel):
    """The latencies of a bundle and of eager PyTorch at one batch size.

    Attributes:
        batch: The batch size.
        bundle: The bundle's latency.
        eager: The checkpoint's latency in eager PyTorch.
        speedup: Eager's mean time divided by the bundle's, as the median over the rounds.
    """

    batch: int
    bundle: TimingStatistics
    eager: TimingStatistics
    speedup: float


class Throughput(StrictModel):
    """The throughput with concurrent callers, at the smallest batch size.

    Attributes:
        callers: The number of threads that call the model concurrently.
        bundle: The bundle's requests per second.
        eager: Eager PyTorch's requests per second.
    """

    callers: int
    bundle: float
    eager: float


class LatencyGate(Gate):
    """A bundle's speed, compared with eager PyTorch and with the limits that were set.

    Attributes:
        gated: Whether any limit was set. If not, the latency was only measured.
        checks: Each comparison with a limit, at each batch size.
        threads: The number of intra-op threads of both models.
        real_requests: True if the requests came from `--data`, and False if they were generated.
        batches: One comparison for each batch size, in ascending order.
        concurrency: One throughput for each number of callers, in ascending order.
        prefix_cache_hit_ms: For a ranker, the median time of one request that hits the prefix cache. Every other
            time is measured without that cache.
    """

    gated: bool
    checks: list[GateCheck]
    threads: int
    real_requests: bool
    batches: list[LatencyComparison]
    concurrency: list[Throughput]
    prefix_cache_hit_ms: float | None = None


class Slowdown(StrictModel):
    """The latencies of a bundle and of its baseline bundle at one batch size.

    Attributes:
        batch: The batch size.
        bundle_ms: The bundle's mean time of a call, as the median over the rounds.
        baseline_ms: The same for the baseline.
        slowdown: The bundle's mean time divided by the baseline's, minus 1, as the median over the rounds.
        least: The lower bound of the 95% confidence interval of `slowdown`.
        most: Its upper bound.
        rounds: The number of timing rounds.
    """

    batch: int
    bundle_ms: float
    baseline_ms: float
    slowdown: float
    least: float
    most: float
    rounds: int


class BaselineGate(Gate):
    """Whether a bundle has lost speed or quality against a previous bundle.

    Attributes:
        baseline: The baseline bundle's path.
        sha256: The baseline bundle's hash.
        max_slowdown: The margin for each `Slowdown.slowdown`.
        speed: One comparison for each batch size.
        quality: One comparison for each metric. None without `--data`.
    """

    baseline: str
    sha256: str
    max_slowdown: float
    speed: list[Slowdown]
    quality: list[MetricDelta] | None


class BundleResult(StrictModel):
    """The results of all checks on one bundle.

    Attributes:
        bundle: The bundle's path.
        sha256: The bundle's hash. This field and the next five are from its manifest.
        family: The model family, such as "retrieval".
        model: The model's architecture.
        target: The export target, such as "onnx".
        device: The device that the bundle runs on.
        precision: The bundle's precision.
        checkpoint: The path of the checkpoint that it was compared with.
        notes: Warnings that do not fail the bundle.
        parity: The result of the parity check, which always runs.
        quality: The result of the quality check, or None if it did not run.
        latency: The result of the latency check, or None if it did not run.
        baseline: The result of the comparison with a baseline bundle, or None if it did not run.
        not_run: The reason for each check that did not run, by the check's name.
    """

    bundle: str
    sha256: str
    family: str
    model: str
    target: str
    device: str
    precision: str
    checkpoint: str
    notes: list[str]
    parity: ParityGate
    quality: QualityGate | None
    latency: LatencyGate | None
    baseline: BaselineGate | None
    not_run: dict[str, str]

    @property
    def failures(self) -> list[str]:
        """The failures of every check, each prefixed with the check's name."""
        gates = {"parity": self.parity, "quality": self.quality, "latency": self.latency, "baseline": self.baseline}
        return [f"{name}: {failure}" for name, gate in gates.items() if gate for failure in gate.failures]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not self.failures


class LeaderboardEntry(StrictModel):
    """One bundle's row in a leaderboard. Only bundles that pass are timed, and only if there are several.

    Attributes:
        bundle: The bundle's path.
        passed: Whether it passed every check.
        mean_ms: By batch size, the mean time of a call, as the median over the rounds. Empty if it was not timed.
        time: The geometric mean of `mean_ms`, as a multiple of the fastest bundle's. None if it was not timed.
    """

    bundle: str
    passed: bool
    mean_ms: dict[int, float] = {}
    time: float | None = None


class Leaderboard(StrictModel):
    """The bundles of one family, ordered by speed.

    Attributes:
        family: The model family.
        places: The bundles that pass, fastest first, followed by those that fail.
        fastest: The path of the fastest bundle that passes, or None if all fail.
    """

    family: str
    places: list[LeaderboardEntry]
    fastest: str | None


class Report(StrictModel):
    """The result of one run of `verify`, or of a recipe's verification.

    Attributes:
        kind: The marker that identifies the file as a report.
        format: The version of this schema.
        other_failures: The failures of a recipe's gates that concern no single bundle.
        bundles: One result for each bundle.
        rankings: One leaderboard for each family that has several bundles.
        environment: The host's properties, and the library versions under "libraries".
        time: When the report was created, in UTC and ISO 8601 format.
        terms: The glossary, by term.
    """

    kind: str = REPORT_MARKER
    format: int = 1
    other_failures: list[str] = []
    bundles: list[BundleResult]
    rankings: list[Leaderboard] = []
    environment: dict[str, Any] = Field(default_factory=describe_environment)
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    terms: dict[str, str] = TERMS

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether nothing failed."""
        return not self.failures

    @property
    def failures(self) -> list[str]:
        """`other_failures`, followed by each bundle's failures, prefixed with its path."""
        bundle_failures = [
            f"{result.bundle} failed {failure}" for result in self.bundles for failure in result.failures
        ]
        return self.other_failures + bundle_failures
