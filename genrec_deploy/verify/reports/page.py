"""Renders a report as a self-contained HTML page, with no scripts and no external resources."""

from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from genrec_deploy.core.text_blocks import escape_unprintable
from genrec_deploy.verify.reports import sections
from genrec_deploy.verify.reports.gates import format_status
from genrec_deploy.verify.reports.plots import render_plots
from genrec_deploy.verify.reports.sections import Section
from genrec_deploy.verify.reports.terms import REPORT_MARKER
from genrec_deploy.verify.schema import BundleResult, Report

SECTION_ORDER = ("latency", "baseline", "parity", "quality")


@dataclass(frozen=True)
class _BundleView:
    """What the template shows for one bundle."""

    result: BundleResult
    sections: list[Section]  # in SECTION_ORDER
    plots: dict[str, dict[str, str]]  # section name -> title -> base64-encoded SVG


def render_page(report: Report) -> str:
    """Return the HTML document for `report`, from the template page.html."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, finalize=_finalize_value, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        report=report,
        bundles=[_build_view(result) for result in report.bundles],
        sections=sections,
        format_status=format_status,
        marker=REPORT_MARKER,
    )


def _build_view(result: BundleResult) -> _BundleView:
    ordered_sections = sorted(sections.build_sections(result), key=lambda section: SECTION_ORDER.index(section.name))
    return _BundleView(result, ordered_sections, render_plots(result))


def _finalize_value(value: object) -> object:
    """Escape the unprintable characters of a template expression's value, unless it is already rendered HTML."""
    return value if hasattr(value, "__html__") else escape_unprintable(value)
