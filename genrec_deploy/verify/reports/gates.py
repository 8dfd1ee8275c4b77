"""The measurements of each gate, as the text and tables of its section in a report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from genrec_deploy.core.text_blocks import Block, TextTable, format_speedup

if TYPE_CHECKING:
    from genrec_deploy.core.gates import GateCheck
    from genrec_deploy.verify.schema import (
        BaselineGate,
        LatencyComparison,
        LatencyGate,
        ParityGate,
        ProbeCheck,
        QualityGate,
        StageComparison,
        TimingStatistics,
    )

MAX_PROBES_SHOWN = 3
SHORT_HASH_LENGTH = 12  # hexadecimal characters of a SHA-256


def format_status(passed: bool) -> str:
    """Return "PASS" or "FAIL"."""
    return "PASS" if passed else "FAIL"


def describe_parity(gate: ParityGate) -> list[Block]:
    """Return the score errors, the probes and the coverage, and after a failure where the outputs diverge."""
    blocks: list[Block] = [
        f"{gate.scores:,} scores, from {gate.generated_requests:,} generated and {gate.real_requests:,} real requests",
        _format_score_errors(gate),
    ]
    if gate.rerouted:
        blocks.append(
            f"{gate.rerouted:,} scores match only with a near-tied expert flipped "
            f"(limit {gate.tolerance.rerouted:.1%} of the scores)"
        )
    if gate.probes:
        blocks += _tabulate_probes(gate.probes)
    for coverage in gate.coverage:
        blocks.append(f"coverage: {coverage.covered:,} of {coverage.total:,} {coverage.name}, by {coverage.method}")
    if gate.first_parts_at:
        blocks.append(f"The outputs first diverge at {gate.first_parts_at}.")
    elif gate.stages:
        blocks.append("No stage of the graph diverges when the failing request runs alone.")
    if gate.stages:
        blocks.append(_tabulate_stages(gate.stages))
    return blocks


def _format_score_errors(gate: ParityGate) -> str:
    tolerance = gate.tolerance
    statistics = [
        f"worst error {gate.worst_error:.1e} (limit {tolerance.worst:.2g})",
        f"99th percentile {gate.p99_error:.1e} (limit {tolerance.p99:.2g})",
    ]
    if gate.overlap is not None:
        statistics.append(f"top-k overlap {gate.overlap:.2%} (at least {tolerance.overlap:.1%})")
    if gate.mean_shifts and tolerance.mean:
        largest_shift = max(gate.mean_shifts.values(), key=abs)
        statistics.append(f"mean prediction shift {largest_shift:+.1e} (limit {tolerance.mean:g})")
    return ", ".join(statistics)


def _tabulate_probes(probes: list[ProbeCheck]) -> list[Block]:
    """Return the first probes that failed, or else those nearest to their limits. The JSON report has all of them."""
    failed_probes = [probe for probe in probes if not probe.passed]
    shown_probes = failed_probes or sorted(probes, key=lambda probe: -probe.error / probe.limit)
    rows = [
        [probe.name, probe.statistic, f"{probe.error:.1e}", f"<= {probe.limit:.1e}", format_status(probe.passed)]
        for probe in shown_probes[:MAX_PROBES_SHOWN]
    ]
    return [
        f"{len(probes) - len(failed_probes)} of {len(probes)} probes are within the limits that rounding explains",
        TextTable(["probe", "statistic", "result", "threshold", ""], rows, text_column_count=2),
    ]


def _tabulate_stages(stages: list[StageComparison]) -> TextTable:
    rows = []
    for stage in stages:
        error = "not comparable" if stage.error is None else f"{stage.error:.1e}"
        rows.append([stage.name, error, "diverges" if stage.parts else ""])
    return TextTable(["stage", "worst error", ""], rows)


def describe_quality(gate: QualityGate, family_name: str) -> list[Block]:
    """Return the data files, the metrics as the family `family_name` lays them out, and the thresholds."""
    from genrec_deploy.runtime.registry import get_family  # imports NumPy

    blocks: list[Block] = []
    if gate.carried_from:
        blocks.append(f"not measured again: carried from {gate.carried_from}, which has the same weights and precision")
    blocks += [f"data: {data_file.path} (sha256 {data_file.sha256})" for data_file in gate.data]
    if gate.figures:
        blocks += get_family(family_name).evaluation.tabulate_comparison(gate.figures)
    if gate.checks:
        blocks.append(_tabulate_checks(gate.checks))
    return blocks


def describe_latency(gate: LatencyGate) -> list[Block]:
    """Return the latencies of the bundle and of eager, their throughput with concurrent callers, and the thresholds."""
    request_kind = "real" if gate.real_requests else "generated"
    blocks: list[Block] = [
        _tabulate_latencies(gate.batches),
        f"timed from request to response, on {request_kind} requests (threads: {gate.threads})",
    ]
    if gate.prefix_cache_hit_ms is not None:
        blocks.append(
            f"those are prefix cache misses; one request that hits it takes {gate.prefix_cache_hit_ms:.2f} ms"
        )
    if gate.concurrency:
        rows = [[rate.callers, f"{rate.bundle:,.0f}", f"{rate.eager:,.0f}"] for rate in gate.concurrency]
        blocks.append(TextTable(["callers", "bundle, requests/s", "eager, requests/s"], rows))
    if gate.checks:
        blocks.append(_tabulate_checks(gate.checks))
    return blocks


def _tabulate_latencies(comparisons: list[LatencyComparison]) -> TextTable:
    """Return a table with two rows per batch size: the bundle's and eager's."""
    header = ["batch", "", *_format_timing(comparisons[0].bundle), "speed-up"]
    rows = []
    for comparison in comparisons:
        speedup = format_speedup(comparison.speedup)
        rows.append([comparison.batch, "bundle", *_format_timing(comparison.bundle).values(), speedup])
        rows.append([comparison.batch, "eager", *_format_timing(comparison.eager).values(), ""])
    return TextTable(header, rows, text_column_count=2)


def _format_timing(timing: TimingStatistics) -> dict[str, str]:
    """Return the cells of one row of the latency table, by column title."""
    cells = {
        "calls": f"{timing.calls:,}",
        "p50 ms": f"{timing.p50_ms:.2f}",
        "p95 ms": f"{timing.p95_ms:.2f}",
        "p99 ms": f"{timing.p99_ms:.2f}",
    }
    if timing.device_ms is not None:
        cells["device ms"] = f"{timing.device_ms:.2f}"
    cells["requests/s"] = f"{timing.requests_per_second:,.0f}"
    cells["spread"] = f"{timing.spread:.0%}"
    cells["peak MB"] = "-" if timing.peak_memory_mb is None else f"{timing.peak_memory_mb:,.0f}"
    return cells


def describe_baseline(gate: BaselineGate) -> list[Block]:
    """Return the baseline's identity, and a table of the bundle's losses in speed and in quality."""
    speed_rows = [
        [
            f"batch {speed.batch}, ms",
            f"{speed.bundle_ms:.2f}",
            f"{speed.baseline_ms:.2f}",
            f"{speed.slowdown:+.1%}",
            f"{speed.least:+.1%} to {speed.most:+.1%}",
            f"{gate.max_slowdown:.1%}",
        ]
        for speed in gate.speed
    ]
    quality_rows = [
        [
            delta.measure,
            f"{delta.bundle:.5f}",
            f"{delta.baseline:.5f}",
            f"{delta.loss:+.2%}",
            f"{delta.loss - delta.noise:+.2%} to {delta.loss + delta.noise:+.2%}",
            f"{delta.margin:.2%}",
        ]
        for delta in gate.quality or []
    ]
    blocks: list[Block] = [
        f"compared with {gate.baseline} (sha256 {gate.sha256[:SHORT_HASH_LENGTH]})",
        TextTable(["", "bundle", "baseline", "loss", "95% interval", "margin"], speed_rows + quality_rows),
    ]
    if gate.quality is None:
        blocks.append("Quality was not compared (it needs --data).")
    return blocks


def _tabulate_checks(checks: list[GateCheck]) -> TextTable:
    rows = [
        [check.name, f"{check.value:,.6g}", f"{check.comparator} {check.threshold:,.6g}", format_status(check.passed)]
        for check in checks
    ]
    return TextTable(["gate", "result", "threshold", ""], rows)
