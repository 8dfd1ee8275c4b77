"""Renders a report as the text that `verify` prints."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from genrec_deploy.core.text_blocks import format_blocks
from genrec_deploy.verify.reports.gates import format_status
from genrec_deploy.verify.reports.sections import build_sections, format_title, tabulate_leaderboards

if TYPE_CHECKING:
    from genrec_deploy.verify.schema import BundleResult, Report


def format_report(report: Report) -> list[str]:
    """Return the lines to print: a paragraph for each bundle, then one for the leaderboards, between empty lines."""
    paragraphs = [_format_bundle(result) for result in report.bundles]
    if report.rankings:
        paragraphs.append(format_blocks(tabulate_leaderboards(report)))

    lines: list[str] = []
    for paragraph in paragraphs:
        if lines:
            lines.append("")
        lines += paragraph
    return lines


def _format_bundle(result: BundleResult) -> list[str]:
    lines = [f"{format_status(result.passed)}  {format_title(result)}"]
    lines += [f"note: {note}" for note in result.notes]
    for section in build_sections(result):
        lines.append(section.heading)
        lines += [f"  {line}" for line in format_blocks(section.blocks)]
        lines += [f"  - {failure}" for failure in section.failures]
    if result.parity.kept_batch:
        arguments = [result.bundle, "--checkpoint", result.checkpoint, "--replay", result.parity.kept_batch]
        lines.append(f"To run the failing batch again: genrec-deploy verify {shlex.join(arguments)}")
    return lines
