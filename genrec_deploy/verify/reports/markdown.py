"""Renders a report as GitHub Flavored Markdown, for a pull request or a CI job's summary."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from genrec_deploy.core.text_blocks import Block, TextTable, escape_unprintable
from genrec_deploy.verify.reports import sections
from genrec_deploy.verify.reports.gates import format_status
from genrec_deploy.verify.reports.terms import REPORT_MARKER

if TYPE_CHECKING:
    from genrec_deploy.verify.schema import BundleResult, Report

MARKUP_PATTERN = re.compile(
    r"[\\`*_\[\]|~$#@]"  # inline markup, table separators, math, headings and mentions
    r"|^[-+=]"  # a list item or a heading's underline
    r"|:(?=//)|(?<=www)\."  # an automatic link
    r"|(?<=\d)[.)](?= )"  # a numbered list item
)


def render_markdown(report: Report) -> str:
    """Return the Markdown document for `report`. Only the details of bundles that failed are expanded."""
    paragraphs = [f"## {format_status(report.passed)}: {REPORT_MARKER}"]
    paragraphs += [f"- {_escape_text(failure)}" for failure in sections.list_failures(report)]
    paragraphs.append(_render_block(sections.tabulate_overview(report)))
    paragraphs += [_render_block(block) for block in sections.tabulate_leaderboards(report)]
    paragraphs += [_render_bundle(result) for result in report.bundles]
    paragraphs.append(_render_details("Environment", [_render_block(sections.tabulate_environment(report))]))
    glossary = "\n".join(f"- {_escape_text(term)}" for term in sections.list_terms(report))
    paragraphs.append(_render_details("Terms", [glossary]))
    return "\n\n".join(paragraphs) + "\n"


def _render_bundle(result: BundleResult) -> str:
    paragraphs = [_escape_text(f"sha256 {result.sha256}")]
    paragraphs += [_escape_text(f"Note: {note}") for note in result.notes]
    for section in sections.build_sections(result):
        paragraphs.append(f"#### {section.heading}")
        paragraphs += [_render_block(block) for block in section.blocks]
    summary = f"{format_status(result.passed)} {sections.format_title(result)}"
    return _render_details(summary, paragraphs, is_open=not result.passed)


def _render_details(summary: str, paragraphs: list[str], is_open: bool = False) -> str:
    """Return a collapsible element around `paragraphs`, which are already Markdown."""
    start_tag = "<details open>" if is_open else "<details>"
    # The summary is HTML, in which Markdown's backslash escapes would be visible.
    escaped_summary = html.escape(escape_unprintable(summary))
    return "\n\n".join([f"{start_tag}<summary>{escaped_summary}</summary>", *paragraphs, "</details>"])


def _render_block(block: Block) -> str:
    if not isinstance(block, TextTable):
        return _escape_text(block)
    alignments = [":--" if column < block.text_column_count else "--:" for column in range(len(block.header))]
    return "\n".join([_render_row(block.header), f"| {' | '.join(alignments)} |", *map(_render_row, block.rows)])


def _render_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(_escape_text, cells))} |"


def _escape_text(value: object) -> str:
    """Return `value` as text in which neither Markdown nor HTML is interpreted."""
    text = html.escape(escape_unprintable(value), quote=False)
    return MARKUP_PATTERN.sub(lambda match: f"\\{match[0]}", text)
