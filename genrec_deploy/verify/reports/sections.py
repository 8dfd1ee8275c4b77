"""The content of a report, as text and tables that do not depend on the output format."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal, TypeVar

from genrec_deploy.core.text_blocks import Block, TextTable
from genrec_deploy.verify.reports.gates import (
    SHORT_HASH_LENGTH,
    describe_baseline,
    describe_latency,
    describe_parity,
    describe_quality,
    format_status,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from genrec_deploy.verify.schema import BundleResult, Gate, Leaderboard, Report

GateT = TypeVar("GateT", bound="Gate")
SECTION_NAMES = ("parity", "quality", "latency", "baseline")


@dataclass(frozen=True)
class Section:
    """The result of one check on one bundle.

    Attributes:
        name: The check's name, which is also the name of its JUnit test.
        state: "measured" means that the check ran with no threshold, so it neither passed nor failed.
        reason: The clause that follows the state in the heading, if the check had no gate or did not run.
        blocks: The check's measurements.
        failures: One message for each failure.
    """

    name: str
    state: Literal["pass", "FAIL", "measured", "not run"]
    reason: str = ""
    blocks: list[Block] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def heading(self) -> str:
        """The name and the state, such as "baseline: not run, since parity failed"."""
        heading = f"{self.name}: {self.state}"
        return f"{heading}, {self.reason}" if self.reason else heading


def build_sections(result: BundleResult) -> list[Section]:
    """Return one section for each of `SECTION_NAMES`, in that order, whether or not its check ran."""
    if result.latency is not None and not result.latency.gated:
        latency = Section("latency", "measured", "with no gate set", describe_latency(result.latency))
    else:
        latency = _build_section(result, "latency", result.latency, describe_latency)
    return [
        _build_section(result, "parity", result.parity, describe_parity),
        _build_section(result, "quality", result.quality, partial(describe_quality, family_name=result.family)),
        latency,
        _build_section(result, "baseline", result.baseline, describe_baseline),
    ]


def _build_section(
    result: BundleResult, name: str, gate: GateT | None, describe_gate: Callable[[GateT], list[Block]]
) -> Section:
    if gate is None:
        return Section(name, "not run", f"since {result.not_run[name]}")
    return Section(name, "pass" if gate.passed else "FAIL", blocks=describe_gate(gate), failures=gate.failures)


def format_title(result: BundleResult) -> str:
    """Return the line that identifies a bundle: its path, model, target, precision and device."""
    return f"{result.bundle}: {result.model} on {result.target} ({result.precision}, {result.device})"


def list_failures(report: Report) -> list[str]:
    """Return every failure in `report`. A bundle's failures start with its path and the name of the check."""
    failures = list(report.other_failures)
    for result in report.bundles:
        for section in build_sections(result):
            failures += [f"{result.bundle}, {section.name}: {failure}" for failure in section.failures]
    return failures


def tabulate_overview(report: Report) -> TextTable:
    """Return a table with one row per bundle, and the state of each of its checks."""
    header = ["bundle", "verdict", *SECTION_NAMES, "sha256"]
    rows = []
    for result in report.bundles:
        states = [section.state for section in build_sections(result)]
        rows.append([result.bundle, format_status(result.passed), *states, result.sha256[:SHORT_HASH_LENGTH]])
    return TextTable(header, rows, text_column_count=len(header))


def tabulate_leaderboards(report: Report) -> list[Block]:
    """Return each leaderboard's table, followed by a sentence that names its fastest bundle."""
    blocks: list[Block] = []
    for leaderboard in report.rankings:
        blocks.append(_tabulate_leaderboard(leaderboard))
        if leaderboard.fastest:
            blocks.append(f"The fastest bundle that passes is {leaderboard.fastest}.")
        else:
            blocks.append("None of these bundles passes.")
    return blocks


def _tabulate_leaderboard(leaderboard: Leaderboard) -> TextTable:
    batch_sizes = list(leaderboard.places[0].mean_ms)  # empty unless several bundles passed
    time_columns = [*(f"batch {size}" for size in batch_sizes), "relative time"] if batch_sizes else []
    rows = []
    for entry in leaderboard.places:
        if entry.time:
            time_cells = [*(f"{entry.mean_ms[size]:.2f} ms" for size in batch_sizes), f"{entry.time:.2f}x"]
        else:
            time_cells = ["-" for _ in time_columns]
        rows.append([entry.bundle, format_status(entry.passed), *time_cells])
    return TextTable(["bundle", "", *time_columns], rows, text_column_count=2)


def tabulate_environment(report: Report) -> TextTable:
    """Return a table of the report's time, the host's properties and the library versions, without empty values."""
    host = {name: value for name, value in report.environment.items() if name != "libraries"}
    properties = {"time": report.time} | host | report.environment["libraries"]
    rows = [(name, value) for name, value in properties.items() if value]
    return TextTable(["", ""], rows, text_column_count=2)


def list_terms(report: Report) -> list[str]:
    """Return one "term: definition" line for each entry of the glossary."""
    return [f"{term}: {definition}" for term, definition in report.terms.items()]
